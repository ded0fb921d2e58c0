"""A trained policy against its baseline and, in a later round, the champion, on prompts that training never saw."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..config.params import EvaluateSettings
from ..config.round import Round
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import InputError
from ..rewards.pass_rates import pass_rates
from ..rewards.totals import part_means
from ..rl.generation import AnswerGenerator
from ..rl.metrics import describe, episode_statistics
from ..rl.reward_inputs import prompt_text
from ..rl.scoring import Scorers, training_rewards
from ..rl.sync_check import as_groups, prove_sync, requests_for
from ..rounds.evaluations import algorithm_of, with_gains_and_ids
from ..rounds.prompts import gate_prompts
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import SFT_MODEL
from ..storage.lineage import read_record, record_id
from ..storage.samples import Answer
from .table import STAGES

#: Keeps this stage's random numbers apart from the others'. Both models get the same ones.
STREAM = 5


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _pass_rates(answers: list[Answer], settings: EvaluateSettings, by: str) -> dict[str, Any]:
    size, part = settings.samples_per_prompt, settings.pass_part
    scores = [answer.get("parts", {}).get(part) if part else answer[by] for answer in answers]
    groups = [scores[start : start + size] for start in range(0, len(scores), size)]
    return pass_rates([[x >= settings.pass_score for x in group if x is not None] for group in groups], size)


def _metrics(
    answers: list[Answer], baseline: list[Answer], scores: list[str], settings: EvaluateSettings
) -> dict[str, Any]:
    """Average the answers' metrics, and add the win rate over `baseline`: by the first of `scores`, ties as half.

    An answer that lacks a score is counted, and left out of that score's mean and of the win rate.
    """
    names = ("reward", "kl", "length", "judge", "finished", "repetition")
    metrics = {name: _mean(answer[name] for answer in answers if not answer.get("problem")) for name in names}
    pairs = [(a[by], b[by]) for by in scores[:1] for a, b in zip(answers, baseline, strict=True)]
    win_rate = _mean((np.sign(a - b) + 1) / 2 for a, b in pairs if None not in (a, b))
    unscored = sum(bool(answer.get("unscored")) for answer in answers)
    parts = part_means([answer.get("parts", {}) for answer in answers])
    passes = _pass_rates(answers, settings, scores[0]) if scores else {}
    return {
        **metrics,
        "win_rate": win_rate,
        "unscored": unscored,
        "parts": parts,
        **passes,
        **episode_statistics(answers),
    }


def _skip(context: Context, reason: str) -> None:
    context.report.note(f"Skipped, because {reason}.")
    context.write_results({"skipped": True})
    context.write_samples([])


def _environment(context: Context, trained: Path) -> list[Any] | None:
    """Identify the environment whose episodes are part of the reward, if there is one."""
    if not context.plays_episodes:
        return None
    return [context.params.ppo.environment, read_record(trained).get("inputs", {}).get("data/links/ppo_environment")]


def run(context: Context) -> None:
    params, settings = context.params, context.params.evaluate
    branch = context.stage.removeprefix("evaluate_")
    trained, sft = context.root / "models" / branch, context.root / SFT_MODEL
    if not context.uses:
        _skip(context, f"{branch} was")
        return
    this_round, baseline = context.round, context.uses["reference"].source.name
    if not (STAGES[context.stage].in_round or context.sources.is_ppo_round):
        this_round = Round()  # outside a round, a model is measured as in a first one
    records = gate_prompts(context.root, this_round, params)
    if not records:
        _skip(context, "no prompts are held out. That takes data.held_out above 0, and at least two prompts")
        return

    renderer = Renderer(load_tokenizer(sft))
    scorers = {"reward": training_rewards(context, renderer), "judge": Scorers(context, renderer)}
    if settings.judge:
        scorers["judge"].add("judge", settings.judge.model, label=settings.judge.label)
    scored_by = [name for name, each in scorers.items() if each]
    if settings.pass_part and settings.pass_part.partition("/")[0] not in scorers["reward"].weights:
        known = ", ".join(scorers["reward"].weights) or "none"
        raise InputError(f"evaluate.pass_part is {settings.pass_part}, but the reward's parts are: {known}.")
    size = settings.samples_per_prompt
    answering = AnswerGenerator(context, renderer, context.uses["sampler"].reads.new_tokens or 0, settings.temperature)
    # Each model that answers, with its name in the progress bar. All but the first take turns in the policy's workers.
    models = {"baseline": (context.root / baseline, "the baseline"), "policy": (trained, "the new model")}
    if this_round.parent != SFT_MODEL:
        models["champion"] = (context.root / this_round.parent, "the champion")
    remotes = context.start(**scorers["reward"].specs, **scorers["judge"].specs)
    sampler, temperature = remotes["sampler"], settings.temperature or 1.0

    def answer(role: str, start: int) -> list[Answer]:
        part = records[start : start + sampler.prompts_per_call(size, answering.sampling.max_new_tokens)]
        samples = answering(sampler, requests_for(part, start, size, params.seed, STREAM))
        groups = as_groups(part, samples)
        pending = {name: remotes[name].infer(groups, temperature) for name in dict.fromkeys((role, "reference"))}
        scores = {name: each.score(remotes, part, samples).result() for name, each in scorers.items()}
        prove_sync(context, samples, pending[role].result())
        own, reference = (list(chain.from_iterable(pending[name].result())) for name in (role, "reference"))
        return [
            {
                **describe(sample, scores["reward"][i], renderer),
                "kl": float((own[i].tokens - reference[i].tokens).sum()),
                "judge": scores["judge"][i].total,
                "unscored": [name for name in scored_by if scores[name][i].total is None],
            }
            for i, sample in enumerate(chain.from_iterable(samples))
        ]

    batches, answers = context.checkpoints.restore({})
    answers = answers or {name: [] for name in models}
    for name, (folder, title) in models.items():
        context.report.phase(f"answering with {title}", len(records), "prompts", len(answers[name]) // size)
        if name == "champion":
            remotes["policy"].replace(context.spec_of(context.uses["policy"], folder))
        if name != "baseline":
            sampler.load_weights(remotes["policy"])
        while len(answers[name]) < size * len(records):
            new = answer("reference" if name == "baseline" else "policy", len(answers[name]) // size)
            answers = answers | {name: answers[name] + new}
            context.report.advance(len(new) // size)
            batches += 1
            context.checkpoints.offer(batches, answers, {})

    metrics = {name: _metrics(own, answers["baseline"], scored_by, settings) for name, own in answers.items()}
    prompts = [{"group": n, "prompt": prompt_text(row)} for n, row in enumerate(records) for _ in range(size)]
    rows = [row | {name: answers[name][i] for name in models} for i, row in enumerate(prompts)]
    about = {
        "prompts": len(records),
        "algorithm": algorithm_of(read_record(trained)),
        "baseline_model": Path(baseline).name,
        **{f"{name}_id": record_id(folder) for name, (folder, _) in models.items()},
    }
    results = {**metrics.pop("policy"), **about, **metrics}
    context.write_results(with_gains_and_ids(results, rows, context.inputs, _environment(context, trained)))
    context.write_samples(rows)
