"""The data and the steps of KTO: single answers, from people's ratings and from the halves of pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..algorithms.objectives import Unpaired
from ..config.params import DpoSettings
from ..datasets.prepared import Joined, Record, Rows
from ..datasets.render.renderer import Renderer
from ..errors import InputError
from ..runtime.functions import NamedFunction
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import RATINGS
from ..trajectories import Group
from ..workers.specs import LossTask, TrainingExample
from .feedback_dataset import IS_GOOD, judged_rows

#: Gives each group's summed log-probs.
Reads = Callable[[list[Group]], np.ndarray]
#: The paper advises that the weighted counts of good and bad answers are within 4/3 of each other.
MOST_IMBALANCE = 1.5


class Halves:
    """Pairs as single answers: the chosen one is good, and the rejected one bad."""

    def __init__(self, pairs: Rows) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return 2 * len(self.pairs)

    def take(self, indices: Sequence[int]) -> list[Record]:
        pairs = zip(self.pairs.take([index // 2 for index in indices]), indices, strict=True)
        return [replace(pair, group=pair.group.only(at % 2), fields={IS_GOOD: at % 2 == 0}) for pair, at in pairs]


def single_answers(context: Context, pairs: Rows, renderer: Renderer) -> Rows:
    settings = context.params.dpo
    ratings = judged_rows(context, RATINGS, renderer)
    data = Joined([ratings.train] if settings.only_ratings else [Halves(pairs), ratings.train])
    if not len(data):
        raise InputError("KTO has nothing to learn from. `rlhf feedback add FILE` takes in ratings.")
    halves = (len(data) - len(ratings.train)) // 2
    good, bad = halves + ratings.good, halves + len(ratings.train) - ratings.good
    context.report.note(f"{good:,} good and {bad:,} bad answers, of which {len(ratings.train):,} are ratings.")
    if count := len(ratings.held_out):
        context.report.note(f"{count:,} ratings are of held-out prompts, and are not trained on.")
    weighted = sorted((good * settings.good_weight, bad * settings.bad_weight))
    if weighted[1] > MOST_IMBALANCE * weighted[0]:
        context.report.warn("One side outweighs the other. dpo.good_weight and dpo.bad_weight can even them out.")
    return data


def mismatched(groups: list[Group], limit: int) -> list[Group]:
    """Give each prompt the answer of the one before it, cut to fit. KTO estimates its KL on those."""
    others = []
    for group, other in zip(groups, [groups[-1], *groups], strict=False):
        room = max(1, limit - len(group.prompt))
        others.append(Group(group.prompt, [other.answers[0][:room]], other.trained and [other.trained[0][:room]]))
    return [group for group in others if group.trained_tokens]


def unpaired_task(
    loss: NamedFunction, settings: DpoSettings, records: list[Record], policy: Reads, reference: Reads, limit: int
) -> LossTask:
    groups = [record.group for record in records]
    others = mismatched(groups, limit)
    own, of_others = np.split(reference(groups + others), [len(groups)])
    kl = max(0.0, float((policy(others) - of_others).mean())) if others else 0.0
    examples = [
        TrainingExample(
            record.group, {"reference": log_prob, "is_good": np.array([record.fields[IS_GOOD]], np.float32)}
        )
        for record, log_prob in zip(records, own, strict=True)
    ]
    return LossTask(Unpaired(loss, settings, len(records), kl), examples)
