"""What an earlier release stored goes on under this one. Where no correction touches it, nothing is retrained."""

import itertools
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from feedback_kit import counts
from rig import copy_workspace
from typer.testing import CliRunner
from workspace_kit import command, weights, write_rows

from rlhf_core.config.files import load_settings, parse_assignments, update_settings
from rlhf_core.config.params import FORMAT
from rlhf_core.config.yaml_files import read_yaml, write_yaml
from rlhf_core.errors import InputError
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.dvc.pipeline_file import stage_entry
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_core.workspace.upgrade import needs_upgrade, upgrade
from rlhf_flows.cli import build_app

from .conftest import FIRST, LAST, RELEASES, not_done


def content(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and ".dvc/tmp" not in str(path)}


def comments(path):
    return set(re.findall(r"#.*", path.read_text()))


@pytest.mark.parametrize("commit", RELEASES)
def test_plain_dvc_has_nothing_to_do_before_or_after_an_upgrade_that_keeps_the_users_lines(root, release, rlhf):
    assert "Running stage" not in command(root, "dvc", "repro")
    before = content(root)
    old = {name: comments(root / name) for name in ("dvc.yaml", "params.yaml", "cluster.yaml")}
    said = rlhf(root, "upgrade", "--check")
    assert "ppo.reward_clip from 10.0 to null" in said and "nothing runs again" in said and content(root) == before
    assert "nothing runs again" in rlhf(root, "upgrade") and not needs_upgrade(root)
    assert json.loads(command(root, "dvc", "status", "--json")) == {}
    assert all(comments(root / name) == kept for name, kept in old.items())

    settings = update_settings(root, {})
    assert not not_done(root)
    assert settings.params.ppo.reward_clip is settings.params.ppo.kl_coef is None
    assert settings.params.rounds.refresh_reward
    assert settings.cluster.roles.policy.workers == settings.cluster.roles.sampler.memory_share == "auto"
    stages = read_yaml(root / "dvc.yaml")["stages"]
    assert stages.pop("size") and stages == {name: stage_entry(stage) for name, stage in STAGES.items()}
    assert f"format {FORMAT}" in release.run(root, "rlhf", "run", expect=2)

    update_settings(root, {"ppo.start": "dpo"})
    assert "dpo" in stages_up_to(root, ["ppo"])


@pytest.mark.parametrize("commit", RELEASES)
def test_a_run_upgrades_by_itself_and_the_next_round_follows(root, rlhf):
    output = rlhf(root, "round")
    assert "upgrade: params.yaml" in output and "round-0002 starts from round-0001" in output
    assert re.findall(r"(?m)^(\w+): done in", output) == ["rollout", "dpo", "evaluate_dpo"]
    assert not command(root, "git", "status", "--short", "dvc.yaml", "dvc.lock", "params.yaml", "data/links")
    records = json.loads(rlhf(root, "lineage", "round-0002", "--json"))["records"].values()
    assert len({record["version"] for record in records}) == 2
    rlhf(root, "export", "round-0001", str(root.parent / "exported"))
    rlhf(root, "rollback", "1")
    torch.testing.assert_close(weights(root / "models/champion"), weights(root.parent / "exported"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("commit", "stage", "setting", "earlier"),
    [(FIRST, "sft", "sft.epochs=12", "sft.epochs=3"), (LAST, "ppo", "ppo.steps=24", "ppo.steps=8")],
)
def test_a_half_done_stage_resumes_and_its_earlier_result_is_still_in_the_cache(
    root, release, rlhf, tmp_path, stage, setting, earlier
):
    release.interrupt(root, stage, setting)
    update_settings(root, {"checkpoint_every_steps": None})
    unbroken = copy_workspace(root, tmp_path / "unbroken")
    assert "Removed 0 folders" in rlhf(root, "clean")
    assert "Resuming after step" in command(root, "dvc", "repro", "--single-item", stage)
    shutil.rmtree(unbroken / ".rlhf/store")
    assert "Resuming" not in rlhf(unbroken, "stage", stage)
    resumed, whole = (weights(each / "models" / stage) for each in (root, unbroken))
    # The release's PPO steps round their sums otherwise. One step moves a weight by ten times this tolerance.
    torch.testing.assert_close(resumed, whole, atol={"sft": 0, "ppo": 3e-4}[stage], rtol=0)
    update_settings(root, parse_assignments([earlier]))
    assert f"Stage '{stage}' is cached" in command(root, "dvc", "repro", stage)


def test_plain_dvc_upgrades_and_asks_to_be_run_again_and_a_finished_run_can_be_extended(root, rlhf):
    update_settings(root, {"ppo.steps": 9})
    assert "Run `dvc repro` again" in command(root, "dvc", "repro", expect=255)
    said = command(root, "dvc", "repro", "ppo")
    assert re.findall(r"Running stage '(\w+)'", said) == ["ppo"] and "Resuming after step 8" in said
    assert json.loads(rlhf(root, "samples", "ppo", "--step", "1", "--json"))["notice"] is None


def test_an_upgrade_that_is_killed_at_any_write_is_finished_by_the_next(root, tmp_path, monkeypatch):
    whole = copy_workspace(root, tmp_path / "whole")
    upgrade(whole)
    replace = Path.replace

    def killed_after(writes):
        left = itertools.count(writes, -1)

        def write(path, target):
            if "/runs/" not in str(target) and not next(left):  # the run cache only gains files
                raise SystemExit
            return replace(path, target)

        return write

    for writes in itertools.count():
        copy = copy_workspace(root, tmp_path / str(writes))
        with monkeypatch.context() as patch, suppress(SystemExit):
            patch.setattr(Path, "replace", killed_after(writes))
            upgrade(copy)
            break
        upgrade(copy)
        assert not not_done(copy) and not needs_upgrade(copy)
        for name in ("dvc.yaml", "dvc.lock", "params.yaml", "cluster.yaml"):
            assert (copy / name).read_text() == (whole / name).read_text()
    assert writes >= 7


def test_judgements_are_taken_in_even_from_the_cache_and_the_upgrade_says_what_they_retrain(root, release, rlhf):
    def add(name):
        write_rows(root / "new.jsonl", [{"prompt": f"{name} {n}:", "chosen": " a", "rejected": " b"} for n in range(5)])
        release.run(root, "rlhf", "feedback", "add", "new.jsonl", "--labeller", name)

    add("model-one")
    command(root, "dvc", "add", "data/raw")
    command(root, "git", "checkout", "data/raw.dvc")
    command(root, "dvc", "checkout", "--force", "data/raw.dvc")
    add("model-two")
    before = content(root)
    assert "5 judged pairs are waiting" in rlhf(root, "upgrade", "--check") and content(root) == before
    said = rlhf(root, "upgrade")
    assert "rounds.refresh_reward from False to True" in said and "10 judged pairs are waiting" in said
    assert counts(root)["labellers"].keys() == {"model-one", "model-two"}


def test_a_lock_file_catches_up_with_files_that_came_from_git(root, tmp_path):
    lock = (root / "dvc.lock").read_text()
    upgrade(root)
    (root / "dvc.lock").write_text(lock)
    assert upgrade(root) and not_done(root) <= {"size"}


@pytest.mark.parametrize("commit", [FIRST])
def test_a_stage_that_the_user_removed_stays_out_and_a_shared_list_is_left_alone(root):
    graph = read_yaml(root / "dvc.yaml")
    del graph["stages"]["evaluate_ppo"]
    shared = graph["stages"]["ppo"]["deps"]
    shared.yaml_set_anchor("inputs")
    graph["stages"]["mine"] = {"cmd": "true", "deps": shared}
    write_yaml(root / "dvc.yaml", graph)
    upgrade(root)
    stages = read_yaml(root / "dvc.yaml")["stages"]
    assert stages["mine"]["deps"] == shared and stages["ppo"]["deps"] == STAGES["ppo"].deps
    assert "evaluate_ppo" not in stages and not_done(root) == {"mine"} and not needs_upgrade(root)


@pytest.mark.parametrize("commit", [FIRST])
def test_imported_modules_are_tracked_from_the_upgrade_on(root, release):
    (root / "first.py").write_text("from first_kit import share_of_a as reward\n")
    (root / "first_kit.py").write_text("from letters import share_of_a\n")
    update_settings(root, {"reward.from": "first.py:reward"})
    release.run(root, "dvc", "repro", "reward")
    upgrade(root)
    assert "reward" not in not_done(root)
    (root / "first_kit.py").write_text("from letters import wanted_letter as share_of_a\n")
    assert "reward" in not_done(root)


def test_a_layout_that_the_user_has_chosen_stays(root):
    update_settings(root, {"roles.policy.workers": 2})
    upgrade(root)
    roles = load_settings(root).cluster.roles
    assert (roles.policy.workers, roles.sampler.workers, roles.sampler.memory_share) == (2, 1, 0.5)


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        *(("params.yaml", [name]) for name in ("upgrade", "run", "round", "status", "plan", "clean")),
        ("data/round.yaml", ["plan"]),
        ("rounds/round-0001/outcome.json", ["status"]),
        ("models/dpo/rlhf.json", ["lineage", "dpo"]),
        ("models/dpo/lineage.json", ["lineage", "dpo"]),
        (".rlhf/stages/ppo/events.jsonl", ["status"]),
    ],
)
def test_a_newer_format_is_refused_by_name(root, monkeypatch, file, arguments):
    monkeypatch.chdir(root)
    text = re.sub(r'(format"?: )\d+', r"\g<1>99", (root / file).read_text(), count=1)
    (root / file).write_text(text + "a_later_setting: 1\n" * file.endswith(".yaml"))
    with pytest.raises(InputError, match=f"{file} has format 99.*Upgrade rlhf-flows"):
        CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
