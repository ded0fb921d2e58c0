"""Warns of reward hacking: signs that a round's rise in reward is not a real improvement.

The warnings are kept in the round's outcome. They never reject a candidate.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .gate import Check

#: With fewer judgements, the agreement between people and the reward says too little.
ENOUGH_JUDGEMENTS = 20
REMEDY = "The reward may have a blind spot. A reward model learns to see it from judgements: run `rlhf label`."


def reward_hacking_warnings(
    checks: Sequence[Check], metrics: Mapping[str, Any], agreement: Mapping[str, Any]
) -> Iterator[str]:
    """Yield a warning for each measure that disagrees with a rising reward.

    `agreement` says how often people and the reward agreed on pairs of the champion's answers.
    """
    reward_gain = checks[0].value
    if reward_gain <= 0:
        return
    rise = f"The reward rose by {reward_gain:.3g}, but"

    candidate_score = metrics["judge"]
    champion_score = metrics.get("champion", metrics["baseline"])["judge"]
    if candidate_score is not None and champion_score is not None and candidate_score < champion_score:
        yield f"{rise} the judge's mean fell from {champion_score:.3g} to {candidate_score:.3g}. {REMEDY}"

    for check in checks:
        if check.name == "people" and check.value < 0.5:
            yield f"{rise} people prefer the candidate in only {check.value:.0%} of the pairs. {REMEDY}"

    if agreement["of"] >= ENOUGH_JUDGEMENTS and agreement["share"] <= 0.5:
        pairs = f"{agreement['share']:.0%} of {agreement['of']} random pairs of the champion's answers"
        yield f"{rise} the reward of the time agreed with people on only {pairs}. {REMEDY}"
