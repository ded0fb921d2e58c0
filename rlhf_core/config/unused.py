"""Settings that have no effect under the other settings. Changing one is refused, so that it cannot seem to work.

A setting of a formula that is not in use has to keep its default. A setting of a part that is switched off may keep the
value that it has, so that switching the part on again takes one change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from pydantic_core import to_jsonable_python

from .algorithms import PREFERENCE_LOSSES
from .params import NO_REWARD, OWN_PAIRS, Params, TrainingSettings
from .ppo import PpoSettings
from .reward_kinds import kind_of
from .section import Section


@dataclass(frozen=True)
class Rule:
    #: The keys, separated by spaces.
    keys: str
    #: Whether they have no effect.
    applies: Callable[[Any], bool]
    reason: str


@dataclass(frozen=True)
class Unused:
    """A setting that differs from its default, and has no effect."""

    key: str
    value: Any
    default: Any
    reason: str

    def __str__(self) -> str:
        return f"{self.key} has no effect, because {self.reason}."


def _clip_is_replaced(ppo: PpoSettings) -> bool:
    has_lower_bound = ppo.part("clip_low") or not ppo.needs.clips_below
    return bool(has_lower_bound and ppo.part("clip_high") and not ppo.loss)


_LORA = Rule("lora.alpha lora.targets", lambda block: not block.lora.rank, "lora.rank is 0, which trains every weight")

#: By block: the settings of formulas. A rule is given that block, and its keys are relative to it.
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
        Rule("overlong_penalty", lambda ppo: not ppo.part("overlong_share"), "overlong_share is 0"),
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
    return " ".join(f"{block}.{name}" for name in TrainingSettings.model_fields)


def _updates_once(params: Params) -> bool:
    ppo = params.ppo
    return ppo.epochs == ppo.minibatches == 1 and not (ppo.max_staleness or ppo.loss)


def _has_no_reference(params: Params) -> bool:
    return params.dpo.loss in PREFERENCE_LOSSES and not PREFERENCE_LOSSES[params.dpo.loss].reference


def _reward_is_untrained(params: Params) -> bool:
    given = params.reward.from_
    if not given:
        return False
    return given == NO_REWARD or kind_of(given) != "model" or not params.rounds.refresh_reward


#: The settings of parts that can be switched off. A rule is given all the settings.
PARTS = [
    Rule("model.name model.revision", lambda params: bool(params.sft.from_), "sft.from names the model"),
    Rule(_training_keys("sft"), lambda params: bool(params.sft.from_), "sft.from is used untrained"),
    Rule(_training_keys("reward"), _reward_is_untrained, "reward.from is used untrained"),
    Rule("scoring.weight", lambda params: params.reward.from_ == NO_REWARD, "reward.from is none"),
    Rule("ppo.critic_learning_rate", lambda params: not params.ppo.needs.critic, "this algorithm has no critic"),
    Rule(
        "ppo.clip ppo.clip_low ppo.clip_high ppo.value_clip",
        _updates_once,
        "with one epoch, one minibatch and no staleness, a step's only update has nothing to clip",
    ),
    Rule("ppo.report_kl", lambda params: params.ppo.first_kl_coef > 0, "the KL penalty measures the KL anyway"),
    Rule("ppo.max_turns", lambda params: not params.ppo.environment, "ppo.environment is not set"),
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


def _unused(settings: Section, rules: list[Rule]) -> Iterator[Unused]:
    defaults = type(settings)()
    for rule in rules:
        if not rule.applies(settings):
            continue
        for key in rule.keys.split():
            value = to_jsonable_python(attrgetter(key)(settings))
            default = to_jsonable_python(attrgetter(key)(defaults))
            if value != default:
                yield Unused(key, value, default, rule.reason)


def unused_in_formulas(block: str, settings: Section) -> list[Unused]:
    """The settings of one block that belong to a formula which is not in use. Their keys are relative to the block."""
    return list(_unused(settings, FORMULAS.get(block, [])))


def unused_in_parts(params: Params) -> list[Unused]:
    """The settings that belong to a part which is switched off."""
    return list(_unused(params, PARTS))


def unused_formula_settings(params: Params) -> dict[str, Unused]:
    """The settings of all blocks that belong to a formula which is not in use, by dotted key."""
    return {
        f"{block}.{unused.key}": unused
        for block in FORMULAS
        for unused in unused_in_formulas(block, getattr(params, block))
    }
