"""Signs in the training curves that a run is going wrong."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from ..errors import RunError

#: Steps that a trend is averaged over.
WINDOW = 3
#: KL to the SFT model, per token, beyond which the reward model's scores cannot be trusted.
KL_PER_TOKEN = 1.0
#: A length or an entropy that has fallen to this share of its start has collapsed.
COLLAPSE = 0.3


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


def policy_warnings(history: Sequence[Mapping[str, float]]) -> dict[str, str]:
    """Warn of runaway or negative KL and of collapsing length or entropy. Keyed by kind, so each is given once."""
    if len(history) <= WINDOW:
        return {}
    first = history[0]
    kl, length, entropy = (fmean(row[name] for row in history[-WINDOW:]) for name in ("kl", "length", "entropy"))
    warnings = {}
    if kl / length > KL_PER_TOKEN:
        warnings["kl"] = f"KL to the SFT model has reached {kl:.1f}. Raise ppo.kl_coef or lower ppo.learning_rate."
    if all(row["kl"] < -0.01 * row["length"] for row in history[-WINDOW:]):
        warnings["negative kl"] = (
            f"KL stays negative ({kl:.2f}), so the answers are not drawn from the policy that is scored. "
            "Try roles.sampler.engine: builtin, or a higher precision."
        )
    if length < COLLAPSE * first["length"]:
        warnings["length"] = (
            f"Answers have shrunk from {first['length']:.0f} tokens to {length:.0f}. "
            "Check whether the reward favours short answers, or raise ppo.kl_coef."
        )
    if entropy < COLLAPSE * first["entropy"]:
        warnings["entropy"] = (
            f"Entropy has fallen from {first['entropy']:.2f} to {entropy:.2f}, so answers are becoming alike. "
            "Raise ppo.kl_coef or lower ppo.learning_rate."
        )
    return warnings


def chance_warning(accuracy: float, pairs: int) -> str | None:
    """Return a warning unless the reward model's accuracy is more than two standard errors above chance."""
    if accuracy > 0.5 + 1 / math.sqrt(pairs):
        return None
    return (
        f"The reward model's accuracy, {accuracy:.2f} on {pairs} held-out pairs, cannot be told from chance. "
        "Add pairs, raise reward.epochs or reward.learning_rate, and check that `chosen` is the better answer."
    )
