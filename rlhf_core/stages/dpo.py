"""The `dpo` stage: direct preference optimisation and its relatives, on sampled pairs, the user's pairs, or ratings."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..algorithms.objectives import PreferenceObjective
from ..algorithms.selection import preference_loss
from ..config.params import OWN_PAIRS
from ..config.tasks import longest_answer
from ..datasets.prepared import PreparedRow, PreparedSplit, RowSet
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import RATINGS
from ..training.export import publish_policy
from ..training.feedback_dataset import judgement_counts
from ..training.kto import single_answers, unpaired_task
from ..training.supervised_loop import summarise, train
from ..trajectories import Group
from ..workers.remote import RemoteModel
from ..workers.specs import LossTask, TrainingExample


def summed_log_probs(model: RemoteModel, groups: list[Group], without_adapters: bool = False) -> np.ndarray:
    """Return each answer's log-prob, as an array [groups, answers]."""
    outputs = model.infer(groups, without_adapters=without_adapters).result()
    return np.array([[answer.tokens.sum() for answer in answers] for answers in outputs])


class PreferenceTasks:
    """Turns a batch of rows into the task of one optimiser step."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.params.dpo
        self.loss, self.needs = preference_loss(context.root, self.settings)

    def make(self, models: Mapping[str, Any], records: list[PreparedRow]) -> LossTask:
        """Make a step's task. The reference model reads the batch first, if the loss needs it."""
        if self.needs.unpaired:
            return self._for_single_answers(models, records)
        return self._for_pairs(models, records)

    def _for_pairs(self, models: Mapping[str, Any], records: list[PreparedRow]) -> LossTask:
        groups = [record.group for record in records]
        chosen = [group.only(0) for group in groups]
        if self.needs.chosen_only:
            groups = chosen

        if self.needs.reference:
            with_log_probs = zip(groups, self._reference_log_probs(models, groups), strict=True)
            examples = [TrainingExample(group, {"reference": log_probs}) for group, log_probs in with_log_probs]
        else:
            examples = [TrainingExample(group) for group in groups]

        chosen_tokens = sum(group.trained_tokens for group in chosen)
        return LossTask(PreferenceObjective(self.loss, self.needs, self.settings, len(groups), chosen_tokens), examples)

    def _for_single_answers(self, models: Mapping[str, Any], records: list[PreparedRow]) -> LossTask:
        params = self.context.params
        longest_row = params.data.max_length
        if self.settings.pairs != OWN_PAIRS:
            longest_row = max(longest_row, params.data.prompt_limit + longest_answer(params.dpo_tasks))
        policy = functools.partial(summed_log_probs, models["policy"])
        reference = functools.partial(self._reference_log_probs, models)
        return unpaired_task(self.loss, self.settings, records, policy, reference, longest_row)

    def _reference_log_probs(self, models: Mapping[str, Any], groups: list[Group]) -> np.ndarray:
        self.context.report.emit("activity", name="scoring")
        if "reference" in models:
            log_probs = summed_log_probs(models["reference"], groups)
        else:  # with its adapters off, a LoRA policy is its own reference
            log_probs = summed_log_probs(models["policy"], groups, without_adapters=True)
        self.context.report.emit("activity", name="learning")
        return log_probs


def run(context: Context) -> None:
    """Train the round's parent model on preferences."""
    settings = context.params.dpo
    parent = context.root / context.round.parent
    renderer = Renderer(load_tokenizer(parent))
    tasks = PreferenceTasks(context)

    pairs = PreparedSplit(context.root / settings.pairs, "train")
    data: RowSet = pairs
    counts = {"pairs": 0 if settings.only_ratings else len(pairs)}
    if tasks.needs.unpaired:
        data = single_answers(context, pairs, renderer)
        counts["answers"] = len(data)

    models = context.start()
    history = train(context, models["policy"], settings, data, functools.partial(tasks.make, models))

    publish_policy(context, models["policy"], "models/dpo", parent, renderer, **judgement_counts(context, RATINGS))
    context.write_results({**summarise(history), **counts}, history)
