"""Makes the splits of several tasks agree, so that no task trains on a prompt that another holds out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .selection import Hashes, KindSplits, is_in_lowest_share


def agree_on_splits(tasks: Sequence[KindSplits], share: float) -> list[KindSplits]:
    """Put each prompt on one side in every task that has it, given how each task alone would be split.

    A split that the user named decides for its prompts, and the hash decides for the rest. A task that is left with
    an empty side then moves one prompt over. No row is lost.
    """
    if len(tasks) == 1:
        return list(tasks)

    named = [task for task in tasks if task.named is not None]
    hashed = [task for task in tasks if task.named is None and task.by_prompt]
    # These are the prompts whose side is settled.
    must_hold_out = _union([np.setdiff1d(task.prompts[task.held_out], task.prompts[task.train]) for task in named])
    must_train = np.setdiff1d(_union([task.prompts[task.train] for task in named]), must_hold_out)

    others = np.setdiff1d(_union([task.prompts for task in hashed]), must_train)
    held_out = np.union1d(must_hold_out, others[is_in_lowest_share(others, share)])

    for task in hashed:
        prompts = np.unique(task.prompts)
        is_held_out = np.isin(prompts, held_out)
        if is_held_out.all():
            held_out = np.setdiff1d(held_out, np.setdiff1d(prompts, must_hold_out)[-1:])
        elif not is_held_out.any() and task.held_out.any():
            held_out = np.union1d(held_out, np.setdiff1d(prompts, must_train)[:1])
        # A later task must not take the last prompt of either side away from this one.
        must_hold_out = np.union1d(must_hold_out, np.intersect1d(prompts, held_out)[:1])
        must_train = np.union1d(must_train, np.setdiff1d(prompts, held_out)[-1:])

    return [_follow(task, held_out) for task in tasks]


def _union(parts: Sequence[Hashes]) -> Hashes:
    return np.unique(np.concatenate([np.zeros(0, dtype=np.uint64), *parts]))


def _follow(task: KindSplits, held_out_prompts: Hashes) -> KindSplits:
    """Split a task by the prompts that all tasks hold out. One that is split by row keeps its split."""
    if not task.by_prompt:
        return task
    held_out = np.isin(task.prompts, held_out_prompts)
    if task.named is not None:
        held_out |= task.held_out
    return replace(task, train=~held_out, held_out=held_out)
