"""Every use of DeepSpeed's private parts: the `ds_*` fields of parameters, and the insides of its optimisers.

DeepSpeed is slow to import, and a frozen model without ZeRO-3 never needs it. So each function imports what it needs.
"""

import fcntl
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import first_line
from .checks import replace, replacing, require, require_call, unsupported
from .torch_internals import extension_folder

#: The attributes of fp16's loss scaler that a checkpoint stores, under these names.
_LOSS_SCALE_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


# Starting DeepSpeed


def adapt_deepspeed(timeout: timedelta) -> None:
    """Skip an extension that training does not use, allow fp16 on every CPU, and give new groups this timeout."""
    import deepspeed

    # DeepSpeed's collectives run in groups of its own, in which NCCL would give up after 10 minutes.
    dist.new_group = functools.partial(dist.new_group, timeout=timeout)

    # Only an extension for inference looks here. Filling this in takes a second, and building that most of a minute.
    # Asking whether the attribute exists would fill it in, so the check is for the function that does.
    require(deepspeed.ops, "_probe_compatible_ops")
    deepspeed.ops.__compatible_ops__ = {}

    accelerator = deepspeed.accelerator.get_accelerator()
    if accelerator.device_name() == "cpu":
        replace(accelerator, "is_fp16_supported", lambda: True)


def skip_gradient_allreduce(engine: Any) -> None:
    """Keep an engine from averaging gradients over the ranks, which is wasted work when there is only one."""
    replace(engine, "enable_backward_allreduce", False)


# Parameters under ZeRO-3, which are empty between uses


def is_sharded(parameter: Tensor) -> bool:
    """Check whether ZeRO-3 has split a parameter over the ranks."""
    return hasattr(parameter, "ds_id")


def full_shape(parameter: Tensor) -> torch.Size:
    """Return the shape that a parameter has when it is gathered."""
    return getattr(parameter, "ds_shape", parameter.shape)


def element_count(parameter: Tensor) -> int:
    """Return the number of elements that a parameter has when it is gathered."""
    return getattr(parameter, "ds_numel", parameter.numel())


def local_shard(parameter: Any) -> Tensor:
    """Return this rank's flat shard of a parameter, in the working precision."""
    return parameter.ds_tensor.data


def move_shard(parameter: Any, destination: torch.device | str) -> None:
    """Move this rank's shard of a frozen parameter to another device."""
    parameter.ds_tensor.data = parameter.ds_tensor.data.to(destination)


def shard_like(sharded: Any, parameters: list[Any]) -> None:
    """Split more parameters over the ranks, with the settings of one that is already split."""
    sharded.convert_to_zero_parameters(parameters)


# The optimiser's state


@dataclass(frozen=True)
class OwnedPart:
    """The run of a flattened parameter's elements that this rank saves and loads."""

    #: The fp32 tensor that the optimiser updates, which holds the part. It may be None if the part is empty.
    master: Any
    #: Where the part starts in the master.
    offset: int
    #: Which elements of the parameter it is.
    elements: range

    def of(self, tensor: Tensor) -> Tensor:
        """Cut the part out of the master, or out of one of the master's moments."""
        return tensor.data.view(-1).narrow(0, self.offset, len(self.elements))


def owned_part(engine: Any, parameter: Any) -> OwnedPart:
    """Find this rank's part of a parameter under ZeRO 1, 2 or 3."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        group, offset, count = zero.grad_position[zero.get_param_id(parameter)]
        start = engine.global_rank * count
        elements = range(parameter.ds_numel)[start : start + count]
        return OwnedPart(zero.fp32_partitioned_groups_flat[group], offset, elements)

    mapping = parameter._hp_mapping
    if mapping is None:
        return OwnedPart(None, 0, range(0))
    fragment = mapping.lp_fragment_address
    master = zero.single_partition_of_fp32_groups[mapping.param_group_index]
    return OwnedPart(master, mapping.hp_fragment_address.start, range(fragment.start, fragment.start + fragment.numel))


def master_weights(optimizer: Any) -> dict[Tensor, Tensor]:
    """Map each 16-bit weight to its fp32 master, without ZeRO. Training in fp32 has no masters."""
    weight_groups = getattr(optimizer, "fp16_groups", [])
    master_groups = getattr(optimizer, "fp32_groups", [])
    masters: dict[Tensor, Tensor] = {}
    for weight_group, master_group in zip(weight_groups, master_groups, strict=True):
        masters.update(zip(weight_group, master_group, strict=True))
    return masters


def adam_states(engine: Any) -> dict[Tensor, dict[str, Any]]:
    """Return Adam's step count and moments for each tensor that it updates."""
    return engine.basic_optimizer.state


# Optimiser steps


def step_was_skipped(engine: Any) -> bool:
    """Check whether the engine skipped its last step, because the gradient was not finite."""
    return getattr(engine.optimizer, "overflow", False)


@contextmanager
def gradient_norm(engine: Any) -> Iterator[Callable[[], float]]:
    """Yield a function that gives the gradient's norm in the block's step. DeepSpeed keeps none in plain fp32."""
    if engine.optimizer is not engine.basic_optimizer:
        yield lambda: float(engine.get_global_grad_norm())
        return

    # Gradients are averaged over the ranks within the step, and so are measured just before their first use.
    require(engine, "clip_fp32_gradients")
    clip = engine.clip_fp32_gradients
    norms: list[float] = []

    def measure_once(*_: Any) -> None:
        if not norms:
            gradients = [parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None]
            norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    def measure_and_clip() -> None:
        measure_once()
        clip()

    with (
        replacing(engine, "clip_fp32_gradients", measure_and_clip),
        engine.optimizer.register_step_pre_hook(measure_once),
    ):
        yield lambda: norms[0]


def half_precision_optimizer_class() -> Any:
    """Return the class that DeepSpeed takes 16-bit steps with, without ZeRO. It wraps a torch optimiser."""
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

    return FP16_UnfusedOptimizer


def using_half_precision_optimizer(optimizer_class: type) -> AbstractContextManager[Any]:
    """Make the engines that start inside the block use this subclass of `half_precision_optimizer_class()`."""
    from deepspeed.runtime import engine

    return replacing(engine, "FP16_UnfusedOptimizer", optimizer_class)


def half_precision_groups(optimizer: Any) -> list[list[Tensor]]:
    """Return the 16-bit weights of each of that optimiser's parameter groups."""
    return optimizer.fp16_groups


def begin_half_precision_step(optimizer: Any, scaled_norm: float) -> float | None:
    """Do that optimiser's bookkeeping for a step: record the gradient's norm, and update the loss scale.

    Returns the number to divide the gradients by, which unscales and clips them. None means: skip the step.
    """
    optimizer._global_grad_norm = scaled_norm
    optimizer.overflow = not math.isfinite(scaled_norm)
    if optimizer.overflow:
        optimizer._skip_invalid_grad_norm()
        return None

    divisor = optimizer.unscale_and_clip_grads(scaled_norm, apply_scale=False)
    optimizer._global_grad_norm /= optimizer.loss_scale_config.cur_scale  # as ZeRO reports it
    optimizer._update_scale(False)
    return divisor


def sum_offloaded_in_fp32(zero: Any) -> None:
    """Have ZeRO-2 with an offloaded optimiser add up the micro-batches' gradients in the host's fp32 ones.

    It would add them in 16 bits or, if asked for fp32, keep a whole partition of them on the GPU.
    """
    require(zero, "grad_position", "_wait_for_offload_copies", "_record_offload_copy", "_offload_accumulated_param_ids")
    require_call(zero, "copy_grads_in_partition", "async_accumulate_grad_in_cpu_via_gpu")
    require_call(zero, "_restore_cpu_offload_grad_to_gpu", "_get_cpu_offload_accumulator_slice")

    def host_sum(parameter: Any) -> Tensor:
        group, _, offset, count = zero.grad_position[zero.get_param_id(parameter)]
        return zero.single_partition_of_fp32_groups[group].grad.view(-1).narrow(0, offset, count)

    def add_to_host_sum(parameter: Any) -> None:
        zero._wait_for_offload_copies()
        parameter_id = zero.get_param_id(parameter)
        total = host_sum(parameter)
        start = zero.grad_position[parameter_id][1]
        gradient = parameter.grad.view(-1).narrow(0, start, len(total))
        if parameter_id in zero._offload_accumulated_param_ids:
            gradient = total.to(gradient.device, non_blocking=True).add_(gradient)
        total.copy_(gradient.float(), non_blocking=True)
        zero._record_offload_copy()

    replace(zero, "_get_cpu_offload_accumulator_slice", host_sum)
    replace(zero, "async_accumulate_grad_in_cpu_via_gpu", add_to_host_sum)


# fp16's loss scale


def loss_scale(engine: Any) -> float:
    """Return fp16's current loss scale, without ZeRO."""
    return engine.optimizer.loss_scale_config.cur_scale


def set_loss_scale(engine: Any, scale: float) -> None:
    """Set fp16's loss scale, whose setting DeepSpeed ignores without ZeRO."""
    if not engine.zero_optimization():
        require(engine.optimizer, "loss_scale_config")
        replace(engine.optimizer.loss_scale_config, "cur_scale", scale)


def _loss_scaler(engine: Any) -> Any:
    """Return the object that holds the loss scale. Its name depends on whether ZeRO is on."""
    return getattr(engine.optimizer, "loss_scale_config", None) or getattr(engine.optimizer, "loss_scaler", None)


def loss_scale_counters(engine: Any) -> dict[str, Any]:
    """Return the loss scale and the counters that decide its next change. Only fp16 has any."""
    if not engine.fp16_enabled():
        return {}
    scaler = _loss_scaler(engine)
    return {name: getattr(scaler, name) for name in _LOSS_SCALE_COUNTERS if hasattr(scaler, name)}


def restore_loss_scale_counters(engine: Any, counters: Mapping[str, Any]) -> None:
    """Put back what `loss_scale_counters` returned. Other keys are ignored."""
    for name in _LOSS_SCALE_COUNTERS:
        if name in counters:
            setattr(_loss_scaler(engine), name, counters[name])


@contextmanager
def expecting_no_loss_scale(loss: Tensor) -> Iterator[None]:
    """Check that DeepSpeed's backward pass inside the block leaves the loss as it is.

    Without ZeRO it divides fp16's gradients by the loss scale, and never multiplies the loss by it, so we do. If it
    began to, gradients would be scaled twice.
    """
    factors: list[Tensor] = []
    loss.register_hook(factors.append)
    yield
    if [float(factor) for factor in factors] != [1.0]:
        raise unsupported("DeepSpeed scales the loss by itself in fp16 without ZeRO")


# Adam on the host


@functools.cache
def cpu_adam_error() -> str | None:
    """Build DeepSpeed's Adam for the host, and return why that failed if it did."""
    import cpuinfo
    from deepspeed.ops.op_builder import CPUAdamBuilder

    # Each optimiser asks, and it takes a second.
    replace(cpuinfo, "get_cpu_info", functools.cache(cpuinfo.get_cpu_info))
    try:
        folder = extension_folder(CPUAdamBuilder().name)
        with (folder / "rlhf.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # torch's own lock outlives a killed build, and the next build would wait for it for ever.
            (folder / "lock").unlink(missing_ok=True)
            CPUAdamBuilder().load(verbose=False)
    except Exception as error:  # a missing compiler or CUDA toolkit, each with its own error
        return first_line(error)
    return None


def recompute_beta_powers(optimizer: Any, *_: Any) -> None:
    """Have CPU Adam compute the betas' powers anew. It carries them over, so a resumed run would round differently."""
    settings = optimizer.defaults
    kernels = optimizer.ds_opt_adam
    kernels.destroy_adam(optimizer.opt_id)
    kernels.create_adam(optimizer.opt_id, 0.0, *settings["betas"], settings["eps"], 0.0, True, False)
