"""The data and the batches of KTO, which learns from single answers: people's ratings, and the halves of pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..algorithms.objectives import UnpairedObjective
from ..config.params import DpoSettings
from ..datasets.prepared import JoinedRowSets, PreparedRow, RowSet
from ..datasets.render.renderer import Renderer
from ..errors import InputError
from ..runtime.functions import NamedFunction
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import RATINGS
from ..trajectories import Branch, Group
from ..workers.specs import LossTask, TrainingExample
from .feedback_dataset import IS_GOOD, feedback_dataset
from .recorded_data import thumbs_dataset

#: Returns a model's summed log-prob of each answer, as an array [groups, answers].
LogProbs = Callable[[list[Group]], np.ndarray]
#: The paper advises that the weighted counts of good and bad answers are within 4/3 of each other.
MOST_IMBALANCE = 1.5


class Halves:
    """Presents pairs as single answers. The chosen answer is good, and the rejected one is bad."""

    def __init__(self, pairs: RowSet) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return 2 * len(self.pairs)

    def take(self, indices: Sequence[int]) -> list[PreparedRow]:
        """Read these rows. Rows 2n and 2n + 1 are the halves of pair n."""
        pairs = self.pairs.take([index // 2 for index in indices])
        halves = []
        for pair, index in zip(pairs, indices, strict=True):
            side = index % 2
            halves.append(replace(pair, group=pair.group.only(side), fields={IS_GOOD: side == 0}))
        return halves


def single_answers(context: Context, pairs: RowSet, renderer: Renderer) -> RowSet:
    """Join the halves of the pairs with ratings and thumbs, and warn if good and bad answers are out of balance."""
    settings = context.params.dpo
    ratings = feedback_dataset(context, RATINGS, renderer)
    thumbs = thumbs_dataset(context, renderer)
    rated = JoinedRowSets([ratings.train, thumbs.train])
    if settings.only_ratings:
        pair_count = 0
        data = rated
    else:
        pair_count = len(pairs)
        data = JoinedRowSets([Halves(pairs), rated])
    if not len(data):
        raise InputError("KTO has nothing to learn from. `rlhf feedback add FILE` takes in ratings.")

    good = pair_count + ratings.good + thumbs.good
    bad = len(data) - good
    context.report.note(f"{good:,} good and {bad:,} bad answers, of which {len(rated):,} are ratings.")
    if len(ratings.held_out):
        context.report.note(f"{len(ratings.held_out):,} ratings are of held-out prompts, and are not trained on.")

    lighter, heavier = sorted((good * settings.good_weight, bad * settings.bad_weight))
    if heavier > MOST_IMBALANCE * lighter:
        context.report.warn("One side outweighs the other. dpo.good_weight and dpo.bad_weight can even them out.")
    return data


def _moved_branches(group: Group, prompt_length: int, answer_length: int) -> list[Branch]:
    """Return the branches of a group's only answer, once it is cut to `answer_length` and follows another prompt."""
    shift = prompt_length - len(group.prompt)
    moved = []
    for start, parent in group.branches_of(0):
        if start - len(group.prompt) >= answer_length:
            break
        if parent >= len(group.prompt) - 1:
            moved.append(Branch(start + shift, parent + shift))
        else:  # it keeps as much of the new prompt as it did of its own
            moved.append(Branch(start + shift, min(parent, prompt_length - 1)))
    return moved


def mismatched(groups: list[Group], limit: int) -> list[Group]:
    """Give each prompt the answer of the prompt before it, cut to `limit` tokens in all. KTO's KL is measured there."""
    swapped = []
    for index, group in enumerate(groups):
        previous = groups[index - 1]
        room = max(1, limit - len(group.prompt))
        trained = None
        if previous.trained:
            trained = [previous.trained[0][:room]]
        branches: list[Sequence[Branch]] | None = None
        if previous.has_branches:
            branches = [_moved_branches(previous, len(group.prompt), room)]
        swapped.append(Group(group.prompt, [previous.answers[0][:room]], trained, branches))
    return [group for group in swapped if group.trained_tokens]


def unpaired_task(
    loss: NamedFunction,
    settings: DpoSettings,
    records: list[PreparedRow],
    policy: LogProbs,
    reference: LogProbs,
    limit: int,
) -> LossTask:
    """Make one step's task: estimate the KL on mismatched answers, and give each row its reference log-prob."""
    groups = [record.group for record in records]
    swapped = mismatched(groups, limit)
    reference_log_probs, reference_of_swapped = np.split(reference(groups + swapped), [len(groups)])

    kl = 0.0
    if swapped:
        kl = max(0.0, float((policy(swapped) - reference_of_swapped).mean()))

    examples = []
    for record, log_prob in zip(records, reference_log_probs, strict=True):
        is_good = np.array([record.fields[IS_GOOD]], np.float32)
        examples.append(TrainingExample(record.group, {"reference": log_prob, "is_good": is_good}))
    return LossTask(UnpairedObjective(loss, settings, len(records), kl), examples)
