"""Configuring and starting DeepSpeed's engine, and the few steps of training that depend on its ZeRO stage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..config.cluster import Layout
from ..runtime.patches import deepspeed_internals
from ..runtime.patches.checks import unsupported
from ..runtime.patches.deepspeed_internals import element_count, full_shape
from . import device
from .specs import ModelSpec

#: Elements that ranks exchange at a time, at most. DeepSpeed allocates buffers of this size.
BUCKET_ELEMENTS = 50_000_000
#: fp16's first loss scale is 2 to this power. From DeepSpeed's 16, a short run would skip many of its steps.
LOSS_SCALE_POWER = 12
BETAS = (0.9, 0.95)
#: The most elements that ZeRO-3 fetches ahead. A layer of experts can have several times as many.
MOST_PREFETCHED = 1_000_000_000


def _zero_config(spec: ModelSpec, on_gpu: bool, parameters: int, layer: int) -> dict[str, Any]:
    """Build the `zero_optimization` section, with buffers that suit the model's size."""
    layout = spec.layout
    bucket = max(1024, min(BUCKET_ELEMENTS, parameters // 16))
    prefetched = bucket
    if on_gpu:  # a GPU gathers the next layer while it computes this one, and a CPU cannot do both at once
        prefetched = max(bucket, min(layer, MOST_PREFETCHED))
    most_live = max(4 * bucket, 2 * prefetched)

    config: dict[str, Any] = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": prefetched,
        "stage3_max_live_parameters": most_live,
        "stage3_max_reuse_distance": most_live,
        "stage3_param_persistence_threshold": min(10_000, bucket // 64),
        "sub_group_size": 2 * bucket,
        "overlap_comm": on_gpu and layout.zero_stage >= 2,
    }

    host = {"device": "cpu", "pin_memory": on_gpu}
    if "optimizer" in layout.offload and spec.optimisation:
        config["offload_optimizer"] = host
    if "parameters" in layout.offload:
        config["offload_param"] = host
    return config


def deepspeed_config(
    spec: ModelSpec, precision: str, on_gpu: bool, parameters: int = BUCKET_ELEMENTS * 16, layer: int = 0
) -> dict[str, Any]:
    """Build the configuration for a model of so many `parameters`, with so many in its largest `layer`."""
    config = {
        # Nominal. Our micro-batches vary in size and number, and each loss is normalised over the whole step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.optimisation.max_grad_norm if spec.optimisation else 0.0,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": LOSS_SCALE_POWER},
        "zero_optimization": _zero_config(spec, on_gpu, parameters, layer),
        "communication_data_type": "fp32",
        # Where DeepSpeed's Adam for the host cannot be built, torch's serves.
        "zero_force_ds_cpu_optimizer": False,
    }

    # The micro-batches' gradients are always added up in fp32. ZeRO 2 and 3 have a setting for it. Below those,
    # `summing_in_fp32` does it, and for ZeRO-2 with offloading `sum_offloaded_in_fp32` does.
    layout = spec.layout
    deepspeed_sums = layout.zero_stage == 3 or (layout.zero_stage == 2 and not layout.offload)
    if deepspeed_sums and spec.optimisation:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def start_deepspeed() -> None:
    """Import DeepSpeed, patch it, and attach it to this process's group. Later calls do nothing."""
    import deepspeed

    if deepspeed.comm.is_initialized():
        return
    deepspeed_internals.adapt_deepspeed(device.COLLECTIVE_TIMEOUT)
    # DeepSpeed collects garbage often, and each time would walk all that the libraries' imports made.
    gc.freeze()
    deepspeed.init_distributed(auto_mpi_discovery=False)


def _parameter_groups(network: nn.Module, weight_decay: float) -> list[Any]:
    """Divide the trained parameters into matrices, which decay, and biases and norms, which do not."""
    matrices = []
    vectors = []
    for parameter in network.parameters():
        if not parameter.requires_grad:
            continue
        if len(full_shape(parameter)) > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)

    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def _make_optimizer(network: nn.Module, spec: ModelSpec) -> Any:
    """Make AdamW: DeepSpeed's if it runs on the host and can be built, otherwise torch's. Each step sets the rate."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    assert spec.optimisation
    groups = _parameter_groups(network, spec.optimisation.weight_decay)
    if "optimizer" not in spec.layout.offload or deepspeed_internals.cpu_adam_error():
        return torch.optim.AdamW(groups, lr=0.0, betas=BETAS, fused=True)

    optimizer = DeepSpeedCPUAdam(groups, lr=0.0, betas=BETAS)
    optimizer.register_step_pre_hook(deepspeed_internals.recompute_beta_powers)
    return optimizer


def _parameter_count(module: nn.Module) -> int:
    return sum(element_count(parameter) for parameter in module.parameters())


def _largest_layer(network: nn.Module) -> int:
    """Count the parameters of the largest of a model's repeated layers."""
    largest = 0
    for module in network.modules():
        if isinstance(module, nn.ModuleList):
            for layer in module:
                largest = max(largest, _parameter_count(layer))
    return largest


def start_engine(network: nn.Module, spec: ModelSpec, precision: str) -> Any:
    """Wrap a network in a DeepSpeed engine, with an optimiser if the network is trained."""
    import deepspeed

    from .piecewise_optimizer import PiecewiseOptimizer

    layout = spec.layout
    optimizer = _make_optimizer(network, spec) if spec.optimisation else None
    config = deepspeed_config(spec, precision, device.is_gpu(), _parameter_count(network), _largest_layer(network))
    with deepspeed_internals.using_half_precision_optimizer(PiecewiseOptimizer):
        engine = deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]

    should_be_piecewise = optimizer is not None and precision != "fp32" and layout.zero_stage == 0
    if should_be_piecewise and not isinstance(engine.optimizer, PiecewiseOptimizer):
        raise unsupported(f"DeepSpeed takes 16-bit steps with {type(engine.optimizer).__name__}")

    if torch.distributed.get_world_size() == 1 and layout.zero_stage == 0:
        deepspeed_internals.skip_gradient_allreduce(engine)
    if optimizer is not None and layout.zero_stage == 2 and layout.offload:
        deepspeed_internals.sum_offloaded_in_fp32(engine.optimizer)
    if precision == "fp16":
        deepspeed_internals.set_loss_scale(engine, 2.0**LOSS_SCALE_POWER)
    return engine


def backward(engine: Any, loss: torch.Tensor) -> None:
    """Run the backward pass, making up for DeepSpeed's scaling."""
    # DeepSpeed averages gradients over ranks, and ours are shares that have to add up.
    loss = loss * torch.distributed.get_world_size()
    if engine.fp16_enabled() and not engine.zero_optimization():
        loss = loss * deepspeed_internals.loss_scale(engine)
        with deepspeed_internals.expecting_no_loss_scale(loss):
            engine.backward(loss)
    else:
        engine.backward(loss)


@contextmanager
def summing_in_fp32(engine: Any, passes: int) -> Iterator[None]:
    """Add up the 16-bit gradients of the block's backward passes in fp32, and round them once at its end."""
    if passes <= 1 or engine.zero_optimization_stage() >= 2:
        yield
        return

    parameters = [p for p in engine.module.parameters() if p.requires_grad and p.element_size() == 2]
    for parameter in parameters:
        parameter.grad = None
        parameter.grad_dtype = torch.float32

    yield

    for parameter in parameters:
        total = parameter.grad
        parameter.grad = None  # the type of a gradient cannot change while there is one
        parameter.grad_dtype = parameter.dtype
        if total is not None:
            parameter.grad = total.to(parameter.dtype)


def _move_zero_3_shards(engine: Any, to_host: bool) -> None:
    """Move a ZeRO-3 learner's weights and gradients. DeepSpeed can move the optimiser's state only for FusedAdam."""
    frozen = [parameter for parameter in engine.module.parameters() if not parameter.requires_grad]
    if to_host:
        states = ["lp_grads", "contiguous_grad_buffer"]
        # DeepSpeed takes every weight to be in its buffer of trained ones, and fails if some are frozen, as with LoRA.
        if not frozen:
            states.append("lp_params")
        engine.offload_states(states, pin_memory=False)
    else:
        engine.reload_states()

    destination = "cpu" if to_host else engine.device
    for parameter in frozen:
        deepspeed_internals.move_shard(parameter, destination)


def move_training_state(engine: Any, layout: Layout, to_host: bool) -> None:
    """Move the training state to host memory, or back: ZeRO's shards or, without ZeRO, only Adam's moments."""
    if layout.zero_stage and "parameters" not in layout.offload:
        if layout.zero_stage == 3:
            _move_zero_3_shards(engine, to_host)
        elif to_host:
            engine.offload_states(None, pin_memory=False)
        else:
            engine.reload_states()

    if layout.zero_stage in (0, 3) and "optimizer" not in layout.offload:
        destination = "cpu" if to_host else engine.device
        for state in deepspeed_internals.adam_states(engine).values():
            for name in state.keys() - {"step"}:
                state[name].data = state[name].to(destination)
