"""What an earlier release stored goes on under this one, with nothing retrained."""

import itertools
import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch
from rig import copy_workspace
from typer.testing import CliRunner
from workspace_kit import command, weights

from rlhf_core.config.files import load_settings, parse_assignments, update_settings, workspace_format
from rlhf_core.config.later_settings import without_unused
from rlhf_core.config.params import FORMAT, Params
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.errors import InputError
from rlhf_core.rounds.history import read_outcomes
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.dvc_file import stage_entry
from rlhf_core.workspace.graph import freshness, stages_up_to
from rlhf_core.workspace.rounds import settings_digest
from rlhf_core.workspace.upgrade import pending_steps, upgrade
from rlhf_flows.cli import build_app

#: Runs `rlhf upgrade`, and is killed just before its Nth file would take its place. The new links count as one.
KILLED = """
import os, signal, sys
from rlhf_flows import cli

left, links = [int(sys.argv.pop())], []
def watch(event, arguments):
    if event == "os.rename" and "data/links" in str(arguments[1]):
        links.append(arguments[1])
        if len(links) != 2:
            return
    if event == "os.rename":
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
cli.main()
"""


@pytest.fixture
def rlhf(prefect_url):
    return lambda root, *arguments: command(root, "rlhf", *arguments, environment={"PREFECT_API_URL": prefect_url})


def all_done(root):
    return set(freshness(root).values()) == {"done"}


def content(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_every_setting_of_the_release_has_kept_its_default(release, tmp_path):
    theirs = json.loads(
        release.python(tmp_path, "from rlhf_core.config.params import Params; print(Params().model_dump_json())")
    )
    assert without_unused(Params(format=theirs["format"]).model_dump(mode="json")) == without_unused(theirs)


def test_plain_dvc_has_nothing_to_do_before_or_after_an_upgrade_that_keeps_the_users_lines(root, release, rlhf):
    assert "Running stage" not in command(root, "dvc", "repro")
    before, old = content(root), {name: (root / name).read_text() for name in ("dvc.yaml", "params.yaml")}
    assert "data/links/dpo_loss to dpo" in rlhf(root, "upgrade", "--check") and content(root) == before
    assert f"to {FORMAT}" in rlhf(root, "upgrade")
    assert "is up to date" in rlhf(root, "upgrade")
    assert json.loads(command(root, "dvc", "status", "--json")) == {}
    for name, text in old.items():
        kept = [line for line in text.splitlines() if not line.startswith("format:") and "data/links" not in line]
        assert set(kept) <= set((root / name).read_text().splitlines())
    stages = read_yaml(root / "dvc.yaml")["stages"]
    assert stages.pop("size") and stages == {name: stage_entry(stage, {}) for name, stage in STAGES.items()}
    assert f"format {FORMAT}" in release.run(root, "rlhf", "run", expect=2)


def test_a_run_upgrades_by_itself_and_the_next_round_follows(root, rlhf):
    (first,) = read_outcomes(root)
    assert settings_digest(load_settings(root).params) == first.settings
    output = rlhf(root, "round")
    assert "upgrade: params.yaml" in output and "round-0002 starts from round-0001" in output
    assert re.findall(r"(?m)^(\w+): done in", output) == ["rollout", "dpo", "evaluate_dpo"]
    assert not command(root, "git", "status", "--short", "dvc.yaml", "dvc.lock", "params.yaml", "data/links")
    # A later setting that is written out with its default changes nothing either, for the user's stage too.
    assert "done in" not in rlhf(root, "run", "--set", "ppo.loss=null")
    records = json.loads(rlhf(root, "lineage", "round-0002", "--json"))["records"].values()
    assert len({record["version"] for record in records}) == 2
    rlhf(root, "export", "round-0001", str(root.parent / "exported"))
    rlhf(root, "rollback", "1")
    torch.testing.assert_close(weights(root / "models/champion"), weights(root.parent / "exported"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("stage", "setting", "earlier"), [("sft", "sft.epochs=12", "sft.epochs=3"), ("ppo", "ppo.steps=24", "ppo.steps=8")]
)
def test_a_half_done_stage_resumes_and_its_earlier_result_is_still_in_the_cache(
    root, release, rlhf, tmp_path, stage, setting, earlier
):
    release.interrupt(root, stage, setting)
    update_settings(root, {"checkpoint_every_steps": None})
    unbroken = copy_workspace(root, tmp_path / "unbroken")
    assert "Removed 0 folders" in rlhf(root, "clean")
    assert "Resuming after step" in rlhf(root, "run", stage)
    shutil.rmtree(unbroken / ".rlhf/store")
    assert "Resuming" not in rlhf(unbroken, "stage", stage)
    resumed, whole = (weights(each / "models" / stage) for each in (root, unbroken))
    # The release's PPO steps round their sums otherwise. One step moves a weight by ten times this tolerance.
    torch.testing.assert_close(resumed, whole, atol={"sft": 0, "ppo": 3e-4}[stage], rtol=0)
    update_settings(root, parse_assignments([earlier]))
    assert f"Stage '{stage}' is cached" in command(root, "dvc", "repro", stage)


def test_an_upgrade_that_is_killed_at_any_write_leaves_every_stage_done_and_is_finished_by_the_next(finished, tmp_path):
    whole = copy_workspace(finished, tmp_path / "whole")
    upgrade(whole)
    for writes in itertools.count():
        root = copy_workspace(finished, tmp_path / str(writes))
        status = os.spawnv(
            os.P_WAIT,
            "/bin/sh",
            ["sh", "-c", 'cd "$0" && exec "$@"', root, sys.executable, "-c", KILLED, "upgrade", str(writes)],
        )
        assert all_done(root)
        upgrade(root)
        assert all_done(root) and not pending_steps(root)
        for name in ("dvc.yaml", "dvc.lock", "params.yaml"):
            assert (root / name).read_text() == (whole / name).read_text()
        assert command(root, "git", "status", "--short") == command(whole, "git", "status", "--short")
        if status != -signal.SIGKILL:
            break
    assert status == 0 and writes >= 7


def test_a_function_that_the_old_graph_would_not_track_asks_for_the_upgrade(root):
    (root / "own.py").write_text("def loss(chosen, rejected):\n    return rejected - chosen\n")
    update_settings(root, {"dpo.loss": "own.py:loss"})
    assert "Run `rlhf upgrade` first" in command(root, "rlhf", "stage", "dpo", expect=2)
    upgrade(root)
    assert [stage for stage, state in freshness(root).items() if state != "done"] == ["dpo"]


def test_the_graph_follows_ppo_start_once_it_is_written(root):
    update_settings(root, {"ppo.start": "sft"})
    upgrade(root)
    assert all_done(root)
    update_settings(root, {"ppo.start": "dpo"})
    assert "dpo" in stages_up_to(root, ["ppo"])


def test_an_import_leaves_the_format_for_the_upgrade_to_raise(root, monkeypatch):
    monkeypatch.chdir(root)
    before = workspace_format(root)
    script = "deepspeed --module openrlhf.cli.train_sft --pretrain org/model --dataset org/rows"
    CliRunner().invoke(build_app(), ["import", "-", "--gpus", "1"], script, catch_exceptions=False)
    assert load_settings(root).params.model.name == "org/model" and workspace_format(root) == before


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
