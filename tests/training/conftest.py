import copy
from unittest import mock

import pytest
from dvc.utils import serialize
from prefect.settings import PREFECT_API_URL, temporary_settings
from rig import ON_GPU, copy_workspace, open_rig
from workspace_kit import ROUNDS, make_workspace

import rlhf_flows


@pytest.fixture(scope="package", autouse=True)
def dvc_parses_each_text_once():
    """DVC would parse the same few files thousands of times, which is a fifth of this process's work."""
    parse, parsed = serialize.parse_yaml, {}

    def parse_once(text, path, typ="safe"):
        if (text, typ) not in parsed:
            parsed[text, typ] = parse(text, path, typ)
        return copy.deepcopy(parsed[text, typ])

    with (
        mock.patch.object(serialize, "parse_yaml", parse_once),
        mock.patch.object(serialize._yaml, "parse_yaml", parse_once),
    ):
        yield


@pytest.fixture(scope="package")
def workers(prefect_url):
    """On a CPU, the policy has two DeepSpeed ranks, the teacher three, and the sampler two engines.

    Prefect's server starts first, because a private Ray ends the processes that started after it.
    """
    count = 1 if ON_GPU else 2
    names = ["policy", "critic", "reference", "reward", "reward-2", "judge", "teacher", "sampler"]
    sampler = {"workers": count, "engine": "builtin", "sync_bucket_mib": 1}
    with open_rig(names, policy={"workers": count}, teacher={"workers": 1 if ON_GPU else 3}, sampler=sampler) as rig:
        yield rig


@pytest.fixture(scope="package")
def trained(workers, tmp_path_factory):
    root = make_workspace(tmp_path_factory.mktemp("trained") / "workspace")
    workers.run(root, "prepare", "sft", "reward")
    return root


@pytest.fixture
def root(trained, tmp_path):
    """A workspace of the test's own, with the data prepared and the SFT and reward models made."""
    return copy_workspace(trained, tmp_path / "workspace")


@pytest.fixture(scope="package")
def flows(workers, prefect_url):
    """The flows run in this process and report to a real server, with their stages on the shared workers."""
    with (
        mock.patch("rlhf_flows.pipeline.reproduce", workers.reproduce),
        mock.patch("rlhf_core.workspace.labelling.pair_sampling.run_job", lambda root: workers.run(root, "ask")),
        temporary_settings({PREFECT_API_URL: prefect_url}),
    ):
        yield


@pytest.fixture(scope="package")
def two_rounds(flows, tmp_path_factory):
    root = make_workspace(tmp_path_factory.mktemp("rounds") / "workspace", ROUNDS)
    rlhf_flows.run_rounds(root, 2)
    return root


@pytest.fixture
def line(two_rounds, tmp_path):
    """A workspace of the test's own, after two promoted rounds."""
    return copy_workspace(two_rounds, tmp_path / "workspace")
