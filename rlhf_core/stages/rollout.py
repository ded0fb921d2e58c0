"""The `rollout` stage: samples several answers to each prompt, scores them, and pairs the best with the worst."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import numpy as np

from ..config.params import ROLLOUT_PAIRS
from ..datasets.prepared import PreparedRow, write_prepared
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..datasets.rows import Message, Tools
from ..errors import InputError, RunError
from ..rewards.totals import totals
from ..rl.generation import AnswerGenerator, as_groups, requests_for
from ..rl.scoring import training_rewards
from ..rounds.prompts import PROMPTS_FILE, prompt_id_of, prompts_in_round, round_rows, used_prompts
from ..stage_inputs.context import Context
from ..stage_inputs.recorded_prompts import read_recorded_prompts
from ..training.data_order import Stream
from ..training.recorded_data import recorded_prompt_rows
from ..trajectories import Branch, Group, Trajectory, Transcript, opens_differently


class EpisodePair(TypedDict):
    """What two episodes have beyond the tokens of two plain answers."""

    #: The tokens that both begin with, and for each episode which of the later ones are the policy's.
    prompt: list[int]
    trained: list[list[bool]]
    #: For each episode, the start and the parent of each branch. It is left out if neither has any.
    branches: NotRequired[list[list[list[int]]]]
    #: The first messages and tools, and each episode's messages after those.
    opening: list[Message]
    tools: Tools
    messages: list[list[Message]]


class BestAndWorst(TypedDict):
    """The outcome for one prompt, as a checkpoint stores it."""

    #: The token ids of the best answer and of the worst.
    pair: list[list[int]]
    #: The reward of each answer. An unscored one has None.
    scores: list[float | None]
    episodes: NotRequired[EpisodePair]


def run(context: Context) -> None:
    """Make the round's pairs from prompts that no earlier round has used."""
    if not context.uses:
        context.report.note("Not needed: DPO trains on your own pairs.")
        write_prepared(context.folder(ROLLOUT_PAIRS), [])
        context.write_results({"skipped": True})
        return

    renderer = Renderer(load_tokenizer(context.root / context.round.parent))
    records, prompt_ids = _unused_prompts(context, renderer)
    ranked = _sample_and_rank(context, records, renderer)

    pairs = []
    for record, entry in zip(records, ranked, strict=True):
        if _is_pair(entry):
            pairs.append(_as_pair(record, entry, renderer))
    if not pairs:
        raise RunError(
            f"For each of {len(records)} prompts all answers got the same reward or none, so there is no pair to "
            "learn from. Raise rollout.samples_per_prompt or rollout.temperature, or check the reward."
        )

    folder = context.folder(ROLLOUT_PAIRS)
    write_prepared(folder, pairs)
    (folder / PROMPTS_FILE).write_text("".join(f"{prompt_id}\n" for prompt_id in prompt_ids))
    context.write_record(ROLLOUT_PAIRS)

    results = _metrics(ranked)
    if context.params.tasks:
        results["tasks"] = _metrics_by_task(context, records, ranked)
    context.write_results(results)


def _is_pair(entry: BestAndWorst) -> bool:
    """Return whether a prompt's best answer is better than its worst, and is another answer."""
    scores = [score for score in entry["scores"] if score is not None]
    best, worst = entry["pair"]
    return len(set(scores)) > 1 and best != worst


def _metrics(ranked: Sequence[BestAndWorst]) -> dict[str, Any]:
    """Count the prompts and their pairs, and average the rewards if there are any."""
    scores = np.ma.masked_invalid(np.array([entry["scores"] for entry in ranked], dtype=float))
    pairs = sum(1 for entry in ranked if _is_pair(entry))
    metrics: dict[str, Any] = {
        "prompts": len(ranked),
        "pairs": pairs,
        "ties": len(ranked) - pairs,
        "unscored": int(np.ma.count_masked(scores)),
    }
    if scores.count():
        metrics["reward"] = float(scores.mean())
        metrics["best"] = float(scores.max(1).mean())
        metrics["worst"] = float(scores.min(1).mean())
    return metrics


def _metrics_by_task(
    context: Context, records: Sequence[PreparedRow], ranked: Sequence[BestAndWorst]
) -> dict[str, dict[str, Any]]:
    """Return each task's metrics, and warn of a task that DPO will learn nothing of."""
    by_task: dict[str, list[BestAndWorst]] = {}
    for record, entry in zip(records, ranked, strict=True):
        by_task.setdefault(record.task, []).append(entry)

    metrics = {task: _metrics(by_task[task]) for task in sorted(by_task)}
    for task, task_metrics in metrics.items():
        if not task_metrics["pairs"]:
            context.report.warn(f"The task {task} gave no pair: all answers to a prompt got the same reward or none.")
    return metrics


def _unused_prompts(context: Context, renderer: Renderer) -> tuple[list[PreparedRow], list[str]]:
    """Return the round's prompts, with the recorded ones last, and the id of each."""
    params = context.params
    prompts = context.training_data("prompts")
    used = used_prompts(context.root, context.round.first, context.round.number)
    recorded = read_recorded_prompts(context.root, "dpo")
    places_taken = {recorded.task: len(recorded.reply_ids)}
    records = prompts.take(round_rows(prompts, used, params.seed, context.tasks, params.rollout.prompts, places_taken))
    prompt_ids = [prompt_id_of(record) for record in records]

    if recorded.reply_ids and prompts_in_round(params, "dpo")[recorded.task]:
        rows, entries = recorded_prompt_rows(context, renderer, recorded)
        records += rows.take(range(len(rows)))
        # The ids are committed, and a plain hash would let anyone confirm a guess at what was asked.
        prompt_ids += [entry.prompt_id for entry in entries]

    if not records:
        place = "the tasks' files" if params.tasks else "data/raw/prompts"
        raise InputError(f"Earlier rounds have used every prompt. Add some to {place}.")
    return records, prompt_ids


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
        for record, answers, answer_scores in zip(batch, samples, scores, strict=True):
            new_entries.append(_best_and_worst(record, answers, answer_scores))
        ranked = ranked + new_entries  # a new list, because a stop may still save the one that was last offered

        shown = {}
        if scores.count():
            shown["reward"] = float(scores.mean())
        context.report.advance(len(batch), shown)
        batches_done += 1
        context.checkpoints.offer(batches_done, ranked, {})
    return ranked


def _best_and_worst(record: PreparedRow, answers: Sequence[Trajectory], scores: np.ma.MaskedArray) -> BestAndWorst:
    chosen = [answers[int(scores.argmax())], answers[int(scores.argmin())]]
    (group,) = as_groups([record], [chosen])
    entry = BestAndWorst(pair=[tokens.tolist() for tokens in group.answers], scores=scores.tolist())

    transcripts = [sample.transcript for sample in chosen if sample.transcript]
    if transcripts:
        entry["episodes"] = _episode_pair(record, group, transcripts)
    return entry


def _episode_pair(record: PreparedRow, group: Group, transcripts: Sequence[Transcript]) -> EpisodePair:
    assert group.trained
    best = transcripts[0]
    pair = EpisodePair(
        prompt=group.prompt,
        trained=[mask.tolist() for mask in group.trained],
        opening=best.messages[: best.opening],
        tools=best.tools,
        messages=[transcript.messages[transcript.opening :] for transcript in transcripts],
    )
    if group.branches:
        pair["branches"] = [[[int(start), int(parent)] for start, parent in branches] for branches in group.branches]
    if opens_differently(transcripts):
        pair["opening"] = record.prompt
    return pair


def _as_pair(record: PreparedRow, entry: BestAndWorst, renderer: Renderer) -> PreparedRow:
    """Make the row that DPO trains on. Of an episode, only the policy's own tokens carry a loss."""
    answers = entry["pair"]
    episodes = entry.get("episodes")
    if episodes:
        group = Group(episodes["prompt"], answers, episodes["trained"])
        if "branches" in episodes:
            branches = [[Branch(*branch) for branch in stored] for stored in episodes["branches"]]
            group = replace(group, branches=list(branches))
        return PreparedRow(
            group, episodes["opening"], episodes["messages"], episodes["tools"], record.fields, record.task
        )

    messages = [[{"role": "assistant", "content": renderer.decode(ids)}] for ids in answers]
    return replace(record, group=Group(record.group.prompt, answers), answers=messages)
