"""Sample several answers to each prompt, score them, and pair the best with the worst."""

from dataclasses import replace

import numpy as np

from ..config.params import ROLLOUT_PAIRS
from ..datasets.prepared import write_prepared
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import InputError, RunError
from ..rewards.totals import totals
from ..rl.generation import AnswerGenerator
from ..rl.scoring import training_rewards
from ..rl.sync_check import requests_for
from ..rounds.prompts import PROMPTS_FILE, fresh_rows, identity, used_prompts
from ..stage_inputs.context import Context
from ..trajectories import Group

#: Keeps this stage's random numbers apart from the others'.
STREAM = 1


def run(context: Context) -> None:
    params, settings = context.params, context.params.rollout
    if not context.uses:
        context.report.note("Not needed: DPO trains on your own pairs.")
        write_prepared(context.folder(ROLLOUT_PAIRS), [])
        context.write_results({"skipped": True})
        return

    parent, prompts = context.root / context.round.parent, context.training_data("prompts")
    used = used_prompts(context.root, context.round.first, context.round.number)
    records = prompts.take(fresh_rows(prompts, used, params.seed)[: settings.prompts])
    if not (count := len(records)):
        raise InputError("Earlier rounds have used every prompt. Add some to data/raw/prompts.")
    renderer = Renderer(load_tokenizer(parent))
    rewards = training_rewards(context, renderer)
    remotes = context.start(**rewards.specs)
    answering = AnswerGenerator(context, renderer, settings.max_new_tokens, settings.temperature)

    # One entry per prompt: its best and worst answers, and the scores of all.
    batches, ranked = context.checkpoints.restore({})
    ranked = ranked or []
    size = remotes["sampler"].prompts_per_call(settings.samples_per_prompt, settings.max_new_tokens)
    context.report.phase("sampling", count, "prompts", len(ranked))
    while part := records[len(ranked) : len(ranked) + size]:
        requests = requests_for(
            part, len(ranked), settings.samples_per_prompt, params.seed, STREAM, context.round.number
        )
        samples = answering(remotes["sampler"], requests)
        # Unscored answers are masked, so that they are neither the best nor the worst.
        scores = np.ma.masked_invalid(totals(rewards.score(remotes, part, samples).result()).reshape(len(part), -1))
        new = [
            {"pair": [drawn[row.argmax()].tokens.tolist(), drawn[row.argmin()].tokens.tolist()], "scores": row.tolist()}
            for drawn, row in zip(samples, scores, strict=True)
        ]
        ranked = ranked + new
        context.report.advance(len(part), {"reward": float(scores.mean())} if scores.count() else {})
        batches += 1
        context.checkpoints.offer(batches, ranked, {})

    scores = np.ma.masked_invalid(np.array([entry["scores"] for entry in ranked], dtype=float))
    pairs = [
        replace(
            record,
            group=Group(record.group.prompt, entry["pair"]),
            answers=[[{"role": "assistant", "content": renderer.decode(ids)}] for ids in entry["pair"]],
        )
        for record, entry, spread in zip(records, ranked, scores.ptp(axis=1).filled(0), strict=True)
        if spread > 0 and entry["pair"][0] != entry["pair"][1]
    ]
    if not pairs:
        raise RunError(
            f"For each of {count} prompts all answers got the same reward or none, so there is no pair to learn from. "
            "Raise rollout.samples_per_prompt or rollout.temperature, or check the reward."
        )
    write_prepared(context.folder(ROLLOUT_PAIRS), pairs)
    (context.folder(ROLLOUT_PAIRS) / PROMPTS_FILE).write_text("".join(f"{identity(record)}\n" for record in records))
    context.write_record(ROLLOUT_PAIRS)
    context.write_results(
        {
            "prompts": count,
            "pairs": len(pairs),
            "ties": count - len(pairs),
            "unscored": int(np.ma.count_masked(scores)),
            "reward": float(scores.mean()),
            "best": float(scores.max(1).mean()),
            "worst": float(scores.min(1).mean()),
        }
    )
