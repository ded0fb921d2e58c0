"""Saving and loading all that a learner needs to resume: fp32 weights, Adam's moments and the moving average.

Each rank owns one run of elements of each flattened parameter, and saves and loads only that. Those runs are ZeRO's
own partitions. Without ZeRO every rank has everything, and they divide it evenly.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.heartbeat import beat
from ..runtime.patches import deepspeed_internals
from ..runtime.patches.deepspeed_internals import OwnedPart, adam_states, element_count, full_shape
from ..storage.chunks import Chunk, DamagedError, decode_indexes
from ..storage.store import Store
from .piecewise_optimizer import MOMENTS
from .sharded_files import Slice, SliceWriter, load_slices, open_connections


def _even_parts(engine: Any, parameters: Mapping[str, Tensor]) -> dict[str, OwnedPart]:
    """Lay the parameters end to end, divide them evenly among the ranks, and return this rank's part of each."""
    masters = deepspeed_internals.master_weights(engine.optimizer)
    total = sum(parameter.numel() for parameter in parameters.values())
    share_start = total * dist.get_rank() // dist.get_world_size()
    share_end = total * (dist.get_rank() + 1) // dist.get_world_size()

    parts = {}
    position = 0
    for name, parameter in parameters.items():
        start = max(0, share_start - position)
        end = max(0, share_end - position)
        elements = range(parameter.numel())[start:end]
        master = masters.get(parameter, parameter)  # in fp32, each parameter is its own master
        parts[name] = OwnedPart(master, elements.start, elements)
        position += parameter.numel()
    return parts


class TrainingState:
    """This rank's share of a learner's state."""

    def __init__(self, engine: Any, ema_decay: float | None) -> None:
        self.engine = engine
        self.ema_decay = ema_decay
        self.zero_stage = engine.zero_optimization_stage()
        self.parameters = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
        self.shapes = {name: list(full_shape(parameter)) for name, parameter in self.parameters.items()}

        if self.zero_stage:
            self.parts = {name: deepspeed_internals.owned_part(engine, p) for name, p in self.parameters.items()}
        else:
            self.parts = _even_parts(engine, self.parameters)
        #: The parts that are not empty.
        self.owned = {name: part for name, part in self.parts.items() if part.elements}
        #: The moving average of those parts, in host memory.
        self.average: dict[str, Tensor] = {}

        self.writer = SliceWriter()
        open_connections()
        self.update_average()

    def _moments(self, part: OwnedPart) -> dict[str, Tensor]:
        """Return Adam's moments of a part's master. It has none before its first step."""
        state = adam_states(self.engine).get(part.master, {})
        return {name: state[name] for name in MOMENTS if name in state}

    def _slices(self, zeros_for_missing_moments: bool) -> dict[str, Slice]:
        """Return views of all that this rank saves, under keys such as `model.norm.weight:exp_avg`."""
        slices = {}
        for name, part in self.owned.items():
            tensors = {}
            if zeros_for_missing_moments:
                tensors = dict.fromkeys(MOMENTS, torch.zeros(1).expand(len(part.elements)))
            tensors["weight"] = part.of(part.master)
            for kind, moment in self._moments(part).items():
                tensors[kind] = part.of(moment)
            if self.average:
                tensors["average"] = self.average[name]

            total = element_count(self.parameters[name])
            for kind, tensor in tensors.items():
                slices[f"{name}:{kind}"] = Slice(tensor, part.elements.start, total)
        return slices

    def update_average(self) -> None:
        """Move the moving average towards the current weights, if one is kept."""
        if self.ema_decay is None:
            return
        for name, part in self.owned.items():
            weight = part.of(part.master).to("cpu", copy=True)
            average = self.average.setdefault(name, weight)
            average.lerp_(weight, 1 - self.ema_decay)

    def adopt_average(self) -> None:
        """Replace the weights by their moving average, for a last export."""
        for name, part in self.owned.items():
            part.of(part.master).copy_(self.average[name])
        self.spread()

    def spread(self) -> None:
        """Bring the model in line with the ranks' parts, after those have been changed. Every rank has to call it."""
        if self.zero_stage == 3:  # each rank holds only its own part of the model too
            for name, part in self.owned.items():
                shard = deepspeed_internals.local_shard(self.parameters[name])
                shard[: len(part.elements)].copy_(part.of(part.master))
            return

        owned_by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(owned_by_rank, {name: part.elements for name, part in self.owned.items()})

        for name, part in self.parts.items():
            beat("restoring")
            weight = self.parameters[name].data
            if part.elements:
                weight.view(-1)[part.elements.start : part.elements.stop].copy_(part.of(part.master))

            replicated = [weight]
            if self.zero_stage == 0:
                replicated += [part.master.data, *self._moments(part).values()]

            for rank, owned in enumerate(owned_by_rank):
                if name in owned:
                    elements = owned[name]
                    for tensor in replicated:
                        dist.broadcast(tensor.view(-1)[elements.start : elements.stop], rank)

    def _step_count(self) -> int:
        """Return the number of steps that Adam has taken."""
        counts = [int(state["step"]) for state in adam_states(self.engine).values() if state]
        return max(counts, default=0)

    def _set_step_count(self, steps: int) -> None:
        for state in adam_states(self.engine).values():
            if not state:
                continue
            if isinstance(state["step"], Tensor):
                state["step"].fill_(steps)
            else:
                state["step"] = steps

    def start_save(self, target: Store, token: str, in_background: bool) -> dict[str, Any]:
        """Start to write this rank's parts. They are read where they lie, so a sleeping learner need not wake."""
        name = f"{token}-rank-{dist.get_rank():05d}"
        index = self.writer.start(self._slices(zeros_for_missing_moments=True), target, name, in_background)
        counters = {"steps": self._step_count(), **deepspeed_internals.loss_scale_counters(self.engine)}
        return {"indexes": [index], "counters": counters, "shapes": self.shapes}

    def _saved_chunks(self, indexes: list[bytes]) -> list[Chunk]:
        """Decode a checkpoint's indexes, and key each chunk by the name that its parameter has now."""
        # The first release built a model with towers either as its text part alone, or whole and with their state.
        current_names = {name.replace(".language_model.", "."): name for name in self.parameters}
        chunks = []
        for chunk in decode_indexes(indexes):
            saved_name, _, kind = chunk.key.rpartition(":")
            name = current_names.get(saved_name, saved_name)
            chunks.append(chunk._replace(key=f"{name}:{kind}"))
        return chunks

    def load(self, source: Store, indexes: list[bytes], saved: Mapping[str, Any]) -> None:
        """Read this rank's parts, which `spread` then passes on. The optimiser must have made its state."""
        if saved.get("shapes", self.shapes) != self.shapes:
            raise DamagedError("it is of a model with other shapes")

        chunks = self._saved_chunks(indexes)
        load_slices(self._slices(zeros_for_missing_moments=False), source, chunks)
        self._set_step_count(saved["counters"]["steps"])
        deepspeed_internals.restore_loss_scale_counters(self.engine, saved["counters"])
