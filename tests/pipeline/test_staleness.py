"""A result follows what its settings name, under plain DVC too."""

import json
import shutil

from model_kit import save_model
from workspace_kit import command, make_workspace, weights

from rlhf_core.config.files import update_settings
from rlhf_core.config.yaml_files import read_yaml, write_yaml
from rlhf_core.models.hub_commits import COMMITS_FILE
from rlhf_core.storage.lineage import read_record


def test_a_link_that_still_points_at_a_copy_does_not_pass_for_the_original(tmp_path):
    root = make_workspace(tmp_path / "workspace", {"sft.from": str(tmp_path / "workspace-model")})
    shutil.copy(root / "letters.py", root / "copy.py")

    def reward_from(source):
        update_settings(root, {"reward.from": source})  # as by hand: no link follows
        command(root, "dvc", "repro", "reward")
        return read_record(root / "models/reward")["inputs"]["data/links/reward"]

    first = reward_from("letters.py:share_of_a")
    assert reward_from("copy.py:share_of_a") == first
    (root / "letters.py").write_text("def share_of_a(completions):\n    return [1] * len(completions)\n")
    assert reward_from("letters.py:share_of_a") != first
    assert (root / "data/links/reward").resolve() == root / "letters.py"


def test_a_hub_model_stays_at_its_commit_until_the_user_moves_it(mirror, tmp_path, prefect_url):
    environment = mirror.environment | {"PREFECT_API_URL": prefect_url}
    root = make_workspace(tmp_path / "workspace", {"sft.from": "org/changing"})
    first = weights(save_model(mirror.models / "org/changing"))["model.norm.weight"]

    def given(*words):
        command(root, *words, environment=environment)
        record = read_record(root / "models/sft")
        return record["sources"]["model"], weights(root / "models/sft")["model.norm.weight"]

    source, _ = given("dvc", "repro", "sft")
    assert source == f"org/changing@{read_yaml(root / COMMITS_FILE)['org/changing@main']}"
    mirror.push("org/changing", {"model.norm.weight": 2 * first})
    shutil.rmtree(mirror.environment["HF_HOME"])  # as on another machine
    again, norm = given("rlhf", "stage", "sft")
    assert again == source and norm.equal(first)
    write_yaml(root / COMMITS_FILE, {})
    moved, norm = given("rlhf", "run", "sft")
    assert moved != source and norm.equal(2 * first)


def test_a_gated_model_is_explained_and_explain_knows_of_the_refusal(mirror, tmp_path):
    (mirror.models / "org/gated").mkdir(parents=True)
    root = make_workspace(tmp_path / "workspace", {"model.name": "org/gated"})
    said = command(root, "rlhf", "stage", "prepare", expect=2, environment=mirror.environment)
    assert "it is gated. Accept its terms" in said and "hf auth login" in said
    assert "it is gated" in json.loads(command(root, "rlhf", "explain", "--json"))["summary"]
