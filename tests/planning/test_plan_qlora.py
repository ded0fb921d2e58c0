"""QLoRA in the plan."""

import pytest
from plan_kit import nodes, plan_for, roles

QLORA = {"rank": 16, "quantize": "nf4"}
#: Llama-3-8B's linear layers, and its embedding and norms.
LINEAR, REST = 6_979_321_856, 525_602_816
HEAD = 128256 * 4096


def held(plan, role, phase, memory):
    items = [item for item in plan.to_json()["items"] if (item["role"], item["phase"]) == (role, phase)]
    return {item["what"]: item["bytes"] for item in items if item["memory"] == memory}


@pytest.mark.parametrize(("zero_stage", "shards"), [(0, 1), (3, 4)])
def test_linear_layers_take_four_and_a_half_bits_and_are_loaded_with_no_whole_copy(tmp_path, zero_stage, shards):
    job = {
        "nodes": nodes(),
        "precision": "fp16",
        "sft.lora": QLORA,
        **roles("policy", workers=4, zero_stage=zero_stage),
    }
    plan = plan_for(tmp_path, "8b", "sft", job)
    assert held(plan, "policy", "training", "device")["weights"] == (LINEAR * 4.5 / 8 + 2 * (REST + HEAD)) / shards
    assert "whole copy of the weights" not in held(plan, "policy", "loading", "host")


def test_in_ppo_the_critic_is_quantised_and_the_sampler_and_the_reward_model_are_not(tmp_path):
    job = {"nodes": nodes(), "placement": "apart", "ppo.lora": QLORA, "roles.sampler.engine": "vllm"}
    plan = plan_for(tmp_path, "8b", "ppo", job)
    weights = {role: held(plan, role, "loading", "device")["weights"] for role in ("critic", "reward", "sampler")}
    assert weights == {
        "critic": LINEAR * 4.5 / 8 + 2 * (REST + 4096),
        "reward": 2 * (LINEAR + REST + 4096),
        "sampler": 2 * (LINEAR + REST + HEAD),
    }


def test_qlora_is_offered_only_where_lora_does_not_fit(tmp_path):
    def offers(*changes):
        remedies = plan_for(tmp_path, "33b", "sft", *changes).remedies
        assert all(plan_for(tmp_path, "33b", "sft", *changes, remedy.changes).fits for remedy in remedies)
        return [remedy.changes for remedy in remedies if "LoRA" in remedy.summary]

    small, large = ({"nodes": nodes(gpus=1, gpu_memory=size, memory="32GiB")} for size in ("24GiB", "80GiB"))
    assert offers(large, {"precision": "fp16"}) == [{"sft.lora.rank": 16}]
    assert offers(small) == [{"sft.lora.rank": 16, "sft.lora.quantize": "nf4"}]
    assert offers(small, {"sft.lora.rank": 4}) == [{"sft.lora.quantize": "nf4"}]
