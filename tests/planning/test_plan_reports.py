"""Public reports of runs that did or did not have enough memory. The plan knows none of them by name."""

import pytest
from plan_kit import GIB, nodes, plan_for, roles

MODEL_ROLES = ("policy", "critic", "reference", "reward")
CPU_ADAM = {"zero_stage": 3, "offload": ["optimizer"]}


def total(plan, memory, phase, role=None, what=None):
    """Add up items on the first node or GPU that holds `role`. Unlike the plan's JSON, this looks for no remedies."""
    site = next(site for site in plan.sites if site.place == memory and role in (None, *site.residents))
    (load,) = [load for load in plan.peaks if load.site is site and load.phase == phase]
    return sum(item.size for item in plan.items_of(load) if role in (None, item.role) and what in (None, item.what))


def test_70b_with_cpu_adam_on_one_node_is_refused_with_the_nodes_that_fit(tmp_path):
    """OpenRLHF #198."""
    job = {"nodes": nodes(gpus=4, memory="756GB"), **roles("policy", workers=4, **CPU_ADAM)}
    plan = plan_for(tmp_path, "70b", "sft", job)
    assert (plan.fits, plan.marginal, plan.limit) == (False, False, "host")
    assert plan.peak_host_bytes >= 840e9
    assert "first run out in the phase 'building the optimiser'" in plan.explain()
    assert "Use 2 nodes" in plan.explain()
    (remedy,) = [remedy for remedy in plan.remedies if remedy.nodes == 2]
    assert plan_for(tmp_path, "70b", "sft", job, remedy.changes).fits


def test_a_70b_policy_and_critic_are_kept_off_a_node_that_cannot_hold_both(tmp_path):
    """OpenRLHF #198. The two would fill one node's GPUs exactly."""
    job = {
        "placement": "paired",
        "reward.from": "reward.py:score",
        **roles("policy", "critic", workers=4, **CPU_ADAM),
        **roles("reference", workers=4),
        **roles("sampler", workers=1, tensor_parallel=8),
    }
    large = plan_for(tmp_path, "70b", "ppo", job, {"nodes": nodes(3, memory="4TB")})
    assert large.placement["policy"] == large.placement["critic"] == (1, 1, 1, 1)
    small = plan_for(tmp_path, "70b", "ppo", job, {"nodes": nodes(3, memory="2TB")})
    assert small.fits
    assert (small.placement["policy"], small.placement["critic"]) == ((1, 1, 1, 1), (2, 2, 2, 2))


LORA_33B = {"ppo.lora.rank": 8, "reward.from": "reward.py:score", **roles("policy", "critic", workers=4)}
LORA_33B |= roles("sampler", tensor_parallel=4, memory_share=0.3)


def test_33b_lora_loads_without_a_whole_host_copy_for_each_rank(tmp_path):
    """LLaMA-Factory: four copies of 61 GiB did not fit in the 199 GiB that were available."""
    host = {"nodes": nodes(gpus=4, memory="256GiB", available_memory="199GiB")}
    plan = plan_for(tmp_path, "33b", "ppo", LORA_33B, host)
    assert plan.fits
    assert plan.cluster.roles.policy.zero_stage == 3
    assert total(plan, "host", "loading", "policy") < 61 * GIB


def test_the_plan_goes_by_available_memory_and_not_by_installed(tmp_path):
    """The same model without sharding, converted from fp16 to bf16 by each of 4 ranks."""
    job = {"sft.lora.rank": 8, **roles("policy", workers=4, zero_stage=2)}
    assert plan_for(tmp_path, "33b", "sft", job, {"nodes": nodes(gpus=4, memory="512GiB")}).fits
    plan = plan_for(tmp_path, "33b", "sft", job, {"nodes": nodes(gpus=4, memory="512GiB", available_memory="199GiB")})
    assert (plan.limit, plan.phase) == ("host", "loading")
    assert total(plan, "host", "loading", "policy", "whole copy of the weights") == pytest.approx(242 * GIB, rel=0.01)
    assert plan.remedies[0].changes == {"roles.policy.zero_stage": 3}


def test_72b_ppo_is_itemised_by_role_and_phase(tmp_path):
    """OpenRLHF #329. Nobody found the cause, so this asks for no verdict."""
    job = {
        "nodes": nodes(4, memory="2TB"),
        "placement": "apart",
        "ppo.max_new_tokens": 1024,
        **roles("policy", "critic", workers=8, gradient_checkpointing=True, micro_batch_tokens=2048, **CPU_ADAM),
        **roles("reference", "reward", workers=4, zero_stage=3),
        **roles("sampler", tensor_parallel=8),
    }
    plan = plan_for(tmp_path, "72b", "ppo", job)
    answer = plan.to_json()
    assert {item["role"] for item in answer["items"]} == {*MODEL_ROLES, "sampler", "node"}
    wanted = {"loading", "building the optimiser", "sampling", "training", "optimiser step", "weight sync", "saving"}
    assert wanted <= {item["phase"] for item in answer["items"]}
    assert total(plan, "host", "training", "critic", "Adam's moments") == pytest.approx(8 * 71.5e9, rel=0.01)
    assert total(plan, "device", "scoring", "reference", "weights") == pytest.approx(2 * 72.7e9 / 4, rel=0.01)
    assert answer["role"] in MODEL_ROLES
    assert f"'{answer['phase']}'" in plan.explain()
    assert answer["role"] in plan.explain()


def test_the_8b_job_that_died_with_no_message_is_not_blamed_on_host_memory(tmp_path):
    """OpenRLHF #305."""
    job = {
        "nodes": nodes(memory="2TB"),
        "placement": "apart",
        "ppo.max_new_tokens": 1024,
        **roles("policy", "critic", workers=2, zero_stage=2, offload=["optimizer"], gradient_checkpointing=True),
        **roles("sampler", workers=2, engine="vllm"),
    }
    plan = plan_for(tmp_path, "8b", "ppo", job)
    assert plan.fits
    assert 16 * 15.5e9 < plan.peak_host_bytes < 0.25 * 2e12


def test_7b_lora_reward_model_on_v100s(tmp_path):
    """alpaca-rlhf ran with 12.34 GiB between steps and 22.87 at the peak. It kept attention scores, and we do not."""
    job = {
        "nodes": nodes(gpu_memory="32GiB", memory="512GiB"),
        "precision": "fp16",
        "data.max_length": 512,
        "reward.lora": {"rank": 2, "targets": ["q_proj", "k_proj"]},
        **roles("policy", workers=8, zero_stage=2, micro_batch_tokens=1024, gradient_checkpointing=False),
    }
    plan = plan_for(tmp_path, "7b", "reward", job)
    assert plan.fits
    assert not plan.marginal
    assert total(plan, "device", "training", "policy", "weights") == pytest.approx(12.34 * GIB, rel=0.01)
    assert 0.8 * 22.87 * GIB < plan.peak_device_bytes < 22.87 * GIB


def test_13b_policy_and_critic_overfill_one_node(tmp_path):
    """OpenRLHF #171: killed at the start, with 211.8 and 202.2 GiB held by the two."""
    job = {"nodes": nodes(memory="468.75GiB"), "placement": "apart", "roles.sampler.engine": "vllm"}
    plan = plan_for(tmp_path, "13b", "ppo", job, roles("policy", "critic", workers=2, **CPU_ADAM))
    assert plan.limit == "host"
    wider_sums = 2 * 13e9  # that job added its gradients up in 16 bits
    assert total(plan, "host", "training", "policy") == pytest.approx(211.8 * GIB + wider_sums, rel=0.1)
    assert total(plan, "host", "training", "critic") == pytest.approx(202.2 * GIB + wider_sums, rel=0.1)


def test_7b_on_32_gb_gpus_is_marginal_under_zero_2_and_fits_under_zero_3(tmp_path):
    """LLaMA-Factory #1221 failed under ZeRO-2, wanting 3.14 GiB more for a temporary of unfused Adam. Ours is fused."""
    job = {"nodes": nodes(gpu_memory="31.75GiB"), "precision": "fp16", "data.max_length": 512}
    layout = roles("policy", workers=8, offload=[], micro_batch_tokens=512, gradient_checkpointing=True)
    two, three = (plan_for(tmp_path, "7b", "sft", job, layout, roles("policy", zero_stage=z)) for z in (2, 3))
    assert (two.marginal, two.phase) == (True, "optimiser step")
    assert two.peak_device_bytes > 28.28 * GIB
    assert (three.fits, three.marginal) == (True, False)
    assert plan_for(tmp_path, "7b", "sft", job, layout).cluster.roles.policy.zero_stage == 3


def test_saving_is_planned_and_needs_no_whole_copy(tmp_path):
    """verl #1335 trained and then died while saving. Each rank writes its own share, so saving adds little."""
    job = {"nodes": nodes(memory="503GiB"), **roles(*MODEL_ROLES, workers=8), **roles("policy", "critic", **CPU_ADAM)}
    job["roles.sampler.engine"] = "vllm"
    plan = plan_for(tmp_path, "7b", "ppo", job)
    added = total(plan, "host", "saving") - total(plan, "host", "training")
    assert plan.fits
    assert 0 < added < 2 * 6.7e9
    full = nodes(memory="503GiB", available_memory=int(total(plan, "host", "training") + 0.05 * 503 * GIB + added / 2))
    tight = plan_for(tmp_path, "7b", "ppo", job, {"nodes": full, "roles": plan.cluster.roles.model_dump(mode="json")})
    assert tight.limit == "host"
    assert tight.phase in ("saving", "exporting")


def test_logits_do_not_grow_with_the_batch(tmp_path):
    """TRL #3678 ran out of GPU memory on batch x length x vocabulary logits. We make them in chunks."""
    job = {"nodes": nodes(gpus=1, gpu_memory="24GiB", memory="64GiB"), "roles.policy.gradient_checkpointing": True}
    plans = [plan_for(tmp_path, "0.6b", "sft", job, {"roles.policy.micro_batch_tokens": n}) for n in (4096, 65536)]
    small, large = (total(plan, "device", "training", "policy", "logits") for plan in plans)
    assert 0 < small == large < 2 * GIB
    assert plans[1].fits
