"""Has several models answer the same prompts with the same seeds, and the same benchmarks, on one set of workers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..config.params import EvaluateSettings
from ..config.tasks import Task
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..errors import InputError
from ..harness.benchmarks import load_benchmarks
from ..harness.scores import BenchmarkResult
from ..harness.workers import BenchmarkWorkers, Responses
from ..rl.experience import per_token
from ..rl.generation import AnswerGenerator, as_groups, flattened, requests_for
from ..rl.metrics import describe
from ..rl.scoring import Scorers, training_rewards
from ..rl.weight_sync import PROBE_ANSWERS, PROBE_TOKENS, log_prob_gap, require_small_gap
from ..stage_inputs.context import Context
from ..storage.samples import Answer
from ..training.data_order import Stream
from ..trajectories import Group, SamplingOptions, SamplingRequest

#: In a checkpoint, each model's answers are under its name, and the benchmarks' progress is under this key.
_BENCHMARKS = ""


@dataclass(frozen=True)
class EvaluatedModel:
    """One of the models that answer."""

    #: Its key in the results, such as `baseline`, `policy` or `champion`.
    name: str
    #: What the progress bar calls it.
    title: str
    folder: Path


@dataclass(frozen=True)
class Evaluation:
    """What the models answered, and how that was scored. The first model is the baseline."""

    settings: EvaluateSettings
    tasks: Sequence[Task]
    records: Sequence[PreparedRow]
    #: Those of `reward` and `judge` that scored the answers.
    score_names: Sequence[str]
    #: By model: `samples_per_prompt` answers to each record, in order.
    answers: dict[str, list[Answer]]
    #: By model, and then by benchmark.
    benchmarks: dict[str, dict[str, BenchmarkResult]]


def rendered_by(renderer: Renderer, records: Sequence[PreparedRow]) -> list[PreparedRow]:
    """Return the prompts in the tokens of another model than the one that they were prepared for."""
    return [replace(record, group=Group(renderer.prompt_ids(record.prompt, record.tools), [])) for record in records]


class Evaluator:
    """Samples and scores the answers of any number of models, which differ only in their weights.

    The first model is the baseline: the workers `sampler` and `reference` start with it. The others take turns in the
    workers `policy`, which send each to the sampler. `records` hold tokens of `renderer`, and may be empty.
    """

    def __init__(
        self, context: Context, records: Sequence[PreparedRow], models: Sequence[EvaluatedModel], renderer: Renderer
    ) -> None:
        self.context = context
        self.settings = context.params.evaluate
        self.records = records
        self.models = models
        self.renderer = renderer

        reward = training_rewards(context, renderer)
        judge = Scorers(context, renderer)
        if self.settings.judge:
            judge.add("judge", self.settings.judge.model, label=self.settings.judge.label)
        self.scorers = {"reward": reward, "judge": judge}
        self.score_names = [name for name, scorers in self.scorers.items() if scorers]
        self._check_pass_part()

        settings = self.settings
        self.generator = AnswerGenerator(context, renderer, settings.temperature, settings.top_p, settings.top_k)
        self.benchmarks = load_benchmarks(context.root, settings, context.report)

        self.workers: dict[str, Any] = {}
        #: The model that the workers `policy` hold.
        self._in_policy: EvaluatedModel | None = None
        self._saves = 0
        #: Nothing in it is changed in place, because a stop may still save the state that was last offered.
        self._state: dict[str, Any] = {}

    def run(self) -> Evaluation:
        """Start the workers, and return all answers and scores. What a checkpoint has is not done again."""
        self._start_workers()
        self._saves, state = self.context.checkpoints.restore({})
        self._state = {_BENCHMARKS: {}} | {model.name: [] for model in self.models} | (state or {})

        for model in self.models:
            if not self._has_finished(model):
                role = self._load(model)
                self._answer_prompts(model, role)
                self._answer_benchmarks(model, role)

        answers = {model.name: self._state[model.name] for model in self.models}
        benchmarks = {model.name: self._benchmark_progress(model)["results"] for model in self.models}
        return Evaluation(self.settings, self.context.tasks, self.records, self.score_names, answers, benchmarks)

    def _check_pass_part(self) -> None:
        pass_part = self.settings.pass_part
        parts = self.scorers["reward"].weights
        if pass_part and pass_part.partition("/")[0] not in parts:
            known = ", ".join(parts) or "none"
            raise InputError(f"evaluate.pass_part is {pass_part}, but the reward's parts are: {known}.")

    def _start_workers(self) -> None:
        context = self.context
        specs = self.scorers["reward"].specs | self.scorers["judge"].specs
        for name in ("sampler", "reference"):
            specs[name] = context.spec_of(context.uses[name], self.models[0].folder)
        if len(self.models) > 1:
            self._in_policy = self.models[1]
            specs["policy"] = context.spec_of(context.uses["policy"], self._in_policy.folder)
        self.workers = context.start(**specs)

    def _save(self, key: str, value: Any) -> None:
        self._state = self._state | {key: value}
        self._saves += 1
        self.context.checkpoints.offer(self._saves, self._state, {})

    def _prompts_done(self, model: EvaluatedModel) -> int:
        return len(self._state[model.name]) // self.settings.samples_per_prompt

    def _has_finished(self, model: EvaluatedModel) -> bool:
        benchmarks_done = len(self._benchmark_progress(model)["results"])
        return self._prompts_done(model) == len(self.records) and benchmarks_done == len(self.benchmarks)

    def _load(self, model: EvaluatedModel) -> str:
        """Give the sampler a model's weights. Returns the name of the workers that hold the same model."""
        if model == self.models[0]:  # the sampler starts with these weights
            return "reference"

        self.context.report.phase(f"loading {model.title}", 1, "models")
        policy = self.workers["policy"]
        if model != self._in_policy:
            policy.replace(self.context.spec_of(self.context.uses["policy"], model.folder))
            self._in_policy = model
        self.workers["sampler"].load_weights(policy)

        # Otherwise the answers to the prompts prove that the weights have arrived.
        if self.generator.options.is_truncated or self._prompts_done(model) == len(self.records):
            self._probe_sampler()
        self.context.report.advance()
        return "policy"

    def _probe_sampler(self) -> None:
        """Have each engine write a few tokens, and stop if their log-probs are not those of the workers `policy`."""
        sampler = self.workers["sampler"]
        prompt = self.renderer.prompt_ids([{"role": "user", "content": "Hello"}])
        requests = [SamplingRequest(prompt, list(range(PROBE_ANSWERS)))] * len(sampler.ranks)
        limit = min(PROBE_TOKENS, self.generator.options.max_new_tokens)
        samples = sampler.generate(requests, SamplingOptions(limit, 1.0, []))

        groups = [Group(prompt, [sample.tokens for sample in answers]) for answers in samples]
        for answers, outputs in zip(samples, self.workers["policy"].infer(groups).result(), strict=True):
            require_small_gap(self.context, log_prob_gap([answers], [outputs]))

    # Prompts

    def _answer_prompts(self, model: EvaluatedModel, role: str) -> None:
        if not self.records:
            return
        report = self.context.report
        limit = self.generator.options.max_new_tokens
        batch_size = self.workers["sampler"].prompts_per_call(self.settings.samples_per_prompt, limit)

        prompts_done = self._prompts_done(model)
        report.phase(f"answering with {model.title}", len(self.records), "prompts", prompts_done)
        for first in range(prompts_done, len(self.records), batch_size):
            batch = self.records[first : first + batch_size]
            new_answers = self._answer_batch(role, batch, first)
            report.advance(len(batch))
            self._save(model.name, self._state[model.name] + new_answers)

    def _answer_batch(self, role: str, records: Sequence[PreparedRow], first: int) -> list[Answer]:
        """Sample and score answers, and measure their KL to the baseline. `role` holds the model that answers."""
        seed = (self.context.params.seed, Stream.EVALUATION)
        requests = requests_for(records, first, self.settings.samples_per_prompt, *seed)
        samples = self.generator.generate(self.workers["sampler"], requests)

        groups = as_groups(records, samples)
        temperature = self.settings.temperature or 1.0  # greedy answers have their log-probs at 1
        model_pass = self.workers[role].infer(groups, temperature)
        baseline_pass = model_pass
        if role != "reference":
            baseline_pass = self.workers["reference"].infer(groups, temperature)

        scores = {}
        for name, scorers in self.scorers.items():
            scores[name] = scorers.score(self.workers, records, samples).result()
        if not self.generator.options.is_truncated:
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

    # Benchmarks

    def _benchmark_progress(self, model: EvaluatedModel) -> dict[str, Any]:
        """Return the `results` of the benchmarks that a model has finished, and its `responses` to the next."""
        return self._state[_BENCHMARKS].get(model.name, {"results": {}, "responses": []})

    def _save_benchmarks(self, model: EvaluatedModel, results: dict[str, BenchmarkResult], responses: list) -> None:
        progress = {"results": results, "responses": responses}
        self._save(_BENCHMARKS, self._state[_BENCHMARKS] | {model.name: progress})

    def _answer_benchmarks(self, model: EvaluatedModel, role: str) -> None:
        for benchmark in self.benchmarks:
            progress = self._benchmark_progress(model)
            results = progress["results"]
            if benchmark.name in results:
                continue

            workers = BenchmarkWorkers(self.workers["sampler"], self.workers[role], self.renderer, model.folder)
            save = partial(self._save_benchmarks, model, results)
            title = f"{benchmark.name} with {model.title}"
            responses = Responses(progress["responses"], save, self.context.report, title)
            result = benchmark.run(workers, responses, self.context.params.seed)
            self._save_benchmarks(model, results | {benchmark.name: result}, [])
