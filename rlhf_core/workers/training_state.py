"""All that a learner needs to go on: fp32 weights, Adam's moments and the moving average.

Each rank owns one run of elements of each flattened parameter, and saves and loads only that. Those runs are ZeRO's
own partitions. Without ZeRO every rank has everything, and they divide it evenly.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime import patches
from ..runtime.heartbeat import beat
from ..storage.chunks import DamagedError, decode_indexes
from ..storage.store import Store
from .parameters import element_count
from .piecewise_optimizer import MOMENTS
from .sharded_files import Slice, SliceWriter, load_slices, open_connections

_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class _Part:
    """This rank's `elements` of a parameter. They lie at `offset` in `master`, which the optimiser updates."""

    master: Tensor
    offset: int
    elements: range

    def of(self, tensor: Tensor) -> Tensor:
        """Cut the part out of the master, or out of one of its moments."""
        return tensor.data.view(-1).narrow(0, self.offset, len(self.elements))


def _even_parts(engine: Any, parameters: Mapping[str, Tensor]) -> dict[str, _Part]:
    masters = {parameter: parameter for parameter in parameters.values()}  # in fp32, each is its own
    groups = (getattr(engine.optimizer, name, []) for name in ("fp16_groups", "fp32_groups"))
    for halves, fulls in zip(*groups, strict=True):
        masters.update(zip(halves, fulls, strict=True))
    total = sum(parameter.numel() for parameter in parameters.values())
    first, last = (total * rank // dist.get_world_size() for rank in (dist.get_rank(), dist.get_rank() + 1))
    parts, position = {}, 0
    for name, parameter in parameters.items():
        elements = range(parameter.numel())[max(0, first - position) : max(0, last - position)]
        parts[name] = _Part(masters[parameter], elements.start, elements)
        position += parameter.numel()
    return parts


class TrainingState:
    def __init__(self, engine: Any, ema_decay: float | None) -> None:
        self.engine, self.ema_decay = engine, ema_decay
        self.stage = engine.zero_optimization_stage()
        self.parameters = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
        self.shapes = {name: list(getattr(p, "ds_shape", p.shape)) for name, p in self.parameters.items()}
        self.totals = {name: element_count(parameter) for name, parameter in self.parameters.items()}
        if self.stage:
            self.parts = {name: _Part(*patches.owned_part(engine, p)) for name, p in self.parameters.items()}
        else:
            self.parts = _even_parts(engine, self.parameters)
        self.owned = {name: part for name, part in self.parts.items() if part.elements}
        #: Of this rank's parts, in host memory.
        self.average: dict[str, Tensor] = {}
        self.writer = SliceWriter()
        open_connections()
        self.update_average()

    def _moments(self, part: _Part) -> dict[str, Tensor]:
        """Adam's moments of a part's master. It has none before its first step."""
        state = self.engine.basic_optimizer.state.get(part.master, {})
        return {name: state[name] for name in MOMENTS if name in state}

    def _slices(self, with_zeros: bool) -> Iterator[tuple[str, Slice]]:
        for name, part in self.owned.items():
            values = dict.fromkeys(MOMENTS, torch.zeros(1).expand(len(part.elements))) if with_zeros else {}
            values |= {kind: part.of(x) for kind, x in {"weight": part.master, **self._moments(part)}.items()}
            values |= {"average": self.average[name]} if self.average else {}
            for kind, tensor in values.items():
                yield f"{name}:{kind}", Slice(tensor, part.elements.start, self.totals[name])

    def _loss_scaler(self) -> Any:
        optimizer = self.engine.optimizer
        return getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", None)

    def update_average(self) -> None:
        for name, part in self.owned.items() if self.ema_decay is not None else ():
            weight = part.of(part.master).to("cpu", copy=True)
            self.average.setdefault(name, weight).lerp_(weight, 1 - (self.ema_decay or 0))

    def adopt_average(self) -> None:
        """Replace the weights by their moving average, for a last export."""
        for name, part in self.owned.items():
            part.of(part.master).copy_(self.average[name])
        self.spread()

    def spread(self) -> None:
        """Bring the model in line with the ranks' parts, after those have been changed. Every rank has to call it."""
        if self.stage == 3:
            for name, part in self.owned.items():
                self.parameters[name].ds_tensor.data[: len(part.elements)].copy_(part.of(part.master))
            return
        owners: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(owners, {name: part.elements for name, part in self.owned.items()})
        for name, part in self.parts.items():
            beat("restoring")
            weight = self.parameters[name].data
            if part.elements:
                weight.view(-1)[part.elements.start : part.elements.stop].copy_(part.of(part.master))
            replicated = [weight] if self.stage else [weight, part.master.data, *self._moments(part).values()]
            for rank, elements in ((rank, owned[name]) for rank, owned in enumerate(owners) if name in owned):
                for tensor in replicated:
                    dist.broadcast(tensor.view(-1)[elements.start : elements.stop], rank)

    def start_save(self, target: Store, token: str, in_background: bool) -> dict[str, Any]:
        """Start to write this rank's parts. They are read where they lie, so a sleeping learner need not wake."""
        name = f"{token}-rank-{dist.get_rank():05d}"
        index = self.writer.start(dict(self._slices(with_zeros=True)), target, name, in_background)
        scaler = self._loss_scaler() if self.engine.fp16_enabled() else None
        steps = max((int(state["step"]) for state in self.engine.basic_optimizer.state.values() if state), default=0)
        counters = {name: getattr(scaler, name) for name in _LOSS_SCALE if hasattr(scaler, name)}
        return {"indexes": [index], "counters": {"steps": steps, **counters}, "shapes": self.shapes}

    def set_steps(self, steps: int) -> None:
        for state in filter(None, self.engine.basic_optimizer.state.values()):
            state["step"] = state["step"].fill_(steps) if isinstance(state["step"], Tensor) else steps

    def load(self, source: Store, indexes: list[bytes], saved: Mapping[str, Any]) -> None:
        """Read this rank's parts, which `spread` then passes on. The optimiser must have made its state."""
        if saved.get("shapes", self.shapes) != self.shapes:
            raise DamagedError("it is of a model with other shapes")
        # The first release built a model with towers either as its text part alone, or whole and with their state.
        current_names = {name.replace(".language_model.", "."): name for name in self.parameters}
        chunks = []
        for chunk in decode_indexes(indexes):
            name, _, kind = chunk.key.rpartition(":")
            chunks.append(chunk._replace(key=f"{current_names.get(name, name)}:{kind}"))
        load_slices(dict(self._slices(with_zeros=False)), source, chunks)
        counters = saved["counters"]
        self.set_steps(counters["steps"])
        for name in set(_LOSS_SCALE) & set(counters):
            setattr(self._loss_scaler(), name, counters[name])
