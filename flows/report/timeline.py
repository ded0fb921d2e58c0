"""The rounds and the choices between them, in the order in which the report lists them."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.config.files import PARAMS_FILE
from rlhf_core.config.params import GateSettings
from rlhf_core.config.yaml_files import PARSE_ERRORS
from rlhf_core.config.yaml_limits import limited_yaml
from rlhf_core.errors import RlhfError
from rlhf_core.rounds.gate import FAILURES_LIMIT, OWN_STAGE_LIMIT, Check, gain_limit, judge_limit, people_limit
from rlhf_core.rounds.history import Outcome, name_of, read_choices, tag_of
from rlhf_core.workspace.git import git

from ..comparisons import Comparison, Evaluations


@dataclass(frozen=True)
class PastRound:
    outcome: Outcome
    comparison: Comparison
    #: The outcome's checks, each with its limit.
    checks: list[Check]
    #: Whether another reward scored it than the round before.
    has_new_reward: bool
    #: The rollbacks and new lines that followed it, the last first.
    choices: list[str]


def _limits_at_tag(root: Path, number: int) -> dict[str, str]:
    """Read the limits of a round's gate from the settings at its tag. Without the tag they are not known."""
    try:
        settings = limited_yaml("rt").load(git(root, "show", f"{tag_of(number)}:./{PARAMS_FILE}"))
        gate = GateSettings.model_validate(settings.get("rounds", {}).get("gate", {}))
    except (RlhfError, *PARSE_ERRORS):
        return dict.fromkeys(("reward", "people", "judge"), "its limit is not on record")
    return {"reward": gain_limit(gate), "people": people_limit(gate), "judge": judge_limit(gate)}


def _checks(root: Path, outcome: Outcome) -> list[Check]:
    if all(check.limit for check in outcome.checks):
        return outcome.checks
    limits = {"failures": FAILURES_LIMIT, **_limits_at_tag(root, outcome.number)}
    return [check.limited_by(limits.get(check.name, OWN_STAGE_LIMIT)) for check in outcome.checks]


def timeline(evaluations: Evaluations) -> list[PastRound]:
    """List the rounds, the last first."""
    choices = read_choices(evaluations.root)
    rounds: list[PastRound] = []
    reward_before = None
    for number, comparison in evaluations.of_rounds.items():
        outcome = evaluations.outcomes[number]
        has_new_reward = bool(reward_before and comparison.reward_id and reward_before != comparison.reward_id)
        chosen = [
            "A new line began with the SFT model." if each.new_line else f"Rolled back to {name_of(each.champion)}."
            for each in reversed(choices)
            if each.after == number
        ]
        rounds.append(PastRound(outcome, comparison, _checks(evaluations.root, outcome), has_new_reward, chosen))
        reward_before = comparison.reward_id
    return rounds[::-1]
