"""Failures that are shown as one message, with the exit status that each one gives."""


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
    """Refuse something stored in a format that is newer than this release knows."""
    if isinstance(found, int) and found > newest:
        raise NewerFormatError(f"{what} has format {found}, and this release reads up to {newest}. Upgrade rlhf-flows.")


def first_line(error: BaseException) -> str:
    """A library's exception as one line that fits in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def error_for(exit_code: int) -> type[RlhfError]:
    """For a failure that comes back from another process as its exit status and message."""
    return {InputError.exit_code: InputError, DoesNotFitError.exit_code: DoesNotFitError}.get(exit_code, RunError)
