"""Signs in the training curves that a run is going wrong."""

import math
from collections.abc import Mapping

from ..errors import RunError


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


def chance_warning(accuracy: float, pairs: int) -> str | None:
    """Return a warning unless the reward model's accuracy is more than two standard errors above chance."""
    if accuracy > 0.5 + 1 / math.sqrt(pairs):
        return None
    return (
        f"The reward model's accuracy, {accuracy:.2f} on {pairs} held-out pairs, cannot be told from chance. "
        "Add pairs, raise reward.epochs or reward.learning_rate, and check that `chosen` is the better answer."
    )
