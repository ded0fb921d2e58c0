"""The gate's human review: people compare the candidate's answers with the champion's on the labelling page."""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.params import GateSettings
from ..datasets.prepared import PreparedRow
from ..feedback.events import Turns, key_of
from ..feedback.index import open_index
from ..feedback.questions import (
    ENDED_VERDICTS,
    VERDICT,
    Question,
    QuestionBatch,
    read_batch,
    split_shared,
    unjudged,
    write_batch,
)
from ..feedback.statistics import share
from .evaluations import Rows, answer_of, prompt_rows
from .gate import Check
from .history import read_standing, tag_of

#: This many pairs are offered for each one that is needed, since people skip some.
SPARE = 2


class WaitingForReview(Exception):
    """The round cannot end until people have compared more pairs."""


def _awaited_batch(root: Path) -> QuestionBatch | None:
    """Return the pairs that the present round waits for, if it waits."""
    batch = read_batch(root / VERDICT)
    if batch is None or batch.round != read_standing(root).next_number:
        return None
    return batch


def is_waiting(root: Path) -> bool:
    """Return whether the present round has asked people for their verdict, and has not ended yet."""
    return _awaited_batch(root) is not None


def stop_waiting(root: Path) -> None:
    """Take the gate's pairs off the labelling page."""
    if (root / VERDICT).exists():
        (root / ENDED_VERDICTS).mkdir(exist_ok=True)
        (root / VERDICT).replace(root / ENDED_VERDICTS / f"{uuid.uuid4().hex[:12]}.json")


def _ended_well(answer: Mapping[str, Any]) -> bool:
    return answer["finished"] and not answer.get("problem")


def _split_episodes(
    record: PreparedRow, candidate: Mapping[str, Any], champion: Mapping[str, Any]
) -> tuple[Turns, tuple[Turns, Turns]]:
    """Split two episodes into the prompt that people are shown, and the turns of each.

    An agent's last conversations may open differently, as with its own summaries. Their turns then follow the row's
    prompt.
    """
    prompt, (one, other) = split_shared(candidate["messages"], champion["messages"])
    has_changed_context = candidate.get("other_conversations") or champion.get("other_conversations")
    if not has_changed_context or one[0]["role"] == other[0]["role"] == "assistant":
        return prompt, (one, other)
    return record.prompt, (_from_first_turn(one), _from_first_turn(other))


def _from_first_turn(messages: Turns) -> Turns:
    return list(itertools.dropwhile(lambda message: message["role"] != "assistant", messages))


def _question(record: PreparedRow, candidate: Mapping[str, Any], champion: Mapping[str, Any], model: str) -> Question:
    """Make the pair of the two models' answers or episodes for one prompt. The candidate's comes first."""
    prompt = record.prompt
    answers = (candidate["text"], champion["text"])
    if "messages" in candidate:
        prompt, answers = _split_episodes(record, candidate, champion)

    rewards = None
    if candidate["reward"] is not None and champion["reward"] is not None:
        rewards = (candidate["reward"], champion["reward"])

    return Question(
        prompt=prompt,
        tools=candidate.get("tools", record.tools),
        answers=answers,
        finished=(_ended_well(candidate), _ended_well(champion)),
        rewards=rewards,
        task=record.task or None,
        purpose="gate",
        model=model,
        row_prompt=None if prompt == record.prompt else record.prompt,
    )


def _questions(rows: Rows, prompts: Sequence[PreparedRow], model: str) -> list[Question]:
    """Make a pair for each prompt on which the first answers of the two models differ."""
    rows_per_prompt = len(rows) // len(prompts)
    first_rows = rows[::rows_per_prompt]

    by_subject = {}
    for record, row in zip(prompts, first_rows, strict=True):
        candidate = row["policy"]
        champion = answer_of(row, "champion")
        if candidate.get("turns") == 0 or champion.get("turns") == 0:  # the episode failed before its first turn
            continue
        question = _question(record, candidate, champion, model)
        distinct_answers = {key_of(answer) for answer in question.turns()}
        if len(distinct_answers) == 2:
            by_subject[question.subject] = question
    return _taking_turns(list(by_subject.values()))


def _taking_turns(questions: Sequence[Question]) -> list[Question]:
    """Order the pairs so that the tasks take turns. People judge only the first few, which must cover every task."""
    by_task = defaultdict(list)
    for question in questions:
        by_task[question.task].append(question)
    turns = itertools.zip_longest(*by_task.values())
    return [question for turn in turns for question in turn if question]


def _win_shares(root: Path, questions: Sequence[Question]) -> dict[str, float]:
    """Return the share of labellers who prefer the candidate, by the subject of each pair that has been judged."""
    candidate_keys = {question.subject: key_of(question.turns()[0]) for question in questions}

    votes = defaultdict(list)
    with open_index(root) as index:
        for judgement in index.live_rows_on(candidate_keys):
            if judgement["choice"] == "skip":
                continue
            subject = judgement["subject"]
            if judgement["verdict"] is None:  # a tie
                votes[subject].append(0.5)
            elif judgement["verdict"] == candidate_keys[subject]:
                votes[subject].append(1.0)
            else:
                votes[subject].append(0.0)
    return {subject: sum(pair_votes) / len(pair_votes) for subject, pair_votes in votes.items()}


def _needs_more(root: Path, questions: Sequence[Question], compared: int, needed: int) -> bool:
    """Return whether the gate lacks comparisons, and pairs are left that nobody has judged or skipped."""
    if compared >= needed:
        return False
    with open_index(root) as index:
        return bool(unjudged(index, questions))


def _progress(compared: int, needed: int) -> str:
    """Say how far people are, in words that follow `people` or `who`."""
    return f"have compared {compared} of the {needed} pairs that its gate needs"


def awaited_verdict(root: Path) -> str | None:
    """Say how far people are with the pairs that a round waits for, or return None if no round waits."""
    batch = _awaited_batch(root)
    if batch is None:
        return None

    tag = tag_of(read_standing(root).next_number)
    compared = len(_win_shares(root, batch.questions))
    progress = _progress(compared, batch.size)
    if _needs_more(root, batch.questions, compared, batch.size):
        return f"{tag} is waiting for people, who {progress}. `rlhf label` shows them."
    return f"{tag} is ready for its verdict: people {progress}. `rlhf round` ends it."


def _win_rates_by_task(questions: Sequence[Question], win_shares: Mapping[str, float]) -> list[str]:
    """Say for each task how often people prefer the candidate, such as `maths 60% of 10`."""
    by_task = defaultdict(list)
    for question in questions:
        if question.task and question.subject in win_shares:
            by_task[question.task].append(win_shares[question.subject])
    return [f"{task} {sum(shares) / len(shares):.0%} of {len(shares)}" for task, shares in sorted(by_task.items())]


def _win_rate_check(questions: Sequence[Question], win_shares: Mapping[str, float], gate: GateSettings) -> Check:
    """Check that people prefer the candidate in more than `min_people_win_rate` of the judged pairs."""
    estimate = share(sum(win_shares.values()), len(win_shares))
    win_rate = estimate["share"]
    low, high = estimate["interval"]
    finding = f"people prefer it in {win_rate:.0%} of {len(win_shares)} pairs, 95% interval {low:.0%} to {high:.0%}"
    by_task = _win_rates_by_task(questions, win_shares)
    if by_task:
        finding += f"; by task: {', '.join(by_task)}"

    passed = win_rate > gate.min_people_win_rate
    limit = "" if passed else f"must be above {gate.min_people_win_rate:.0%}"
    return Check(name="people", passed=passed, value=win_rate, low=low, high=high, finding=finding, limit=limit)


def people_check(root: Path, rows: Rows, prompts: Sequence[PreparedRow], model: str, gate: GateSettings) -> Check:
    """Check that people prefer the candidate's answers. `model` is the candidate's record id.

    While too few pairs are judged, this puts them on the labelling page and raises `WaitingForReview`.
    """
    assert gate.people
    questions = _questions(prompt_rows(rows), prompts, model)[: SPARE * gate.people]
    if not questions:
        return Check(name="people", passed=False, value=0.5, finding="the two models' answers are all the same")

    win_shares = _win_shares(root, questions)
    compared = len(win_shares)
    needed = min(gate.people, len(questions))
    if _needs_more(root, questions, compared, needed):
        batch = QuestionBatch(model=model, size=needed, questions=questions, round=read_standing(root).next_number)
        write_batch(root / VERDICT, batch)
        raise WaitingForReview(f"people {_progress(compared, needed)}")

    if not win_shares:
        return Check(name="people", passed=False, value=0.5, finding="people have skipped every pair")
    return _win_rate_check(questions, win_shares, gate)
