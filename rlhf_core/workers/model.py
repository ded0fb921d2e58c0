"""One rank of a policy, critic, reference or reward model. `RemoteModel` calls its public methods by name."""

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
from ..modeling.networks import Network, NetworkOutput, Policy, Scorer
from ..modeling.offloading import HostActivations
from ..modeling.packing import Batch, split_by_budget
from ..models.adapters import AdapterBase, read_adapter
from ..models.building import position_limit
from ..runtime.heartbeat import beat
from ..runtime.patches import deepspeed_internals
from ..runtime.timing import timed
from ..storage.store import Store
from ..trajectories import Group
from . import device, weights
from .engine import backward, deepspeed_config, move_training_state, start_deepspeed, start_engine, summing_in_fp32
from .loading import load_model
from .specs import AnswerOutput, LossTask, ModelSpec, TrainingExample
from .sync import senders
from .sync.link import Link

T = TypeVar("T")

#: What a rank runs when it has no work left but the others still need it for their collectives.
FILLER = Group([0], [[0]])


def _answer_outputs(groups: Sequence[Group], batch: Batch, output: NetworkOutput) -> list[list[AnswerOutput]]:
    """Split a forward pass's output into a list for each group, with an entry for each of its answers."""
    scores: Sequence[float | None] = [None] * len(batch.last)
    if output.scores is not None:
        scores = output.scores.tolist()
    tokens_by_answer = output.tokens.detach().cpu().split(batch.lengths())
    answers = [AnswerOutput(tokens.numpy(), score) for tokens, score in zip(tokens_by_answer, scores, strict=True)]

    by_group = []
    start = 0
    for group in groups:
        end = start + len(group.answers)
        by_group.append(answers[start:end])
        start = end
    return by_group


def _with_heartbeats(micro_batches: Sequence[T]) -> Iterator[T]:
    for number, micro_batch in enumerate(micro_batches, start=1):
        beat(f"micro-batch {number} of {len(micro_batches)}")
        yield micro_batch


def _build_network(spec: ModelSpec, precision: str) -> Network:
    """Load a model, and give it the adapters, CPU kernels and gradient checkpointing that it is to have."""
    model = load_model(spec, device.DTYPES[precision], deepspeed_config(spec, precision, device.is_gpu()))
    network = Policy(model) if spec.kind == "policy" else Scorer(model)

    if spec.optimisation is None:
        model.requires_grad_(False)
    elif spec.optimisation.lora.rank:
        torch.manual_seed(spec.seed)
        add_adapters(model, spec.optimisation.lora)

    if device.has_kernels(precision):
        fused_layers.use_in(network)

    if spec.optimisation and spec.layout.gradient_checkpointing:
        host = None
        if spec.layout.offload_activations:
            host = HostActivations(spec.layout.micro_batch_tokens)
        network.recompute_activations(host)
    return network


class ModelWorker:
    """One rank of a model. It runs under DeepSpeed if it is trained or sharded, and as a plain module otherwise."""

    @device.returning_freed_memory()
    def __init__(self, spec: ModelSpec, precision: str) -> None:
        self.spec = spec
        self.device = device.current()
        self.sharded = spec.layout.zero_stage == 3
        self.asleep = False
        self.has_stepped = False
        self.sender: senders.Sender | None = None
        self.kept_outputs: list[list[AnswerOutput]] = []

        uses_deepspeed = self.sharded or spec.optimisation is not None
        if uses_deepspeed:
            start_deepspeed()
        self.network = _build_network(spec, precision)

        beat("building the optimiser")
        #: What forward passes are called on: DeepSpeed's engine, or the network itself.
        self.engine: Any
        if uses_deepspeed:
            self.engine = start_engine(self.network, spec, precision)
        else:
            self.engine = self.network.to(self.device)
        for buffer in self.network.buffers():
            buffer.data = buffer.data.to(self.device)
        self.padding_reason = choose_layout(self.network, self.device, device.DTYPES[precision])

        if spec.optimisation:
            from .training_state import TrainingState  # it imports DeepSpeed, which is slow

            self.state = TrainingState(self.engine, spec.ema_decay)
            self.flops = FlopCounter(self.network.model)

        # The peak speeds that utilisation is measured against are those of GPUs in 16 bits.
        has_known_peak = device.is_gpu() and precision != "fp32"
        self.effort = Effort(device.name() if has_known_peak else None)

        self._prepare_to_gather()
        device.release_memory()
        if device.is_gpu() and spec.layout.offload:  # DeepSpeed has moved what it first pinned into flat buffers
            torch.accelerator.empty_host_cache()

    def why_padded(self) -> str | None:
        """Return why the model cannot run on packed batches, or None if it does."""
        return self.padding_reason

    def warnings(self) -> list[str]:
        """Return what the user should be told about how the model was set up."""
        if not self.spec.optimisation or "optimizer" not in self.spec.layout.offload:
            return []
        error = deepspeed_internals.cpu_adam_error()
        if not error:
            return []
        return [f"DeepSpeed's CPU Adam could not be built, so torch's slower one runs ({error}). Install g++."]

    # Sharing a device with other roles

    def sleep(self) -> None:
        """Move what can be moved to host memory until the next call."""
        if not self.asleep:
            self._move(to_host=True)
            device.release_memory()

    def _wake(self) -> None:
        if self.asleep:
            self._move(to_host=False)

    def _move(self, to_host: bool) -> None:
        """Move a learner's training state, or a frozen model's weights, to the host or back to the device."""
        self.asleep = to_host
        if self.has_stepped:
            move_training_state(self.engine, self.spec.layout, to_host)
        elif not self.spec.optimisation and not self.sharded:
            self.network.to("cpu" if to_host else self.device)

    def _prepare_to_gather(self) -> None:
        """Get ready to gather weights: wake up, and drop those that ZeRO-3 prefetches for a pass that will not come."""
        self._wake()
        if self.sharded:
            self.engine.empty_partition_cache()

    # Forward passes

    def _require_fitting(self, groups: Sequence[Group]) -> None:
        """Refuse a sequence that is longer than the model's table of positions."""
        limit = position_limit(self.network.model.config)
        longest = max((group.longest_sequence for group in groups), default=0)
        if limit and longest > limit:
            raise InputError(f"A row has {longest} tokens, but the model has {limit} positions. Lower data.max_length.")

    def _micro_batches(self, groups: Sequence[Group], same_count_on_all_ranks: bool) -> list[range]:
        """Return the indices of each micro-batch's groups. Empty ones are added to match the other ranks, if asked."""
        self._require_fitting(groups)
        micro_batches = split_by_budget(groups, self.spec.layout.micro_batch_tokens, self.network.packed)

        if same_count_on_all_ranks:
            most = torch.tensor(len(micro_batches), device=self.device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            micro_batches += [range(0)] * (int(most) - len(micro_batches))
        return micro_batches

    @torch.no_grad()
    def infer(self, groups: Sequence[Group], temperature: float, without_adapters: bool) -> list[list[AnswerOutput]]:
        """Run the model without gradients, and return its output for each answer of each group."""
        self._wake()
        outputs = []
        adapter_setting = adapters_off(self.network) if without_adapters else nullcontext()
        with adapter_setting:
            micro_batches = self._micro_batches(groups, same_count_on_all_ranks=self.sharded)
            for indices in _with_heartbeats(micro_batches):
                batch_groups = [groups[index] for index in indices]
                batch = self.network.batch(batch_groups or [FILLER], self.device)
                outputs += _answer_outputs(batch_groups, batch, self.engine(batch, temperature))
        return outputs

    # Learning

    def step(self, tasks: Sequence[LossTask], rate: float, answers_in_step: int) -> dict[str, float]:
        """Take one optimiser step on the sum of the tasks' losses. Returns this rank's share of each statistic."""
        self._wake()
        began = time.monotonic()

        passes = []
        for task in tasks:
            groups = [example.group for example in task.examples]
            for indices in self._micro_batches(groups, same_count_on_all_ranks=True):
                passes.append((task, [task.examples[index] for index in indices]))

        totals: Counter[str] = Counter()
        with summing_in_fp32(self.engine, len(passes)):
            for task, examples in _with_heartbeats(passes):
                totals.update(self._forward_and_backward(task, examples, answers_in_step))
        with timed("optimiser", device.finish_work):
            norm = self._update_weights(rate)
        self._count_effort(tasks, time.monotonic() - began)

        statistics: dict[str, float] = dict(totals)
        if dist.get_rank() == 0:  # the driver adds up the ranks' statistics, and these are the same on all
            statistics["skipped"] = 1 if norm is None else 0
            if norm is not None:
                statistics["grad_norm"] = norm
        return statistics

    def _objective_inputs(self, examples: Sequence[TrainingExample]) -> dict[str, torch.Tensor]:
        """Join the values that the examples carry for their objective, such as advantages, into one tensor each."""
        inputs = {}
        for name in examples[0].given:
            values = np.concatenate([example.given[name] for example in examples])
            inputs[name] = torch.from_numpy(values).to(self.device)
        return inputs

    def _forward_and_backward(
        self, task: LossTask, examples: Sequence[TrainingExample], answers_in_step: int
    ) -> dict[str, float]:
        """Add one micro-batch's gradients to the step's, and return its share of each statistic.

        With no examples, the filler runs and its loss is zero.
        """
        assert self.spec.optimisation
        groups = [example.group for example in examples]
        batch = self.network.batch(groups or [FILLER], self.device)
        with timed("forward", device.finish_work):
            output = self.engine(batch, task.temperature, task.with_entropy)
        if task.keeps_outputs:
            self.kept_outputs += _answer_outputs(groups, batch, output)

        shares: dict[str, torch.Tensor] = {}
        if examples:
            loss, shares = task.objective(output, batch, self._objective_inputs(examples))
        else:
            loss = 0 * output.tokens.sum()

        if output.balance is not None:
            balance = output.balance.sum()
            if not examples:
                balance = 0 * balance
            shares["balance"] = balance / answers_in_step
            loss = loss + self.spec.optimisation.balance_coef * shares["balance"]

        with timed("backward", device.finish_work):
            backward(self.engine, loss)
        return {name: share.item() for name, share in shares.items()}

    def _update_weights(self, rate: float) -> float | None:
        """Run the optimiser. Returns the gradient's norm before clipping, or None if the step was skipped."""
        beat("optimiser step")
        for group in self.engine.optimizer.param_groups:
            group["lr"] = rate

        with deepspeed_internals.gradient_norm(self.engine) as read_norm:
            self.engine.step()
        if deepspeed_internals.step_was_skipped(self.engine):
            return None
        self.has_stepped = True
        return read_norm()

    def _count_effort(self, tasks: Sequence[LossTask], seconds: float) -> None:
        groups = []
        for task in tasks:
            groups += [example.group for example in task.examples]
        self.effort.tokens += sum(group.unshared_tokens for group in groups)
        self.effort.flops += self.flops.count(groups)
        self.effort.seconds += seconds

    def take_effort(self) -> Effort:
        """Return the tokens, operations and seconds of the optimiser steps since the last call."""
        effort = self.effort
        self.effort = Effort(effort.gpu)
        return effort

    def take_outputs(self) -> list[list[AnswerOutput]]:
        """Return the outputs that steps have kept since the last call, as `LossTask.keeps_outputs` asks."""
        outputs = self.kept_outputs
        self.kept_outputs = []
        return outputs

    def update_average(self) -> None:
        """Move the weights' moving average towards the current weights."""
        self.state.update_average()

    # Checkpoints and exports

    @device.returning_freed_memory()
    def start_save(self, target: Store, token: str, in_background: bool) -> dict[str, Any]:
        """Start to write this rank's part of a checkpoint. Returns what the checkpoint's record has to hold."""
        return self.state.start_save(target, token, in_background)

    def finish_save(self, block: bool) -> None:
        """Raise the error of a save that has failed. With `block`, wait for the save to end."""
        self.state.writer.wait(block)

    def _make_optimiser_state(self) -> None:
        """Make sure that Adam has its state. It has none before its first step, so take one that changes nothing."""
        self._wake()
        if not self.has_stepped:
            batch = self.network.batch([FILLER], self.device)
            self.engine.backward(0 * self.engine(batch).tokens.sum())
            self._update_weights(rate=0.0)

    @device.returning_freed_memory()
    def load_state(self, source: Store, indexes: list[bytes], saved: Mapping[str, Any]) -> None:
        """Read this rank's part of a checkpoint. `spread_state` has to follow, once every rank has read its part."""
        self._make_optimiser_state()
        self._prepare_to_gather()
        self.state.load(source, indexes, saved)

    def spread_state(self) -> None:
        """Pass what each rank has loaded on to the model and to the other ranks."""
        self.state.spread()

    @device.returning_freed_memory()
    def export(self, target: Store, averaged: bool) -> dict[str, str]:
        """Write this rank's files of the weights, or of their moving average. Returns the file of each tensor."""
        self._prepare_to_gather()
        if averaged:
            self.state.adopt_average()
        return weights.export(self.network.model, target, dist.get_rank(), dist.get_world_size(), self.sharded)

    def export_adapter(self, target: Store, base: AdapterBase) -> None:
        """Write the adapter. If the model that this one started from has an adapter too, the two are joined."""
        assert self.spec.optimisation
        self._prepare_to_gather()
        alpha = self.spec.optimisation.lora.effective_alpha
        adapter = weights.trained_adapter(self.network.model, base, alpha, keep=dist.get_rank() == 0)
        if adapter is None:
            return

        earlier = read_adapter(self.spec.files.fetch())
        if earlier:
            adapter = earlier.followed_by(adapter)
        target.write(adapter.save)

    # Syncing the sampler

    def connect(self, link: Link) -> None:
        """Open the connection to the sampler's engines that `send_weights` uses."""
        self._prepare_to_gather()
        self.sender = senders.open_sender(self.network.model, link)

    def send_weights(self) -> None:
        """Send the current weights to the sampler's engines. Every rank has to call it."""
        assert self.sender
        self._prepare_to_gather()
        if device.is_gpu():  # a sampler on the same GPUs wakes only once every rank has let go of its cached memory
            device.release_memory()
            dist.all_reduce(torch.zeros(1, device=self.device))
            device.finish_work()
        self.sender.send_weights()
