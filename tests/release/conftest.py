"""Workspaces that the real earlier releases made."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from rig import copy_workspace
from workspace_kit import ROUNDS, command, finish, make_workspace, start

#: The commit of each release. Add one whenever main is released with a new format of anything stored.
RELEASES = ["3434c49"]
REPOSITORY = Path(__file__).parents[2]
OWN_STAGE = """
  # Our own check
  size:
    cmd: "wc -c < models/sft/config.json > size.txt"  # in bytes
    deps: [models/sft]
    params: [ppo]
    outs: [size.txt]
"""


class Release:
    """An earlier release, installed from git over this environment's libraries."""

    def __init__(self, commit, folder, prefect_url):
        command(REPOSITORY, "git", "archive", f"--output={folder}/source.tar.gz", "--prefix=source/", commit)
        install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site"]
        command(folder, sys.executable, "-m", "pip", *install, "source.tar.gz")
        self.environment = {"PYTHONPATH": str(folder / "site"), "PREFECT_API_URL": prefect_url}
        assert self.python(folder, "import rlhf_core; print(rlhf_core.__file__)").startswith(str(folder))

    def run(self, root, *arguments, expect=0):
        return command(root, *arguments, expect=expect, environment=self.environment)

    def python(self, root, script):
        return self.run(root, sys.executable, "-P", "-c", script)

    def interrupt(self, root, stage, setting):
        """Run a stage with one setting changed, until it has a checkpoint."""
        changes = ["--set", setting, "--set", "checkpoint_every_steps=2"]
        process = start(root, "rlhf", "run", stage, *changes, environment=self.environment)
        while process.poll() is None and not any(root.glob(f".rlhf/store/checkpoints/{stage}/*/*/manifest.json")):
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        finish(process, expect=130)


@pytest.fixture(scope="package", params=RELEASES)
def release(request, tmp_path_factory, prefect_url):
    return Release(request.param, tmp_path_factory.mktemp("release"), prefect_url)


@pytest.fixture(scope="package")
def finished(release, tmp_path_factory):
    """Every stage is done, and a round is tagged. The user has added comments and a stage."""

    def init(root, blank, settings):
        release.python(
            root.parent, f"import rlhf_flows; rlhf_flows.init({str(root)!r}, blank=True, settings={settings!r})"
        )

    root = make_workspace(tmp_path_factory.mktemp("old") / "workspace", ROUNDS, init=init)
    (root / "dvc.yaml").write_text((root / "dvc.yaml").read_text() + OWN_STAGE)
    (root / "params.yaml").write_text(
        re.sub(r"(?m)^dpo:", "# Tuned on Monday\ndpo:", (root / "params.yaml").read_text())
    )
    release.run(root, "rlhf", "round")
    release.run(root, "dvc", "repro")
    return root


@pytest.fixture
def root(finished, tmp_path):
    return copy_workspace(finished, tmp_path / "workspace")
