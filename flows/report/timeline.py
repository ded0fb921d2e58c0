"""Lists the rounds for the report, with the rollbacks and new lines between them."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.config.files import PARAMS_FILE
from rlhf_core.config.params import GateSettings
from rlhf_core.config.yaml_files import PARSE_ERRORS
from rlhf_core.config.yaml_limits import limited_yaml
from rlhf_core.errors import RlhfError
from rlhf_core.rounds.gate import FAILURES_LIMIT, USER_STAGE_LIMIT, Check, gain_limit, judge_limit, people_limit
from rlhf_core.rounds.history import Choice, Outcome, name_of, read_choices, tag_of
from rlhf_core.workspace.git import git

from ..comparisons import Comparison, Evaluations


@dataclass(frozen=True)
class PastRound:
    """One round as the report shows it."""

    outcome: Outcome
    comparison: Comparison
    #: The outcome's checks, each with its limit.
    checks: list[Check]
    #: Whether it was scored by a different reward from the round before.
    has_new_reward: bool
    #: A sentence for each rollback or new line that followed it, the last first.
    choices: list[str]


def _limits_at_tag(root: Path, number: int) -> dict[str, str]:
    """Read the limits of a round's promotion gate from the settings at its tag. Without the tag they are not known."""
    try:
        text = git(root, "show", f"{tag_of(number)}:./{PARAMS_FILE}")
        settings = limited_yaml("rt").load(text)
        gate = GateSettings.model_validate(settings.get("rounds", {}).get("gate", {}))
    except (RlhfError, *PARSE_ERRORS):
        return dict.fromkeys(("reward", "people", "judge"), "its limit is not on record")
    return {"reward": gain_limit(gate), "people": people_limit(gate), "judge": judge_limit(gate)}


def _checks_with_limits(root: Path, outcome: Outcome) -> list[Check]:
    """Return a round's checks. Those that were stored without their limit get it from the round's settings."""
    if all(check.limit for check in outcome.checks):
        return outcome.checks
    limits = {"failures": FAILURES_LIMIT, **_limits_at_tag(root, outcome.number)}
    return [check.limited_by(limits.get(check.name, USER_STAGE_LIMIT)) for check in outcome.checks]


def _describe_choice(choice: Choice) -> str:
    if choice.new_line:
        return "A new line began with the SFT model."
    return f"Rolled back to {name_of(choice.champion)}."


def list_rounds(evaluations: Evaluations) -> list[PastRound]:
    """List the rounds, the last first."""
    choices = read_choices(evaluations.root)
    rounds = []
    previous_reward = None
    for number, comparison in evaluations.of_rounds.items():
        outcome = evaluations.outcomes[number]
        checks = _checks_with_limits(evaluations.root, outcome)
        reward = comparison.reward_id
        has_new_reward = bool(previous_reward and reward and reward != previous_reward)
        later_choices = [_describe_choice(choice) for choice in reversed(choices) if choice.after == number]

        rounds.append(PastRound(outcome, comparison, checks, has_new_reward, later_choices))
        previous_reward = reward
    return rounds[::-1]
