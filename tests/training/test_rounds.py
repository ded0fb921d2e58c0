"""Rounds through the real flow, DVC and git."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from workspace_kit import command, make_workspace, metrics, weights, write_rows

import rlhf_flows
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.rounds.history import read_outcomes, read_standing
from rlhf_core.storage.journal import workspace_lock
from rlhf_core.storage.lineage import read_ancestors, read_record
from rlhf_core.workspace.cleaning import clean
from rlhf_core.workspace.dvc import versioning
from rlhf_core.workspace.dvc.repository import freshness, open_repository
from rlhf_core.workspace.git import git, tags
from rlhf_core.workspace.rounds import steps

WORSE = {"dpo.learning_rate": 0.0}


def prompts_of(root, number):
    return set((root / f"rounds/round-{number:04d}/prompts.txt").read_text().split())


def assert_same_model(one, other):
    assert weights(one)
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def set_remote(root, url):
    with open_repository(root) as repository, repository.config.edit() as config:
        config["core"]["remote"], config["remote"]["storage"] = "storage", {"url": url}


def files_of(root, *folders):
    return {
        path.relative_to(root): path.read_bytes() for f in folders for path in (root / f).rglob("*") if path.is_file()
    }


def test_each_round_takes_fresh_prompts_starts_from_the_champion_and_is_tagged(two_rounds):
    first, second = read_outcomes(two_rounds)
    assert [(o.promoted, o.parent) for o in (first, second)] == [(True, 0), (True, 1)]
    assert tags(two_rounds) == {"round-0001", "round-0002"}
    assert len(prompts_of(two_rounds, 1) | prompts_of(two_rounds, 2)) == 2 * 48
    assert second.metrics["champion"]["reward"] == pytest.approx(first.metrics["reward"], abs=0.3)  # on other prompts
    assert second.metrics["judge"] > first.metrics["judge"] > first.metrics["baseline"]["judge"]
    assert_same_model(two_rounds / "models/champion", two_rounds / "models/dpo")
    assert read_record(two_rounds / "models/parent")["round"] == 1
    assert {stage for stage, state in freshness(two_rounds).items() if state != "done"} == {"ppo", "evaluate_ppo"}
    assert git(two_rounds, "status", "--porcelain") == "?? letters.py"


def test_a_round_commits_only_its_own_files_and_takes_prompts_that_were_added(line, capsys):
    (line / "notes.txt").write_text("staged")
    git(line, "add", "notes.txt")
    (line / "data/raw/prompts/rows.jsonl").rename(line / "data/raw/prompts/renamed.jsonl")
    fresh = json.loads((line / "data/prepared/prompts/manifest.json").read_text())["train"] - 96
    result = rlhf_flows.run_rounds(line, settings={"rollout.prompts": fresh + 1, "rollout.samples_per_prompt": 2})
    assert result["rounds"] == [] and f"run out: {fresh} are fresh" in result["stopped"]
    assert "letters.py is an input that is not committed" in capsys.readouterr().out

    write_rows(line / "data/raw/prompts/added.jsonl", [{"prompt": f"new {i}"} for i in range(4)])
    assert rlhf_flows.run_rounds(line, settings={"dpo.max_steps": 1})["stopped"] is None
    assert len(prompts_of(line, 3) - prompts_of(line, 1) - prompts_of(line, 2)) == fresh + 1
    committed = set(git(line, "ls-tree", "-r", "--name-only", "round-0003").split())
    assert "data/raw.dvc" in committed and not {"notes.txt", "letters.py"} & committed
    assert not any(name.startswith("data/raw/") for name in committed)
    assert git(line, "status", "--porcelain").splitlines() == ["A  notes.txt", "?? letters.py"]


def test_a_candidate_that_is_no_better_is_kept_on_record_and_rejections_stop_the_rounds(line, two_rounds):
    result = rlhf_flows.run_rounds(line, 5, settings={**WORSE, "rounds.stop_after_rejections": 2})
    assert [(each["number"], each["promoted"], each["parent"]) for each in result["rounds"]] == [
        (3, False, 2),
        (4, False, 2),
    ]
    assert "2 in a row did not pass the gate" in result["stopped"] and len(tags(line)) == 4
    assert_same_model(line / "models/champion", two_rounds / "models/dpo")
    assert rlhf_flows.run_rounds(line)["rounds"] == []
    assert json.loads(command(line, "rlhf", "status", "--json"))["rounds"] == {
        "finished": 4,
        "champion": 2,
        "stopped": result["stopped"],
    }
    update_settings(line, {"dpo.learning_rate": 0.001})
    assert steps.too_many_rejections(line, load_settings(line).params) is None


def test_after_a_rollback_the_next_round_starts_from_that_model_and_a_harmful_one_is_rejected(line, two_rounds):
    assert "round-0001" in command(line, "rlhf", "rollback", "round-0001")
    assert_same_model(line / "models/champion", two_rounds / "models/parent")
    assert git(line, "status", "--porcelain") == "?? letters.py"
    # With the reward turned round, the candidate wins on reward and only the judge sees the harm.
    (outcome,) = rlhf_flows.run_rounds(line, settings={"scoring.weight": -1.0})["rounds"]
    failed = [check["name"] for check in outcome["checks"] if not check["passed"]]
    assert (outcome["parent"], outcome["promoted"], failed) == (1, False, ["judge"])
    assert read_standing(line).champion == 1
    for name, message in ((9, "no round-0009"), ("best", "not a round")):
        with pytest.raises(InputError, match=message):
            rlhf_flows.rollback(line, name)


def test_a_rollback_to_a_model_that_is_gone_keeps_the_champion(line, two_rounds):
    lost = read_outcomes(line)[0].model["md5"]
    (line / ".dvc/cache/files/md5" / lost[:2] / lost[2:]).unlink()
    with pytest.raises(InputError, match="Cannot restore models/champion"):
        rlhf_flows.rollback(line, 1)
    assert read_standing(line).champion == 2
    assert_same_model(line / "models/champion", two_rounds / "models/dpo")


def test_a_changed_sft_model_stops_rounds_and_stages_until_a_new_line_is_started(line):
    with pytest.raises(InputError, match=r"SFT model is not the one.*--new-line"):
        rlhf_flows.run_rounds(line, settings={"sft.epochs": 2})
    with pytest.raises(InputError, match="descends from another SFT model"):
        rlhf_flows.run(line, ["rollout"])
    (outcome,) = rlhf_flows.run_rounds(line, new_line=True)["rounds"]
    assert (outcome["number"], outcome["parent"]) == (3, 0) and prompts_of(line, 3) == prompts_of(line, 1)
    assert "champion" not in metrics(line, "evaluate_dpo") and not (line / "models/parent").exists()
    assert [record["stage"] for record in read_ancestors(line / "models/dpo").values()].count("dpo") == 0


def test_a_setting_edited_during_a_round_is_committed_only_with_its_result(line, workers):
    def edit_after_training(root, stage, *more):
        outcome = workers.reproduce(root, stage, *more)
        if stage == "evaluate_dpo":
            update_settings(root, {"dpo.beta": 0.3})
        return outcome

    with mock.patch("rlhf_flows.pipeline.reproduce", edit_after_training):
        rlhf_flows.run_rounds(line)
    assert read_record(line / "models/dpo")["settings"]["dpo"]["beta"] == 0.3
    assert "beta: 0.3" in git(line, "show", "round-0003:params.yaml")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: update_settings(root, {"dpo.pairs": "data/prepared/preference"}), "dpo.pairs has to be"),
        (lambda root: git(root, "tag", "round-0003"), "round-0003 exists, but not in this checkout"),
        (lambda root: update_settings(root, {"git_remote": "origin"}), "no remote named origin"),
        (lambda root: set_remote(root, "/dev/null/remote"), "DVC remote storage .* cannot be written to"),
        (
            lambda root: (root / ".dvc/config").write_text("['remote \"s\"']\nurl = s3://b\nsecret_access_key = x\n"),
            "credential",
        ),
        (lambda root: shutil.rmtree(root / "data/raw"), "dvc pull"),
    ],
)
def test_what_would_spoil_a_round_is_refused_before_any_stage(line, spoil, message):
    spoil(line)
    with mock.patch("rlhf_flows.pipeline.reproduce") as reproduce, pytest.raises(InputError, match=message):
        rlhf_flows.run_rounds(line)
    assert not reproduce.called


def test_a_round_does_not_start_beside_another_run(line):
    with workspace_lock(line, "run"), pytest.raises(InputError, match="Another run is under way"):
        rlhf_flows.run_rounds(line)


def test_a_failed_upload_is_all_that_is_redone_and_a_clone_pulls_an_old_round_from_s3(line, s3, tmp_path):
    set_remote(line, f"s3://{s3.bucket}/dvc")
    git(tmp_path, "init", "--bare", "origin.git")
    git(line, "remote", "add", "origin", str(tmp_path / "origin.git"))
    git(line, "add", "letters.py")
    git(line, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--message", "Add the judge")
    with (
        mock.patch("rlhf_flows.rounds.UPLOAD_PAUSES", [0.0]),
        mock.patch.object(versioning, "push", side_effect=RunError("The upload failed.")) as push,
        pytest.raises(RunError, match="only uploads and tags"),
    ):
        rlhf_flows.run_rounds(line, settings={"git_remote": "origin"})
    assert push.call_count == 2 and "round-0003" not in tags(line)
    with pytest.raises(InputError, match="round-0003 has no tag"):
        clean(line, on_remote=False)
    with mock.patch("rlhf_flows.pipeline.reproduce") as reproduce:
        assert [each["number"] for each in rlhf_flows.run_rounds(line)["rounds"]] == [3]
    assert not reproduce.called
    folders = ("data/raw", "data/prepared", "data/rollout", "models", "samples")
    third = files_of(line, *folders)

    write_rows(line / "data/raw/prompts/added.jsonl", [{"prompt": "later"}])
    rlhf_flows.run_rounds(line)
    # Something that only a commit with no tag needs, on both sides.
    (line / "data/raw/prompts/added.jsonl").write_text('{"prompt": "dropped"}\n')
    versioning.add_raw_data(line)
    with open_repository(line) as repository:
        repository.push([str(line / "data/raw.dvc")])
    (line / "data/raw/prompts/added.jsonl").unlink()
    versioning.add_raw_data(line)
    (line / ".rlhf/store/checkpoints/sft/other/step-1").mkdir(parents=True)
    stored = len(s3.filesystem().find(f"{s3.bucket}/dvc"))
    said = command(line, "rlhf", "clean", "--remote")
    assert "Removed 1 folders" in said and "of earlier rounds" in said
    assert len(s3.filesystem().find(f"{s3.bucket}/dvc")) == stored - 2
    # Only the third round was uploaded before the last, so the first two have to stay.
    cached = {path.read_bytes() for path in line.glob(".dvc/cache/files/md5/*/*")}
    with open_repository(line) as repository:
        listing = repository.cache.local.oid_to_path(read_outcomes(line)[0].model["md5"])
        first = [repository.cache.local.oid_to_path(entry["md5"]) for entry in json.loads(Path(listing).read_bytes())]
    assert all(Path(file).exists() for file in first) and (line / "models/dpo/model.safetensors").read_bytes() in cached
    rlhf_flows.rollback(line, 2)
    assert weights(line / "models/champion")

    git(tmp_path, "clone", "--branch", "round-0003", "origin.git", "clone")
    command(clone := tmp_path / "clone", "dvc", "pull", "--allow-missing")
    assert files_of(clone, *folders) == third
    assert "Running stage" not in command(clone, "dvc", "repro", "evaluate_dpo")
    assert git(clone, "status", "--porcelain") == ""


def test_a_round_with_nothing_held_out_is_refused_before_any_training(flows, tmp_path):
    root = make_workspace(tmp_path / "workspace", {"data.held_out": 0})
    with pytest.raises(InputError, match="held-out prompts, and there are none"):
        rlhf_flows.run_rounds(root)
    assert not (root / "models/sft").exists()
