"""What `auto` chooses, what is offered when a job does not fit, and what follows a death for lack of memory."""

import itertools
import json
import shlex
from dataclasses import replace

import pytest
from plan_kit import GIB, ahead, nodes, plan_for, plan_named, roles, settings_for, write_model

from rlhf_core.config.cluster import Cluster, Layout
from rlhf_core.config.files import parse_assignments
from rlhf_core.errors import InputError
from rlhf_core.planner.plan import plan_stages, smaller_cluster
from rlhf_core.stages.table import STAGES

CPU = {"nodes": nodes(gpus=0, memory="32GiB")}
EIGHT = roles("policy", "critic", "reference", "reward", "sampler", workers=8)
TRAINING = ("sft", "reward", "ppo", "dpo")


def test_auto_is_the_fastest_layout_where_there_is_room(tmp_path):
    assert plan_for(tmp_path, "135m", "sft", CPU).cluster.roles.policy.layout() == Layout(0, (), 1024, False)
    on_gpu = plan_for(tmp_path, "135m", "sft", {"nodes": nodes()})
    assert on_gpu.cluster.roles.policy.layout() == Layout(0, (), 8192, False)


def test_auto_gets_leaner_as_gpus_get_smaller_and_keeps_what_is_written(tmp_path):
    plans = [plan_for(tmp_path, "8b", "sft", EIGHT, {"nodes": nodes(gpu_memory=f"{n}GiB")}) for n in (200, 80, 32, 16)]
    layouts = [plan.cluster.roles.policy.layout() for plan in plans]
    assert all(plan.fits for plan in plans)
    assert [layout.zero_stage for layout in layouts] == sorted(layout.zero_stage for layout in layouts)
    assert [bool(layout.offload) for layout in layouts] == [False, False, False, True]
    written = plan_for(tmp_path, "8b", "sft", EIGHT, {"nodes": nodes()}, roles("policy", zero_stage=1))
    assert written.cluster.roles.policy.zero_stage == 1


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "prepare"])
def test_the_cluster_to_launch_is_valid_complete_and_plans_the_same(tmp_path, stage):
    settings = settings_for(tmp_path, "8b", EIGHT, {"nodes": nodes()})
    plan = plan_named(tmp_path, settings, stage)
    assert "auto" not in json.dumps(plan.to_json()["roles"])
    assert Cluster.model_validate(plan.cluster.model_dump(mode="json")) == plan.cluster
    again = plan_named(tmp_path, replace(settings, cluster=plan.cluster), stage)
    assert (again.peak_host_bytes, again.peak_device_bytes) == (plan.peak_host_bytes, plan.peak_device_bytes)


def test_items_add_up_to_the_peaks(tmp_path):
    job = {"nodes": nodes(), "ppo.ema_decay": 0.99, "roles.sampler.sync": "store"}
    answer = plan_for(tmp_path, "8b", "ppo", EIGHT, job).to_json()
    sums = {}
    for item in answer["items"]:
        key = item["memory"], item["site"], item["phase"]
        sums[key] = sums.get(key, 0) + item["bytes"]
    for memory in ("host", "device"):
        highest = max(size for key, size in sums.items() if key[0] == memory)
        assert highest == pytest.approx(answer[f"peak_{memory}_bytes"], abs=100)
    counted = {"weights", "gradients", "Adam's moments", "activations", "logits", "KV cache", "sync buffer"}
    assert counted | {"object store", "moving average"} <= {item["what"] for item in answer["items"]}


@pytest.mark.parametrize(
    ("stage", "changes", "members"),
    [
        ("prepare", {}, set()),
        ("sft", {"sft.from": "135m"}, set()),
        ("reward", {"reward.from": "reward.py:score"}, set()),
        ("ppo", {"reward.from": "none", "dpo.pairs": "data/prepared/preference"}, set()),
        ("rollout", {"dpo.pairs": "data/prepared/preference"}, set()),
        ("ppo", {}, {"policy", "critic", "reference", "reward", "sampler"}),
        ("ppo", {"ppo.algorithm": "grpo", "ppo.lora.rank": 8}, {"policy", "reward", "sampler"}),
        ("dpo", {"dpo.loss": "simpo"}, {"policy"}),
        ("rollout", {"scoring.extra": [{"source": "135m"}]}, {"sampler", "reward", "reward-2"}),
        ("evaluate_dpo", {"evaluate.judge.model": "135m"}, {"policy", "reference", "reward", "judge", "sampler"}),
    ],
)
def test_only_the_workers_that_a_stage_starts_are_planned(tmp_path, stage, changes, members):
    plan = plan_for(tmp_path, "135m", stage, {"nodes": nodes()}, changes)
    assert {item["role"] for item in plan.to_json()["items"]} - {"node"} == members
    assert plan.fits


def test_lengths_come_from_the_prepared_data(tmp_path):
    job = {**CPU, "data.max_length": 8192}
    unknown = plan_for(tmp_path, "135m", "sft", job)
    lengths = {"prompt_length": {"mean": 10, "max": 20}, "answer_length": {"mean": 20, "max": 60}}
    (tmp_path / "metrics").mkdir()
    (tmp_path / "metrics/prepare.json").write_text(json.dumps({"sft": {"train": 1000, **lengths}}))
    assert plan_for(tmp_path, "135m", "sft", job).peak_host_bytes < unknown.peak_host_bytes / 2


def test_a_pair_longer_than_the_micro_batch_is_planned_whole(tmp_path):
    def peak(tokens):
        layout = roles("policy", micro_batch_tokens=tokens, gradient_checkpointing=False)
        return plan_for(tmp_path, "135m", "reward", CPU, layout, {"data.max_length": 1024}).peak_host_bytes

    assert peak(128) == peak(2000) < peak(4096)


def test_a_frozen_model_that_sleeps_moves_from_the_gpu_to_the_host(tmp_path):
    job = {"nodes": nodes(gpus=1), **roles("policy", zero_stage=2, offload=["optimizer"], gradient_checkpointing=True)}
    job |= roles("policy", "reference", micro_batch_tokens=1024) | roles("reference", zero_stage=0)
    awake, asleep = (plan_for(tmp_path, "8b", "dpo", job, roles("reference", sleep=s)) for s in (False, True))
    assert asleep.peak_host_bytes - awake.peak_host_bytes == pytest.approx(16e9, rel=0.01)
    assert asleep.peak_device_bytes < awake.peak_device_bytes - 5 * GIB


def test_more_workers_than_gpus_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"wants 40 GPUs .* but 8 are available"):
        plan_for(tmp_path, "8b", "ppo", EIGHT, {"nodes": nodes(), "placement": "apart"})
    with pytest.raises(InputError, match="wants 8 GPUs on one node"):
        plan_for(tmp_path, "8b", "rollout", {"nodes": nodes(2, gpus=4), "roles.sampler.tensor_parallel": 8})


@pytest.mark.parametrize(
    ("model", "stages", "job", "offered"),
    [
        ("8b", ["sft"], {"nodes": nodes(), **EIGHT, "roles.policy.zero_stage": 0}, "roles.policy.zero_stage"),
        (
            "70b",
            ["sft", "dpo"],
            {"nodes": nodes(memory="1500GB"), **roles("policy", workers=1, offload=[])},
            "roles.policy.workers",
        ),
        (
            "8b",
            ["rollout"],
            {"nodes": nodes(), **roles("sampler", tensor_parallel=1, memory_share=0.1)},
            "memory_share",
        ),
        (
            "7b",
            ["rollout"],
            {"nodes": nodes(), **roles("sampler", engine="builtin", batch_size=512)},
            "roles.sampler.batch_size",
        ),
        ("135m", TRAINING, {"nodes": nodes(gpus=0, memory="6GiB"), "data.max_length": 512}, "ppo.lora.rank"),
        ("70b", ["sft"], CPU, "nodes"),
    ],
)
def test_every_remedy_fits_when_it_is_pasted_back(tmp_path, model, stages, job, offered):
    def plan_all(*changes):
        settings = settings_for(tmp_path, model, *changes)
        return plan_stages(tmp_path, settings, [ahead(tmp_path, settings, stage) for stage in stages])

    plans = plan_all(job)
    refused = next(plan for plan in plans if not plan.fits)
    assert any(key.endswith(offered) for remedy in refused.remedies for key in remedy.changes)
    for remedy in refused.remedies:
        pasted = parse_assignments(shlex.split(remedy.arguments)[1::2])
        assert pasted == remedy.changes
        assert remedy.arguments in refused.explain()
        assert all(plan.fits for plan in plan_all(job, pasted))


@pytest.mark.parametrize(("model", "hardware", "limit"), [("135m", CPU, "host"), ("8b", {"nodes": nodes()}, "device")])
def test_each_death_gets_a_smaller_layout_until_there_is_none(tmp_path, model, hardware, limit):
    written = roles("policy", workers=2, zero_stage=2, micro_batch_tokens=2048, gradient_checkpointing=False)
    settings = settings_for(tmp_path, model, hardware, written, {"data.max_length": 256})
    cluster, peaks = plan_named(tmp_path, settings, "sft").cluster, []
    while cluster:
        assert cluster.roles.policy.workers == 2
        peaks.append(getattr(plan_named(tmp_path, replace(settings, cluster=cluster), "sft"), f"peak_{limit}_bytes"))
        cluster = smaller_cluster(tmp_path, settings, ahead(tmp_path, settings, "sft"), cluster, limit, "policy")
    assert len(peaks) > 1
    assert all(after <= 0.95 * before for before, after in itertools.pairwise(peaks))


def test_a_death_on_one_gpu_changes_only_the_roles_that_use_it(tmp_path):
    job = {"nodes": nodes(2), "placement": "apart", **roles("policy", "critic", workers=4)}
    settings = settings_for(tmp_path, "8b", job, roles("sampler", engine="vllm"))
    failed = plan_named(tmp_path, settings, "ppo").cluster
    smaller = smaller_cluster(tmp_path, settings, ahead(tmp_path, settings, "ppo"), failed, "device", "critic")
    assert smaller.roles.critic != failed.roles.critic
    assert smaller.roles.policy == failed.roles.policy


def test_a_later_stage_is_planned_from_the_sft_model_when_the_original_is_gone(tmp_path):
    settings = settings_for(tmp_path, "135m", CPU, {"model.name": "./gone"})
    with pytest.raises(InputError, match=r"model\.name"):
        plan_named(tmp_path, settings, "dpo")
    write_model(tmp_path, "135m", "models/sft")
    assert plan_named(tmp_path, settings, "dpo").fits
