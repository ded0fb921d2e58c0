"""Sample answers, score them, and choose the pairs that people will compare."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..datasets.chat import Renderer, load_tokenizer
from ..datasets.prepared import Record
from ..errors import RunError
from ..feedback.choosing import Chosen, choose_pairs
from ..feedback.events import key_of
from ..feedback.index import open_index
from ..feedback.questions import Batch, Question, read_request, write_batch
from ..storage.lineage import record_id
from ..storage.samples import Answer
from .answering import Answering
from .answers import describe_all
from .context import Context
from .fitting import in_chunks
from .sampling import requests_for
from .scoring import Scorers, training_rewards

#: Keeps this job's random numbers apart from the stages'.
STREAM = 11


def _prompts(context: Context, count: int, seed: list[int]) -> list[Record]:
    """Draw training prompts at random: first those on which nothing has been judged."""
    prompts = context.training_data("prompts")
    with open_index(context.root) as index:
        judged = set(index.column("SELECT DISTINCT prompt FROM live"))
    fresh: list[Record] = []
    again: list[Record] = []
    for row in np.random.default_rng(seed).permutation(len(prompts)):
        (record,) = prompts.take([row])
        kept = again if key_of(record.prompt) in judged else fresh
        kept += [record][: count - len(kept)]
        if len(fresh) == count:
            break
    return (fresh + again)[:count]


def _question(record: Record, answers: list[Answer], chosen: Chosen, model: str) -> Question:
    one, other = (answers[number] for number in chosen.answers)
    return Question(
        prompt=record.prompt,
        tools=record.tools,
        answers=(one["text"], other["text"]),
        finished=(one["finished"], other["finished"]),
        rewards=None if None in (one["reward"], other["reward"]) else (one["reward"], other["reward"]),
        purpose=chosen.purpose,
        model=model,
        wanted=chosen.wanted,
    )


def run(context: Context) -> None:
    params, request = context.params, read_request(context.root)
    settings, seed = params.feedback, [params.seed, STREAM, int(Path(request.output).stem)]
    records, size = _prompts(context, request.prompts, seed), settings.samples_per_prompt
    renderer = Renderer(load_tokenizer(context.root / request.model))
    rewards = training_rewards(context, renderer) if request.is_scored else Scorers(context, renderer)
    remotes = context.start(**rewards.specs)
    answering = Answering(context, renderer, params.rollout.max_new_tokens, params.rollout.temperature)

    def answered() -> Iterator[list[Answer]]:
        at_once = remotes["sampler"].prompts_per_call(size, params.rollout.max_new_tokens)
        for chunk in in_chunks(context, "sampling", "prompts", len(records), at_once):
            part = records[chunk.start : chunk.stop]
            samples = answering(remotes["sampler"], requests_for(part, chunk.start, size, *seed))
            rows = describe_all(part, samples, rewards.score(remotes, part, samples).result(), renderer)
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    answers = list(answered())
    texts, scores = ([[each[name] for each in own] for own in answers] for name in ("text", "reward"))
    chosen = choose_pairs(texts, scores, settings.model_copy(update={"pairs": request.pairs}), seed)
    if not chosen:
        raise RunError("For each prompt all answers are the same or empty. Raise rollout.temperature.")
    if len(chosen) < request.pairs:
        context.report.warn(f"Only {len(chosen):,} prompts got answers that differ, so there are that many pairs.")
    model = record_id(context.root / request.model)
    questions = [_question(records[each.prompt], answers[each.prompt], each, model) for each in chosen]
    write_batch(context.staging / request.output, Batch(model=model, size=request.pairs, questions=questions))
