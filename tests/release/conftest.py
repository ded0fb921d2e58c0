"""Workspaces that the real earlier releases made."""

import functools
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from rig import copy_workspace
from workspace_kit import ROUNDS, command, finish, make_workspace, start

from rlhf_core.workspace.dvc.repository import freshness

#: The commit of each release. Add one whenever main is released with a new format of anything stored.
RELEASES = ["3434c49", "1bf2abb"]
FIRST, LAST = RELEASES[0], RELEASES[-1]
REPOSITORY = Path(__file__).parents[2]
OWN_STAGE = """
  # Our own check
  size:
    cmd: "wc -c < models/sft/config.json > size.txt"  # in bytes
    deps: [models/sft]
    params: [ppo, sft.epochs]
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
        shutil.rmtree(root / ".rlhf/store")  # a finished run may have left one
        changes = ["--set", setting, "--set", "checkpoint_every_steps=2"]
        process = start(root, "rlhf", "run", stage, *changes, environment=self.environment)
        while process.poll() is None and not any(root.glob(f".rlhf/store/checkpoints/{stage}/*/*/manifest.json")):
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        finish(process, expect=130)


@pytest.fixture(scope="package")
def install(tmp_path_factory, prefect_url):
    return functools.cache(lambda commit: Release(commit, tmp_path_factory.mktemp("release"), prefect_url))


@pytest.fixture(scope="package")
def finish_with(install, tmp_path_factory):
    """Makes a workspace in which every stage is done and a round is tagged. The user has added comments and a stage."""

    @functools.cache
    def make(commit):
        release = install(commit)

        def init(root, blank, settings):
            script = f"import rlhf_flows; rlhf_flows.init({str(root)!r}, blank=True, settings={settings!r})"
            release.python(root.parent, script)

        root = make_workspace(tmp_path_factory.mktemp("old") / "workspace", ROUNDS, init=init)
        (root / "dvc.yaml").write_text((root / "dvc.yaml").read_text() + OWN_STAGE)
        params = (root / "params.yaml").read_text()
        (root / "params.yaml").write_text(re.sub(r"(?m)^dpo:", "# Tuned on Monday\ndpo:", params))
        release.run(root, "rlhf", "round")
        release.run(root, "dvc", "repro")
        return root

    return make


@pytest.fixture
def commit():
    """A test that depends on the release has this as a parameter."""
    return LAST


@pytest.fixture
def release(install, commit):
    return install(commit)


@pytest.fixture
def root(finish_with, commit, tmp_path):
    return copy_workspace(finish_with(commit), tmp_path / "workspace")


@pytest.fixture
def rlhf(prefect_url):
    return lambda root, *arguments: command(root, "rlhf", *arguments, environment={"PREFECT_API_URL": prefect_url})


def not_done(root):
    return {stage for stage, state in freshness(root).items() if state != "done"}
