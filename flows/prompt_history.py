"""Follows prompts through an RL run: what one prompt's answers got in each step, and which were never solved."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from rlhf_core.config.files import load_settings
from rlhf_core.datasets.prepared import PreparedRow, PreparedSplit
from rlhf_core.errors import InputError
from rlhf_core.rl.reward_inputs import prompt_text
from rlhf_core.rounds.prompts import PREPARED_PROMPTS, prompt_id_of, validation_prompts
from rlhf_core.storage.samples import TRAINING, VALIDATION, Answer, Outcome, by_reward

from .sample_types import NeverSolved, PromptHistory, PromptSummary, PromptVisit
from .samples import choose_prompt, require_task, rl_log


class RunOutcomes:
    """Reads the outcomes that the workspace's RL run stored, and looks their prompts up in the prepared data."""

    def __init__(self, root: Path, task: str | None, validation: bool) -> None:
        self.root = root
        self.params = load_settings(self.root).params
        self.task = task
        self.kind = VALIDATION if validation else TRAINING
        self.log, self.notice = rl_log(self.root, self.kind)

        self.steps = self.log.outcome_steps(self.kind)
        if not self.steps:
            raise InputError("This run stored no ids of its prompts, since an earlier release made it.")
        if self.steps[0] > self.log.steps(self.kind)[0] and not self.notice:
            self.notice = f"The steps before {self.steps[0]} are left out, since they stored no ids of their prompts."

        self.training_rows: PreparedSplit | None = None
        self.validation_rows: list[PreparedRow] = []
        if (self.root / PREPARED_PROMPTS).exists():
            self.training_rows = PreparedSplit(self.root / PREPARED_PROMPTS, "train")
            self.validation_rows = validation_prompts(self.root, self.params.ppo)

    def __iter__(self) -> Iterator[tuple[int, Outcome]]:
        """Yield each outcome of the chosen task, with its step."""
        tasks = set()
        for step in self.steps:
            for outcome in self.log.read_outcomes(self.kind, step):
                tasks.add(outcome.task)
                if self.task in (None, outcome.task):
                    yield step, outcome
        require_task(self.task, tasks)

    def first_copy(self, row: int) -> int:
        """Return the first index of a row that the training data repeats, or else `row`."""
        if row < len(self._first_copies):
            return int(self._first_copies[row])
        return row

    @cached_property
    def _first_copies(self) -> np.ndarray:
        if self.kind == TRAINING and self.training_rows:
            return self.training_rows.first_copies()
        return np.zeros(0, dtype=int)

    def record(self, prompt_id: str, row: int) -> PreparedRow | None:
        """Return a prompt's prepared row, unless the data has changed so that another prompt is in its place."""
        if self.kind == VALIDATION:
            found = self.validation_rows[row : row + 1]
        elif self.training_rows and row < len(self.training_rows):
            found = self.training_rows.take([row])
        else:
            return None
        if found and prompt_id_of(found[0]) == prompt_id:
            return found[0]
        return None

    def text(self, prompt_id: str, row: int) -> str:
        """Return what a prompt asks, or nothing if its row is gone."""
        record = self.record(prompt_id, row)
        if record is None:
            return ""
        return prompt_text(record)


def unsolved_prompts(run: RunOutcomes, pass_score: float | None) -> NeverSolved:
    """List the prompts for which no answer has reached `pass_score`, by default `evaluate.pass_score`."""
    if pass_score is None:
        pass_score = run.params.evaluate.pass_score

    # Prompts go by their id and row, since rows with one text may have different fields.
    solved: set[tuple[str, int]] = set()
    unsolved: dict[tuple[str, int], PromptSummary] = {}
    for step, outcome in run:
        prompt = (outcome.id, run.first_copy(outcome.row))
        if outcome.best is None or prompt in solved:
            continue
        if outcome.best >= pass_score:
            solved.add(prompt)
            unsolved.pop(prompt, None)
            continue
        summary = unsolved.setdefault(prompt, PromptSummary(outcome.id, outcome.task))
        summary.steps.append(step)
        summary.scored += outcome.scored
        if summary.best is None or outcome.best > summary.best:
            summary.best = outcome.best

    for (_, row), summary in unsolved.items():
        record = run.record(summary.id, row)
        if record:
            summary.prompt = prompt_text(record)
            summary.fields = record.fields
    most_tried_first = sorted(unsolved.values(), key=lambda summary: -summary.scored)
    return NeverSolved(pass_score, len(solved) + len(unsolved), most_tried_first, run.notice)


def history_of(run: RunOutcomes, prompt: str) -> PromptHistory:
    """Return each step's rewards and answers for one prompt, which is named by its id or a piece of its text."""
    rows = {outcome.id: outcome.row for _, outcome in run}
    prompt_id = prompt
    if prompt not in rows:
        prompt_id = choose_prompt(prompt, ((each_id, run.text(each_id, row)) for each_id, row in rows.items()))

    outcomes_by_step: dict[int, list[Outcome]] = {}
    for step, outcome in run:
        if outcome.id == prompt_id:
            outcomes_by_step.setdefault(step, []).append(outcome)

    text = run.text(prompt_id, rows[prompt_id]) or None
    steps_with_answers = set(run.log.steps(run.kind))
    visits = []
    for step, outcomes in outcomes_by_step.items():
        answers = []
        if step in steps_with_answers:
            answers = [answer for answer in run.log.read(run.kind, step).answers if answer.get("id") == prompt_id]
        if run.task is not None:
            answers = [answer for answer in answers if answer["task"] == run.task]
        if answers and text is None:
            text = answers[0]["prompt"]
        visits.append(_visit(step, outcomes, by_reward(answers)))
    return PromptHistory(prompt_id, text, visits, run.notice)


def _visit(step: int, outcomes: list[Outcome], answers: list[Answer]) -> PromptVisit:
    """Join the outcomes of one step. There are several if it drew the prompt more than once."""
    scored = sum(outcome.scored for outcome in outcomes)
    if not scored:
        return PromptVisit(step, 0, None, None, answers)
    mean = sum(outcome.mean * outcome.scored for outcome in outcomes if outcome.mean is not None) / scored
    best = max(outcome.best for outcome in outcomes if outcome.best is not None)
    return PromptVisit(step, scored, mean, best, answers)
