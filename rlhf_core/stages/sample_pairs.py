"""The `ask` job: samples answers or episodes, scores them, and chooses the pairs that people will compare."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets.prepared import PreparedRow, PreparedSplit
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import RunError
from ..feedback.events import Turns, key_of
from ..feedback.index import open_index
from ..feedback.pair_selection import SelectedPair, choose_pairs, share_out
from ..feedback.pool import offered_prompts
from ..feedback.questions import PairRequest, Question, QuestionBatch, as_turns, read_request, split_shared, write_batch
from ..rl.generation import AnswerGenerator, requests_for
from ..rl.metrics import describe_all
from ..rl.scoring import Scorers, training_rewards
from ..stage_inputs.context import Context
from ..storage.lineage import record_id
from ..storage.samples import Answer
from ..training.data_order import Stream
from ..training.supervised_loop import in_chunks
from ..trajectories import Trajectory, opens_differently


@dataclass(frozen=True)
class CandidateAnswer:
    """An answer or an episode, as an annotator would be shown it."""

    prompt: Turns
    tools: list[dict[str, Any]] | None
    answer: str | Turns
    finished: bool
    reward: float | None
    #: False if it is empty, or its environment or agent failed.
    is_usable: bool


def run(context: Context) -> None:
    """Write the batch of pairs that was requested."""
    request = read_request(context.root)
    batch_number = int(Path(request.output).stem)
    seed = [context.params.seed, Stream.LABELLING.value, batch_number]
    with open_index(context.root) as index:
        asked = offered_prompts(index)
        used_prompts = index.judged_prompts()
    used_prompts.update(asked.values())

    weights = {task.name: task.weight for task in context.tasks}
    records = draw_prompts(context.training_data("prompts"), weights, request.prompts, seed, used_prompts)
    candidates = list(_sample_candidates(context, request, records, seed))

    keys = []
    scores = []
    for answers in candidates:
        keys.append([key_of(as_turns(candidate.answer)) for candidate in answers])
        scores.append([candidate.reward for candidate in answers])
    settings = context.params.feedback.model_copy(update={"pairs": request.pairs})

    model = record_id(context.root / request.model)
    questions = []
    for pair in choose_pairs(keys, scores, settings, seed, [record.task for record in records], weights):
        question = _question(records[pair.prompt], candidates[pair.prompt], pair, model)
        if question.subject not in asked:
            questions.append(question)

    if not questions:
        raise RunError(
            "For each prompt all answers are the same, empty or were asked before. "
            "Add prompts, or raise rollout.temperature."
        )
    _warn_of_missing_tasks(context, records, questions)
    if len(questions) < request.pairs:
        context.report.warn(
            f"Only {len(questions):,} prompts got new answers that differ, so there are that many pairs."
        )
    write_batch(context.staging / request.output, QuestionBatch(model=model, size=request.pairs, questions=questions))


def _warn_of_missing_tasks(context: Context, records: Sequence[PreparedRow], questions: Sequence[Question]) -> None:
    sampled = {record.task for record in records if record.task}
    missing = sorted(sampled - {question.task for question in questions})
    if missing:
        context.report.warn(
            f"The batch has no pair of {', '.join(missing)}. Either it is too small for that weight, or the answers "
            "to each prompt were the same, empty or asked before."
        )


def draw_prompts(
    prompts: PreparedSplit, weights: Mapping[str, float], count: int, seed: list[int], used: set[str]
) -> list[PreparedRow]:
    """Draw `count` different rows at random, which the tasks share by weight."""
    rows_by_task = prompts.rows_by_task()
    available = {task: len(rows) for task, rows in rows_by_task.items()}
    generator = np.random.default_rng(seed)

    records = []
    for task, task_count in sorted(share_out(count, weights, available).items()):
        records += _unused_first(prompts, generator.permutation(rows_by_task[task]), task_count, used)
    return records


def _unused_first(prompts: PreparedSplit, rows: np.ndarray, count: int, used: set[str]) -> list[PreparedRow]:
    """Take the first `count` of these rows. Those whose keys are in `used` only fill what the others leave."""
    fresh: list[PreparedRow] = []
    repeated: list[PreparedRow] = []
    for row in rows:
        (record,) = prompts.take([row])
        if key_of(record.prompt) not in used:
            fresh.append(record)
        elif len(repeated) < count:
            repeated.append(record)
        if len(fresh) == count:
            break
    return (fresh + repeated)[:count]


def _sample_candidates(
    context: Context, request: PairRequest, records: list[PreparedRow], seed: list[int]
) -> Iterator[list[CandidateAnswer]]:
    """Yield, for each prompt, the scored answers that can be compared with each other."""
    size = context.params.feedback.samples_per_prompt
    new_tokens = context.uses["sampler"].reads.new_tokens or 0
    renderer = Renderer(load_tokenizer(context.root / request.model))
    scorers = training_rewards(context, renderer) if request.is_scored else Scorers(context, renderer)
    models = context.start(**scorers.specs)
    sampler = models["sampler"]
    sampling = context.params.rollout
    generator = AnswerGenerator(context, renderer, sampling.temperature, sampling.top_p, sampling.top_k)

    for chunk in in_chunks(context, "sampling", "prompts", len(records), sampler.prompts_per_call(size, new_tokens)):
        batch = records[chunk.start : chunk.stop]
        samples = generator.generate(sampler, requests_for(batch, chunk.start, size, *seed))
        rewards = scorers.score(models, batch, samples).result()
        rows = iter(describe_all(batch, samples, rewards, renderer))
        for record, answers in zip(batch, samples, strict=True):
            yield _candidates(record, answers, [next(rows) for _ in answers])


def _candidates(record: PreparedRow, samples: Sequence[Trajectory], rows: Sequence[Answer]) -> list[CandidateAnswer]:
    """Return one prompt's answers that can be compared. An agent's last turns may be shown after the row's prompt."""
    candidates = [_candidate(record, sample, row) for sample, row in zip(samples, rows, strict=True)]
    if opens_differently([sample.transcript for sample in samples if sample.transcript and not sample.has_failed]):
        candidates = [replace(candidate, prompt=record.prompt) for candidate in candidates]
    return _comparable(candidates)


def _candidate(record: PreparedRow, sample: Trajectory, row: Answer) -> CandidateAnswer:
    transcript = sample.transcript
    if transcript is None:
        has_content = bool(row["text"].strip())
        return CandidateAnswer(record.prompt, record.tools, row["text"], row["finished"], row["reward"], has_content)

    opening = transcript.messages[: transcript.opening]
    turns = transcript.messages[transcript.opening :]
    has_content = any(turn["content"].strip() or turn.get("tool_calls") for turn in turns)
    is_usable = has_content and not transcript.problem
    return CandidateAnswer(opening, transcript.tools, turns, row["finished"], row["reward"], is_usable)


def _comparable(candidates: Sequence[CandidateAnswer]) -> list[CandidateAnswer]:
    """Keep the usable answers that had the same opening and tools as the first usable one."""
    usable = [candidate for candidate in candidates if candidate.is_usable]
    if not usable:
        return []
    first = usable[0]
    return [other for other in usable if other.prompt == first.prompt and other.tools == first.tools]


def _question(record: PreparedRow, candidates: list[CandidateAnswer], pair: SelectedPair, model: str) -> Question:
    one = candidates[pair.answers[0]]
    other = candidates[pair.answers[1]]
    prompt = one.prompt
    answers = (one.answer, other.answer)
    if isinstance(one.answer, list) and isinstance(other.answer, list):  # two episodes may share their first turns
        prompt, answers = split_shared(prompt + one.answer, prompt + other.answer)

    rewards = None
    if one.reward is not None and other.reward is not None:
        rewards = (one.reward, other.reward)
    return Question(
        prompt=prompt,
        tools=one.tools,
        answers=answers,
        finished=(one.finished, other.finished),
        rewards=rewards,
        task=record.task or None,
        purpose=pair.purpose,
        model=model,
        wanted=pair.wanted,
        row_prompt=None if prompt == record.prompt else record.prompt,
    )
