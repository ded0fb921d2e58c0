"""The optimiser step in 16 bits without ZeRO.

DeepSpeed's own holds an fp32 copy of all gradients, and goes over them five times. This one widens a piece at a time,
and leaves unscaling and clipping to the fused kernel. For bf16 on a CPU, our kernel widens as it goes.
"""

import math
from typing import Any

import torch
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from torch import Tensor
from torch.optim.adamw import adamw

from ..modeling.cpu import adam
from ..modeling.cpu.library import serves
from .parameters import in_buckets

#: Gradients that are in fp32 at one time. A CPU's stay in its cache.
PIECE_ELEMENTS_CPU = 2**20
PIECE_ELEMENTS_DEVICE = 2**26
MOMENTS = ("exp_avg", "exp_avg_sq")


def _limit(tensor: Tensor) -> int:
    return PIECE_ELEMENTS_CPU if tensor.is_cpu else PIECE_ELEMENTS_DEVICE


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_limit(tensor))


def _norm(gradients: list[Tensor]) -> float:
    if all(map(serves, gradients)):
        return adam.norm(gradients)
    pieces = [piece for gradient in gradients for piece in _pieces(gradient)]
    norms = torch._foreach_norm(pieces, 2, dtype=torch.float32)
    return float(torch.stack(norms).double().norm())


def _update(rows: list[tuple[Tensor, ...]], settings: dict[str, Any], step: Tensor, divisor: Tensor) -> None:
    if all(serves(row[0]) for row in rows):
        for row in rows:
            adam.update(row, settings, float(step) + 1, float(divisor))
        return
    weights, gradients, masters, first, second = map(list, zip(*rows, strict=True))
    options = {name: settings[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    options["beta1"], options["beta2"] = settings["betas"]
    widened = [gradient.float() for gradient in gradients]
    steps = list(step.repeat(len(rows)))
    adamw(masters, widened, first, second, [], steps, fused=True, grad_scale=divisor, **options)
    torch._foreach_copy_(weights, masters)


class PiecewiseOptimizer(FP16_UnfusedOptimizer):
    def initialize_optimizer_states(self) -> None:
        for master in (master for group in self.fp32_groups for master in group):
            moments = {name: torch.zeros_like(master) for name in MOMENTS}
            self.optimizer.state[master] = {"step": master.new_zeros(()), **moments}

    @torch.no_grad()
    def step(self, closure: Any = None) -> bool:
        gradients = [weight.grad for group in self.fp16_groups for weight in group if weight.grad is not None]
        # Every rank has the same gradients by now, so all come to the same norm and skip the same steps.
        self._global_grad_norm = _norm(gradients)
        self.overflow = not math.isfinite(self._global_grad_norm)
        if self.overflow:
            return self._skip_invalid_grad_norm()
        scale = self.unscale_and_clip_grads(self._global_grad_norm, apply_scale=False)
        self._global_grad_norm /= self.loss_scale_config.cur_scale  # as ZeRO reports it
        divisor = gradients[0].new_tensor(scale, dtype=torch.float32)
        self._update_scale(False)
        for settings, weights in zip(self.optimizer.param_groups, self.fp16_groups, strict=True):
            states = [self.optimizer.state[master] for master in settings["params"]]
            rows: list[tuple[Tensor, ...]] = []
            for weight, master, state in zip(weights, settings["params"], states, strict=True):
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                rows += zip(*map(_pieces, (weight, gradient, master, *map(state.get, MOMENTS))), strict=True)
            for bucket in in_buckets(rows, lambda row: len(row[0]), _limit(divisor)):
                _update(bucket, settings, states[0]["step"], divisor)
            torch._foreach_add_([state["step"] for state in states], 1)
        return False
