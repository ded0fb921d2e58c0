"""Finds settings that have no effect, given the other settings. Changing one is refused, so it cannot seem to work.

There are two tables of rules:

- `FORMULAS`: a setting of a formula that is not in use, such as `ppo.lam` under GRPO, has to keep its default.
- `PARTS`: a setting of a feature that is switched off may keep the value that it has, so that switching the feature
  on again takes one change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from pydantic_core import to_jsonable_python

from .algorithms import PREFERENCE_LOSSES
from .params import NO_REWARD, OWN_PAIRS, Params, TrainingSettings
from .ppo import PpoSettings
from .reward_kinds import reward_kind_of
from .section import Section


@dataclass(frozen=True)
class Rule:
    """Says when some settings have no effect, and why."""

    #: The dotted keys, separated by spaces.
    keys: str
    #: Returns true if the keys have no effect under the settings that it is given.
    applies: Callable[[Any], bool]
    reason: str


@dataclass(frozen=True)
class UnusedSetting:
    """A setting that differs from its default, and has no effect."""

    key: str
    value: Any
    default: Any
    reason: str

    def __str__(self) -> str:
        return f"{self.key} has no effect, because {self.reason}."


def _clip_is_replaced(ppo: PpoSettings) -> bool:
    has_lower_bound = ppo.resolved("clip_low") or not ppo.needs.clips_below
    return bool(has_lower_bound and ppo.resolved("clip_high") and not ppo.loss)


_LORA = Rule("lora.alpha lora.targets", lambda block: not block.lora.rank, "lora.rank is 0, which trains every weight")

#: The rules for formulas, by block. A rule is given that block's settings, and its keys are relative to the block.
FORMULAS = {
    "sft": [_LORA],
    "reward": [_LORA],
    "ppo": [
        _LORA,
        Rule("teacher", lambda ppo: not ppo.needs.teacher, "only the algorithm distill has a teacher"),
        Rule("gamma", lambda ppo: not (ppo.needs.discounts or ppo.advantage), "this algorithm does not discount"),
        Rule("lam", lambda ppo: not (ppo.needs.critic or ppo.advantage), "this algorithm has no critic"),
        Rule("value_clip", lambda ppo: not ppo.needs.critic, "this algorithm has no critic"),
        Rule("clip", _clip_is_replaced, "clip_low and clip_high, or this algorithm's own, take its place"),
        Rule("clip_low", lambda ppo: not (ppo.needs.clips_below or ppo.loss), "this algorithm only caps the ratio"),
        Rule("kl_coef", lambda ppo: ppo.kl_penalty is False and ppo.kl_coef != 0, "kl_penalty is false"),
        Rule("kl_horizon", lambda ppo: not ppo.kl_target, "kl_target is not set"),
        Rule("overlong_penalty", lambda ppo: not ppo.resolved("overlong_share"), "overlong_share is 0"),
        Rule(
            "normalise_reward reward_clip missing_eos_penalty overlong_share",
            lambda ppo: ppo.needs.teacher and not ppo.advantage,
            "this algorithm learns from its teacher, and not from the reward",
        ),
    ],
    "dpo": [
        _LORA,
        Rule("margin", lambda dpo: dpo.loss in PREFERENCE_LOSSES and dpo.loss != "simpo", "only simpo has a margin"),
        Rule("good_weight bad_weight", lambda dpo: not dpo.is_unpaired, "only kto weighs good and bad answers"),
    ],
    "rounds": [Rule("gate.min_people_win_rate", lambda rounds: not rounds.gate.people, "gate.people is not set")],
}


def _training_keys(block: str) -> str:
    """Return the keys of a block that matter only if its model is trained."""
    return " ".join(f"{block}.{name}" for name in TrainingSettings.model_fields)


def _updates_once(params: Params) -> bool:
    """Return whether each RL step makes one on-policy update with a built-in loss, so that the ratio is always 1."""
    return params.ppo.has_one_on_policy_update and not params.ppo.loss


def _has_no_reference(params: Params) -> bool:
    return params.dpo.loss in PREFERENCE_LOSSES and not PREFERENCE_LOSSES[params.dpo.loss].reference


def _reward_is_untrained(params: Params) -> bool:
    source = params.shared_reward
    if not source:
        return False
    is_model = source != NO_REWARD and reward_kind_of(source) == "model"
    return not (is_model and params.rounds.refresh_reward)


def _has_no_main_reward(params: Params) -> bool:
    return all((task.reward or params.shared_reward) == NO_REWARD for task in params.rl_tasks)


def _plays_no_episodes(params: Params) -> bool:
    return not any(task.has_episodes for task in params.rl_tasks)


#: The rules for features that can be switched off. A rule is given all of `params.yaml`.
PARTS = [
    Rule("model.name model.revision", lambda params: bool(params.sft.from_), "sft.from names the model"),
    Rule(_training_keys("sft"), lambda params: bool(params.sft.from_), "sft.from is used untrained"),
    Rule(_training_keys("reward"), _reward_is_untrained, "reward.from is used untrained"),
    Rule("scoring.weight", _has_no_main_reward, "reward.from is none"),
    Rule("ppo.critic_learning_rate", lambda params: not params.ppo.needs.critic, "this algorithm has no critic"),
    Rule(
        "ppo.clip ppo.clip_low ppo.clip_high ppo.value_clip",
        _updates_once,
        "with one epoch, one minibatch and no staleness, a step's only update has nothing to clip",
    ),
    Rule("ppo.report_kl", lambda params: params.ppo.first_kl_coef > 0, "the KL penalty measures the KL anyway"),
    Rule("ppo.max_turns ppo.max_turn_tokens", _plays_no_episodes, "neither ppo.environment nor ppo.agent is set"),
    Rule("ppo.ptx_batch_size", lambda params: not params.ppo.ptx_coef, "ppo.ptx_coef is 0"),
    Rule("ppo.validation_prompts", lambda params: not params.ppo.validate_every, "ppo.validate_every is not set"),
    Rule(
        "rollout.prompts rollout.samples_per_prompt",
        lambda params: params.dpo.pairs == OWN_PAIRS,
        "dpo.pairs names your own pairs",
    ),
    Rule("dpo.beta", lambda params: params.dpo.loss == "best_of_n", "best_of_n has no reference"),
    Rule("rounds.reference", _has_no_reference, "this dpo.loss has no reference"),
]


def _find_unused(settings: Section, rules: list[Rule]) -> list[UnusedSetting]:
    """Return the settings that a rule marks as having no effect, and that differ from their defaults."""
    defaults = type(settings)()
    unused = []
    for rule in rules:
        if not rule.applies(settings):
            continue
        for key in rule.keys.split():
            value = to_jsonable_python(attrgetter(key)(settings))
            default = to_jsonable_python(attrgetter(key)(defaults))
            if value != default:
                unused.append(UnusedSetting(key, value, default, rule.reason))
    return unused


def unused_in_formulas(block: str, settings: Section) -> list[UnusedSetting]:
    """Return one block's changed settings whose formula is not in use. Their keys are relative to the block."""
    return _find_unused(settings, FORMULAS.get(block, []))


def unused_in_parts(params: Params) -> list[UnusedSetting]:
    """Return the changed settings whose feature is switched off."""
    return _find_unused(params, PARTS)


def unused_formula_settings(params: Params) -> dict[str, UnusedSetting]:
    """Return all blocks' changed settings whose formula is not in use, by dotted key."""
    unused_by_key = {}
    for block in FORMULAS:
        for unused in unused_in_formulas(block, getattr(params, block)):
            unused_by_key[f"{block}.{unused.key}"] = unused
    return unused_by_key
