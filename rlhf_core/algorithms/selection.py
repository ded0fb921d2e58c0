"""The loss and advantage functions that the settings choose. A built-in one is not imported until it is called."""

import importlib
from pathlib import Path

from ..config.algorithms import PREFERENCE_LOSSES, PreferenceLoss
from ..config.params import DpoSettings
from ..config.ppo import PpoSettings
from ..errors import InputError
from ..runtime.functions import NamedFunction, find_function

PREFERENCE_ARGUMENTS = [
    *(name.format(side) for name in ("{}", "reference_{}", "{}_lengths") for side in ("chosen", "rejected")),
    *("mean_chosen_length", "beta", "margin", "label_smoothing"),
]


def preference_loss(root: Path, dpo: DpoSettings) -> tuple[NamedFunction, PreferenceLoss]:
    """The function of `dpo.loss`, and what it needs. For the user's own, that follows from its arguments."""
    if row := PREFERENCE_LOSSES.get(dpo.loss):
        return NamedFunction("dpo.loss function", f"{__package__}.{row.file}:loss"), row
    function = find_function(root, "dpo.loss function", dpo.loss)
    function.arguments(dict.fromkeys(PREFERENCE_ARGUMENTS))
    if dpo.label_smoothing and not function.takes("label_smoothing"):
        raise InputError(f"dpo.label_smoothing is set, but the {function} does not take `label_smoothing`.")
    return function, PreferenceLoss(dpo.loss, reference=function.takes("reference_chosen", "reference_rejected"))


def rl_function(root: Path, ppo: PpoSettings, name: str) -> NamedFunction:
    """The `loss` or the `advantage`: the user's own if that setting names one, and otherwise the algorithm's."""
    if own := getattr(ppo, name):
        return find_function(root, f"ppo.{name} function", own)
    return NamedFunction(f"ppo.{name} function", f"{__package__}.{ppo.needs.file}:{name}")


def rl_needs_reference(root: Path, ppo: PpoSettings) -> bool:
    """Whether anything reads the first policy's log-probs: a KL penalty, the KL's figure, or the user's own loss."""
    if ppo.first_kl_coef or ppo.report_kl:
        return True
    return bool(ppo.loss) and rl_function(root, ppo, "loss").may_read("reference_log_probs")


def clip_test(ppo: PpoSettings) -> NamedFunction:
    """The function that marks the tokens which count as clipped: the algorithm's `clipped`, if it has one."""
    module = f"{__package__}.{ppo.needs.file}"
    has_its_own = hasattr(importlib.import_module(module), "clipped") and not ppo.loss
    return NamedFunction(
        "clip test", f"{module}:clipped" if has_its_own else f"{__package__}.losses:outside_clip_range"
    )
