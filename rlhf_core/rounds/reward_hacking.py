"""Warnings that a round's rise in reward may not be real. They are kept in its record, and reject nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .gate import Check

#: With fewer judgements, the agreement between people and the reward says too little.
ENOUGH_JUDGEMENTS = 20
REMEDY = "The reward may have a blind spot. A reward model learns to see it from judgements: run `rlhf label`."


def doubts(checks: Sequence[Check], metrics: Mapping[str, Any], agreement: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each measure that disagrees with a rising reward. `agreement` is the champion's."""
    if (gain := checks[0].value) <= 0:
        return
    rise = f"The reward rose by {gain:.3g}, but"
    new, old = metrics["judge"], metrics.get("champion", metrics["baseline"])["judge"]
    if None not in (new, old) and new < old:
        yield f"{rise} the judge's mean fell from {old:.3g} to {new:.3g}. {REMEDY}"
    for check in checks:
        if check.name == "people" and check.value < 0.5:
            yield f"{rise} people prefer the candidate in only {check.value:.0%} of the pairs. {REMEDY}"
    if agreement["of"] >= ENOUGH_JUDGEMENTS and agreement["share"] <= 0.5:
        found = f"{agreement['share']:.0%} of {agreement['of']} random pairs of the champion's answers"
        yield f"{rise} the reward of the time agreed with people on only {found}. {REMEDY}"
