import copy
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
from dvc.utils import serialize
from in_process import ROLES, local_rig
from prefect.settings import PREFECT_API_URL, temporary_settings
from rig import ON_GPU, copy_workspace, open_rig
from workspace_kit import ROUNDS, make_workspace

import rlhf_flows


@pytest.fixture(scope="package", autouse=True)
def dvc_parses_each_text_once():
    """DVC would parse the same few files thousands of times."""
    parse = serialize.parse_yaml
    parsed = {}

    def parse_once(text, path, typ="safe"):
        if (text, typ) not in parsed:
            parsed[text, typ] = parse(text, path, typ)
        return copy.deepcopy(parsed[text, typ])

    with (
        mock.patch.object(serialize, "parse_yaml", parse_once),
        mock.patch.object(serialize._yaml, "parse_yaml", parse_once),
    ):
        yield


class SharedActors:
    """Real Ray actors, which start for the first test that needs them and end after the last."""

    rig = None
    cleanup = ExitStack()

    @classmethod
    def get(cls):
        """On a CPU, the policy has two DeepSpeed ranks, the teacher three, and the sampler two engines."""
        if cls.rig is None:
            count = 1 if ON_GPU else 2
            sampler = {"workers": count, "engine": "builtin", "sync_bucket_mib": 1}
            roles = {"policy": {"workers": count}, "teacher": {"workers": 1 if ON_GPU else 3}, "sampler": sampler}
            cls.rig = cls.cleanup.enter_context(open_rig(ROLES, **roles))
        return cls.rig

    @classmethod
    def end(cls):
        cls.rig = None
        cls.cleanup.close()


def needs_actors(item):
    return item is not None and (ON_GPU or item.get_closest_marker("actors") is not None)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """End the actors at once, because a private Ray also ends the servers that have started after it."""
    if not needs_actors(nextitem):
        SharedActors.end()


@pytest.fixture(scope="session")
def actors():
    """Returns the shared actors when it is called."""
    return SharedActors.get


@pytest.fixture(scope="session")
def in_process():
    return local_rig()


@pytest.fixture
def workers(request, actors, in_process):
    """What runs a test's stages: this process, or real actors if the test has the mark `actors` or there is a GPU."""
    if needs_actors(request.node):
        return actors()
    return in_process


@pytest.fixture(scope="session")
def trained(in_process, tmp_path_factory):
    root = make_workspace(tmp_path_factory.mktemp("trained") / "workspace")
    in_process.run(root, "prepare", "sft", "reward")
    return root


@pytest.fixture
def root(trained, tmp_path):
    """A workspace of the test's own, with the data prepared and the SFT and reward models made."""
    return copy_workspace(trained, tmp_path / "workspace")


@contextmanager
def flows_on(rig, prefect_url):
    with (
        mock.patch("rlhf_flows.pipeline.reproduce", rig.reproduce),
        mock.patch("rlhf_core.workspace.labelling.pair_sampling.run_job", lambda root: rig.run(root, "ask")),
        temporary_settings({PREFECT_API_URL: prefect_url}),
    ):
        yield


@pytest.fixture
def flows(in_process, prefect_url):
    """The flows and their stages run in this process, and report to a real server."""
    with flows_on(in_process, prefect_url):
        yield


@pytest.fixture(scope="session")
def two_rounds(in_process, prefect_url, tmp_path_factory):
    root = make_workspace(tmp_path_factory.mktemp("rounds") / "workspace", ROUNDS)
    with flows_on(in_process, prefect_url):
        rlhf_flows.run_rounds(root, 2)
    return root


@pytest.fixture
def line(flows, two_rounds, tmp_path):
    """A workspace of the test's own, after two promoted rounds."""
    return copy_workspace(two_rounds, tmp_path / "workspace")
