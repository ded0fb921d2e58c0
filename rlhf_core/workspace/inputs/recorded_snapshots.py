"""Keeps erased conversations out of the snapshots, and finds the models that have learnt from recorded ones."""

import json
from collections.abc import Iterable, Set
from dataclasses import replace
from pathlib import Path
from typing import get_args

from ...feedback.conversations import open_conversations
from ...feedback.thumbs import rated_reply
from ...rounds.history import read_outcomes, tag_of
from ...stage_inputs.recorded_prompts import Candidate, read_recorded_prompts, write_recorded_prompts
from ...storage.lineage import ANCESTORS_FILE, RECORD_FILE, batches_in, recorded_batches
from ..experiments.reading import Experiment, list_experiments, read_output


def thumbs_with_text(root: Path, thumbs: Iterable[str]) -> list[str]:
    """Return those of a snapshot's thumbs whose replies are in the store."""
    by_reply = {rated_reply(thumb).reply_id: thumb for thumb in thumbs}
    if not by_reply:
        return []
    with open_conversations(root) as conversations:
        return [by_reply[reply_id] for reply_id in conversations.kept(list(by_reply))]


def drop_erased_prompts(root: Path) -> bool:
    """Take erased conversations out of the present round's prompts, and return whether there were any."""
    for candidate in get_args(Candidate):
        prompts = read_recorded_prompts(root, candidate)
        if not prompts.reply_ids:
            continue
        with open_conversations(root) as conversations:
            kept = tuple(conversations.kept(prompts.reply_ids))
        if kept != prompts.reply_ids:
            write_recorded_prompts(root, candidate, replace(prompts, reply_ids=kept))
            return True
    return False


def _batches_of_experiment(root: Path, experiment: Experiment) -> set[str]:
    records = []
    for stage in ("sft", "ppo", "dpo"):
        record = read_output(root, experiment, stage, f"models/{stage}/{RECORD_FILE}")
        ancestors = read_output(root, experiment, stage, f"models/{stage}/{ANCESTORS_FILE}")
        records.append(json.loads(record or b"{}"))
        records += json.loads(ancestors or b"{}").get("records", {}).values()
    return batches_in(records)


def models_that_learnt_batches(root: Path, batches: Set[str]) -> list[str]:
    """List the models, rounds and experiments that any of these batches went into, directly or through an ancestor."""
    if not batches:
        return []
    models = [f"models/{path.name}" for path in sorted(root.glob("models/*")) if batches & recorded_batches(path)]
    rounds = [tag_of(outcome.number) for outcome in read_outcomes(root) if not batches.isdisjoint(outcome.recorded)]
    experiments = [each.name for each in list_experiments(root) if batches & _batches_of_experiment(root, each)]
    return models + rounds + experiments
