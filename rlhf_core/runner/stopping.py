"""Saves the last whole step of a stage that is told to stop, or that fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..diagnostics.diagnosis import StageFailure
from ..diagnostics.failures import LAST_SAVE
from ..errors import first_line
from ..runtime import signals
from ..stage_inputs.context import Context
from .attempt import Attempt

STOP_NOTICE = "Told to stop, so the last step is being saved. Ctrl-C now leaves at once."


@contextmanager
def saving_on_early_end(context: Context, attempt: Attempt) -> Iterator[None]:
    """Save the last step that was offered, if a signal or an error ends the block."""
    try:
        with signals.grace(context.cluster.stop_grace_seconds, lambda: context.report.note(STOP_NOTICE)):
            try:
                yield
            except KeyboardInterrupt:
                _save_last_step(context)
                if attempt.notice and not signals.state.received:  # only a worker was told, so the stage restarts
                    raise StageFailure(attempt.notice) from None
                raise
            except Exception as error:
                if _can_save_after(error, context):
                    signals.begin_ending()
                    _save_last_step(context)
                raise
    except Exception as error:
        if signals.state.received:  # a scheduler's signal may have reached the workers too
            raise KeyboardInterrupt from error
        raise


def _can_save_after(error: Exception, context: Context) -> bool:
    """Return whether the workers that learn have survived this error."""
    if not isinstance(error, StageFailure):
        return True
    diagnosis = error.diagnosis
    if diagnosis.cause in ("node_lost", "host_oom"):
        return False
    failed_model = context.uses.get(diagnosis.role or "")
    return failed_model is not None and not failed_model.learns


def _save_last_step(context: Context) -> None:
    """Save, and say how that went."""
    report = context.report
    try:
        if signals.state.is_overdue:
            raise KeyboardInterrupt
        step = context.checkpoints.save_now()
        if step:
            text = f"The state after step {step} was saved. The same command goes on from there."
            report.emit("note", text=text, about=LAST_SAVE)
    except KeyboardInterrupt:
        text = "A second Ctrl-C came, or stop_grace_seconds passed, before a save. The last checkpoint stays."
        report.emit("warning", text=text, about=LAST_SAVE)
    except Exception as error:  # the reason why the stage ends matters more than this one
        text = f"The last step could not be saved ({first_line(error)}). The last checkpoint stays."
        report.emit("warning", text=text, about=LAST_SAVE)
