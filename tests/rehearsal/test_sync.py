"""RL over two nodes, from the plan to the proof of each sync, with the official vLLM's Python on pretended GPUs."""

import json
import sys
from pathlib import Path

from workspace_kit import SETTINGS, curve, make_workspace

ALLOCATOR = "expandable_segments:True"
STEPS = 2
GPUS = ["192.0.2.1/0", "192.0.2.1/1", "192.0.2.2/0"]


def rehearse(nodes, root, settings, **model):
    """Run GRPO, and return what the stand-ins noted, by kind."""
    job = {
        "ray_address": "192.0.2.1:6379",
        "max_restarts": 0,
        "sft.from": f"{root}-model",
        "reward.from": "letters.py:share_of_a",
        "ppo": SETTINGS["ppo"] | {"algorithm": "dr_grpo", "steps": STEPS, "learning_rate": 0.01},
        "roles.sampler": {"engine": "auto", "sync_bucket_mib": 1},
    }
    make_workspace(root, job | settings, **model)
    nodes.notes.write_text("")
    driver = Path(__file__).with_name("driver.py")
    finished = nodes.run(0, sys.executable, driver, cwd=root, PYTORCH_ALLOC_CONF=ALLOCATOR)
    assert finished.returncode == 0, finished.stdout[-6000:]
    assert min(curve(root, "ppo", "grad_norm")) > 0 and max(curve(root, "ppo", "sampler_gap")) < 1e-4
    notes = {}
    for line in map(json.loads, nodes.notes.read_text().splitlines()):
        notes.setdefault(line["what"], []).append(line)
    ranks = [each for each in notes["ended"] if each["role"] == "policy"]
    assert sorted(each["gpu"] for each in ranks) == GPUS
    assert all(each["on_default_stream"] and ALLOCATOR in each["allocator"] for each in ranks)
    exported, opened = ([each["file"] for each in notes.get(kind, ())] for kind in ("exported", "opened"))
    assert sorted(exported) == sorted(opened), "torch would keep what nobody opened"
    return notes


def test_a_node_cannot_bind_the_others_address(nodes):
    bind = "import socket; socket.create_server(('192.0.2.1', 0))"
    assert [nodes.run(node, sys.executable, "-c", bind).returncode for node in (0, 1)] == [0, 1]


def test_with_no_layout_every_gpu_has_a_rank_and_an_engine_and_weights_go_by_ipc(nodes, tmp_path):
    notes = rehearse(nodes, tmp_path / "workspace", {"ppo.lora.rank": 4}, hidden_size=256, intermediate_size=512)
    assert sorted(each["gpu"] for each in notes["engine"]) == GPUS
    assert all(each["gpu_memory_utilization"] >= 0.8 and each["max_num_seqs"] == 1024 for each in notes["engine"])
    assert len(notes["opened"]) == STEPS * len(GPUS)


def test_with_fewer_engines_than_ranks_weights_go_by_nccl_from_a_rank_without_one(nodes, tmp_path):
    settings = {"roles.sampler.workers": 1, "roles.sampler.tensor_parallel": 1, "roles.policy.zero_stage": 3}
    notes = rehearse(nodes, tmp_path / "workspace", settings, architecture="qwen3_moe")
    sender, engine = (each["gpu"].split("/")[0] for each in sorted(notes["joined NCCL"], key=lambda x: x["rank"]))
    assert sender != engine
    # Each of the two layers has 11 tensors, of which two hold its four experts.
    assert len(notes["broadcast"]) == STEPS * (2 * 11 + 3)
