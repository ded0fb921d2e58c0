import json
import threading
import time

import pytest
import s3fs
from s3_kit import SECRET, Outage

from rlhf_core.config.files import build_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.runtime import heartbeat
from rlhf_core.storage.access import probe_store
from rlhf_core.storage.checkpoints import ABANDONED_SECONDS, prune_abandoned
from rlhf_core.storage.store import OUTAGE, Store


@pytest.fixture(autouse=True)
def own_connection():
    """A file system reads the environment once."""
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


def test_an_outage_is_waited_out_and_only_for_so_long(s3, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    with Outage(s3) as way:
        for name, value in way.environment.items():
            monkeypatch.setenv(name, value)
        way.down = True
        with pytest.raises(RunError, match="cannot be reached"):
            Store(f"s3://{s3.bucket}/outage").children()
        with pytest.raises(InputError, match=r"cannot be written to .*the endpoint"):
            probe_store(Store(f"s3://{s3.bucket}/outage", patience=600))
        waited = threading.Event()
        monkeypatch.setattr(heartbeat, "listeners", [lambda activity: activity == OUTAGE and waited.set()])
        threading.Thread(target=lambda: (waited.wait(), setattr(way, "down", False)), daemon=True).start()
        (Store(f"s3://{s3.bucket}/outage", patience=600) / "file").write_text("kept")
    assert waited.is_set() and s3.filesystem().cat(f"{s3.bucket}/outage/file") == b"kept"


def test_wrong_credentials_are_refused_at_once_and_not_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    with pytest.raises(InputError, match="PermissionError") as caught:
        probe_store(Store(f"s3://{s3.bucket}/store", patience=600))
    assert SECRET not in str(caught.value)
    with pytest.raises(InputError, match="may hold no credentials") as caught:
        build_settings({"store": f"s3://key:{SECRET}@bucket/store"})
    assert SECRET not in str(caught.value)


def test_a_folders_new_content_replaces_its_old_copies(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_SCRATCH", str(tmp_path / "scratch"))
    store = Store(f"s3://{s3.bucket}/shared")
    for name, content in (("other", "o"), ("model", "first"), ("model", "the second")):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "weights").write_text(content)
        assert (store.share(tmp_path / name).fetch() / "weights").read_text() == content
    assert sorted(file.read_text() for place in store.children() for file in place.children()) == ["o", "the second"]
    assert len(list(tmp_path.glob("scratch/models/*"))) == 2


def test_only_checkpoints_that_were_abandoned_long_ago_are_pruned(tmp_path):
    for name, age in (("old", ABANDONED_SECONDS + 60), ("recent", 3600)):
        manifest = Store(f"{tmp_path}/checkpoints/sft/{name}/step-1/manifest.json")
        manifest.write_text(json.dumps({"time": time.time() - age}))
    prune_abandoned(Store(str(tmp_path)), "sft")
    assert [path.name for path in tmp_path.glob("checkpoints/sft/*")] == ["recent"]
