import gc
import os
import shutil
import sys
import tempfile

import pytest
from hub_kit import mirror  # noqa: F401
from s3_kit import s3_server, seaweed  # noqa: F401

from rlhf_core.runtime.process_setup import prepare_environment

# Before any library reads them. The tests never use the developer's Prefect server, cache or cloud account.
SESSION = tempfile.TemporaryDirectory(prefix="rlhf-tests-")
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DVC_SITE_CACHE_DIR=f"{SESSION.name}/dvc",
    PREFECT_HOME=f"{SESSION.name}/prefect",
    RLHF_SCRATCH=f"{SESSION.name}/scratch",
    # This process's tests queue behind each other's jobs only. Some tests suspend theirs.
    RLHF_QUEUE=f"{SESSION.name}/queue",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_MODULES_CACHE=f"{SESSION.name}/modules",
    # As on a machine where git knows no identity.
    GIT_CONFIG_GLOBAL=os.devnull,
    GIT_CONFIG_SYSTEM=os.devnull,
    WANDB_MODE="offline",
    # All commands of this process's tests share one fork server, unless `workspace_kit.start` gives them their own.
    RLHF_FORK_SERVER=f"{os.getpid()}-tests",
    # Many small processes share the cores, and a thread that spins while it waits would hold the others up.
    OMP_WAIT_POLICY="PASSIVE",
)
if not os.environ.get("RLHF_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
prepare_environment()
pytest.register_assert_rewrite("workspace_kit")

FAST_FOLDERS = {"datasets", "importers", "modeling", "planning", "units"}
SERVER_FIXTURES = {"s3_server", "hub", "service", "mirror", "prefect_url"}


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    from rlhf_flows.server import private_server

    with private_server(tmp_path_factory.mktemp("prefect") / "log") as server:
        yield server.url


@pytest.fixture
def s3(s3_server, monkeypatch):  # noqa: F811
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def blank(tmp_path_factory):
    import rlhf_flows

    return rlhf_flows.init(tmp_path_factory.mktemp("blank") / "workspace", blank=True)


@pytest.fixture
def root(blank, tmp_path, monkeypatch):
    """A copy of the blank workspace, as the current folder."""
    monkeypatch.chdir(copy := shutil.copytree(blank, tmp_path / "workspace", symlinks=True))
    return copy


def _group_of(item):
    """Name the tests that one process of `make test` runs together, because they share something slow to start."""
    if item.get_closest_marker("actors"):
        return "actors"
    if "two_rounds" in item.fixturenames:
        return "rounds"
    return f"{item.path.parent.name}/{item.path.stem}"


def _place_in_order(item):
    """Put the slow groups first, so that the quick ones fill the gaps at the end."""
    if item.get_closest_marker("actors"):
        return 0
    if "two_rounds" in item.fixturenames:
        return 1
    if item.path.parent.name in FAST_FOLDERS:
        return 3
    return 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group and order the tests, and mark what `make test-fast` leaves out."""
    items.sort(key=_place_in_order)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        if item.path.parent.name not in FAST_FOLDERS or SERVER_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and the collector need not walk them again


def pytest_runtest_teardown():
    if kit := sys.modules.get("workspace_kit"):
        kit.end_started()


def pytest_unconfigure():
    SESSION.cleanup()
