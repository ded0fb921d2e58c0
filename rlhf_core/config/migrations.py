"""Brings the settings of formats 1 and 2 to format 3. Each function changes the document that it is given."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from .documents import assign, value_at
from .params import Params
from .unused import FORMULAS, unused_in_formulas

#: What `rlhf init` wrote under `ppo`. Both are null now.
OLD_REWARD_CLIP, OLD_KL_COEF = 10.0, 0.02
#: What `rlhf init` wrote under `roles`, which leaves all GPUs but one idle.
OLD_LAYOUT = {
    **{f"{role}.workers": 1 for role in ("policy", "critic", "reference", "reward", "sampler")},
    "sampler.tensor_parallel": 1,
    "sampler.batch_size": 128,
    "sampler.memory_share": 0.5,
}


def _reset_unused(document: dict[str, Any], block: str) -> None:
    """Give their defaults to the settings that had no effect, since those are refused now."""
    with suppress(ValidationError):  # loading the settings says what is wrong
        settings = type(getattr(Params(), block)).model_validate(document[block])
        for unused in unused_in_formulas(block, settings):
            assign(document[block], unused.key, unused.default)


def migrate_params(document: dict[str, Any]) -> None:
    """Replace the defaults that were wrong, in `params.yaml` or in the blocks of it that a stage has recorded."""
    for key, old in (("ppo.reward_clip", OLD_REWARD_CLIP), ("ppo.kl_coef", OLD_KL_COEF)):
        if value_at(document, key) == old:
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
    if all(value_at(document, f"roles.{key}") == old for key, old in layout.items()):
        for key in layout:
            assign(document, f"roles.{key}", "auto")


def migrate_round(block: Any) -> None:
    """Drop the switch for fresh held-out prompts, which every round has now."""
    if isinstance(block, dict):
        block.pop("fresh_held_out", None)
