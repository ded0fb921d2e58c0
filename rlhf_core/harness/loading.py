"""Loads benchmarks with the harness, refuses those that cannot run, and runs the others."""

import difflib
import functools
import io
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.group import Group as TaskGroup
from lm_eval.api.metrics import mean
from lm_eval.api.registry import metric_registry
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from ..config.params import EvaluateSettings
from ..errors import InputError, RlhfError, first_line
from ..models.remote_code import code_is_trusted
from ..runtime.events import Reporter
from . import CODE_CONSENT
from .language_model import WorkerLanguageModel, decoding_of, ignored_options
from .scores import BenchmarkResult, Sample, ScoredTask, score_benchmark
from .task_files import (
    TaskConfig,
    is_task_file,
    member_names,
    metric_names,
    read_task_file,
    task_configs,
    task_path,
    tasks_beside,
)
from .workers import BenchmarkWorkers, Responses

_NEEDS_CONSENT = f"runs the code that the model writes, with no sandbox. To allow that, set {CODE_CONSENT}=1."
#: What a trial gives in place of a model's response, for each kind of request.
_STAND_IN_RESPONSES = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0, "generate_until": "An answer."}


@contextmanager
def _as_in_the_harness(root: Path) -> Iterator[None]:
    """Run the harness as its command would in the workspace, with its seeds, but without its progress bars."""
    with ExitStack() as stack:
        stack.enter_context(chdir(root))
        stack.enter_context(redirect_stderr(io.StringIO()))

        # Some tasks shuffle their choices with these, and every model has to get the same order.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield


def _may_run_written_code() -> bool:
    return os.environ.get(CODE_CONSENT) == "1"


@dataclass(frozen=True)
class Benchmark:
    """A task of the harness, or a group of them that has a score of its own."""

    name: str
    #: The harness's objects, by name.
    tasks: Mapping[str, Any]
    group: Any | None
    root: Path
    settings: EvaluateSettings

    def run(self, workers: BenchmarkWorkers, responses: Responses, seed: int) -> BenchmarkResult:
        """Have a model answer the benchmark, and score it."""
        if self.settings.benchmark_chat and not workers.renderer.is_chat:
            raise InputError(f"evaluate.benchmark_chat is true, but {workers.folder} has no chat template.")
        model = WorkerLanguageModel(workers, responses, self.settings.benchmark_length, seed)
        groups = {}
        if self.group:
            groups = {group.name: group for group in [self.group, *self.group.get_all_groups()]}

        with _as_in_the_harness(self.root):
            for task in self.tasks.values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            results = evaluate(
                lm=model,
                task_dict={"tasks": dict(self.tasks), "groups": groups},
                limit=self.settings.benchmark_items,
                bootstrap_iters=0,
                apply_chat_template=self.settings.benchmark_chat,
                fewshot_as_multiturn=self.settings.benchmark_chat,
                confirm_run_unsafe_code=_may_run_written_code(),
            )
            return self._score(results, model.max_length)

    def _main_metric(self, samples: Mapping[str, Sequence[Sample]]) -> tuple[str, str]:
        """Return the first metric that the group or the task lists, and the first filter."""
        first_task, first_samples = next(iter(samples.items()))
        measured = first_samples[0]["metrics"]
        filter_name = first_samples[0]["filter"]
        if self.group:
            aggregate = self.group.aggregate_metric_list[0]
            return aggregate.metric, (aggregate.filter_list or [filter_name])[0]

        listed = [metric for metric in self.tasks[first_task].aggregation() if metric in measured]
        return (listed or measured)[0], filter_name

    def _score(self, results: Mapping[str, Any], max_length: int) -> BenchmarkResult:
        metric, filter_name = self._main_metric(results["samples"])
        is_weighted_by_size = not self.group or self.group.aggregate_metric_list[0].weight_by_size

        scored = []
        for name, task in self.tasks.items():
            filtered = [sample for sample in results["samples"][name] if sample["filter"] == filter_name]
            samples = [sample for sample in filtered if metric in sample["metrics"]]
            weight = 1
            if is_weighted_by_size:
                weight = len(samples)
            if samples:
                scored.append(ScoredTask(name, samples, task.aggregation().get(metric, mean), weight))
        if not scored:
            raise InputError(f"No task of the benchmark {self.name} has its metric, {metric} under {filter_name}.")

        higher_is_better = self.tasks[scored[0].name].higher_is_better().get(metric) is not False
        return score_benchmark(scored, metric, higher_is_better, results["results"][self.name], max_length)


@functools.cache
def _built_in_tasks() -> TaskManager:
    """Index the tasks that come with the harness. It reads some ten thousand files."""
    return TaskManager()


def _require_built_in(name: str, where: str) -> None:
    known = _built_in_tasks().all_tasks
    if name in known:
        return
    advice = "`lm-eval ls tasks` lists them, and the name of a task file of your own ends in .yaml."
    similar = difflib.get_close_matches(name, known, n=3)
    if similar:
        advice = f"Did you mean {' or '.join(similar)}?"
    raise InputError(f"{where}: lm-eval has no task or group named {name}. {advice}")


def _require_known_metrics(path: Path, configs: Sequence[TaskConfig]) -> None:
    """Refuse a metric that the harness lacks. It would fetch code of that name from the hub, and run it."""
    if code_is_trusted() or any("process_results" in config for config in configs):
        return
    for config in configs:
        for metric in metric_names(config):
            if metric not in metric_registry:
                raise InputError(
                    f"evaluate.benchmarks: {path}: lm-eval has no metric named {metric}. To fetch and run the hub's "
                    "metric of that name, set `trust_remote_code: true` in cluster.yaml."
                )


def _load_file(path: Path) -> Mapping[str, Any]:
    """Load a task file. The members of a group are looked for beside it, and then among the harness's own tasks."""
    group = read_task_file(path).get("group")
    configs = list(task_configs(path).values())
    _require_known_metrics(path, configs)
    if not group:
        return TaskManager(include_defaults=False).load([str(path)])

    beside = tasks_beside(path)
    if beside.get(group) != [path]:
        raise InputError(f"evaluate.benchmarks: {path} must be the only .yaml file in its folder that defines {group}.")
    built_in = [name for config in configs for name in member_names(config) if name not in beside]
    for name in built_in:
        _require_built_in(name, f"evaluate.benchmarks: {path}")
    # The harness can load a group only by its name.
    return TaskManager(include_path=path.parent, include_defaults=bool(built_in)).load([group])


def _with_own_scores(item: Any) -> list[Any]:
    """Return a task or a group, or else the members of a group that does not say how to combine their scores."""
    if not isinstance(item, TaskGroup) or item.has_aggregation:
        return [item]
    return [inner for member in item for inner in _with_own_scores(member)]


def _load_entry(root: Path, settings: EvaluateSettings, entry: str) -> list[Benchmark]:
    if is_task_file(entry):
        loaded = _load_file(task_path(root, entry))
    else:
        _require_built_in(entry, "evaluate.benchmarks")
        loaded = _built_in_tasks().load([entry])

    items = list(loaded["tasks"].values())
    if loaded["groups"]:
        items = _with_own_scores(next(iter(loaded["groups"].values())))
    if not loaded["tasks"]:
        raise InputError(f"evaluate.benchmarks: {entry} has no tasks.")

    benchmarks = []
    for item in items:
        if isinstance(item, TaskGroup):
            tasks = {task.task_name: task for task in item.get_all_tasks()}
            benchmarks.append(Benchmark(item.name, tasks, item, root, settings))
        else:
            benchmarks.append(Benchmark(item.task_name, {item.task_name: item}, None, root, settings))
    return benchmarks


def _check_task(name: str, task: Any, settings: EvaluateSettings, report: Reporter) -> None:
    """Refuse a task that cannot run here, or whose items cannot be turned into requests."""
    where = f"evaluate.benchmarks: {name}"
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"{where} needs images or sound, and only text is supported.")
    if getattr(task, "UNSAFE_CODE", False) and not _may_run_written_code():
        raise InputError(f"{where} {_NEEDS_CONSENT}")

    if task.get_config("output_type") == "generate_until":
        options = task.get_config("generation_kwargs") or {}
        new_tokens = decoding_of(options).max_new_tokens
        if new_tokens >= settings.benchmark_length:
            raise InputError(
                f"{where} writes up to {new_tokens:,} tokens, which leaves its prompts no room. "
                f"Raise evaluate.benchmark_length from {settings.benchmark_length:,}."
            )
        ignored = ignored_options(options)
        if ignored:
            report.warn_once(f"options of {ignored}", f"{where} sets {', '.join(ignored)}, which is ignored.")

    if task.get_config("num_fewshot") is None:
        task.set_config("num_fewshot", 0)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    task.build_all_requests(limit=settings.benchmark_items)


def _trial_metrics(task: Any) -> set[str]:
    """Score a stand-in answer to a task's first item, and return the names of the metrics that it gets."""
    task.build_all_requests(limit=1)
    for request in task.instances:
        request.resps = [_STAND_IN_RESPONSES[request.request_type]] * request.repeats
    task.apply_filters()

    first = task.instances[0]
    metrics = set()
    for filter_name in first.filtered_resps:
        responses = [request.filtered_resps[filter_name] for request in task.instances]
        metrics.update(task.process_results(first.doc, responses))
    return metrics


def _try_scoring(benchmark: Benchmark) -> None:
    """Run the filters and the metrics of a user's own benchmark, so that a fault shows before any training."""
    metrics = set()
    for name, task in benchmark.tasks.items():
        task_metrics = _trial_metrics(task)
        if not task_metrics:
            raise InputError(f"evaluate.benchmarks: {name} computes no metric. Check the names in its `metric_list`.")
        metrics |= task_metrics

    if benchmark.group:
        wanted = benchmark.group.aggregate_metric_list[0].metric
        if wanted not in metrics:
            raise InputError(f"evaluate.benchmarks: {benchmark.name} averages {wanted}, which none of its tasks has.")


def _reason(error: BaseException) -> str:
    """Describe an error. `datasets` keeps the one that says what is wrong with a file as the cause of its own."""
    if CODE_CONSENT in str(error):  # some tasks ask as their module is imported, in a message of many lines
        return f"it {_NEEDS_CONSENT}"
    if error.__cause__:
        return f"{first_line(error)} ({first_line(error.__cause__)})"
    return first_line(error)


def load_entries(root: Path, settings: EvaluateSettings, report: Reporter) -> list[Benchmark]:
    """Load all that `evaluate.benchmarks` names, with its data."""
    root = root.resolve()
    benchmarks: dict[str, Benchmark] = {}
    for entry in settings.benchmarks:
        try:
            with _as_in_the_harness(root):
                loaded = _load_entry(root, settings, entry)
                for benchmark in loaded:
                    for name, task in benchmark.tasks.items():
                        _check_task(name, task, settings, report)
                    if is_task_file(entry):
                        _try_scoring(benchmark)
        except RlhfError:
            raise
        except Exception as error:  # a task's templates, code and data may raise anything
            raise InputError(f"evaluate.benchmarks: lm-eval cannot load {entry}: {_reason(error)}") from None

        for benchmark in loaded:
            if benchmark.name in benchmarks:
                raise InputError(f"evaluate.benchmarks has two benchmarks named {benchmark.name}. Keep one.")
            benchmarks[benchmark.name] = benchmark
    return list(benchmarks.values())
