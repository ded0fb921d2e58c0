"""Direct preference optimisation and its relatives, on sampled pairs, on the user's own, or on ratings."""

import functools

import numpy as np

from ..algorithms.objectives import Preference
from ..algorithms.selection import preference_loss
from ..config.params import OWN_PAIRS
from ..datasets.prepared import PreparedSplit, Record, Rows
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import RATINGS
from ..training.export import publish_policy
from ..training.feedback_dataset import learnt_from
from ..training.kto import single_answers, unpaired_task
from ..training.supervised_loop import fit, summary
from ..trajectories import Group
from ..workers.remote import RemoteModel
from ..workers.specs import LossTask, TrainingExample


def summed_log_probs(model: RemoteModel, groups: list[Group], without_adapters: bool = False) -> np.ndarray:
    """Each answer's log-prob, as [groups, answers]."""
    outputs = model.infer(groups, without_adapters=without_adapters).result()
    return np.array([[answer.tokens.sum() for answer in answers] for answers in outputs])


def run(context: Context) -> None:
    params, settings, parent = context.params, context.params.dpo, context.root / context.round.parent
    renderer = Renderer(load_tokenizer(parent))
    loss, needs = preference_loss(context.root, settings)
    pairs = PreparedSplit(context.root / settings.pairs, "train")
    data: Rows = single_answers(context, pairs, renderer) if needs.unpaired else pairs
    remotes = context.start()
    policy = remotes["policy"]

    def by_reference(groups: list[Group]) -> np.ndarray:
        context.report.emit("activity", name="scoring")
        log_probs = summed_log_probs(remotes.get("reference", policy), groups, "reference" not in remotes)
        context.report.emit("activity", name="learning")
        return log_probs

    def of_pairs(records: list[Record]) -> LossTask:
        chosen = [record.group.only(0) for record in records]
        groups = chosen if needs.chosen_only else [record.group for record in records]
        given = [{"reference": row} for row in by_reference(groups)] if needs.reference else [{} for _ in groups]
        chosen_tokens = sum(group.trained_tokens for group in chosen)
        return LossTask(
            Preference(loss, needs, settings, len(groups), chosen_tokens), list(map(TrainingExample, groups, given))
        )

    def of_single_answers(records: list[Record]) -> LossTask:
        sampled = 0 if settings.pairs == OWN_PAIRS else params.data.prompt_limit + params.rollout.max_new_tokens
        by_policy = functools.partial(summed_log_probs, policy)
        return unpaired_task(loss, settings, records, by_policy, by_reference, max(sampled, params.data.max_length))

    history = fit(context, policy, settings, data, of_single_answers if needs.unpaired else of_pairs)
    publish_policy(context, policy, "models/dpo", parent, renderer, **learnt_from(context, RATINGS))
    counts = {"pairs": 0 if settings.only_ratings else len(pairs), **({"answers": len(data)} if needs.unpaired else {})}
    context.write_results({**summary(history), **counts}, history)
