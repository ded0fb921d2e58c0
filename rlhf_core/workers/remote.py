"""The driver's side of the workers: it starts them, divides work among ranks and puts the results together."""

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
from ..models.adapters import Base
from ..planner.model_uses import role_of
from ..runtime.events import Reporter
from ..runtime.threads import side_by_side
from ..storage.chunks import index_format_1, read_file
from ..storage.store import TRANSFERS, Store
from ..trajectories import Group
from .partitioning import GroupPiece, balance, deal, regroup
from .remote_sampler import RemoteSampler, sampler_engine
from .specs import AnswerOutput, ClassifierSpec, LossTask, ModelSpec, SamplerSpec

Spec = ModelSpec | ClassifierSpec | SamplerSpec

_DEVICE = f"{__package__}.device"
#: How the workers of a group find each other. A classifier's have no need to.
_JOIN: dict[type, str] = {ModelSpec: f"{_DEVICE}:join_group", SamplerSpec: f"{__package__}.shared_queue:join_engines"}


def _by_group(shards: list[list[GroupPiece]], results: list[list[list[AnswerOutput]]]) -> list[list[AnswerOutput]]:
    """Put each rank's outputs for its pieces together, by group."""
    return regroup(list(itertools.chain(*shards)), list(itertools.chain(*results)))


def _added(shares: list[dict[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for share in shares:
        total.update(share)
    return dict(total)


class RemoteModel:
    def __init__(self, ranks: WorkerGroup, spec: ModelSpec, precision: str) -> None:
        self.ranks, self.spec, self.precision = ranks, spec, precision
        #: Whether its ranks pack rows. They find that out as they load the model.
        self.is_packed = True
        #: The sampler that its ranks have a way to.
        self.connected: RemoteSampler | None = None

    def replace(self, spec: ModelSpec) -> None:
        """Load another model into the same processes."""
        self.spec, self.connected = spec, None
        self.ranks.call(_worker_class(spec), spec, self.precision).result()

    def reset(self) -> None:
        self.replace(self.spec)

    def _deal(self, groups: Sequence[Group], whole: bool = False) -> list[list[GroupPiece]]:
        return deal(groups, len(self.ranks), self.spec.layout.micro_batch_tokens, self.is_packed, whole)

    def infer(
        self, groups: Sequence[Group], temperature: float = 1.0, without_adapters: bool = False
    ) -> Pending[list[list[AnswerOutput]]]:
        shards = self._deal(groups)
        arguments = [([piece.of(groups) for piece in shard], temperature, without_adapters) for shard in shards]
        return self.ranks.each("infer", arguments).then(lambda results: _by_group(shards, results))

    def _shards(self, task: LossTask) -> list[list[GroupPiece]]:
        return self._deal([example.group for example in task.examples], whole=task.objective.compares_answers)

    def step(self, tasks: Sequence[LossTask], rate: float) -> Pending[dict[str, float]]:
        shares: list[list[LossTask]] = [[] for _ in range(len(self.ranks))]
        for task in tasks:
            for share, shard in zip(shares, self._shards(task), strict=True):
                examples = [task.examples[piece.index].only(*piece.answers) for piece in shard]
                share.append(replace(task, examples=examples))
        answers = sum(len(example.group.answers) for task in tasks for example in task.examples)
        return self.ranks.each("step", [(share, rate, answers) for share in shares]).then(_added)

    def step_with_outputs(self, task: LossTask, rate: float) -> tuple[dict[str, float], list[list[AnswerOutput]]]:
        """Take an optimiser step. Returns its statistics, and what `infer` would have given before it."""
        statistics = self.step([replace(task, keeps_outputs=True)], rate).result()
        return statistics, _by_group(self._shards(task), self.ranks.call("take_outputs").result())

    def take_effort(self) -> list[Effort]:
        """Return what each rank's optimiser steps have computed since the last call, and in what time."""
        return self.ranks.call("take_effort", turn=False).result()

    def update_average(self) -> None:
        self.ranks.call("update_average", turn=False).result()

    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        # The token keeps a worker that an earlier attempt left behind from writing over these files.
        parts = self.ranks.call("start_save", target, uuid.uuid4().hex[:8], in_background, turn=False).result()
        return {**parts[0], "indexes": [index for part in parts for index in part["indexes"]]}

    def finish_save(self, block: bool = True) -> None:
        self.ranks.call("finish_save", block, turn=False).result()

    def _indexes(self, source: Store, saved: Mapping[str, Any]) -> list[bytes]:
        if "files" in saved:  # format 1, whose files the ranks verify between them
            files, ranks = sorted(saved["files"].items()), len(self.ranks)
            shares = [(source, dict(files[rank::ranks])) for rank in range(ranks)]
            return self.ranks.each(f"{index_format_1.__module__}:{index_format_1.__name__}", shares).result()
        return side_by_side([partial(read_file, source / name) for name in saved["indexes"]], TRANSFERS)

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        self.ranks.call("load_state", source, self._indexes(source, saved), saved).result()
        self.ranks.call("spread_state").result()

    def export(self, target: Store, averaged: bool = False) -> dict[str, str]:
        parts = self.ranks.call("export", target, averaged).result()
        return {name: file for part in parts for name, file in part.items()}

    def export_adapter(self, target: Store, base: Base) -> None:
        self.ranks.call("export_adapter", target, base).result()


class RemoteClassifier:
    def __init__(self, ranks: WorkerGroup) -> None:
        self.ranks = ranks

    def score(self, texts: Sequence[tuple[str, ...]]) -> Pending[list[float]]:
        shards = balance([sum(map(len, text)) for text in texts], len(self.ranks))
        pending = self.ranks.each("score", [([texts[index] for index in shard],) for shard in shards])

        def in_order(results: list[list[float]]) -> list[float]:
            numbered = zip(itertools.chain(*shards), itertools.chain(*results), strict=True)
            return [score for _, score in sorted(numbered)]

        return pending.then(in_order)


def _worker_class(spec: Spec) -> str:
    if isinstance(spec, SamplerSpec):
        name = "vllm_sampler:VllmSampler" if sampler_engine(spec.role) == "vllm" else "sampler:BuiltinSampler"
    else:
        name = "model:ModelWorker" if isinstance(spec, ModelSpec) else "classifier:ClassifierWorker"
    return f"{__package__}.{name}"


def open_groups(
    worker_set: WorkerSet, specs: Mapping[str, Spec], report: Reporter
) -> tuple[dict[str, WorkerGroup], str]:
    """Start the processes, with no model yet. Returns their groups, and the fastest precision that all have."""
    report.phase("starting workers", len(specs), "roles")
    groups = {name: WorkerGroup(worker_set, name, role_of(name)) for name in specs}
    for name, group in groups.items():
        group.introduce(_worker_class(specs[name]).partition(":")[0])
    workers = [{"role": w.role, "rank": w.rank, "pid": w.pid} for w in worker_set.workers.values()]
    report.emit("workers", workers=workers)
    precisions = set()
    for name, group in groups.items():
        precisions.update(group.each(f"{_DEVICE}:set_up", [(s.threads,) for s in group.slots], turn=False).result())
        if join := _JOIN.get(type(specs[name])):
            address, world = group.slots[0].address, len(group)
            port = group.each(f"{_DEVICE}:listen", [(address,)], turn=False).result()[0]
            group.each(join, [(address, port, rank, world) for rank in range(world)], turn=False)
        report.advance()
    return groups, min(precisions, key=("fp32", "fp16", "bf16").index)


def load_workers(
    groups: Mapping[str, WorkerGroup], specs: Mapping[str, Spec], precision: str, report: Reporter
) -> dict[str, Any]:
    """Load each group's model, and return its remote."""
    report.phase("loading models", len(specs), "roles")
    remotes: dict[str, Any] = {}
    # The sampler is first, so that vLLM measures a device's free memory before the other roles take theirs.
    for name in sorted(specs, key=lambda name: name != "sampler"):
        group, spec = groups[name], specs[name]
        group.call(_worker_class(spec), spec, precision)
        if isinstance(spec, SamplerSpec):
            remotes[name] = RemoteSampler(group, spec)
        elif isinstance(spec, ModelSpec):
            remotes[name] = RemoteModel(group, spec, precision)
        else:
            remotes[name] = RemoteClassifier(group)
    for name in remotes:
        groups[name].finish()
        if reason := groups[name].call("why_padded", turn=False).result()[0]:
            remotes[name].is_packed = False
            report.note(f"The {name} runs on padded batches, which is slower, because {reason}.")
        for warning in sorted({text for own in groups[name].call("warnings", turn=False).result() for text in own}):
            report.warn(warning)
        groups[name].call(f"{_DEVICE}:keep_freed_memory", turn=False)
        report.advance()
    asked = [groups[name].call(f"{_DEVICE}:missing_kernels_reason", precision, turn=False) for name in remotes]
    for reason in sorted({reason for pending in asked for reason in pending.result() if reason}):
        report.warn(f"The CPU kernels could not be built, so the run is slower: {reason}. Install g++, or set CXX.")
    return remotes


def learning_seconds(remotes: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Return, for each trained model, its first rank's seconds in the forward, backward and optimiser passes."""
    asked = {name: r.ranks.call("rlhf_core.runtime.timing:take_seconds", turn=False) for name, r in remotes.items()}
    return {name: seconds for name, pending in asked.items() if (seconds := pending.result()[0])}


def device_peak(remotes: Mapping[str, Any]) -> int:
    """Return the peak memory use, in bytes, of the fullest device."""
    return max(max(remote.ranks.call(f"{_DEVICE}:peak_bytes", turn=False).result()) for remote in remotes.values())
