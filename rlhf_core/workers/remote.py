"""The driver's side of the workers: it starts them, divides work among ranks and puts the results together.

`ranks.call("step", ...)` calls that method of the worker on every rank, and `ranks.each` does so with other arguments
for each. A name with a colon is a function or a class instead. `turn=False` marks a call that does not wait for the
role's turn on devices that it shares.
"""

import itertools
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..cluster.worker_group import Pending, WorkerGroup
from ..cluster.worker_set import WorkerSet
from ..diagnostics.throughput import Effort
from ..models.adapters import AdapterBase
from ..planner.model_uses import role_of
from ..runtime.events import Reporter
from ..runtime.threads import run_in_threads
from ..storage.chunks import index_format_1, read_file
from ..storage.store import TRANSFERS, Store
from ..trajectories import Group
from .partitioning import GroupPiece, balance, partition, regroup
from .remote_sampler import RemoteSampler, sampler_engine
from .specs import AnswerOutput, ClassifierSpec, LossTask, ModelSpec, SamplerSpec

WorkerSpec = ModelSpec | ClassifierSpec | SamplerSpec

#: Workers' code is named by strings, so that the driver does not have to import torch.
_DEVICE = f"{__package__}.device"
#: The function by which the workers of a group find each other. A classifier's workers have no need to.
_JOIN_FUNCTIONS: dict[type, str] = {
    ModelSpec: f"{_DEVICE}:join_group",
    SamplerSpec: f"{__package__}.shared_queue:join_engines",
}
#: From the slowest to the fastest.
_PRECISIONS = ("fp32", "fp16", "bf16")


def _by_group(shards: list[list[GroupPiece]], results: list[list[list[AnswerOutput]]]) -> list[list[AnswerOutput]]:
    """Put each rank's outputs for its pieces together, by group."""
    pieces = list(itertools.chain.from_iterable(shards))
    outputs = list(itertools.chain.from_iterable(results))
    return regroup(pieces, outputs)


def _sum_statistics(shares: list[dict[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for share in shares:
        total.update(share)
    return dict(total)


class RemoteModel:
    """A model whose ranks each run a `ModelWorker`."""

    def __init__(self, ranks: WorkerGroup, spec: ModelSpec, precision: str) -> None:
        self.ranks = ranks
        self.spec = spec
        self.precision = precision
        #: Whether its ranks pack rows. They find that out as they load the model.
        self.is_packed = True
        #: The sampler that its ranks are connected to, for sending weights.
        self.connected: RemoteSampler | None = None

    def replace(self, spec: ModelSpec) -> None:
        """Load another model into the same processes."""
        self.spec = spec
        self.connected = None
        self.ranks.call(_worker_class(spec), spec, self.precision).result()

    def reset(self) -> None:
        """Load the model again from its files, and so undo all training."""
        self.replace(self.spec)

    def _partition(self, groups: Sequence[Group], whole: bool = False) -> list[list[GroupPiece]]:
        return partition(groups, len(self.ranks), self.spec.layout.micro_batch_tokens, self.is_packed, whole)

    def _partition_task(self, task: LossTask) -> list[list[GroupPiece]]:
        groups = [example.group for example in task.examples]
        return self._partition(groups, whole=task.objective.compares_answers)

    def infer(
        self, groups: Sequence[Group], temperature: float = 1.0, without_adapters: bool = False
    ) -> Pending[list[list[AnswerOutput]]]:
        """Start forward passes without gradients. The result has the model's output for each answer of each group."""
        shards = self._partition(groups)
        arguments = []
        for shard in shards:
            rank_groups = [piece.of(groups) for piece in shard]
            arguments.append((rank_groups, temperature, without_adapters))
        return self.ranks.each("infer", arguments).then(partial(_by_group, shards))

    def step(self, tasks: Sequence[LossTask], rate: float) -> Pending[dict[str, float]]:
        """Start one optimiser step, at this learning rate, on the sum of the tasks. The result is its statistics."""
        tasks_by_rank: list[list[LossTask]] = [[] for _ in range(len(self.ranks))]
        answer_count = 0
        for task in tasks:
            answer_count += sum(len(example.group.answers) for example in task.examples)
            for rank_tasks, shard in zip(tasks_by_rank, self._partition_task(task), strict=True):
                examples = [task.examples[piece.index].only(*piece.answers) for piece in shard]
                rank_tasks.append(replace(task, examples=examples))

        arguments = [(rank_tasks, rate, answer_count) for rank_tasks in tasks_by_rank]
        return self.ranks.each("step", arguments).then(_sum_statistics)

    def step_with_outputs(self, task: LossTask, rate: float) -> tuple[dict[str, float], list[list[AnswerOutput]]]:
        """Take an optimiser step. Returns its statistics, and what `infer` would have given before it."""
        statistics = self.step([replace(task, keeps_outputs=True)], rate).result()
        outputs_by_rank = self.ranks.call("take_outputs").result()
        return statistics, _by_group(self._partition_task(task), outputs_by_rank)

    def take_effort(self) -> list[Effort]:
        """Return what each rank's optimiser steps have computed since the last call, and in what time."""
        return self.ranks.call("take_effort", turn=False).result()

    def update_average(self) -> None:
        """Move the weights' moving average towards the current weights."""
        self.ranks.call("update_average", turn=False).result()

    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        """Start to write a checkpoint. Returns the record that `restore` needs, valid once `finish_save` has waited."""
        # The token keeps a worker that an earlier attempt left behind from writing over these files.
        token = uuid.uuid4().hex[:8]
        records = self.ranks.call("start_save", target, token, in_background, turn=False).result()

        indexes = []
        for record in records:
            indexes += record["indexes"]
        return {**records[0], "indexes": indexes}

    def finish_save(self, block: bool = True) -> None:
        """Raise the error of a save that has failed. With `block`, wait for the save to end."""
        self.ranks.call("finish_save", block, turn=False).result()

    def _index_old_format(self, source: Store, saved: Mapping[str, Any]) -> list[bytes]:
        """Make indexes for a checkpoint of format 1, which has none. The ranks verify its files between them."""
        files = sorted(saved["files"].items())
        rank_count = len(self.ranks)
        arguments = [(source, dict(files[rank::rank_count])) for rank in range(rank_count)]
        return self.ranks.each(f"{index_format_1.__module__}:{index_format_1.__name__}", arguments).result()

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        """Load a checkpoint, whatever number of ranks and ZeRO stage it was written with."""
        if "files" in saved:
            indexes = self._index_old_format(source, saved)
        else:
            indexes = run_in_threads([partial(read_file, source / name) for name in saved["indexes"]], TRANSFERS)
        self.ranks.call("load_state", source, indexes, saved).result()
        self.ranks.call("spread_state").result()

    def export(self, target: Store, averaged: bool = False) -> dict[str, str]:
        """Write the weights, or their moving average, as safetensors files. Returns the file of each tensor."""
        file_of: dict[str, str] = {}
        for written_by_rank in self.ranks.call("export", target, averaged).result():
            file_of.update(written_by_rank)
        return file_of

    def export_adapter(self, target: Store, base: AdapterBase) -> None:
        """Write the LoRA adapter, which applies to `base`."""
        self.ranks.call("export_adapter", target, base).result()


class RemoteClassifier:
    """A sequence classifier whose ranks each run a `ClassifierWorker`."""

    def __init__(self, ranks: WorkerGroup) -> None:
        self.ranks = ranks

    def score(self, texts: Sequence[tuple[str, ...]]) -> Pending[list[float]]:
        """Start to score the items, each of which is one text or a pair of a prompt and an answer."""
        lengths = [len("".join(item)) for item in texts]
        shards = balance(lengths, len(self.ranks))
        arguments = []
        for shard in shards:
            rank_texts = [texts[index] for index in shard]
            arguments.append((rank_texts,))

        def in_original_order(scores_by_rank: list[list[float]]) -> list[float]:
            score_of: dict[int, float] = {}
            for shard, scores in zip(shards, scores_by_rank, strict=True):
                score_of.update(zip(shard, scores, strict=True))
            return [score_of[index] for index in range(len(score_of))]

        return self.ranks.each("score", arguments).then(in_original_order)


def _worker_class(spec: WorkerSpec) -> str:
    """Return the class of the worker for a spec, as `module:Class`."""
    if isinstance(spec, ModelSpec):
        return f"{__package__}.model:ModelWorker"
    if isinstance(spec, ClassifierSpec):
        return f"{__package__}.classifier:ClassifierWorker"
    if sampler_engine(spec.role) == "vllm":
        return f"{__package__}.vllm_sampler:VllmSampler"
    return f"{__package__}.sampler:BuiltinSampler"


def _connect_ranks(group: WorkerGroup, join_function: str) -> None:
    """Have rank 0 open a port, and all ranks meet there."""
    address = group.slots[0].address
    world = len(group)
    port = group.each(f"{_DEVICE}:listen", [(address,)], turn=False).result()[0]
    group.each(join_function, [(address, port, rank, world) for rank in range(world)], turn=False)


def open_groups(
    worker_set: WorkerSet, specs: Mapping[str, WorkerSpec], report: Reporter
) -> tuple[dict[str, WorkerGroup], str]:
    """Start the processes, with no model yet. Returns their groups, and the fastest precision that all have."""
    report.phase("starting workers", len(specs), "roles")
    groups = {name: WorkerGroup(worker_set, name, role_of(name)) for name in specs}
    for name, group in groups.items():
        module, _, _ = _worker_class(specs[name]).partition(":")
        group.introduce(module)

    workers = [{"role": worker.role, "rank": worker.rank, "pid": worker.pid} for worker in worker_set.workers.values()]
    report.emit("workers", workers=workers)

    precisions = set()
    for name, group in groups.items():
        threads = [(slot.threads,) for slot in group.slots]
        precisions.update(group.each(f"{_DEVICE}:set_up", threads, turn=False).result())
        join_function = _JOIN_FUNCTIONS.get(type(specs[name]))
        if join_function:
            _connect_ranks(group, join_function)
        report.advance()
    return groups, min(precisions, key=_PRECISIONS.index)


def _make_remote(group: WorkerGroup, spec: WorkerSpec, precision: str) -> Any:
    if isinstance(spec, SamplerSpec):
        return RemoteSampler(group, spec)
    if isinstance(spec, ModelSpec):
        return RemoteModel(group, spec, precision)
    return RemoteClassifier(group)


def _finish_loading(name: str, remote: Any, report: Reporter) -> None:
    """Wait for a role's model to be loaded, and report anything that will make it slower."""
    group = remote.ranks
    group.finish()

    padding_reason = group.call("why_padded", turn=False).result()[0]
    if padding_reason:
        remote.is_packed = False
        report.note(f"The {name} runs on padded batches, which is slower, because {padding_reason}.")

    warnings = set()
    for rank_warnings in group.call("warnings", turn=False).result():
        warnings.update(rank_warnings)
    for warning in sorted(warnings):
        report.warn(warning)

    group.call(f"{_DEVICE}:keep_freed_memory", turn=False)


def _warn_of_missing_kernels(groups: Sequence[WorkerGroup], precision: str, report: Reporter) -> None:
    calls = [group.call(f"{_DEVICE}:missing_kernels_reason", precision, turn=False) for group in groups]
    reasons: set[str] = set()
    for call in calls:
        reasons.update(reason for reason in call.result() if reason)
    for reason in sorted(reasons):
        report.warn(f"The CPU kernels could not be built, so the run is slower: {reason}. Install g++, or set CXX.")


def load_workers(
    groups: Mapping[str, WorkerGroup], specs: Mapping[str, WorkerSpec], precision: str, report: Reporter
) -> dict[str, Any]:
    """Load each group's model. Returns a `RemoteModel`, `RemoteSampler` or `RemoteClassifier` for each name."""
    report.phase("loading models", len(specs), "roles")
    # The sampler is first, so that vLLM measures a device's free memory before the other roles take theirs.
    sampler_first = sorted(specs, key=lambda name: name != "sampler")

    remotes: dict[str, Any] = {}
    for name in sampler_first:
        spec = specs[name]
        groups[name].call(_worker_class(spec), spec, precision)
        remotes[name] = _make_remote(groups[name], spec, precision)

    for name, remote in remotes.items():
        _finish_loading(name, remote, report)
        report.advance()
    _warn_of_missing_kernels([groups[name] for name in remotes], precision, report)
    return remotes


def learning_seconds(remotes: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Return, for each trained model, its first rank's seconds in the forward, backward and optimiser passes."""
    calls = {}
    for name, remote in remotes.items():
        calls[name] = remote.ranks.call("rlhf_core.runtime.timing:take_seconds", turn=False)

    seconds_by_model = {}
    for name, call in calls.items():
        seconds = call.result()[0]
        if seconds:
            seconds_by_model[name] = seconds
    return seconds_by_model


def device_peak(remotes: Mapping[str, Any]) -> int:
    """Return the peak memory use, in bytes, of the fullest device."""
    peaks = []
    for remote in remotes.values():
        peaks += remote.ranks.call(f"{_DEVICE}:peak_bytes", turn=False).result()
    return max(peaks)
