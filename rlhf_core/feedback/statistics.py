"""Statistics of the live judgements: counts, agreement between labellers and with the reward, and biases."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .index import Index

#: The names of totals in `Index.totals_by`.
_COUNTS = ("pairs", "ratings", "ties", "both_bad", "skipped")
_SHARES = ("agreement", "first_preferred", "longer_preferred", "reward_agreement", "reward_agreement_when_unsure")
#: The quantile of the normal distribution for a 95% interval.
_Z = 1.96


def share(hits: float, of: int) -> dict[str, Any]:
    """Return the share `hits / of` with its 95% Wilson interval, under the keys `share`, `of` and `interval`."""
    if not of:
        return {"share": None, "of": 0, "interval": None}

    rate = hits / of
    centre = (hits + _Z**2 / 2) / (of + _Z**2)
    spread = _Z * math.sqrt(of * rate * (1 - rate) + _Z**2 / 4) / (of + _Z**2)
    interval = [max(0.0, centre - spread), min(1.0, centre + spread)]
    return {"share": rate, "of": of, "interval": interval}


def _counts_and_shares(totals: Counter[str]) -> dict[str, Any]:
    figures: dict[str, Any] = {name: totals[name] for name in _COUNTS}
    for name in _SHARES:
        figures[name] = share(totals[name], totals[f"{name}_of"])
    return figures


def _figures_of_several_labellers(totals: Counter[str]) -> dict[str, Any]:
    # Each comparison of two labellers was counted for both of them.
    totals["agreement"] //= 2
    totals["agreement_of"] //= 2
    return _counts_and_shares(totals)


def status(index: Index) -> dict[str, Any]:
    """Return the counts and shares of `rlhf feedback status`: over all, under `labellers`, and under any `tasks`."""
    totals_by_labeller = index.totals_by("labeller")
    figures = _figures_of_several_labellers(sum(totals_by_labeller.values(), Counter()))
    figures["labellers"] = {name: _counts_and_shares(totals) for name, totals in sorted(totals_by_labeller.items())}
    figures["retracted"] = sorted(index.retracted())

    # Thumbs are ratings, but those who gave them are no labellers.
    thumbs = index.count_thumbs()
    if any(thumbs.values()):
        figures["thumbs"] = thumbs
        figures["ratings"] += sum(thumbs.values())

    totals_by_task = sorted(index.totals_by("task").items())
    if totals_by_task:
        figures["tasks"] = {name: _figures_of_several_labellers(totals) for name, totals in totals_by_task}
    return figures


def reward_agreement(index: Index, model: str) -> dict[str, Any]:
    """Return the share of random pairs of this model's answers on which the reward agreed with the labellers."""
    agreeing, compared = index.count_reward_agreement(model)
    return share(agreeing, compared)


def held_out_accuracy(reward_metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the share of held-out judgements that a reward model gets right, from its stage's metrics."""
    pairs = reward_metrics.get("judged_held_out_pairs", 0)
    accuracy = reward_metrics.get("judged_accuracy", 0)
    return share(accuracy * pairs, pairs)
