"""Migrates the settings of formats 1 and 2 to format 3. Each function changes its document in place."""

from typing import Any

from pydantic import ValidationError

from .documents import assign, value_at
from .params import Params
from .unused import FORMULAS, unused_in_formulas

OLD_REWARD_CLIP = 10.0
OLD_KL_COEF = 0.02
#: The old defaults under `ppo`. Both are null now.
OLD_PPO_DEFAULTS = {"ppo.reward_clip": OLD_REWARD_CLIP, "ppo.kl_coef": OLD_KL_COEF}
#: The old defaults under `roles`, which leave all GPUs but one idle.
OLD_LAYOUT = {
    "policy.workers": 1,
    "critic.workers": 1,
    "reference.workers": 1,
    "reward.workers": 1,
    "sampler.workers": 1,
    "sampler.tensor_parallel": 1,
    "sampler.batch_size": 128,
    "sampler.memory_share": 0.5,
}


def _reset_unused(document: dict[str, Any], block: str) -> None:
    """Reset a block's settings that had no effect to their defaults, since other values are refused now."""
    schema = type(getattr(Params(), block))
    try:
        settings = schema.model_validate(document[block])
    except ValidationError:
        return  # loading the settings will say what is wrong

    for unused in unused_in_formulas(block, settings):
        assign(document[block], unused.key, unused.default)


def migrate_params(document: dict[str, Any]) -> None:
    """Replace the defaults that were wrong, in `params.yaml` or in the blocks of it that a stage has recorded."""
    for key, old_default in OLD_PPO_DEFAULTS.items():
        if value_at(document, key) == old_default:
            assign(document, key, None)

    if value_at(document, "rounds.refresh_reward") is False:
        assign(document, "rounds.refresh_reward", True)

    for block in FORMULAS:
        if block in document:
            _reset_unused(document, block)


def migrate_cluster(document: dict[str, Any]) -> None:
    """Put the layout on `auto`, unless the user has changed any part of it."""
    layout = dict(OLD_LAYOUT)
    if value_at(document, "roles.teacher.workers") is not ...:
        layout["teacher.workers"] = 1

    is_unchanged = all(value_at(document, f"roles.{key}") == old for key, old in layout.items())
    if is_unchanged:
        for key in layout:
            assign(document, f"roles.{key}", "auto")


def migrate_round(block: Any) -> None:
    """Drop the switch for fresh held-out prompts, which every round has now."""
    if isinstance(block, dict):
        block.pop("fresh_held_out", None)
