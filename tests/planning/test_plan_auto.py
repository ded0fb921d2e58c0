"""Long answers, and the workers and engines that `auto` finds for them."""

import re
from dataclasses import replace

import pytest
from plan_kit import GIB, ahead, nodes, plan_for, plan_named, roles, settings_for

from rlhf_core.config.files import build_settings
from rlhf_core.config.hardware import NodeSpec
from rlhf_core.errors import InputError
from rlhf_core.planner.plan import plan_stage, smaller_cluster

REASONING = {
    "reward.from": "reward.py:score",
    "ppo": {"algorithm": "dapo", "samples_per_prompt": 16, "max_new_tokens": 32768},
    "data": {"max_length": 2048, "max_prompt_length": 1024},
}


def h100s(count=1, **more):
    return {"nodes": nodes(count, **{"gpu_memory": "79GiB", "memory": "1TiB", **more})}


def devices(plan):
    return {role: getattr(plan.cluster.roles, role).devices for role in plan.roles}


def size_of(plan, role, what, place="device"):
    items = plan.to_json()["items"]
    return max((x["bytes"] for x in items if (x["role"], x["what"], x["memory"]) == (role, what, place)), default=0)


@pytest.mark.parametrize("algorithm", ["dapo", "grpo"])
@pytest.mark.parametrize(("model", "count", "tokens"), [("qwen3-8b", 1, 32768), ("qwen3-30b-a3b", 4, 16384)])
def test_reasoning_jobs_fit_on_all_gpus_with_no_layout(tmp_path, model, count, tokens, algorithm):
    job = {"ppo.max_new_tokens": tokens, "ppo.algorithm": algorithm}
    plan = plan_for(tmp_path, model, "ppo", REASONING, h100s(count), job)
    assert plan.fits and not plan.marginal and plan.idle_gpus == 0
    assert set(devices(plan).values()) == {8 * count}
    assert ("reference" in plan.roles) == (algorithm == "grpo")
    assert not any(value == "auto" for role in plan.roles.values() for value in role.values())


def test_activations_follow_the_longest_answer_and_not_the_group(tmp_path):
    layout = roles("policy", gradient_checkpointing=True, offload_activations=False)

    def activations(answers, tokens):
        job = {"ppo.samples_per_prompt": answers, "ppo.max_new_tokens": tokens}
        return size_of(plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(), layout, job), "policy", "activations")

    assert activations(16, 32768) == activations(2, 32768) > 1.8 * activations(16, 16384)


def test_activations_go_to_the_host_only_where_that_makes_the_job_fit(tmp_path):
    job = REASONING, h100s(4, memory="2TiB")
    assert not plan_for(tmp_path, "qwen3-8b", "ppo", *job).roles["policy"]["offload_activations"]
    offloading = plan_for(tmp_path, "llama-3-70b", "ppo", *job)
    assert offloading.fits and offloading.roles["policy"]["offload_activations"]
    assert size_of(offloading, "policy", "activations", "host") == 8 * 80 * 8192 * 2 * (32768 + 1024)
    assert not plan_for(tmp_path, "llama-3-70b", "ppo", *job, roles("policy", offload_activations=False)).fits


def test_short_answers_to_a_long_prompt_get_a_micro_batch_that_keeps_it_shared(tmp_path):
    job = {"data": {"max_length": 8192, "max_prompt_length": 8000}, "ppo.max_new_tokens": 256}
    assert plan_for(tmp_path, "0.6b", "ppo", REASONING, h100s(), job).roles["policy"]["micro_batch_tokens"] >= 12096


@pytest.mark.parametrize("placement", ["paired", "apart"])
@pytest.mark.parametrize(("model", "count"), [("135m", 1), ("8b", 2), ("llama-3-70b", 12)])
def test_pools_divide_all_gpus_between_them(tmp_path, model, count, placement):
    plan = plan_for(tmp_path, model, "ppo", h100s(count, memory="2TiB"), {"placement": placement})
    assert plan.fits and not plan.waste_notes
    assert sum(map(len, plan.placement.values())) == 8 * count


def test_vllm_takes_most_of_a_gpu_that_is_its_own_and_a_large_batch(tmp_path):
    sampler = plan_for(tmp_path, "0.6b", "rollout", h100s(), {"reward.from": "x.py:f"}).roles["sampler"]
    assert [sampler[key] for key in ("workers", "memory_share", "batch_size")] == [8, 0.9, 1024]


def test_the_built_in_sampler_takes_the_batch_that_a_gpu_holds(tmp_path):
    plan = plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(), roles("sampler", engine="builtin"))
    assert plan.fits and 1 < plan.roles["sampler"]["batch_size"] < 16


def test_a_machine_without_gpus_has_one_worker_for_each_role(tmp_path):
    plan = plan_for(tmp_path, "135m", "ppo", {"nodes": nodes(3, gpus=0)})
    assert set(devices(plan).values()) == {1} and not plan.notes
    assert [plan.roles["sampler"][key] for key in ("engine", "batch_size")] == ["builtin", 128]


def test_written_workers_hold_and_the_plan_says_what_they_leave_idle(tmp_path):
    plan = plan_for(tmp_path, "0.6b", "ppo", h100s(), roles("policy", workers=2))
    assert set(devices(plan).values()) == {2} and plan.to_json()["idle_gpus"] == 6
    assert "leave 6 of the 8 GPUs idle. To use all: --set roles.policy.workers=auto" in plan.explain()
    plan = plan_for(tmp_path, "0.6b", "ppo", h100s(), roles("critic", workers=2))
    assert devices(plan)["policy"] == 8 and "6 of 8 GPUs idle while the critic works" in plan.explain()


def test_an_engine_may_leave_gpus_of_a_node_over_rather_than_crawl(tmp_path):
    job = {"ppo.lora.rank": 16, "ppo.max_new_tokens": 8192}
    plan = plan_for(tmp_path, "llama-3-70b", "ppo", REASONING, h100s(gpus=6), job)
    assert plan.fits and plan.roles["sampler"]["tensor_parallel"] == 4
    assert "While the sampler works, 2 of 6 GPUs are idle" in plan.explain()


def test_engines_that_cannot_split_the_heads_are_refused(tmp_path):
    with pytest.raises(InputError, match="cannot split the model's 32 attention heads"):
        plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(gpus=6), roles("sampler", tensor_parallel=3))


def test_a_cache_for_a_few_answers_is_named(tmp_path):
    written = roles("sampler", tensor_parallel=1, memory_share=0.4)
    plan = plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(), written)
    assert "so sampling is slow. Try --set roles.sampler.tensor_parallel=auto" in plan.explain()
    assert not plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s()).waste_notes


def test_small_gpus_among_large_ones_are_named(tmp_path):
    mixed = {"nodes": nodes(gpus=4, gpu_memory="24GiB") + nodes()}
    assert "made for the smallest, of 24 GiB" in plan_for(tmp_path, "0.6b", "sft", mixed).explain()


def test_a_small_head_node_is_all_that_is_blamed_and_grown(tmp_path):
    machines = {"nodes": [{"count": 1, "memory": "8GiB"}, *h100s()["nodes"]]}
    plan = plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, machines, {"ppo.rollout_batch_size": 8192})
    assert plan.limit == "host" and "It also needs" not in plan.explain()
    changes = {key: value for remedy in plan.remedies for key, value in remedy.changes.items()}
    assert NodeSpec(**changes["nodes"][1]).memory == 1024 * GIB
    assert changes["ppo.rollout_batch_size"] < 8192


def test_a_step_with_fewer_rows_than_gpus_is_named(tmp_path):
    few, enough = (plan_for(tmp_path, "8b", "dpo", h100s(4), {"dpo.batch_size": size}) for size in (8, 32))
    assert "24 of the policy's 32 GPUs hold their shards and compute nothing. Raise dpo.batch_size" in few.explain()
    assert not enough.waste_notes


def test_a_policy_that_ran_out_of_memory_gets_a_smaller_layout_itself(tmp_path):
    job = {"ppo.algorithm": "grpo", "ppo.max_new_tokens": 16384}
    settings = settings_for(tmp_path, "qwen3-8b", REASONING, h100s(), job)
    failed = plan_named(tmp_path, settings, "ppo")
    smaller = smaller_cluster(tmp_path, settings, ahead(tmp_path, settings, "ppo"), failed.cluster, "device", "policy")

    def in_training(plan):
        return max(load.used for load in plan.peaks if (load.phase, load.site.place) == ("training", "device"))

    assert in_training(plan_named(tmp_path, replace(settings, cluster=smaller), "ppo")) <= 0.85 * in_training(failed)


def test_after_a_death_the_workers_still_follow_the_nodes(tmp_path):
    settings = settings_for(tmp_path, "8b", h100s(2))
    stage = ahead(tmp_path, settings, "sft")
    smaller = smaller_cluster(tmp_path, settings, stage, plan_named(tmp_path, settings, "sft").cluster, "device", None)
    one_node = [NodeSpec(**h100s()["nodes"][0])]
    assert devices(plan_stage(tmp_path, replace(settings, cluster=smaller), stage, one_node)) == {"policy": 8}


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"ppo.max_new_tokens": 500_000}, "the length: the policy takes a row of 501,024 tokens on one device"),
        ({"ppo.rollout_batch_size": 10**9}, "the number of answers: the driver holds 1,000,000,000"),
        (h100s(gpus=1, gpu_memory="8GiB") | {"ppo.max_new_tokens": 64}, "the size of the .* 8.2B parameters"),
    ],
)
def test_what_does_not_fit_is_told_its_cause(tmp_path, job, cause):
    plan = plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(), job)
    assert not plan.fits
    assert re.search(f"The cause is {cause}", plan.explain())
    assert ("smaller model" in plan.explain()) == ("size" in cause)


def test_the_driver_is_planned_at_the_size_of_a_step(tmp_path):
    job = {"ppo": {"rollout_batch_size": 8192, "max_new_tokens": 16384, "algorithm": "dr_grpo"}}
    plan = plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(), job)
    held = sum(size_of(plan, "node", f"answers in the {place}", "host") for place in ("driver", "object store"))
    assert 4 * GIB < held < 10 * GIB


def test_a_rollout_of_long_answers_comes_in_calls_that_the_plan_counts(tmp_path):
    plan = plan_for(tmp_path, "qwen3-8b", "rollout", REASONING, h100s(), {"rollout.max_new_tokens": 32768})
    engines = plan.roles["sampler"]["workers"]
    assert size_of(plan, "node", "answers in the object store", "host") == engines * 128 * 32768 * 16


def test_rows_beyond_the_models_positions_are_named(tmp_path):
    within, beyond = (
        plan_for(tmp_path, "qwen3-8b", "ppo", REASONING, h100s(), {"ppo.max_new_tokens": tokens})
        for tokens in (39936, 40000)
    )
    assert "positions" not in within.explain()
    assert "41,024 tokens, which is more than the model's 40,960 positions" in beyond.explain()


@pytest.mark.parametrize(
    ("ppo", "expected"),
    [
        ({"algorithm": "gspo"}, False),
        ({"algorithm": "grpo", "kl_coef": 0}, False),
        ({"algorithm": "gspo", "kl_penalty": True}, True),
        ({"algorithm": "gspo", "report_kl": True}, True),
        ({"algorithm": "gspo", "loss": "mine.py:plain"}, False),
        ({"algorithm": "gspo", "loss": "mine.py:tied"}, True),
        ({"algorithm": "gspo", "loss": "mine.py:any"}, True),
    ],
)
def test_there_is_a_reference_only_where_something_reads_it(tmp_path, ppo, expected):
    code = "def plain(ratio): ...\ndef tied(reference_log_probs): ...\ndef any(**given): ..."
    (tmp_path / "mine.py").write_text(code)
    assert ("reference" in plan_for(tmp_path, "135m", "ppo", h100s(), {"ppo": ppo}).roles) == expected


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        ({"engine_args": {"gpu_memory_utilization": 0.9}}, "Set roles.sampler.memory_share instead"),
        ({"engine_args": {"hf_token": "secret"}}, "HF_TOKEN"),
        ({"engine_args": {"logprobs_mode": "raw_logits"}}, "training depends on it"),
        ({"engine_args": {"--enforce-eager": True}}, "written like enforce_eager"),
        ({"engine_args": {"enforce_eager": True}, "engine": "builtin"}, "engine_args needs engine: vllm"),
        ({"memory_share": 1.5}, "less than 1, or auto"),
        ({"workers": 0}, "greater than 0, or auto"),
        ({"workers": "Auto"}, "should be a valid integer, or auto"),
    ],
)
def test_a_samplers_wrong_settings_are_named(sampler, words):
    with pytest.raises(InputError, match=words) as refusal:
        build_settings({"roles.sampler": sampler})
    assert "secret" not in str(refusal.value)
