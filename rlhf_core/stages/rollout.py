"""The `rollout` stage: samples several answers to each prompt, scores them, and pairs the best with the worst."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from ..config.params import ROLLOUT_PAIRS
from ..datasets.prepared import PreparedRow, write_prepared
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import InputError, RunError
from ..rewards.totals import totals
from ..rl.generation import AnswerGenerator, requests_for
from ..rl.scoring import training_rewards
from ..rounds.prompts import PROMPTS_FILE, fresh_rows, prompt_id_of, used_prompts
from ..stage_inputs.context import Context
from ..training.data_order import Stream
from ..trajectories import Group


class BestAndWorst(TypedDict):
    """The outcome for one prompt, as a checkpoint stores it."""

    #: The token ids of the best answer and of the worst.
    pair: list[list[int]]
    #: The reward of each answer. An unscored one has None.
    scores: list[float | None]


def run(context: Context) -> None:
    """Make the round's pairs from prompts that no earlier round has used."""
    if not context.uses:
        context.report.note("Not needed: DPO trains on your own pairs.")
        write_prepared(context.folder(ROLLOUT_PAIRS), [])
        context.write_results({"skipped": True})
        return

    records = _unused_prompts(context)
    renderer = Renderer(load_tokenizer(context.root / context.round.parent))
    ranked = _sample_and_rank(context, records, renderer)

    scores = np.ma.masked_invalid(np.array([entry["scores"] for entry in ranked], dtype=float))
    spreads = scores.ptp(axis=1).filled(0)
    pairs = []
    for record, entry, spread in zip(records, ranked, spreads, strict=True):
        best, worst = entry["pair"]
        if spread > 0 and best != worst:
            pairs.append(_as_pair(record, entry["pair"], renderer))
    if not pairs:
        raise RunError(
            f"For each of {len(records)} prompts all answers got the same reward or none, so there is no pair to "
            "learn from. Raise rollout.samples_per_prompt or rollout.temperature, or check the reward."
        )

    folder = context.folder(ROLLOUT_PAIRS)
    write_prepared(folder, pairs)
    (folder / PROMPTS_FILE).write_text("".join(f"{prompt_id_of(record)}\n" for record in records))
    context.write_record(ROLLOUT_PAIRS)
    context.write_results(
        {
            "prompts": len(records),
            "pairs": len(pairs),
            "ties": len(records) - len(pairs),
            "unscored": int(np.ma.count_masked(scores)),
            "reward": float(scores.mean()),
            "best": float(scores.max(1).mean()),
            "worst": float(scores.min(1).mean()),
        }
    )


def _unused_prompts(context: Context) -> list[PreparedRow]:
    prompts = context.training_data("prompts")
    used = used_prompts(context.root, context.round.first, context.round.number)
    rows = fresh_rows(prompts, used, context.params.seed)
    records = prompts.take(rows[: context.params.rollout.prompts])
    if not records:
        raise InputError("Earlier rounds have used every prompt. Add some to data/raw/prompts.")
    return records


def _sample_and_rank(context: Context, records: list[PreparedRow], renderer: Renderer) -> list[BestAndWorst]:
    """Answer and score the prompts in batches, from a checkpoint if there is one."""
    settings = context.params.rollout
    scorers = training_rewards(context, renderer)
    models = context.start(**scorers.specs)
    sampler = models["sampler"]
    generator = AnswerGenerator(context, renderer, settings.temperature, settings.top_p, settings.top_k)
    seed = (context.params.seed, Stream.ROLLOUT, context.round.number)
    batch_size = sampler.prompts_per_call(settings.samples_per_prompt, generator.options.max_new_tokens)

    batches_done, ranked = context.checkpoints.restore({})
    ranked = ranked or []
    context.report.phase("sampling", len(records), "prompts", len(ranked))
    for first in range(len(ranked), len(records), batch_size):
        batch = records[first : first + batch_size]
        samples = generator.generate(sampler, requests_for(batch, first, settings.samples_per_prompt, *seed))
        rewards = scorers.score(models, batch, samples).result()

        # Unscored answers are masked, so that they are neither the best nor the worst.
        scores = np.ma.masked_invalid(totals(rewards).reshape(len(batch), -1))
        new_entries = []
        for answers, answer_scores in zip(samples, scores, strict=True):
            best = answers[answer_scores.argmax()].tokens.tolist()
            worst = answers[answer_scores.argmin()].tokens.tolist()
            new_entries.append(BestAndWorst(pair=[best, worst], scores=answer_scores.tolist()))
        ranked = ranked + new_entries  # a new list, because a stop may still save the one that was last offered

        shown = {}
        if scores.count():
            shown["reward"] = float(scores.mean())
        context.report.advance(len(batch), shown)
        batches_done += 1
        context.checkpoints.offer(batches_done, ranked, {})
    return ranked


def _as_pair(record: PreparedRow, answers: list[list[int]], renderer: Renderer) -> PreparedRow:
    messages = [[{"role": "assistant", "content": renderer.decode(ids)}] for ids in answers]
    return replace(record, group=Group(record.group.prompt, answers), answers=messages)
