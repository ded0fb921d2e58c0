"""The real commands on a GPU."""

import json

import pytest
import torch
from model_kit import random_groups, save_model
from rig import open_rig
from state_kit import LAYOUTS, imitate, layout_name
from workspace_kit import command, events, leftovers, make_workspace, metrics

from rlhf_core.config.files import update_settings


def test_the_pipeline_learns_in_the_detected_precision_with_every_role_sleeping(tmp_path):
    roles = {role: {"sleep": True} for role in ("policy", "critic", "reference", "reward")}
    root = make_workspace(tmp_path / "workspace", {"precision": "auto", "roles": roles})
    command(root, "dvc", "repro", "evaluate_ppo")
    assert not leftovers(root)
    evaluation = metrics(root, "evaluate_ppo")
    assert evaluation["judge"] > evaluation["baseline"]["judge"] + 0.1
    assert json.loads((root / ".rlhf/stages/ppo/memory.json").read_text())["measured_device_bytes"] > 0


def test_running_out_of_device_memory_is_explained_and_cured(tmp_path):
    """The pass needs 3 GiB for its activations, and the allocator may take 2 GiB."""
    size = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    root = make_workspace(tmp_path / "workspace", {"sft.max_steps": 2, "sft.batch_size": 200}, **size)
    rows = [{"prompt": f"{i}:", "completion": "a b " * 30} for i in range(240)]
    (root / "data/raw/sft/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    update_settings(root, {"roles.policy.micro_batch_tokens": 8192})
    share = 2 * 2**30 / torch.cuda.get_device_properties(0).total_memory
    command(root, "dvc", "repro", "sft", environment={"PYTORCH_ALLOC_CONF": f"per_process_memory_fraction:{share:.4f}"})
    assert {event["diagnosis"]["cause"] for event in events(root, "sft") if "diagnosis" in event} == {"device_oom"}
    assert (root / "models/sft/config.json").exists()


@pytest.fixture(scope="module")
def rig():
    with open_rig(["critic"]) as rig:
        yield rig


@pytest.mark.parametrize("layout", [x for x in LAYOUTS if not x["offload"]], ids=layout_name)
def test_a_sleeping_learner_frees_the_device(rig, tmp_path, layout):
    folder = save_model(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)
    policy = rig.load(folder, ranks=1, precision="bf16", **layout)
    batch = imitate(random_groups((3, 4), (2, 9)))

    def held():
        return policy.ranks.call("torch.cuda:memory_allocated").result()[0]

    first = policy.step(batch, 1e-4).result()["loss"]
    awake = held()
    policy.ranks.call("sleep").result()
    assert awake - held() > 8 * 60e6  # Adam's moments
    assert policy.step(batch, 1e-4).result()["loss"] < first
