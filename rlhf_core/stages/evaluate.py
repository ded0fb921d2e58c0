"""The `evaluate_ppo` and `evaluate_dpo` stages: compare a trained policy with its baseline on held-out prompts.

In a later round, the champion answers too. All models get the same prompts and the same seeds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.params import EvaluateSettings
from ..config.round import Round
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import InputError
from ..rewards.pass_rates import pass_rates
from ..rewards.totals import part_means
from ..rl.experience import per_token
from ..rl.generation import AnswerGenerator, as_groups, flattened, requests_for
from ..rl.metrics import describe, episode_metrics
from ..rl.reward_inputs import prompt_text
from ..rl.scoring import Scorers, training_rewards
from ..rl.weight_sync import log_prob_gap, require_small_gap
from ..rounds.evaluations import algorithm_of, with_gains_and_ids
from ..rounds.prompts import gate_prompts
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import SFT_MODEL
from ..storage.lineage import read_record, record_id
from ..storage.samples import Answer
from ..training.data_order import Stream

NOTHING_HELD_OUT = (
    "Skipped, because no prompts are held out. That takes data.held_out above 0, and at least two prompts."
)


@dataclass(frozen=True)
class EvaluatedModel:
    """One of the models that answer."""

    #: `baseline`, `policy` or `champion`, as in the results.
    name: str
    #: What the progress bar calls it.
    title: str
    folder: Path


def run(context: Context) -> None:
    """Have each model answer the held-out prompts, and write the metrics and the answers."""
    trained_stage = context.stage.removeprefix("evaluate_")
    if not context.uses:
        _skip(context, f"Skipped, because {trained_stage} was.")
        return

    this_round = context.round
    if not (context.is_in_round or context.locations.is_ppo_round):
        this_round = Round()  # outside a round, a model is measured as in a first one
    records = gate_prompts(context.root, this_round, context.params)
    if not records:
        _skip(context, NOTHING_HELD_OUT)
        return

    trained = context.root / "models" / trained_stage
    baseline = context.root / context.uses["reference"].source.name
    models = [EvaluatedModel("baseline", "the baseline", baseline), EvaluatedModel("policy", "the new model", trained)]
    if this_round.parent != SFT_MODEL:
        models.append(EvaluatedModel("champion", "the champion", context.root / this_round.parent))

    evaluator = Evaluator(context, records)
    answers = evaluator.answer_with_all(models)

    metrics = {}
    for name, model_answers in answers.items():
        metrics[name] = _metrics(model_answers, answers["baseline"], evaluator.score_names, context.params.evaluate)
    # The new model's metrics are at the top level, and those of the others are under their names.
    results = metrics.pop("policy")
    results["prompts"] = len(records)
    results["algorithm"] = algorithm_of(read_record(trained))
    results["baseline_model"] = baseline.name
    for model in models:
        results[f"{model.name}_id"] = record_id(model.folder)
    results |= metrics

    rows = _side_by_side(records, answers, context.params.evaluate.samples_per_prompt)
    context.write_results(with_gains_and_ids(results, rows, context.inputs, _environment(context, trained)))
    context.write_samples(rows)


def _skip(context: Context, note: str) -> None:
    context.report.note(note)
    context.write_results({"skipped": True})
    context.write_samples([])


class Evaluator:
    """Samples and scores the models' answers. Making one starts the workers."""

    def __init__(self, context: Context, records: list[PreparedRow]) -> None:
        self.context = context
        self.settings = context.params.evaluate
        self.records = records
        self.renderer = Renderer(load_tokenizer(context.root / SFT_MODEL))

        reward = training_rewards(context, self.renderer)
        judge = Scorers(context, self.renderer)
        if self.settings.judge:
            judge.add("judge", self.settings.judge.model, label=self.settings.judge.label)
        self.scorers = {"reward": reward, "judge": judge}
        #: Those of `reward` and `judge` that the settings have.
        self.score_names = [name for name, scorers in self.scorers.items() if scorers]
        self._check_pass_part()

        self.new_tokens = context.uses["sampler"].reads.new_tokens or 0
        self.generator = AnswerGenerator(context, self.renderer, self.settings.temperature)
        self.workers = context.start(**reward.specs, **judge.specs)
        self.sampler = self.workers["sampler"]

    def answer_with_all(self, models: Sequence[EvaluatedModel]) -> dict[str, list[Answer]]:
        """Return each model's scored answers, from a checkpoint if there is one."""
        context = self.context
        size = self.settings.samples_per_prompt
        batch_size = self.sampler.prompts_per_call(size, self.new_tokens)
        batches_done, answers = context.checkpoints.restore({})
        answers = answers or {model.name: [] for model in models}

        for model in models:
            prompts_done = len(answers[model.name]) // size
            context.report.phase(f"answering with {model.title}", len(self.records), "prompts", prompts_done)
            role = self._load(model)
            for first in range(prompts_done, len(self.records), batch_size):
                batch = self.records[first : first + batch_size]
                new_answers = self._answer_batch(role, batch, first)
                # A new dictionary, because a stop may still save the one that was last offered.
                answers = answers | {model.name: answers[model.name] + new_answers}
                context.report.advance(len(batch))
                batches_done += 1
                context.checkpoints.offer(batches_done, answers, {})
        return answers

    def _check_pass_part(self) -> None:
        pass_part = self.settings.pass_part
        parts = self.scorers["reward"].weights
        if pass_part and pass_part.partition("/")[0] not in parts:
            known = ", ".join(parts) or "none"
            raise InputError(f"evaluate.pass_part is {pass_part}, but the reward's parts are: {known}.")

    def _load(self, model: EvaluatedModel) -> str:
        """Give the sampler a model's weights. Returns the name of the workers that hold the same model."""
        if model.name == "baseline":  # the sampler starts with these weights
            return "reference"
        policy = self.workers["policy"]
        if model.name == "champion":
            policy.replace(self.context.spec_of(self.context.uses["policy"], model.folder))
        self.sampler.load_weights(policy)
        return "policy"

    def _answer_batch(self, role: str, records: list[PreparedRow], first: int) -> list[Answer]:
        """Sample and score answers, and measure their KL to the baseline. `role` holds the model that answers."""
        seed = (self.context.params.seed, Stream.EVALUATION)
        requests = requests_for(records, first, self.settings.samples_per_prompt, *seed)
        samples = self.generator.generate(self.sampler, requests)

        groups = as_groups(records, samples)
        temperature = self.settings.temperature or 1.0  # greedy answers have their log-probs at 1
        model_pass = self.workers[role].infer(groups, temperature)
        baseline_pass = model_pass
        if role != "reference":
            baseline_pass = self.workers["reference"].infer(groups, temperature)

        scores = {}
        for name, scorers in self.scorers.items():
            scores[name] = scorers.score(self.workers, records, samples).result()
        require_small_gap(self.context, log_prob_gap(samples, model_pass.result()))
        log_probs = per_token(model_pass.result())
        baseline_log_probs = per_token(baseline_pass.result())

        answers = []
        for index, sample in enumerate(flattened(samples)):
            answer = describe(sample, scores["reward"][index], self.renderer)
            answer["kl"] = float((log_probs[index] - baseline_log_probs[index]).sum())
            answer["judge"] = scores["judge"][index].total
            answer["unscored"] = [name for name in self.score_names if scores[name][index].total is None]
            answers.append(answer)
        return answers


def _mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return float(np.mean(known))


def _win_rate(answers: list[Answer], baseline: list[Answer], score: str) -> float | None:
    """Return the share of answers that beat the baseline's answer with the same seed. A tie counts as half."""
    outcomes = []
    for answer, baseline_answer in zip(answers, baseline, strict=True):
        if answer[score] is not None and baseline_answer[score] is not None:
            outcomes.append((np.sign(answer[score] - baseline_answer[score]) + 1) / 2)
    return _mean(outcomes)


def _pass_rates(answers: list[Answer], settings: EvaluateSettings, score: str) -> dict[str, Any]:
    if settings.pass_part:
        values = [answer.get("parts", {}).get(settings.pass_part) for answer in answers]
    else:
        values = [answer[score] for answer in answers]

    size = settings.samples_per_prompt
    passes_by_prompt = []
    for start in range(0, len(values), size):
        known = [value for value in values[start : start + size] if value is not None]
        passes_by_prompt.append([value >= settings.pass_score for value in known])
    return pass_rates(passes_by_prompt, size)


def _metrics(
    answers: list[Answer], baseline: list[Answer], score_names: list[str], settings: EvaluateSettings
) -> dict[str, Any]:
    """Return one model's metrics. The win rate and pass@k go by the first of `score_names`.

    An answer that lacks a score is counted as unscored, and left out of that score's mean and of the win rate.
    """
    metrics: dict[str, Any] = {}
    sound_answers = [answer for answer in answers if not answer.get("problem")]
    for name in ("reward", "kl", "length", "judge", "finished", "repetition"):
        metrics[name] = _mean(answer[name] for answer in sound_answers)

    metrics["win_rate"] = None
    metrics["unscored"] = sum(1 for answer in answers if answer.get("unscored"))
    metrics["parts"] = part_means([answer.get("parts", {}) for answer in answers])
    if score_names:
        metrics["win_rate"] = _win_rate(answers, baseline, score_names[0])
        metrics |= _pass_rates(answers, settings, score_names[0])
    return metrics | episode_metrics(answers)


def _side_by_side(records: list[PreparedRow], answers: dict[str, list[Answer]], size: int) -> list[dict[str, Any]]:
    """Make a row for each prompt and seed, with every model's answer."""
    rows = []
    for index in range(len(records) * size):
        number = index // size
        row: dict[str, Any] = {"group": number, "prompt": prompt_text(records[number])}
        for name, model_answers in answers.items():
            row[name] = model_answers[index]
        rows.append(row)
    return rows


def _environment(context: Context, trained: Path) -> list[Any] | None:
    """Return the name and the hash of the environment that gives a part of the reward, if there is one."""
    if not context.plays_episodes:
        return None
    inputs = read_record(trained).get("inputs", {})
    return [context.params.ppo.environment, inputs.get("data/links/ppo_environment")]
