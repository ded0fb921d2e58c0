"""Finds the loss and advantage functions that the settings choose.

A built-in function is not imported until it is called, so that choosing one does not load torch.
"""

import importlib
from pathlib import Path

from ..config.algorithms import PREFERENCE_LOSSES, PreferenceLoss
from ..config.params import DpoSettings
from ..config.ppo import PpoSettings
from ..errors import InputError
from ..runtime.functions import NamedFunction, find_function
from .interface import PreferenceLossArguments

PREFERENCE_ARGUMENTS = list(PreferenceLossArguments.__annotations__)


def preference_loss(root: Path, dpo: DpoSettings) -> tuple[NamedFunction, PreferenceLoss]:
    """Return the function of `dpo.loss`, and what it needs. The user's own function shows that by its arguments."""
    kind = "dpo.loss function"
    if dpo.loss in PREFERENCE_LOSSES:
        needs = PREFERENCE_LOSSES[dpo.loss]
        return NamedFunction(kind, f"{__package__}.{needs.file}:loss"), needs

    function = find_function(root, kind, dpo.loss)
    # This raises if the function requires an argument that no loss is given.
    function.arguments(dict.fromkeys(PREFERENCE_ARGUMENTS))
    if dpo.label_smoothing and not function.takes("label_smoothing"):
        raise InputError(f"dpo.label_smoothing is set, but the {function} does not take `label_smoothing`.")
    needs_reference = function.takes("reference_chosen", "reference_rejected")
    return function, PreferenceLoss(dpo.loss, reference=needs_reference)


def rl_function(root: Path, ppo: PpoSettings, name: str) -> NamedFunction:
    """Return the "loss" or the "advantage" function: the user's if that setting names one, or else the algorithm's."""
    kind = f"ppo.{name} function"
    user_source = getattr(ppo, name)
    if user_source:
        return find_function(root, kind, user_source)
    return NamedFunction(kind, f"{__package__}.{ppo.needs.file}:{name}")


def rl_needs_reference(root: Path, ppo: PpoSettings) -> bool:
    """Return whether RL needs a reference model: for a KL penalty, to report the KL, or for the user's own loss."""
    if ppo.first_kl_coef or ppo.report_kl:
        return True
    if not ppo.loss:
        return False
    return rl_function(root, ppo, "loss").may_read("reference_log_probs")


def clip_test(ppo: PpoSettings) -> NamedFunction:
    """Return the function that marks the tokens to report as clipped. An algorithm may define its own `clipped`."""
    module = f"{__package__}.{ppo.needs.file}"
    if not ppo.loss and hasattr(importlib.import_module(module), "clipped"):
        return NamedFunction("clip test", f"{module}:clipped")
    return NamedFunction("clip test", f"{__package__}.losses:outside_clip_range")
