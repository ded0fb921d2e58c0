"""A patch of a library that has changed stops the run, and does not go unnoticed."""

from types import SimpleNamespace

import pytest
import torch

from rlhf_core.errors import RunError
from rlhf_core.runtime.patches import deepspeed_internals, ray_internals
from rlhf_core.workers import device, engine

ZERO_2 = (
    "_get_cpu_offload_accumulator_slice",
    "async_accumulate_grad_in_cpu_via_gpu",
    "_wait_for_offload_copies",
    "_record_offload_copy",
    "_offload_accumulated_param_ids",
)


def zero_2(without=None):
    zero = SimpleNamespace(**{name: None for name in ZERO_2 if name != without}, grad_position={})
    zero.copy_grads_in_partition = lambda: zero.async_accumulate_grad_in_cpu_via_gpu()
    zero._restore_cpu_offload_grad_to_gpu = lambda: zero._get_cpu_offload_accumulator_slice()
    return zero


@pytest.mark.parametrize("name", ZERO_2)
def test_a_renamed_part_of_zero_2_is_named(name):
    deepspeed_internals.sum_offloaded_in_fp32(zero_2())
    with pytest.raises(RunError, match=rf"has no `{name}`.*deepspeed 0\."):
        deepspeed_internals.sum_offloaded_in_fp32(zero_2(without=name))


def test_a_method_that_zero_2_keeps_and_no_longer_calls_is_named():
    zero = zero_2()
    zero.copy_grads_in_partition = lambda: zero.another_way()
    with pytest.raises(RunError, match="does not call `async_accumulate_grad_in_cpu_via_gpu`"):
        deepspeed_internals.sum_offloaded_in_fp32(zero)


def test_fp16_gradients_are_never_scaled_twice(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)

    def gradient(own_scale):
        deepspeed = SimpleNamespace(
            fp16_enabled=lambda: True,
            zero_optimization=lambda: False,
            optimizer=SimpleNamespace(loss_scale_config=SimpleNamespace(cur_scale=64.0)),
            backward=lambda loss: (own_scale * loss).backward(),
        )
        engine.backward(deepspeed, weight := torch.ones((), requires_grad=True))
        return weight.grad

    assert gradient(own_scale=1.0) == 64
    with pytest.raises(RunError, match="scales the loss by itself"):
        gradient(own_scale=64.0)


@pytest.mark.parametrize(
    ("target", "patch"),
    [
        ("ray._private.ray_constants.ENABLE_RAY_CLUSTER", ray_internals.loopback_node),
        ("ray._private.node.Node.start_api_server", ray_internals.loopback_node),
        ("ray._private.node.Node.kill_all_processes", ray_internals.killing_at_shutdown),
        ("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", ray_internals.without_uv_upload),
        ("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", ray_internals.leaving_signals_alone),
    ],
)
def test_a_part_that_ray_has_lost_is_named(monkeypatch, target, patch):
    monkeypatch.delattr(target)
    with pytest.raises(RunError, match=target.rpartition(".")[2]), patch():
        pass


def test_expandable_segments_are_off_for_a_block_and_the_other_settings_stay(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", (given := []).append)
    with device.shareable_allocations():
        assert given == ["max_split_size_mb:64,expandable_segments:False"]
    assert given[1:] == ["max_split_size_mb:64,expandable_segments:True"]
