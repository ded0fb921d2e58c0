"""Sample answers or episodes, score them, and choose the pairs that people will compare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets.prepared import Record
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import RunError
from ..feedback.events import Turns, key_of
from ..feedback.index import open_index
from ..feedback.pair_selection import SelectedPair, choose_pairs
from ..feedback.pool import offered_prompts
from ..feedback.questions import PairRequest, Question, QuestionBatch, as_turns, read_request, split_shared, write_batch
from ..rl.generation import AnswerGenerator
from ..rl.metrics import describe_all
from ..rl.scoring import Scorers, training_rewards
from ..rl.sync_check import requests_for
from ..stage_inputs.context import Context
from ..storage.lineage import record_id
from ..storage.samples import Answer
from ..training.supervised_loop import in_chunks
from ..trajectories import Trajectory

#: Keeps this job's random numbers apart from the stages'.
STREAM = 11


@dataclass(frozen=True)
class Sampled:
    """An answer or an episode, as a person would be shown it."""

    prompt: Turns
    tools: list[dict[str, Any]] | None
    answer: str | Turns
    finished: bool
    reward: float | None
    #: It is empty, or its environment failed.
    is_spoilt: bool


def _sampled(record: Record, sample: Trajectory, row: Answer) -> Sampled:
    played = sample.transcript
    if played is None:
        return Sampled(
            record.prompt, record.tools, row["text"], row["finished"], row["reward"], not row["text"].strip()
        )
    opening = played.messages[: played.opening]
    turns = played.messages[played.opening :]
    is_empty = not any(turn["content"].strip() or turn.get("tool_calls") for turn in turns)
    return Sampled(opening, played.tools, turns, row["finished"], row["reward"], is_empty or bool(played.problem))


def _comparable(drawn: Sequence[Sampled]) -> list[Sampled]:
    """Keep those of a prompt's answers that can be compared: they are sound, and had the same task and tools."""
    sound = [each for each in drawn if not each.is_spoilt]
    return [each for each in sound if (each.prompt, each.tools) == (sound[0].prompt, sound[0].tools)]


def _prompts(context: Context, count: int, seed: list[int], used: set[str]) -> list[Record]:
    """Draw training prompts at random: first those whose keys are not in `used`."""
    prompts = context.training_data("prompts")
    fresh: list[Record] = []
    again: list[Record] = []
    for row in np.random.default_rng(seed).permutation(len(prompts)):
        (record,) = prompts.take([row])
        kept = again if key_of(record.prompt) in used else fresh
        kept += [record][: count - len(kept)]
        if len(fresh) == count:
            break
    return (fresh + again)[:count]


def _question(record: Record, answers: list[Sampled], chosen: SelectedPair, model: str) -> Question:
    one, other = (answers[number] for number in chosen.answers)
    prompt = one.prompt
    compared = (one.answer, other.answer)
    if isinstance(one.answer, list) and isinstance(other.answer, list):
        prompt, compared = split_shared(prompt + one.answer, prompt + other.answer)
    return Question(
        prompt=prompt,
        tools=one.tools,
        answers=compared,
        finished=(one.finished, other.finished),
        rewards=None if one.reward is None or other.reward is None else (one.reward, other.reward),
        purpose=chosen.purpose,
        model=model,
        wanted=chosen.wanted,
        row_prompt=None if prompt == record.prompt else record.prompt,
    )


def _answer(context: Context, request: PairRequest, records: list[Record], seed: list[int]) -> Iterator[list[Sampled]]:
    """Yield each prompt's scored answers."""
    size = context.params.feedback.samples_per_prompt
    new_tokens = context.uses["sampler"].reads.new_tokens or 0
    renderer = Renderer(load_tokenizer(context.root / request.model))
    rewards = training_rewards(context, renderer) if request.is_scored else Scorers(context, renderer)
    remotes = context.start(**rewards.specs)
    answering = AnswerGenerator(context, renderer, new_tokens, context.params.rollout.temperature)
    at_once = remotes["sampler"].prompts_per_call(size, new_tokens)
    for chunk in in_chunks(context, "sampling", "prompts", len(records), at_once):
        part = records[chunk.start : chunk.stop]
        samples = answering(remotes["sampler"], requests_for(part, chunk.start, size, *seed))
        rows = iter(describe_all(part, samples, rewards.score(remotes, part, samples).result(), renderer))
        for record, drawn in zip(part, samples, strict=True):
            yield _comparable([_sampled(record, sample, next(rows)) for sample in drawn])


def run(context: Context) -> None:
    """Write the batch that was requested."""
    request = read_request(context.root)
    seed = [context.params.seed, STREAM, int(Path(request.output).stem)]
    with open_index(context.root) as index:
        asked = offered_prompts(index)
        used = set(index.column("SELECT DISTINCT prompt FROM live"))
    used.update(asked.values())
    records = _prompts(context, request.prompts, seed, used)
    answers = list(_answer(context, request, records, seed))

    keys = [[key_of(as_turns(each.answer)) for each in own] for own in answers]
    scores = [[each.reward for each in own] for own in answers]
    chosen = choose_pairs(keys, scores, context.params.feedback.model_copy(update={"pairs": request.pairs}), seed)
    model = record_id(context.root / request.model)
    questions = [_question(records[each.prompt], answers[each.prompt], each, model) for each in chosen]
    questions = [question for question in questions if question.subject not in asked]
    if not questions:
        raise RunError(
            "For each prompt all answers are the same, empty or were asked before. "
            "Add prompts, or raise rollout.temperature."
        )
    if len(questions) < request.pairs:
        context.report.warn(
            f"Only {len(questions):,} prompts got new answers that differ, so there are that many pairs."
        )
    write_batch(context.staging / request.output, QuestionBatch(model=model, size=request.pairs, questions=questions))
