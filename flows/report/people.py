"""What the report says of people's judgements."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_core.config.params import Params
from rlhf_core.feedback import statistics
from rlhf_core.feedback.index import open_index
from rlhf_core.stage_inputs.model_locations import REWARD_MODEL
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from rlhf_core.storage.lineage import read_record
from rlhf_core.workspace.inputs.judgement_snapshots import judgements_not_taken_in, models_that_learnt_from


@dataclass(frozen=True)
class People:
    #: The counts and shares of `statistics.status`.
    status: dict[str, Any]
    #: The share of held-out judgements that the present reward model gets right.
    held_out_accuracy: dict[str, Any]
    #: For each retracted labeller, the models and rounds that have learnt from their judgements.
    retracted: dict[str, list[str]]


def read_people(root: Path, reward_metrics: Mapping[str, Any]) -> People:
    with open_index(root) as index:
        status = statistics.status(index)
    held_out = reward_metrics.get("judged_held_out_pairs", 0)
    accuracy = statistics.share(reward_metrics.get("judged_accuracy", 0) * held_out, held_out)
    return People(status, accuracy, {name: models_that_learnt_from(root, name) for name in status["retracted"]})


def pairs_not_learnt(root: Path, params: Params) -> int:
    """Count the judged pairs that the reward model could learn from and has not, whether it is to get them or not."""
    listed = set(read_snapshot(root, JUDGED_PAIRS))
    with open_index(root) as index:
        given = Counter(row["labeller"] for row in index.rows("SELECT id, labeller FROM live") if row["id"] in listed)
    learnt = Counter(read_record(root / REWARD_MODEL).get("judgements", {}))
    return (given - learnt).total() + judgements_not_taken_in(root, params)
