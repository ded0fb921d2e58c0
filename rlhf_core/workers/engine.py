"""DeepSpeed's configuration and start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..config.cluster import Layout
from ..runtime import patches
from . import device
from .parameters import element_count, largest_layer
from .specs import ModelSpec

#: Elements that ranks exchange at a time, at most. DeepSpeed allocates buffers of this size.
BUCKET_ELEMENTS = 50_000_000
#: fp16's first loss scale. From DeepSpeed's 16, a short run would skip many of its steps.
LOSS_SCALE_POWER = 12
BETAS = (0.9, 0.95)
#: The most elements that ZeRO-3 fetches ahead. A layer of experts can have several times as many.
MOST_PREFETCHED = 1_000_000_000


def deepspeed_config(
    spec: ModelSpec, precision: str, on_gpu: bool, parameters: int = BUCKET_ELEMENTS * 16, layer: int = 0
) -> dict[str, Any]:
    """Build the configuration for a model of so many `parameters`, with so many in its largest `layer`."""
    layout = spec.layout
    bucket = max(1024, min(BUCKET_ELEMENTS, parameters // 16))
    # A GPU gathers the next layer while it computes this one. A CPU cannot do both at once.
    ahead = max(bucket, min(layer, MOST_PREFETCHED) * on_gpu)
    zero: dict[str, Any] = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": ahead,
        "stage3_max_live_parameters": max(4 * bucket, 2 * ahead),
        "stage3_max_reuse_distance": max(4 * bucket, 2 * ahead),
        "stage3_param_persistence_threshold": min(10_000, bucket // 64),
        "sub_group_size": 2 * bucket,
        "overlap_comm": on_gpu and layout.zero_stage >= 2,
    }
    host = {"device": "cpu", "pin_memory": on_gpu}
    if "optimizer" in layout.offload and spec.optimisation:
        zero["offload_optimizer"] = host
    if "parameters" in layout.offload:
        zero["offload_param"] = host
    # ZeRO 2 and 3 add up the micro-batches' gradients themselves. Below those, `summing_in_fp32` does.
    takes_fp32 = layout.zero_stage == 3 or (layout.zero_stage == 2 and not layout.offload)
    sums = {"data_types": {"grad_accum_dtype": "fp32"}} if takes_fp32 and spec.optimisation else {}
    return {
        # Nominal. Our micro-batches vary in size and number, and each loss is normalised over the whole step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.optimisation.max_grad_norm if spec.optimisation else 0.0,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": LOSS_SCALE_POWER},
        "zero_optimization": zero,
        "communication_data_type": "fp32",
        **sums,
        # Where DeepSpeed's Adam for the host cannot be built, torch's serves.
        "zero_force_ds_cpu_optimizer": False,
    }


def start_deepspeed() -> None:
    import deepspeed

    if not deepspeed.comm.is_initialized():
        patches.adapt_deepspeed(device.COLLECTIVE_TIMEOUT)
        # DeepSpeed collects garbage often, and each time would walk all that the libraries' imports made.
        gc.freeze()
        deepspeed.init_distributed(auto_mpi_discovery=False)


def _optimizer(network: nn.Module, spec: ModelSpec) -> Any:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    assert spec.optimisation
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    is_matrix = {parameter: len(getattr(parameter, "ds_shape", parameter.shape)) > 1 for parameter in trained}
    matrices = {"params": [p for p in trained if is_matrix[p]], "weight_decay": spec.optimisation.weight_decay}
    others = {"params": [p for p in trained if not is_matrix[p]], "weight_decay": 0.0}
    groups: list[Any] = [group for group in (matrices, others) if group["params"]]
    if "optimizer" not in spec.layout.offload or patches.cpu_adam_error():
        return torch.optim.AdamW(groups, lr=0.0, betas=BETAS, fused=True)
    optimizer = DeepSpeedCPUAdam(groups, lr=0.0, betas=BETAS)
    optimizer.register_step_pre_hook(patches.forget_powers)
    return optimizer


def start_engine(network: nn.Module, spec: ModelSpec, precision: str) -> Any:
    import deepspeed

    from .piecewise_optimizer import PiecewiseOptimizer

    optimizer = _optimizer(network, spec) if spec.optimisation else None
    parameters = sum(map(element_count, network.parameters()))
    config = deepspeed_config(spec, precision, device.is_gpu(), parameters, largest_layer(network))
    with patches.half_precision_optimizer(PiecewiseOptimizer):
        engine = deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]
    uses_pieces = optimizer and precision != "fp32" and spec.layout.zero_stage == 0
    if uses_pieces and not isinstance(engine.optimizer, PiecewiseOptimizer):
        raise patches.unsupported(f"DeepSpeed takes 16-bit steps with {type(engine.optimizer).__name__}")
    if torch.distributed.get_world_size() == 1 and spec.layout.zero_stage == 0:
        patches.replace(engine, "enable_backward_allreduce", False)
    if optimizer and spec.layout.zero_stage == 2 and spec.layout.offload:
        patches.sum_offloaded_in_fp32(engine.optimizer)
    if precision == "fp16":
        patches.set_loss_scale(engine, 2.0**LOSS_SCALE_POWER)
    return engine


def backward(engine: Any, loss: torch.Tensor) -> None:
    """Run the backward pass, making up for DeepSpeed's scaling."""
    # DeepSpeed averages gradients over ranks, and ours are shares that have to add up.
    loss = loss * torch.distributed.get_world_size()
    if engine.fp16_enabled() and not engine.zero_optimization():
        loss = loss * engine.optimizer.loss_scale_config.cur_scale
        with patches.expecting_no_loss_scale(loss):
            engine.backward(loss)
    else:
        engine.backward(loss)


@contextmanager
def summing_in_fp32(engine: Any, passes: int) -> Iterator[None]:
    """Add up the 16-bit gradients of the block's backward passes in fp32, and round them once at its end."""
    is_needed = passes > 1 and engine.zero_optimization_stage() < 2
    narrow = [p for p in engine.module.parameters() if is_needed and p.requires_grad and p.element_size() == 2]
    for parameter in narrow:
        parameter.grad = None
        parameter.grad_dtype = torch.float32
    yield
    for parameter in narrow:
        total, parameter.grad = parameter.grad, None
        parameter.grad_dtype = parameter.dtype
        parameter.grad = None if total is None else total.to(parameter.dtype)


def move_training_state(engine: Any, layout: Layout, to_host: bool) -> None:
    """Move the training state to host memory, or back: ZeRO's shards or, without ZeRO, only Adam's moments."""
    if layout.zero_stage and "parameters" not in layout.offload:
        # ZeRO-3 moves the optimiser's own state only for DeepSpeed's FusedAdam.
        parts = ["lp_params", "lp_grads", "contiguous_grad_buffer"] if layout.zero_stage == 3 else None
        if to_host:
            engine.offload_states(parts, pin_memory=False)
        else:
            engine.reload_states()
    if layout.zero_stage in (0, 3) and "optimizer" not in layout.offload:
        for state in engine.basic_optimizer.state.values():
            for name in state.keys() - {"step"}:
                state[name].data = state[name].to("cpu" if to_host else engine.device)
