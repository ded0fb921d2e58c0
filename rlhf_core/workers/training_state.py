"""All that a learner needs to go on: fp32 weights, Adam's moments and the moving average.

It is stored as whole tensors by name, so that it loads on any number of ranks and under any ZeRO stage.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import utils as zero
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..models.building import has_towers
from ..runtime.heartbeat import beat
from ..runtime.patches import link_moments
from ..storage.store import Store
from .parameters import element_count, gathered, in_buckets
from .stepping import MOMENTS

#: Parameters in one file. Each takes 12 bytes, or 16 with a moving average.
FILE_ELEMENTS = 2**24
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class TrainingState:
    def __init__(self, engine: Any, ema_decay: float | None) -> None:
        self.engine, self.ema_decay = engine, ema_decay
        self.parameters = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
        self.files = in_buckets(self.parameters, lambda name: element_count(self.parameters[name]), FILE_ELEMENTS)
        #: The rank that writes each parameter's state, and keeps its moving average in host memory.
        self.owner = {name: i % dist.get_world_size() for i, names in enumerate(self.files) for name in names}
        self.average: dict[str, Tensor] = {}
        #: Without ZeRO, each parameter's fp32 twin, or itself in fp32.
        self.masters: dict[Tensor, Tensor] = {}
        if not engine.zero_optimization():
            self.masters = {parameter: parameter for parameter in self.parameters.values()}
            groups = (getattr(engine.optimizer, name, []) for name in ("fp16_groups", "fp32_groups"))
            for halves, fulls in zip(*groups, strict=True):
                self.masters.update(zip(halves, fulls, strict=True))
        self.update_average()

    def _get(self, parameter: Tensor, part: str) -> Tensor:
        if self.masters:
            master = self.masters[parameter]
            return master.data if part == "weight" else self.engine.basic_optimizer.state[master][part]
        if part == "weight":
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, part)

    @torch.no_grad()
    def _set(self, parameter: Tensor, part: str, value: Tensor) -> None:
        if self.masters:
            self._get(parameter, part).copy_(value)
        elif part == "weight":
            zero.safe_set_full_fp32_param(parameter, value)
        else:
            zero.safe_set_full_optimizer_state(parameter, value, part)
        if part == "weight":
            with gathered([parameter], changing=True):
                parameter.data.copy_(value)

    def _loss_scaler(self) -> Any:
        optimizer = self.engine.optimizer
        return getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", None)

    def update_average(self) -> None:
        if self.ema_decay is None:
            return
        for name, parameter in self.parameters.items():
            weight = self._get(parameter, "weight")
            if self.owner[name] == dist.get_rank():
                weight = weight.to("cpu", copy=True)
                self.average.setdefault(name, weight).lerp_(weight, 1 - self.ema_decay)

    def adopt_average(self) -> None:
        """Replace the weights by their moving average, for a last export."""
        for name, parameter in self.parameters.items():
            value = self._get(parameter, "weight").to(self.engine.device, copy=True)
            if name in self.average:
                value.copy_(self.average[name])
            dist.broadcast(value, self.owner[name])
            self._set(parameter, "weight", value)

    def save(self, target: Store) -> dict[str, Any]:
        """Write the state: all ranks gather, the owner writes. Returns this rank's file checksums, and the counters."""
        link_moments(self.engine)
        checksums = {}
        for index, names in enumerate(self.files):
            beat("saving")
            mine = self.owner[names[0]] == dist.get_rank()
            tensors = {}
            for name in names:
                for part in ("weight", *MOMENTS):
                    value = self._get(self.parameters[name], part)
                    if mine:
                        tensors[f"{name}:{part}"] = value.cpu().contiguous()
                if name in self.average:
                    tensors[f"{name}:average"] = self.average[name]
            if mine:
                file = f"{index:05d}.safetensors"
                checksums[file] = (target / file).write(functools.partial(save_file, tensors))
        scaler = self._loss_scaler() if self.engine.fp16_enabled() else None
        steps = max((int(state["step"]) for state in self.engine.basic_optimizer.state.values() if state), default=0)
        counters = {name: getattr(scaler, name) for name in _LOSS_SCALE if hasattr(scaler, name)}
        return {"files": checksums, "counters": {"steps": steps, **counters}}

    def load(self, source: Store, files: list[str], counters: dict[str, Any]) -> None:
        """Restore a saved state. The optimiser must have taken a step, because it makes its state only then."""
        link_moments(self.engine)
        # The first release built a model with towers either as its text part alone, or whole and with their state.
        current_names = {name.replace(".language_model.", "."): name for name in self.parameters}
        for file in files:
            beat("restoring")
            with (source / file).local_file() as path, safe_open(path, framework="pt") as tensors:
                for key in sorted(tensors.keys()):
                    name, _, part = key.rpartition(":")
                    name = current_names.get(name, name)
                    if name not in self.parameters and has_towers(self.engine.module.model.config):
                        continue
                    if part != "average":
                        self._set(self.parameters[name], part, tensors.get_tensor(key))
                    elif name in self.average:
                        self.average[name].copy_(tensors.get_tensor(key))
        for state in self.engine.basic_optimizer.state.values():
            if state:
                state["step"].fill_(counters["steps"])
        for name in set(_LOSS_SCALE) & set(counters):
            setattr(self._loss_scaler(), name, counters[name])
