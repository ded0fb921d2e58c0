from unittest import mock

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings
from rig import copy_workspace, open_rig
from workspace_kit import ROUNDS, make_workspace

import rlhf_flows
from rlhf_core.stages.table import STAGES


@pytest.fixture(scope="session")
def ready(tmp_path_factory, prefect_url):
    """Every stage is up to date and no round has run, but DVC's cache has what two rounds would compute."""
    folder = tmp_path_factory.mktemp("ready")
    root = make_workspace(folder / "a folder's name", ROUNDS)
    with open_rig(["policy", "critic", "reference", "reward", "sampler"], sampler={"engine": "builtin"}) as rig:
        for stage in STAGES:
            rig.reproduce(root, stage)
        ahead = copy_workspace(root, folder / "ahead")
        with (
            mock.patch("rlhf_flows.pipeline.reproduce", rig.reproduce),
            temporary_settings({PREFECT_API_URL: prefect_url}),
        ):
            rlhf_flows.run_rounds(ahead, 2)
    (root / ".dvc/cache").rename(folder / "unused")
    (ahead / ".dvc/cache").rename(root / ".dvc/cache")
    return root


@pytest.fixture
def root(ready, tmp_path):
    return copy_workspace(ready, tmp_path / "a folder's name")
