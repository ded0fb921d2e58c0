"""`rlhf plan` foresees from the settings the same models that a stage finds on disk."""

import shutil

import pytest
from model_kit import save_encoder, save_model
from plan_kit import GIB, nodes, plan_for, roles, write_model
from tokenizer_kit import tiny_tokenizer

from rlhf_core.config.files import build_settings
from rlhf_core.planner.causes import explain_cause
from rlhf_core.planner.memory.overheads import AGENT_PROCESS, EPISODE_PROCESS
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stages.table import STAGES

REWARD_MODELS = {
    "the same tokenizer": (lambda folder: save_model(folder, "qwen3", scorer=True), "models/reward"),
    "a padded vocabulary": (lambda folder: save_model(folder, scorer=True, vocab_size=512), "models/reward"),
    "other tokens": (
        lambda folder: save_model(folder, "llama", tiny_tokenizer(merges=[("a", "b")]), scorer=True),
        "models/sft",
    ),
    "another template": (
        lambda folder: save_model(folder, "llama", tiny_tokenizer(chat=True), scorer=True),
        "models/sft",
    ),
    "an encoder": (lambda folder: save_encoder(folder, ["score"]), "models/sft"),
}


@pytest.mark.parametrize("case", REWARD_MODELS)
def test_the_plan_and_the_launcher_start_the_critic_from_the_same_model(tmp_path, case):
    def critic(ahead):
        (use,) = [
            use for use in STAGES["ppo"].models(params, ModelLocations(tmp_path, params, ahead)) if use.name == "critic"
        ]
        return use.source.name, use.new_head

    save, expected = REWARD_MODELS[case]
    save(tmp_path / "theirs")
    params = build_settings({"model.name": str(save_model(tmp_path / "base")), "reward.from": "theirs"}).params
    planned = critic(ahead=True)
    shutil.copytree(tmp_path / "base", tmp_path / "models/sft")
    shutil.copytree(tmp_path / "theirs", tmp_path / "models/reward")
    assert planned == critic(ahead=False) == (expected, expected == "models/sft")


def test_a_teacher_and_an_environments_longer_prompts_are_counted(tmp_path):
    (tmp_path / "metrics").mkdir()
    (tmp_path / "metrics/prepare.json").write_text('{"prompts": {"prompt_length": {"max": 20, "mean": 10}}}')

    def planned(**ppo):
        changes = {"reward.from": "x.py:f", "ppo": {"algorithm": "grpo", **ppo}, "nodes": nodes()}
        plan = plan_for(tmp_path, "135m", "ppo", changes, {"roles.sampler.memory_share": 0.2})
        return plan.peak_device_bytes, plan.forecast.workload.models[0].reads.longest_prompt

    plain, taught = planned(), planned(algorithm="distill", teacher=write_model(tmp_path, "8b"))
    assert taught[0] > 16e9 and taught[0] > plain[0]
    assert plain[1] == 20 and planned(environment="x.py:Game")[1] > 100


AGENT = {"reward.from": "none", "ppo": {"algorithm": "grpo", "agent": ["python", "agent.py"]}}


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_each_engines_agents_are_counted_once_on_its_node(tmp_path, tensor_parallel):
    def host_bytes(at_once):
        layout = roles("sampler", workers=2, tensor_parallel=tensor_parallel, memory_share=0.3, batch_size=64)
        plan = plan_for(tmp_path, "0.6b", "ppo", AGENT, layout, {"nodes": nodes(), "agents_at_once": at_once})
        return plan.peak_host_bytes

    assert host_bytes(256) - host_bytes(200) == pytest.approx(2 * 56 * (AGENT_PROCESS + EPISODE_PROCESS), rel=0.01)
    assert host_bytes(10_000) == host_bytes(256)  # each engine has 256 of the step's 512 episodes


def test_a_node_without_room_for_the_agents_is_told_to_run_fewer(tmp_path):
    job = {"nodes": nodes(gpus=1, memory="24GiB"), "agents_at_once": 512}
    plan = plan_for(tmp_path, "135m", "ppo", AGENT, job)
    assert not plan.fits and "512 at once" in explain_cause(plan.forecast, plan.items_of(plan.forecast.tightest))
    assert list(plan.remedies[0].changes) == ["agents_at_once"] and not plan.remedies[0].changes_result
    most = plan.remedies[0].changes["agents_at_once"]
    assert plan.remedies[0].peak_host_bytes + most * (AGENT_PROCESS + EPISODE_PROCESS) > 0.95 * 24 * GIB
