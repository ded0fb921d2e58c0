"""Counts, agreement and bias of the judgements that stand."""

import math
from collections import Counter, defaultdict
from typing import Any

from .index import Index

_COUNTS = {
    "pairs": "sum(kind = 'pair' AND choice != 'skip')",
    "ratings": "sum(kind = 'rating')",
    "ties": "sum(choice = 'tie')",
    "both_bad": "sum(choice = 'both_bad')",
    "skipped": "sum(choice = 'skip')",
}
#: Each is a share of the judgements for which it is known.
_SHARES = {
    "first_preferred": "first_won",
    "longer_preferred": "longer_won",
    "reward_agreement": "CASE purpose WHEN 'random' THEN reward_agrees END",
    "reward_agreement_when_unsure": "CASE purpose WHEN 'unsure' THEN reward_agrees END",
}
#: Compares each two people who took a side on the same thing.
_AGREEMENT = """
WITH shared AS MATERIALIZED (
    SELECT labeller, subject, verdict FROM live WHERE verdict NOT NULL
    AND subject IN (SELECT subject FROM judgements GROUP BY subject HAVING count(*) > 1)
)
SELECT a.labeller, sum(a.verdict = b.verdict), count(*)
FROM shared a JOIN shared b ON a.subject = b.subject AND a.labeller != b.labeller GROUP BY a.labeller
"""


def share(hits: float, of: int) -> dict[str, Any]:
    """A share with its 95% Wilson interval."""
    if not of:
        return {"share": None, "of": 0, "interval": None}
    z, found = 1.96, hits / of
    centre = (hits + z**2 / 2) / (of + z**2)
    spread = z * math.sqrt(of * found * (1 - found) + z**2 / 4) / (of + z**2)
    return {"share": found, "of": of, "interval": [max(0.0, centre - spread), min(1.0, centre + spread)]}


def _figures(sums: Counter[str]) -> dict[str, Any]:
    shares = {name: share(sums[name], sums[f"{name}_of"]) for name in ("agreement", *_SHARES)}
    return {name: sums[name] for name in _COUNTS} | shares


def status(index: Index) -> dict[str, Any]:
    columns = [f"{sql} AS {name}" for name, sql in _COUNTS.items()]
    columns += [f"total({sql}) AS {name}, count({sql}) AS {name}_of" for name, sql in _SHARES.items()]
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    # The + keeps SQLite from going by the index, which is slower than reading the table in its order.
    for row in index.rows(f"SELECT labeller, {', '.join(columns)} FROM live GROUP BY +labeller"):
        values = dict(row)
        labeller = values.pop("labeller")
        sums[labeller] = Counter(values)
    for labeller, agreeing, compared in index.rows(_AGREEMENT):
        sums[labeller].update(agreement=agreeing, agreement_of=compared)
    everyone: Counter[str] = sum(sums.values(), Counter())
    for name in ("agreement", "agreement_of"):  # each comparison was counted for both people
        everyone[name] //= 2
    labellers = {name: _figures(own) for name, own in sorted(sums.items())}
    return {**_figures(everyone), "labellers": labellers, "retracted": sorted(index.retracted())}


def reward_agreement(index: Index, model: str) -> dict[str, Any]:
    """How often the reward agreed with people on random pairs of this model's answers."""
    query = "SELECT total(reward_agrees), count(reward_agrees) FROM live WHERE purpose = 'random' AND model = ?"
    return share(*index.rows(query, model)[0])
