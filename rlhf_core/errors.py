"""The errors that the user sees as one message, and the exit status of each."""


class RlhfError(Exception):
    """A failure whose message names its cause. Takes only the message, so that it survives pickling."""

    exit_code = 1


class RunError(RlhfError):
    """A stage failed while it ran."""


class InputError(RlhfError):
    """The settings, the data or a named model cannot be used."""

    exit_code = 2


class NewerFormatError(InputError):
    """Something was stored by a later release."""


class DoesNotFitError(RlhfError):
    """The plan says that the job would run out of memory or disk."""

    exit_code = 3


def require_format(what: object, found: object, newest: int) -> None:
    """Raise `NewerFormatError` if `found`, the stored format of `what`, is newer than this release can read."""
    if isinstance(found, int) and found > newest:
        raise NewerFormatError(f"{what} has format {found}, and this release reads up to {newest}. Upgrade rlhf-flows.")


def first_line(error: BaseException) -> str:
    """Summarise an exception in one line, such as `OSError: disk full`."""
    name = type(error).__name__
    lines = str(error).strip().splitlines()
    if not lines:
        return name
    return f"{name}: {lines[0]}"


def error_for(exit_code: int) -> type[RlhfError]:
    """Return the error class for an exit status, so that another process's failure can be raised again here."""
    if exit_code == InputError.exit_code:
        return InputError
    if exit_code == DoesNotFitError.exit_code:
        return DoesNotFitError
    return RunError
