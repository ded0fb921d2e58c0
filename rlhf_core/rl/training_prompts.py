"""The prompts that an RL run draws from: the prepared ones and, in a round, recorded ones."""

from collections.abc import Sequence

import numpy as np

from ..datasets.prepared import JoinedRowSets, PreparedRow
from ..datasets.render.renderer import Renderer
from ..rounds.prompts import prompts_in_round, training_rows
from ..stage_inputs.context import Context
from ..stage_inputs.recorded_prompts import read_recorded_prompts
from ..training.recorded_data import recorded_prompt_rows


class TrainingPrompts:
    """The rows of the training split, followed by any recorded prompts."""

    def __init__(self, context: Context, renderer: Renderer, seed: Sequence[int]) -> None:
        own = context.training_data("prompts")
        self._rows = JoinedRowSets([own])
        self._rows_by_task = own.rows_by_task()

        recorded = read_recorded_prompts(context.root, "ppo")
        draws = prompts_in_round(context.params, "ppo")[recorded.task]
        if not recorded.reply_ids or not draws:
            return
        recorded_rows, _ = recorded_prompt_rows(context, renderer, recorded)
        self._rows = JoinedRowSets([own, recorded_rows])

        # The task gets as many rows as the run draws, so each recorded prompt comes up however many others there are.
        shuffled = np.random.default_rng(seed).permutation(training_rows(self._rows_by_task, recorded.task))
        own_rows = np.resize(shuffled, max(0, draws - len(recorded_rows)))
        self._rows_by_task[recorded.task] = np.concatenate([own_rows, np.arange(len(own), len(self._rows))])

    def rows_by_task(self) -> dict[str, np.ndarray]:
        """Return the indices of the rows that each task draws from."""
        return self._rows_by_task

    def take(self, indices: Sequence[int]) -> list[PreparedRow]:
        """Return the rows at these indices, in that order."""
        return self._rows.take(indices)
