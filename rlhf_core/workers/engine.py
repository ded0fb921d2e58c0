"""DeepSpeed's configuration and start-up."""

import gc
from typing import Any

import torch
from torch import nn

from ..config.cluster import Layout
from ..runtime import patches
from .parameters import element_count
from .specs import ModelSpec

#: Elements that ranks exchange at a time, at most. DeepSpeed allocates buffers of this size.
BUCKET_ELEMENTS = 50_000_000
#: fp16's first loss scale. From DeepSpeed's 16, a short run would skip many of its steps.
LOSS_SCALE_POWER = 12
#: Not pinned: torch rounds pinned blocks up, by an amount that the memory plan cannot foresee.
HOST = {"device": "cpu", "pin_memory": False}


def deepspeed_config(spec: ModelSpec, precision: str, parameters: int = BUCKET_ELEMENTS * 16) -> dict[str, Any]:
    layout = spec.layout
    bucket = max(1024, min(BUCKET_ELEMENTS, parameters // 16))
    zero: dict[str, Any] = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_max_live_parameters": 4 * bucket,
        "stage3_max_reuse_distance": 4 * bucket,
        "stage3_param_persistence_threshold": min(10_000, bucket // 64),
        "sub_group_size": 2 * bucket,
        "overlap_comm": False,
    }
    if "optimizer" in layout.offload and spec.optimisation:
        zero["offload_optimizer"] = HOST
    if "parameters" in layout.offload:
        zero["offload_param"] = HOST
    return {
        # Nominal. Our micro-batches vary in size and number, and each loss is normalised over the whole step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.optimisation.max_grad_norm if spec.optimisation else 0.0,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": LOSS_SCALE_POWER},
        "zero_optimization": zero,
        # torch's fused AdamW serves on the host too. It needs no compiler, and keeps one state for every layout.
        "zero_force_ds_cpu_optimizer": False,
    }


def start_deepspeed() -> None:
    import deepspeed

    patches.adapt_deepspeed()
    if not deepspeed.comm.is_initialized():
        # DeepSpeed collects garbage often, and each time would walk all that the libraries' imports made.
        gc.freeze()
        deepspeed.init_distributed(auto_mpi_discovery=False)


def start_engine(network: nn.Module, spec: ModelSpec, precision: str) -> Any:
    import deepspeed

    from .stepping import PiecewiseOptimizer

    optimizer = None
    if spec.optimisation:
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        is_matrix = {parameter: len(getattr(parameter, "ds_shape", parameter.shape)) > 1 for parameter in trained}
        groups = [
            {"params": [p for p in trained if is_matrix[p]], "weight_decay": spec.optimisation.weight_decay},
            {"params": [p for p in trained if not is_matrix[p]], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW([g for g in groups if g["params"]], lr=0.0, betas=(0.9, 0.95), fused=True)
    config = deepspeed_config(spec, precision, sum(map(element_count, network.parameters())))
    with patches.half_precision_optimizer(PiecewiseOptimizer):
        engine = deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]
    if torch.distributed.get_world_size() == 1 and spec.layout.zero_stage == 0:
        engine.enable_backward_allreduce = False
    if precision == "fp16":
        patches.set_loss_scale(engine, 2.0**LOSS_SCALE_POWER)
    return engine


def backward(engine: Any, loss: torch.Tensor) -> None:
    """Run the backward pass, making up for DeepSpeed's scaling.

    Without ZeRO, DeepSpeed divides fp16's gradients by the loss scale but never multiplies the loss by it.
    """
    needs_scaling = engine.fp16_enabled() and not engine.zero_optimization()
    scale = engine.optimizer.loss_scale_config.cur_scale if needs_scaling else 1
    # DeepSpeed averages gradients over ranks, and ours are shares that have to add up.
    engine.backward(loss * (scale * torch.distributed.get_world_size()))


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
