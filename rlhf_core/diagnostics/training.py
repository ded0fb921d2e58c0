"""Checks a training run's metrics for signs that it has gone wrong."""

import math
from collections.abc import Mapping, Sequence

from ..errors import RunError

#: The name of the alarm for an RL run that has not improved its model.
NOTHING_LEARNT = "nothing learnt"


def require_finite(step: int, metrics: Mapping[str, float], precision: str) -> None:
    """Raise if a metric is NaN or infinite, or if a step was skipped, which only fp16's loss scaling may do."""
    broken = [name for name, value in metrics.items() if not math.isfinite(value)]
    if metrics.get("skipped") and precision != "fp16":
        broken.append("the gradient")
    if broken:
        raise RunError(
            f"At step {step}, {broken[0]} is NaN or infinite, so nothing was published. "
            "Lower the learning rate, or raise `precision`."
        )


def why_nothing_was_learnt(history: Sequence[Mapping[str, float]], steps_without_signal: int = 0) -> str | None:
    """Return a warning with the reason if no step of a finished run could improve the model, and otherwise None."""
    if all(row.get("learning_rate") == 0 for row in history):
        reason = "the learning rate was 0 in every step"
    elif steps_without_signal >= len(history):
        reason = "in every step, the answers that were compared had equal rewards. `rlhf samples ppo` shows them"
    elif all(row.get("grad_norm") == 0 or row.get("skipped") == 1 for row in history):
        reason = "every step had a gradient of 0, or was skipped"
    else:
        return None
    return f"This run learnt nothing: {reason}."


def chance_warning(accuracy: float, pairs: int) -> str | None:
    """Return a warning unless the reward model's accuracy is more than two standard errors above chance."""
    standard_error = 0.5 / math.sqrt(pairs)
    if accuracy > 0.5 + 2 * standard_error:
        return None
    return (
        f"The reward model's accuracy, {accuracy:.2f} on {pairs} held-out pairs, cannot be told from chance. "
        "Add pairs, raise reward.epochs or reward.learning_rate, and check that `chosen` is the better answer."
    )
