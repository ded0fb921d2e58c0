"""Gathers what the report says about the labellers and their judgements."""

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
from rlhf_core.workspace.inputs.judgement_snapshots import count_new_pairs, models_that_learnt_from


@dataclass(frozen=True)
class FeedbackSummary:
    """The figures in the report's section on people and the reward model."""

    #: The counts and shares of `statistics.status`.
    status: dict[str, Any]
    #: The share of held-out judgements that the present reward model gets right.
    held_out_accuracy: dict[str, Any]
    #: For each retracted labeller, the models and rounds that have learnt from their judgements.
    retracted: dict[str, list[str]]


def summarise_feedback(root: Path, reward_metrics: Mapping[str, Any]) -> FeedbackSummary:
    """Summarise a workspace's judgements, given the metrics of its stage `reward`."""
    with open_index(root) as index:
        status = statistics.status(index)
    retracted = {labeller: models_that_learnt_from(root, labeller) for labeller in status["retracted"]}
    return FeedbackSummary(status, statistics.held_out_accuracy(reward_metrics), retracted)


def count_pairs_not_learnt(root: Path, params: Params) -> int:
    """Count the judged pairs that the reward model could learn from but has not, whether or not it will get them."""
    snapshot = read_snapshot(root, JUDGED_PAIRS)
    with open_index(root) as index:
        in_snapshot = Counter(index.count_by_labeller(snapshot, only_live=True))
    learnt = Counter(read_record(root / REWARD_MODEL).get("judgements", {}))

    waiting_in_snapshot = (in_snapshot - learnt).total()
    return waiting_in_snapshot + count_new_pairs(root, params)
