"""Settings that came after the first release.

Such a setting is not written into an existing workspace, where it would change a block that DVC tracks. While it has
its default, it also stays out of every digest. So a new setting needs no migration, as long as its default does what
the releases before it did.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from .params import Params
from .section import fields_by_key

_OPTIMISATION = "learning_rate schedule warmup weight_decay max_grad_norm balance_coef lora"
_TRAINING = f"{_OPTIMISATION} batch_size epochs max_steps"
#: The first release's keys, by block. This never changes.
_FIRST_RELEASE = {
    "": "format seed precision model data sft reward scoring ppo rollout dpo evaluate rounds",
    "model": "name revision chat_template",
    "data": "max_length max_prompt_length held_out max_samples deduplicate bad_rows max_dropped sources",
    "data.sources": "kind path weight max_samples split held_out_split subset revision columns header encoding "
    "delimiter sheet",
    "data.sources.columns": "prompt system history answer messages tools chosen rejected text first second label "
    "first_wins second_wins tie",
    "sft": f"{_TRAINING} from",
    "reward": f"{_TRAINING} from eval_pairs",
    "scoring": "weight extra",
    "scoring.extra": "source weight",
    "ppo": f"{_OPTIMISATION} algorithm steps rollout_batch_size samples_per_prompt max_new_tokens temperature epochs "
    "minibatches clip gamma lam kl_coef kl_target kl_horizon critic_learning_rate critic_warmup_steps value_clip "
    "normalise_reward reward_clip missing_eos_penalty importance_cap ptx_coef ptx_batch_size ema_decay",
    "rollout": "prompts samples_per_prompt max_new_tokens temperature",
    "dpo": f"{_TRAINING} pairs loss beta label_smoothing margin nll_coef",
    "evaluate": "prompts max_new_tokens temperature judge",
    "evaluate.judge": "model label",
    "rounds": "reference stop_after_rejections gate",
    "rounds.gate": "confidence min_gain max_kl max_length_ratio max_repetition_rise max_judge_loss",
    **dict.fromkeys(("sft.lora", "reward.lora", "ppo.lora", "dpo.lora"), "rank alpha targets"),
}


def _joined(block: str, name: str) -> str:
    return f"{block}.{name}" if block else name


_FIRST_KEYS = {_joined(block, name) for block, names in _FIRST_RELEASE.items() for name in names.split()}
#: Each later setting's default, by dotted key.
LATER_DEFAULTS = {
    key: to_jsonable_python(field.get_default(call_default_factory=True))
    for key, field in fields_by_key(Params).items()
    if key not in _FIRST_KEYS and not field.is_required()
}


def _is_unused(key: str, value: Any) -> bool:
    """Whether this is a later setting with its default. A block's default may be written out only in part."""
    return key in LATER_DEFAULTS and without_unused(value, key) == without_unused(LATER_DEFAULTS[key], key)


def without_unused(values: Any, block: str = "") -> Any:
    """Copy settings, without the later ones that have their defaults."""
    if isinstance(values, list):
        return [without_unused(item, block) for item in values]
    if not isinstance(values, Mapping):
        return values
    items = ((name, _joined(block, name), value) for name, value in values.items())
    return {name: without_unused(value, key) for name, key, value in items if not _is_unused(key, value)}


def spelled_like(values: Any, written: Any, block: str = "") -> Any:
    """Copy `values`, adding or dropping later settings at their defaults so as to match the keys of `written`."""
    if isinstance(values, list) and isinstance(written, list) and len(values) == len(written):
        return [spelled_like(item, other, block) for item, other in zip(values, written, strict=True)]
    if not (isinstance(values, Mapping) and isinstance(written, Mapping)):
        return values
    result = {}
    for name in {**values, **written}:
        key = _joined(block, name)
        if name in values and (name in written or not _is_unused(key, values[name])):
            result[name] = spelled_like(values[name], written.get(name), key)
        elif name in written and key in LATER_DEFAULTS:
            result[name] = spelled_like(LATER_DEFAULTS[key], written[name], key)
    return result
