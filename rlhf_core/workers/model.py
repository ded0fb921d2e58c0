"""One rank of a policy, critic, reference or reward model. With optimiser settings it learns, under DeepSpeed."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..diagnostics.throughput import Effort
from ..errors import InputError
from ..modeling.cpu import fused_layers
from ..modeling.flops import FlopCounter
from ..modeling.layout_check import choose_layout
from ..modeling.lora import adapters_off, add_adapters
from ..modeling.networks import Network, Output, Policy, Scorer
from ..modeling.offloading import HostActivations
from ..modeling.packing import Batch, split_by_budget
from ..models.adapters import Base, read_adapter
from ..runtime import patches
from ..runtime.heartbeat import beat
from ..runtime.timing import timed
from ..storage.store import Store
from ..trajectories import Group
from . import device, weights
from .engine import backward, deepspeed_config, move_training_state, start_deepspeed, start_engine, summing_in_fp32
from .loading import load_model
from .specs import AnswerOutput, LossTask, ModelSpec
from .sync import senders
from .sync.link import Link

T = TypeVar("T")

#: What a rank runs when it has no work left but the others still need it for their collectives.
FILLER = Group([0], [[0]])


def _by_answer(groups: Sequence[Group], batch: Batch, output: Output) -> list[list[AnswerOutput]]:
    scores = [None] * len(batch.last) if output.scores is None else output.scores.tolist()
    answers = map(AnswerOutput, (part.numpy() for part in output.tokens.detach().cpu().split(batch.lengths())), scores)
    return [[next(answers) for _ in group.answers] for group in groups]


def _with_beats(micro_batches: Sequence[T]) -> Iterator[T]:
    for number, micro_batch in enumerate(micro_batches, start=1):
        beat(f"micro-batch {number} of {len(micro_batches)}")
        yield micro_batch


class ModelWorker:
    @device.passing_through()
    def __init__(self, spec: ModelSpec, precision: str) -> None:
        self.spec, self.device = spec, device.current()
        self.asleep = False
        self.sharded = spec.layout.zero_stage == 3
        uses_engine = self.sharded or spec.optimisation is not None
        if uses_engine:
            start_deepspeed()
        model = load_model(spec, device.DTYPES[precision], deepspeed_config(spec, precision, device.is_gpu()))
        self.network: Network = Policy(model) if spec.kind == "policy" else Scorer(model)
        if spec.optimisation is None:
            model.requires_grad_(False)
        elif spec.optimisation.lora.rank:
            torch.manual_seed(spec.seed)
            add_adapters(model, spec.optimisation.lora)
        if device.has_kernels(precision):
            fused_layers.use_in(self.network)
        if spec.optimisation and spec.layout.gradient_checkpointing:
            host = HostActivations(spec.layout.micro_batch_tokens) if spec.layout.offload_activations else None
            self.network.recompute_activations(host)
        beat("building the optimiser")
        self.engine: Any = start_engine(self.network, spec, precision) if uses_engine else self.network.to(self.device)
        for buffer in self.network.buffers():
            buffer.data = buffer.data.to(self.device)
        self.padding_reason = choose_layout(self.network, self.device, device.DTYPES[precision])
        if spec.optimisation:
            from .training_state import TrainingState

            self.state = TrainingState(self.engine, spec.ema_decay)
            self.flops = FlopCounter(model)
        self.effort = Effort(device.name() if device.is_gpu() and precision != "fp32" else None)
        self.has_stepped = False
        self.sender: senders.Sender | None = None
        self.kept_outputs: list[list[AnswerOutput]] = []
        self._settle()
        device.release_memory()
        if device.is_gpu() and spec.layout.offload:  # DeepSpeed has moved what it first pinned into flat buffers
            torch.accelerator.empty_host_cache()

    def why_padded(self) -> str | None:
        return self.padding_reason

    def warnings(self) -> list[str]:
        offloads = self.spec.optimisation and "optimizer" in self.spec.layout.offload
        if offloads and (error := patches.cpu_adam_error()):
            return [f"DeepSpeed's CPU Adam could not be built, so torch's slower one runs ({error}). Install g++."]
        return []

    def sleep(self) -> None:
        """Move what can be moved to host memory until the next call."""
        if not self.asleep:
            self._move(to_host=True)
            device.release_memory()

    def _wake(self) -> None:
        if self.asleep:
            self._move(to_host=False)

    def _move(self, to_host: bool) -> None:
        self.asleep = to_host
        if self.has_stepped:
            move_training_state(self.engine, self.spec.layout, to_host)
        elif not self.spec.optimisation and not self.sharded:
            self.network.to("cpu" if to_host else self.device)

    def _settle(self) -> None:
        """Get ready to gather weights: wake up, and drop those that ZeRO-3 prefetches for a pass that will not come."""
        self._wake()
        if self.sharded:
            self.engine.empty_partition_cache()

    def _micro_batches(self, groups: Sequence[Group], in_step: bool) -> list[range]:
        """List each micro-batch's indices. With `in_step`, empty ones follow until every rank has had as many."""
        config = self.network.model.config.get_text_config()
        limit = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
        longest = max((len(g.prompt) + len(answer) for g in groups for answer in g.answers), default=0)
        if limit and longest > limit:
            raise InputError(f"A row has {longest} tokens, but the model has {limit} positions. Lower data.max_length.")
        runs = split_by_budget(groups, self.spec.layout.micro_batch_tokens, self.network.packed)
        count = torch.tensor(len(runs), device=self.device)
        if in_step:
            dist.all_reduce(count, dist.ReduceOp.MAX)
        return [*runs, *[range(0)] * (int(count) - len(runs))]

    @torch.no_grad()
    def infer(self, groups: Sequence[Group], temperature: float, without_adapters: bool) -> list[list[AnswerOutput]]:
        self._wake()
        outputs = []
        with adapters_off(self.network) if without_adapters else nullcontext():
            for run in _with_beats(self._micro_batches(groups, in_step=self.sharded)):
                part = [groups[i] for i in run]
                batch = self.network.batch(part or [FILLER], self.device)
                outputs += _by_answer(part, batch, self.engine(batch, temperature))
        return outputs

    def _backward(self, task: LossTask, run: range, answers_in_step: int) -> dict[str, torch.Tensor]:
        assert self.spec.optimisation
        examples = [task.examples[i] for i in run]
        groups = [example.group for example in examples]
        batch = self.network.batch(groups or [FILLER], self.device)
        with timed("forward", device.finish_work):
            output = self.engine(batch, task.temperature, task.with_entropy)
        if task.keeps_outputs:
            self.kept_outputs += _by_answer(groups, batch, output)
        loss = 0 * output.tokens.sum()
        shares: dict[str, torch.Tensor] = {}
        if examples:
            given = {
                name: torch.from_numpy(np.concatenate([example.given[name] for example in examples])).to(self.device)
                for name in examples[0].given
            }
            loss, shares = task.objective(output, batch, given)
        if output.balance is not None:
            shares["balance"] = output.balance.sum() * bool(examples) / answers_in_step
            loss = loss + self.spec.optimisation.balance_coef * shares["balance"]
        with timed("backward", device.finish_work):
            backward(self.engine, loss)
        return shares

    def step(self, tasks: Sequence[LossTask], rate: float, answers_in_step: int) -> dict[str, float]:
        """One optimiser step. Returns this rank's share of each statistic."""
        self._wake()
        began = time.monotonic()
        totals: Counter[str] = Counter()
        runs = [self._micro_batches([example.group for example in task.examples], in_step=True) for task in tasks]
        passes = [(task, run) for task, own in zip(tasks, runs, strict=True) for run in own]
        with summing_in_fp32(self.engine, len(passes)):
            for task, run in _with_beats(passes):
                totals.update({name: x.item() for name, x in self._backward(task, run, answers_in_step).items()})
        with timed("optimiser", device.finish_work):
            norm = self._optimise(rate)
        self._count_effort(tasks, time.monotonic() - began)
        if dist.get_rank() != 0:
            return dict(totals)
        return {**totals, "skipped": 1} if norm is None else {**totals, "skipped": 0, "grad_norm": norm}

    def _count_effort(self, tasks: Sequence[LossTask], seconds: float) -> None:
        groups = [example.group for task in tasks for example in task.examples]
        self.effort.tokens += sum(group.unshared_tokens for group in groups)
        self.effort.flops += self.flops.count(groups)
        self.effort.seconds += seconds

    def take_effort(self) -> Effort:
        effort = self.effort
        self.effort = Effort(effort.gpu)
        return effort

    def take_outputs(self) -> list[list[AnswerOutput]]:
        outputs, self.kept_outputs = self.kept_outputs, []
        return outputs

    def _optimise(self, rate: float) -> float | None:
        """Update the weights. Returns the gradient's norm before clipping, or None if the step was skipped."""
        beat("optimiser step")
        for group in self.engine.optimizer.param_groups:
            group["lr"] = rate
        with patches.gradient_norm(self.engine) as norm:
            self.engine.step()
        if getattr(self.engine.optimizer, "overflow", False):
            return None
        self.has_stepped = True
        return norm()

    def _make_optimiser_state(self) -> None:
        """Make sure that Adam has its state. It has none before its first step, so take one that changes nothing."""
        self._wake()
        if not self.has_stepped:
            self.engine.backward(0 * self.engine(self.network.batch([FILLER], self.device)).tokens.sum())
            self._optimise(0.0)

    def update_average(self) -> None:
        self.state.update_average()

    @device.passing_through()
    def start_save(self, target: Store, token: str, in_background: bool) -> dict[str, Any]:
        return self.state.start_save(target, token, in_background)

    def finish_save(self, block: bool) -> None:
        self.state.writer.wait(block)

    @device.passing_through()
    def load_state(self, source: Store, indexes: list[bytes], saved: Mapping[str, Any]) -> None:
        self._make_optimiser_state()
        self._settle()
        self.state.load(source, indexes, saved)

    def spread_state(self) -> None:
        self.state.spread()

    @device.passing_through()
    def export(self, target: Store, averaged: bool) -> dict[str, str]:
        self._settle()
        if averaged:
            self.state.adopt_average()
        return weights.export(self.network.model, target, dist.get_rank(), dist.get_world_size(), self.sharded)

    def export_adapter(self, target: Store, base: Base) -> None:
        """Write the adapter. If the model that this one started from has an adapter too, the two are joined."""
        assert self.spec.optimisation
        self._settle()
        alpha = self.spec.optimisation.lora.effective_alpha
        if adapter := weights.trained_adapter(self.network.model, base, alpha, keep=dist.get_rank() == 0):
            earlier = read_adapter(self.spec.files.fetch())
            target.write((earlier.followed_by(adapter) if earlier else adapter).save)

    def connect(self, link: Link) -> None:
        self._settle()
        self.sender = senders.open_sender(self.network.model, link)

    def send_weights(self) -> None:
        assert self.sender
        self._settle()
        if device.is_gpu():  # a sampler on the same GPUs wakes only once every rank has let go of its cached memory
            device.release_memory()
            dist.all_reduce(torch.zeros(1, device=self.device))
            device.finish_work()
        self.sender.send_weights()
