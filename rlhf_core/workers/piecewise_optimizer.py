"""The optimiser step in 16 bits without ZeRO.

DeepSpeed's own holds an fp32 copy of all gradients, and goes over them five times. This one widens a piece at a time,
and leaves unscaling and clipping to the fused kernel. For bf16 on a CPU, our kernel widens as it goes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ..modeling.cpu import adam
from ..modeling.cpu.library import serves
from ..runtime.patches import deepspeed_internals, torch_internals
from .partitioning import in_buckets

#: Gradients that are in fp32 at one time. A CPU's stay in its cache.
PIECE_ELEMENTS_CPU = 2**20
PIECE_ELEMENTS_DEVICE = 2**26
#: The keys of Adam's two moments in an optimiser's state.
MOMENTS = ("exp_avg", "exp_avg_sq")

_HalfPrecisionOptimizer: Any = deepspeed_internals.half_precision_optimizer_class()


class _Piece(NamedTuple):
    """Views of the same run of elements in all of a parameter's tensors, in the order that the CPU kernel takes."""

    weight: Tensor
    gradient: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def _piece_elements(tensor: Tensor) -> int:
    return PIECE_ELEMENTS_CPU if tensor.is_cpu else PIECE_ELEMENTS_DEVICE


def _split(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_piece_elements(tensor))


def _pieces(weight: Tensor, master: Tensor, state: dict[str, Tensor]) -> list[_Piece]:
    """Cut one parameter into pieces. A missing gradient counts as zero."""
    gradient = weight.grad
    if gradient is None:
        gradient = torch.zeros_like(weight)
    splits = [_split(tensor) for tensor in (weight, gradient, master, state["exp_avg"], state["exp_avg_sq"])]
    return [_Piece(*views) for views in zip(*splits, strict=True)]


def _total_norm(gradients: list[Tensor]) -> float:
    """Return the L2 norm of all gradients together, without an fp32 copy of them."""
    if all(serves(gradient) for gradient in gradients):
        return adam.norm(gradients)

    views: list[Tensor] = []
    for gradient in gradients:
        views += _split(gradient)
    norms = torch_internals.norm_of_each(views)
    return float(torch.stack(norms).double().norm())


def _update(pieces: list[_Piece], settings: dict[str, Any], steps_taken: Tensor, divisor: Tensor) -> None:
    """Take an AdamW step on these pieces' masters, and copy the results into their 16-bit weights."""
    if all(serves(piece.weight) for piece in pieces):
        for piece in pieces:
            adam.update(piece, settings, float(steps_taken) + 1, float(divisor))
        return

    masters = [piece.master for piece in pieces]
    beta1, beta2 = settings["betas"]
    adamw(
        params=masters,
        grads=[piece.gradient.float() for piece in pieces],
        exp_avgs=[piece.exp_avg for piece in pieces],
        exp_avg_sqs=[piece.exp_avg_sq for piece in pieces],
        max_exp_avg_sqs=[],
        state_steps=list(steps_taken.repeat(len(pieces))),  # copies, since the call adds 1 to each
        fused=True,
        grad_scale=divisor,
        lr=settings["lr"],
        weight_decay=settings["weight_decay"],
        eps=settings["eps"],
        amsgrad=settings["amsgrad"],
        maximize=settings["maximize"],
        beta1=beta1,
        beta2=beta2,
    )
    torch_internals.copy_each([piece.weight for piece in pieces], masters)


class PiecewiseOptimizer(_HalfPrecisionOptimizer):
    """DeepSpeed's 16-bit optimiser, with our own step. `self.optimizer` is the torch AdamW of the fp32 masters."""

    def initialize_optimizer_states(self) -> None:
        """Give each master its step count and moments, all zero. DeepSpeed calls this once."""
        for settings in self.optimizer.param_groups:
            for master in settings["params"]:
                moments = {name: torch.zeros_like(master) for name in MOMENTS}
                self.optimizer.state[master] = {"step": master.new_zeros(()), **moments}

    @torch.no_grad()
    def step(self, closure: Any = None) -> bool:
        """Update the weights. Returns True if the step was skipped, because the gradient was not finite."""
        weight_groups = deepspeed_internals.half_precision_groups(self)
        gradients = []
        for weights in weight_groups:
            gradients += [weight.grad for weight in weights if weight.grad is not None]

        # Every rank has the same gradients by now, so all come to the same norm and skip the same steps.
        scale = deepspeed_internals.begin_half_precision_step(self, _total_norm(gradients))
        if scale is None:
            return True
        divisor = gradients[0].new_tensor(scale, dtype=torch.float32)

        for settings, weights in zip(self.optimizer.param_groups, weight_groups, strict=True):
            masters = settings["params"]
            states = [self.optimizer.state[master] for master in masters]
            pieces = []
            for weight, master, state in zip(weights, masters, states, strict=True):
                pieces += _pieces(weight, master, state)

            for bucket in in_buckets(pieces, lambda piece: len(piece.weight), _piece_elements(divisor)):
                _update(bucket, settings, states[0]["step"], divisor)
            torch_internals.increment_each([state["step"] for state in states])
        return False
