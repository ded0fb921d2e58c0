"""SIGKILL between each two steps of a round, and inside those that write twice."""

import signal
import sys

import torch
from workspace_kit import command, leftovers, weights

from rlhf_core.rounds.history import read_outcomes
from rlhf_core.workspace.git import git, tags

#: Runs `rlhf round`, and is killed as the named function first returns.
KILLED_AFTER = """
import os, pkgutil, signal, sys
from rlhf_flows import cli

module, name = sys.argv.pop().split(":")
owner = pkgutil.resolve_name(module)
function = getattr(owner, name)
setattr(owner, name, lambda *arguments: (function(*arguments), os.kill(os.getpid(), signal.SIGKILL)))
cli.main()
"""
STEPS = [
    "rlhf_core.workspace.dvc.versioning:untrack",
    "rlhf_core.workspace.dvc.versioning:add_raw_data",
    "rlhf_flows.pipeline:reproduce",
    "rlhf_core.workspace.rounds.steps:begin_round",
    "rlhf_core.workspace.rounds.promotion:judge_round",
    "rlhf_core.workspace.git:untrack",  # the champion is replaced, and the commit half made
    "rlhf_core.workspace.rounds.steps:commit_round",
    "rlhf_core.workspace.rounds.steps:push_round",
]


def test_a_round_that_is_killed_after_each_of_its_steps_gets_one_commit_and_one_tag(root, tmp_path, prefect_url):
    server = {"PREFECT_API_URL": prefect_url}
    command(root, "dvc", "remote", "add", "--default", "storage", str(tmp_path / "remote"))
    for step in STEPS:
        command(root, sys.executable, "-c", KILLED_AFTER, "round", step, expect=-signal.SIGKILL, environment=server)
        assert not tags(root)
    git(root, "read-tree", "HEAD~")  # as if the kill had come between the commit and the update of the index
    assert "round-0001 is promoted" in command(root, "rlhf", "round", environment=server)
    assert tags(root) == {"round-0001"} and len(read_outcomes(root)) == 1
    assert git(root, "log", "--format=%s", "round-0001").splitlines() == [
        "Promote round-0001",
        "Start an RLHF workspace",
    ]
    assert git(root, "status", "--porcelain") == "?? letters.py"
    assert "in sync" in command(root, "dvc", "status", "--cloud")
    torch.testing.assert_close(weights(root / "models/champion"), weights(root / "models/dpo"), atol=0, rtol=0)
    assert not leftovers(root)
