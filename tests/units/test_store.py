import json
import os
import shutil
import threading
import time
from contextlib import suppress

import pytest
import s3fs
from s3_kit import KEY, SECRET, Outage, Refusing

from rlhf_core.config.files import build_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.runtime import heartbeat
from rlhf_core.storage import downloads
from rlhf_core.storage.access import probe_store
from rlhf_core.storage.chunks import Chunk, DamagedError, read_chunk, write_chunks
from rlhf_core.storage.runs import ABANDONED_SECONDS, WorkspaceStore
from rlhf_core.storage.store import OUTAGE, Store
from rlhf_core.workspace.cleaning import clean
from rlhf_core.workspace.dvc.input_hashes import input_hashes
from rlhf_core.workspace.scaffold import create_workspace


@pytest.fixture(autouse=True)
def own_connection():
    """A file system reads the environment once."""
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("rlhf_core.storage.store.RETRY_SECONDS", 0.01)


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


def test_a_probe_gives_the_whole_reason_for_an_outage(monkeypatch):
    def fail(url):
        raise ConnectionError("no route (timed out)")

    monkeypatch.setattr("rlhf_core.storage.store._connect", fail)
    with pytest.raises(InputError, match=r"cannot be written to \(ConnectionError: no route \(timed out\)\)\. Check"):
        probe_store(Store("s3://bucket/store"))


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


def test_a_full_disk_loses_the_oldest_download_that_no_process_holds(s3, tmp_path, monkeypatch):
    def fetch(name):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "weights").write_text(name)
        return Store(f"s3://{s3.bucket}/shared").share(tmp_path / name).fetch()

    def downloaded():
        return sorted(file.read_text() for file in tmp_path.glob("scratch/models/*/weights"))

    monkeypatch.setenv("RLHF_SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setattr(downloads, "_has_room", lambda models, needed_bytes: len(downloaded()) < 3)
    for time_of_use, name in enumerate(("held", "old", "recent")):
        folder = fetch(name)
        os.utime(folder / ".in-use", (time_of_use, time_of_use))
        if name != "held":
            os.close(downloads._held.pop(folder))  # as the end of its process would

    fetch("new")
    assert downloaded() == ["held", "new", "recent"]
    assert (fetch("old") / "weights").read_text() == "old"


def saved(store, inputs, age=0, stage="sft"):
    """Leave a checkpoint as a run with these inputs would."""
    place = store.place_for(stage, inputs)
    store.label(place, inputs)
    (place / "step-1/manifest.json").write_text(json.dumps({"time": time.time() - age}))
    return place


def test_only_the_workspaces_own_checkpoints_are_pruned_and_only_long_after_they_were_abandoned(tmp_path):
    shared = Store(str(tmp_path / "store"))
    (tmp_path / "ours").mkdir()
    ours = WorkspaceStore(tmp_path / "ours", shared)
    old, recent = saved(ours, {"seed": 1}, ABANDONED_SECONDS + 60), saved(ours, {"seed": 2}, 3600)
    theirs = WorkspaceStore(shutil.copytree(tmp_path / "ours", tmp_path / "copy"), shared)
    of_the_copy = saved(theirs, {"seed": 1}, ABANDONED_SECONDS + 60)
    (of_the_copy / "step-1/ended").write_text("")
    ours.prune("sft", latest=ours.place_for("sft", {"seed": 3}))
    assert old != of_the_copy and {run.place for run in ours.runs("sft")} == {recent, of_the_copy}


def test_cleaning_spares_what_can_be_resumed_and_what_is_anothers_despite_folder_markers(s3, tmp_path):
    address = f"s3://{s3.bucket}/cleaned"
    ours = tmp_path / "ours"
    create_workspace(ours, blank=True, changes={"store": address})
    theirs = shutil.copytree(ours, tmp_path / "theirs", symlinks=True)
    store = WorkspaceStore(ours, Store(address))
    others = WorkspaceStore(theirs, Store(address))
    kept = [saved(store, input_hashes(ours, "prepare"), stage="prepare"), saved(others, {"seed": 1}, stage="prepare")]
    (others.area("exports") / "model").write_text("on its way")
    saved(store, {"seed": 1}, stage="prepare")
    for folder in ("", "checkpoints/", "checkpoints/prepare/", f"checkpoints/prepare/{kept[0].name}/", "exports/"):
        s3.filesystem().call_s3("put_object", Bucket=s3.bucket, Key=f"cleaned/{folder}", Body=b"")
    cleaned = clean(ours, on_remote=False)
    assert (cleaned.folders, cleaned.folders_of_others) == (1, 2)
    assert all((place / "step-1/manifest.json").exists() for place in kept)
    assert clean(ours, on_remote=False, of_others=True).folders == 2
    assert [run.place for run in store.runs("prepare") if run.place.has_files()] == kept[:1]


@pytest.fixture
def refusing(s3, monkeypatch):
    """A way to S3 on which the test's `rule` may answer a request in the server's place."""
    with Refusing(s3) as way:
        for name, value in way.environment.items():
            monkeypatch.setenv(name, value)
        yield way


@pytest.mark.parametrize(
    ("status", "code"), [(400, "InvalidToken"), (403, "AccessDenied"), (404, "NoSuchKey"), (404, "NoSuchBucket")]
)
def test_an_error_of_the_store_is_no_damage(s3, refusing, status, code):
    place = Store(f"s3://{s3.bucket}/damage/{code}/policy")
    (chunk,) = write_chunks(place, memoryview(bytes(400)), [Chunk("w", 0, 100, "a.bin", 0)])
    refusing.rule = lambda request: (status, code) if "a.bin" in request.path or code == "NoSuchBucket" else None
    with pytest.raises(RunError, match="The checkpoint is kept") as caught:
        read_chunk(place, chunk, 0, 100)
    assert not isinstance(caught.value, DamagedError)
    refusing.rule = lambda request: None
    (place / "a.bin").write_bytes(bytes(8))
    with pytest.raises(DamagedError):
        read_chunk(place, chunk, 0, 100)


def test_a_store_that_denies_deletions_is_refused(s3, refusing):
    # S3 answers a refused batch of deletions with 200, and lists the errors in the body.
    refusing.rule = lambda request: (200, "AccessDenied") if "?delete" in request.path else None
    with pytest.raises(InputError, match="does not let files be deleted"):
        probe_store(Store(f"s3://{s3.bucket}/undeletable"))


def test_too_many_requests_are_waited_out(s3, refusing):
    answers = [(429, "TooManyRequests")]
    refusing.rule = lambda request: answers.pop() if answers else None
    (file := Store(f"s3://{s3.bucket}/throttled", patience=60)).write_text("kept")
    assert not answers and file.read_text() == "kept"


def test_a_rewritten_file_of_credentials_is_read_again(s3, refusing, tmp_path, monkeypatch):
    keys = []
    refusing.rule = lambda request: keys.append(request.headers["Authorization"].split("=")[1].split("/")[0])
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for key in (KEY, "rotated"):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")
        with suppress(PermissionError):
            Store(f"s3://{s3.bucket}/rotation").children()
        assert keys[-1] == key
