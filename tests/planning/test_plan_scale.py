"""Disk, checkpoints and the way of the weights, for jobs of real sizes."""

import shutil
from types import SimpleNamespace

import pytest
from plan_kit import GIB, nodes, plan_for, roles

from rlhf_core.config.cluster import Layout
from rlhf_core.config.optimisation import Optimisation
from rlhf_core.errors import InputError
from rlhf_core.storage.store import Store
from rlhf_core.workers.engine import deepspeed_config
from rlhf_core.workers.specs import ModelSpec

PARAMETERS_70B, PARAMETERS_135M = 70_553_706_496, 134_515_008
VLLM = {"roles.sampler.engine": "vllm", "nodes": nodes(4)}


def test_a_checkpoint_has_twelve_bytes_a_parameter_and_three_are_on_disk_at_the_peak(tmp_path):
    sharded = {"nodes": nodes(4), **roles("policy", workers=32)}
    plan = plan_for(tmp_path, "llama-3-70b", "sft", sharded).to_json()
    assert (plan["checkpoint_bytes"], plan["disk_bytes"]) == (12 * PARAMETERS_70B, (36 + 2) * PARAMETERS_70B)
    assert plan["fits"] and plan["checkpoint_copy_bytes"] == 12 * PARAMETERS_70B / 4
    assert plan_for(tmp_path, "llama-3-70b", "sft", sharded, {"store": "s3://a/b"}).disk_bytes == 4 * PARAMETERS_70B
    assert plan_for(tmp_path, "llama-3-70b", "sft", sharded, {"sft.lora.rank": 16}).checkpoint_bytes < 3 * GIB


def test_without_room_for_a_copy_the_job_still_fits_and_saves_in_the_foreground(tmp_path):
    plan = plan_for(tmp_path, "llama-3-70b", "sft", {"nodes": nodes(4, memory="200GiB"), **roles("policy", workers=32)})
    assert plan.fits and not plan.cluster.checkpoint_in_background and "while training waits" in plan.explain()


def test_a_job_that_would_fill_the_disk_is_refused_unless_its_own_checkpoints_take_that_room(tmp_path, monkeypatch):
    settings = {"precision": "fp32", "data.max_length": 64}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40 * PARAMETERS_135M - 10))
    plan = plan_for(tmp_path, "135m", "sft", settings)
    assert (plan.fits, plan.limit) == (False, "disk") and f"The disk of {tmp_path} would fill" in plan.explain()
    Store(f"{tmp_path}/.rlhf/store/checkpoints/sft/a/step-1/file").write_text("0123456789")
    assert plan_for(tmp_path, "135m", "sft", settings).fits


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({**VLLM, "placement": "apart"}, "nccl"),
        ({**VLLM, **roles("policy", "sampler", workers=8)}, "ipc"),
        ({**VLLM, "roles.sampler.workers": 2}, "nccl"),
        ({**VLLM, "roles.sampler.workers": 2, "roles.policy.workers": 1}, "store"),
        ({**VLLM, "roles.sampler.sync": "store"}, "store"),
        ({**VLLM, "nodes": nodes(gpus=0)}, "gloo"),
        ({**VLLM, "roles.sampler.engine": "builtin"}, "store"),
    ],
)
def test_weights_take_the_direct_way_where_there_is_one(tmp_path, settings, expected):
    assert plan_for(tmp_path, "135m", "ppo", settings).to_json()["sync"] == expected


def test_a_direct_sync_that_cannot_be_had_is_refused(tmp_path):
    with pytest.raises(InputError, match="a rank of the policy on each of the sampler's GPUs"):
        plan_for(tmp_path, "135m", "ppo", VLLM, roles("policy", workers=1), roles("sampler", workers=2, sync="direct"))


def test_a_gpu_prefetches_a_whole_layer_overlaps_and_pins():
    spec, layer = ModelSpec(Store(""), "policy", Layout(3, ("optimizer",)), Optimisation()), 855_654_400
    zero = deepspeed_config(spec, "bf16", True, PARAMETERS_70B, layer)["zero_optimization"]
    assert (zero["stage3_prefetch_bucket_size"], zero["stage3_max_live_parameters"]) == (layer, 2 * layer)
    assert zero["overlap_comm"] and zero["offload_optimizer"]["pin_memory"]
