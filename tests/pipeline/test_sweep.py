"""`rlhf sweep` as a user runs it, with real processes."""

import json
import time

from workspace_kit import command, events, leftovers, make_workspace, start

from rlhf_core.workspace.cleaning import clean, drop_unfinished_cells
from rlhf_core.workspace.experiments.cell_folders import unfinished_cells
from rlhf_core.workspace.git import git

REWARDS = "reward.from=letters.py:share_of_a,letters.py:missing,letters.py:wanted_letter"
SWEEP = ("rlhf", "sweep", "reward", "--grid", REWARDS, "--jobs", "2")


def own_files(root):
    paths = [path for path in root.rglob("*") if not path.relative_to(root).parts[0].startswith(".")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def is_training(root):
    return any(event["kind"] == "step" for cell in unfinished_cells(root) for event in events(cell, "sft"))


def test_a_sweep_trains_sft_once_and_survives_a_failed_cell_and_a_kill(tmp_path):
    root = make_workspace(tmp_path / "workspace", {"sft.epochs": 8})
    files = own_files(root)
    status = git(root, "status", "--short")

    killed = start(root, *SWEEP)
    while killed.poll() is None and not is_training(root):
        time.sleep(0.05)
    killed.kill()
    killed.communicate()
    assert not leftovers(root)
    clean(root, on_remote=False)

    output = command(root, *SWEEP, expect=1)
    assert "prepare: done in" not in output
    assert output.count("sft: done in") == 1
    assert "sft: Resuming" in output and "1 of 3 cells failed" in output

    experiments = json.loads(command(root, "rlhf", "experiments", "--json"))
    rewards = {experiment["settings"]["reward.from"] for experiment in experiments}
    assert rewards == {"letters.py:share_of_a", "letters.py:wanted_letter"}
    assert [experiment["metrics"]["sft"]["steps"] for experiment in experiments] == [112, 112]
    assert own_files(root) == files and git(root, "status", "--short") == status

    output = command(root, *SWEEP[:4], "reward.from=letters.py:wanted_letter,letters.py:share_of_a")
    assert output.count("finished earlier") == 2 and "cells to run" not in output
    assert drop_unfinished_cells(root) == 1 and not list(unfinished_cells(root))
