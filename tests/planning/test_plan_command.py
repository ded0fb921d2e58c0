"""`rlhf plan` in a folder that holds only settings: written by hand, imported from a script, or a recipe."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from plan_kit import GIB, nodes, write_model

from rlhf_core.config.files import build_settings
from rlhf_core.errors import InputError
from rlhf_core.planner.measure.hardware import detect_node
from rlhf_core.stages.table import STAGES
from rlhf_flows.commands.importing import import_script
from rlhf_flows.commands.planning import plan

RECIPES = Path(__file__).parents[2] / "recipes"
RECIPE_MODELS = {"reasoning": "qwen3-8b", "llama-3-8b": "8b", "llama-3-70b": "llama-3-70b", "lora-one-gpu": "qwen-7b"}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(stage, changes=(), as_json=True):
        capsys.readouterr()
        try:
            plan(stage, as_json, [f"{key}={json.dumps(value)}" for key, value in dict(changes).items()])
            status = 0
        except typer.Exit as stop:
            status = stop.exit_code
        output = capsys.readouterr().out
        return status, json.loads(output) if as_json else output

    return run


def write_job(root, model):
    (root / "params.yaml").write_text(f"model: {{name: {write_model(root, model)}}}\n")
    (root / "cluster.yaml").write_text("nodes: [{gpus: 8, gpu_memory: 80GiB, memory: 756GB}]\n")


def test_a_refusal_exits_with_3_writes_nothing_and_starts_no_service(tmp_path):
    write_job(tmp_path, "70b")
    before = sorted(tmp_path.rglob("*"))
    command = [Path(sys.executable).with_name("rlhf"), "plan", "sft", "--json", "--set", "sft.batch_size=64"]
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, cwd=tmp_path / "70b", env=environment, capture_output=True, text=True, check=False)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"]) == (3, False)
    assert {"marginal", "limit", "phase", "peak_host_bytes", "peak_device_bytes", "items"} <= set(answer)
    assert all(remedy["set"] for remedy in answer["remedies"])
    assert answer["remedies"]
    assert sorted(tmp_path.rglob("*")) == before
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rlhf_core.planner.plan" in imported
    assert imported.isdisjoint({"deepspeed", "ray", "prefect", "dvc"})


def test_with_no_stage_the_tightest_is_shown_and_the_remedies_cure_all(tmp_path, run):
    write_job(tmp_path, "0.6b")
    job = {
        "nodes": nodes(gpus=1, gpu_memory="40GiB"),
        "roles.sampler.engine": "builtin",
        "roles.sampler.batch_size": 512,
    }
    status, answer = run(None, job)
    assert (status, answer["stage"], list(answer["stages"])) == (3, "ppo", list(STAGES))
    status, text = run(None, job | answer["remedies"][0]["set"], as_json=False)
    assert status == 0
    for words in ("evaluate_dpo", "host memory on node 1", "critic", "weight sync", "Adam's moments", "ppo fits"):
        assert words in text


WIDE = {"vocab_size": 8000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
WIDE |= {"num_attention_heads": 8, "num_key_value_heads": 4}
NEMOTRON = {"hybrid_override_pattern": "MEM*EMEM*EME", "n_routed_experts": 16, "moe_intermediate_size": 512}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 1024, "mamba_num_heads": 32}
GEMMA = {"vocab_size_per_layer_input": 8000, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 12}
HYBRIDS = {
    "nemotron_h": (NEMOTRON, "159M"),
    "llama4_text": ({"num_local_experts": 8, "interleave_moe_layer_step": 3, "intermediate_size_mlp": 2048}, "558M"),
    "jamba": ({"num_experts": 4, "expert_layer_period": 3, "attn_layer_period": 6}, "391M"),
    "mamba": ({"intermediate_size": 2048}, "88M"),
    "gemma3n_text": (GEMMA, "277M"),
}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_hybrid_has_the_parameters_that_transformers_builds(tmp_path, run, architecture):
    write_job(tmp_path, "135m")
    sizes, count = HYBRIDS[architecture]
    (tmp_path / "135m/config.json").write_text(json.dumps({"model_type": architecture, **WIDE, **sizes}))
    status, text = run("sft", {"data.max_length": 8}, as_json=False)
    assert (status, re.findall(r"policy +8 +(\w+) +trained", text)) == (0, [count])
    assert "like Llama's" not in text


def test_an_unknown_stage_lists_the_stages(tmp_path, run):
    write_job(tmp_path, "135m")
    with pytest.raises(InputError, match=r"no stage sfd\. Did you mean sft\? The stages are prepare, sft,"):
        run("sfd")


@pytest.mark.parametrize("recipe", RECIPE_MODELS)
def test_a_recipe_fits_its_hardware_in_every_stage(tmp_path, run, recipe):
    shutil.copytree(RECIPES / recipe, tmp_path, dirs_exist_ok=True)
    model = write_model(tmp_path, RECIPE_MODELS[recipe])
    status, answer = run(None, {"model.name": model, **({"sft.from": model} if recipe == "reasoning" else {})})
    assert status == 0
    assert all(stage["fits"] and not stage["marginal"] for stage in answer["stages"].values())
    assert not any(stage["idle_gpus"] for stage in answer["stages"].values())


OPENRLHF = """python3 examples/train_ppo_ray.py --pretrain {model} --reward_pretrain {model} --bf16 --adam_offload \\
  --actor_num_gpus_per_node {learner} --critic_num_gpus_per_node {learner} \\
  --ref_num_gpus_per_node {frozen} --reward_num_gpus_per_node {frozen} \\
  --vllm_num_engines {engines} --vllm_tensor_parallel_size {split} --zero_stage {zero} --gradient_checkpointing \\
  --micro_train_batch_size {rows} --micro_rollout_batch_size 2 --prompt_max_len 1024 --generate_max_len 1024
"""
SCRIPTS = {
    "8b": "ray job submit -- " + OPENRLHF.format(model="8b", learner=2, frozen=1, engines=2, split=1, zero=2, rows=2),
    "72b": OPENRLHF.format(model="72b", learner=8, frozen=4, engines=1, split=8, zero=3, rows=1),
    "33b": "accelerate launch --num_processes 4 src/train_ppo.py --do_train --model_name_or_path 33b "
    "--finetuning_type lora --reward_model 33b --dataset prompts --per_device_train_batch_size 4",
    "7b": "deepspeed --num_gpus 8 training/step2_reward_model_finetuning/main.py --model_name_or_path 7b "
    "--zero_stage 2 --lora_dim 2 --lora_module_name q_proj,k_proj --only_optimize_lora --per_device_train_batch_size 1",
}


@pytest.mark.parametrize(
    ("model", "stage", "hardware", "fits"),
    [
        ("8b", "ppo", nodes(memory="2TB"), True),
        ("72b", "ppo", nodes(4, memory="2TB"), True),
        ("33b", "ppo", nodes(gpus=4, memory="256GiB", available_memory="199GiB"), False),
        ("7b", "reward", nodes(gpu_memory="32GiB", memory="512GiB"), True),
    ],
)
def test_an_imported_script_plans(tmp_path, run, model, stage, hardware, fits):
    write_model(tmp_path, model)
    (tmp_path / "job.sh").write_text(SCRIPTS[model])
    import_script(Path("job.sh"))
    status, answer = run(stage, {"nodes": hardware})
    assert (status, answer["fits"]) == (0 if fits else 3, fits)
    if not fits:
        assert run(stage, {"nodes": hardware, **answer["remedies"][0]["set"]})[0] == 0


@pytest.mark.parametrize(
    ("visible", "count", "smallest"), [(None, 3, 16), ("0,1", 2, 40), ("GPU-aa", 1, 80), ("1,9,0", 1, 40), ("", 0, 0)]
)
def test_gpus_are_detected_through_nvidia_smi(tmp_path, monkeypatch, visible, count, smallest):
    listing = "0, GPU-aa11, 81920, 80896\n1, GPU-bb22, 40960, 39936\n2, GPU-cc33, 16384, 15360\n"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    node = detect_node()
    assert (node.gpus, node.gpu_memory) == (count, smallest * GIB)
    assert node.available_gpu_memory == ((smallest - 1) * GIB if count else None)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"memory": 512}, "needs a unit"),
        ({"memory": "lots"}, "written like 80GiB"),
        ({"memory": "1TiB", "gpus": 8}, "needs gpu_memory"),
        ({"memory": "1GiB", "available_memory": "2GiB"}, "more memory is available"),
    ],
)
def test_a_node_that_makes_no_sense_is_refused(node, message):
    with pytest.raises(InputError, match=message):
        build_settings({"nodes": [node]})
