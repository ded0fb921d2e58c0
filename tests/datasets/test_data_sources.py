"""Sources outside `data/raw` and their fingerprints: local files, a real S3 server, and a stand-in for the hub."""

import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from data_kit import demonstrations, prepare, show, write
from huggingface_hub import constants

from rlhf_core.config.data import Source
from rlhf_core.config.params import Params
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.datasets.io.sources import list_files
from rlhf_core.errors import InputError

REVISIONS = ("v1", "refs/pr/1", "refs/convert/parquet", "feature/x")
FINGERPRINTS = "data/raw/sft/.sources.json"


def sft_from(path, **options):
    return Params(data={"sources": [{"kind": "sft", "path": path, **options}]})


def test_files_inside_raw_need_no_fingerprint(tmp_path):
    write(tmp_path / "data/raw/sft/a.jsonl", demonstrations(2))
    assert (
        refresh_fingerprints(tmp_path, Params())
        == refresh_fingerprints(tmp_path, sft_from("data/raw/sft/a.jsonl"))
        == []
    )
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.jsonl"]


def test_a_fingerprint_follows_content_and_nothing_else(tmp_path):
    root, settings = tmp_path / "workspace", sft_from("../a.jsonl")
    root.mkdir()
    write(tmp_path / "a.jsonl", demonstrations(2))
    assert refresh_fingerprints(root, settings) == ["../a.jsonl is new (sft data)."]
    write(tmp_path / "a.jsonl", demonstrations(2))
    assert refresh_fingerprints(root, settings) == []
    write(tmp_path / "a.jsonl", demonstrations(3))
    assert refresh_fingerprints(root, settings) == ["../a.jsonl has changed (sft data)."]
    assert hashlib.sha256((tmp_path / "a.jsonl").read_bytes()).hexdigest() in (root / FINGERPRINTS).read_text()
    assert refresh_fingerprints(root, Params()) == ["../a.jsonl is no longer a source (sft data)."]
    assert not (root / FINGERPRINTS).exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("a/b.csv", "a/b.csv does not exist"),
        ("org/name", "hf://datasets/org/name"),
        ("ftp://x/y", "a source is a path"),
    ],
)
def test_a_source_that_is_not_there(tmp_path, path, message):
    with pytest.raises(InputError, match=message):
        refresh_fingerprints(tmp_path, sft_from(path))


def test_a_folder_in_raw_keeps_its_splits_apart(tmp_path):
    files = {
        "sft/set/train.csv": demonstrations(5),
        "sft/set/test.csv": demonstrations(5, 5),
        "sft/a.csv": demonstrations(1, 20),
    }
    assert prepare(tmp_path, files).prompts("sft") == {f"Question {n}" for n in (0, 1, 2, 3, 4, 20)}


def test_s3_is_read_and_a_change_is_noticed(tmp_path, s3):
    store, folder = s3.filesystem(), f"s3://{s3.bucket}/chats"

    def upload(name, rows):
        store.pipe(f"{folder}/{name}", write(tmp_path / "upload" / name, rows).read_bytes())

    upload("train-0.parquet", demonstrations(5))
    upload("train-1.jsonl.gz", demonstrations(5, 5))
    upload("test.jsonl", demonstrations(5, 10))
    settings = sft_from(folder)
    refresh_fingerprints(tmp_path, settings)
    assert prepare(tmp_path, sources=settings.data.sources).summary["sft"]["read"] == 10
    assert len(show(f"{folder}/test.jsonl")) == len(show(f"{folder}/*.parquet")) == 5
    upload("train-0.parquet", demonstrations(5))
    upload("test.jsonl", demonstrations(6, 10))
    assert refresh_fingerprints(tmp_path, settings) == []
    upload("train-0.parquet", demonstrations(5, 100))
    assert refresh_fingerprints(tmp_path, settings) == [f"{folder} has changed (sft data)."]
    assert "Question 100" in prepare(tmp_path, sources=settings.data.sources).prompts("sft")


def test_s3_refusals_are_bad_input(s3, monkeypatch):
    with pytest.raises(InputError, match=r"missing\.jsonl does not exist"):
        show(f"s3://{s3.bucket}/missing.jsonl")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(InputError, match=r"Cannot read s3://.*PermissionError"):
        show(f"s3://{s3.bucket}/missing.jsonl")


class Hub(BaseHTTPRequestHandler):
    """The two routes that huggingface_hub uses, for the dataset org/chats."""

    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        blobs = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        commit = hashlib.sha1(str(blobs).encode()).hexdigest()
        name = path.removeprefix(f"/datasets/org/chats/resolve/{commit}/")
        if self.server.down:
            self.reply(503, b"")
        elif path.removeprefix("/api/datasets/org/chats") in ("", *(f"/revision/{name}" for name in REVISIONS)):
            siblings = [{"rfilename": name, "size": len(files[name]), "blobId": blobs[name]} for name in files]
            info = {"id": "org/chats", "sha": commit, "siblings": siblings, "cardData": self.server.card}
            self.reply(200, json.dumps(info).encode())
        elif name in files:
            self.reply(200, files[name], {"ETag": f'"{blobs[name]}"', "X-Repo-Commit": commit})
        else:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if "/revision/" in path else "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.card, server.down = {"README.md": b"A card", "chats.py": b"raise SystemExit"}, None, False
    server.put = lambda name, rows: server.files.update({name: write(tmp_path / "hub" / name, rows).read_bytes()})
    endpoint, look_up = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def only_this_server(host, port, *rest, **options):
        if (host, port) != ("127.0.0.1", server.server_port):
            pytest.fail(f"a request went to {host}:{port}")
        return look_up(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_hub_dataset_is_read_and_a_change_is_noticed(tmp_path, hub):
    hub.put("data/train-00000-of-00001.parquet", demonstrations(6))
    hub.put("data/test-00000-of-00001.parquet", demonstrations(3, 6))
    settings = sft_from("hf://datasets/org/chats")
    refresh_fingerprints(tmp_path, settings)
    assert prepare(tmp_path, sources=settings.data.sources).summary["sft"]["read"] == 6
    assert len(show("hf://datasets/org/chats@v1", split="test")) == 3
    assert len(show("hf://datasets/org/chats/data/*.parquet")) == 9
    hub.files["README.md"] = b"A better card"
    assert refresh_fingerprints(tmp_path, settings) == []
    hub.put("data/train-00000-of-00001.parquet", demonstrations(7))
    assert refresh_fingerprints(tmp_path, settings) == ["hf://datasets/org/chats has changed (sft data)."]
    assert prepare(tmp_path, sources=settings.data.sources).summary["sft"]["read"] == 7


def test_a_hub_datasets_card_names_its_subsets_and_splits(hub):
    hub.put("en/a.jsonl", demonstrations(2))
    hub.put("de/a.jsonl", demonstrations(3))
    hub.put("de/b.jsonl", demonstrations(4))
    german = [{"split": "train_sft", "path": "de/a*"}, {"split": "test_sft", "path": ["de/b.jsonl"]}]
    hub.card = {"configs": [{"config_name": "en", "data_files": "en/*"}, {"config_name": "de", "data_files": german}]}
    assert len(show("hf://datasets/org/chats", subset="en")) == 2
    assert len(show("hf://datasets/org/chats", subset="de", split="train_sft")) == 3
    with pytest.raises(InputError, match="has the subsets en, de"):
        show("hf://datasets/org/chats")
    with pytest.raises(InputError, match="Its splits are: train_sft, test_sft"):
        show("hf://datasets/org/chats", subset="de")


@pytest.mark.parametrize(
    ("name", "message"), [("other", "not on the hub"), ("chats@v2", "no such revision"), ("chats", "no data files")]
)
def test_hub_refusals_are_bad_input(hub, name, message):
    with pytest.raises(InputError, match=message):
        show(f"hf://datasets/org/{name}")


def test_a_fingerprint_outlasts_an_outage(tmp_path, hub):
    hub.put("train.jsonl", demonstrations(2))
    settings = sft_from("hf://datasets/org/chats")
    refresh_fingerprints(tmp_path, settings)
    before = (tmp_path / FINGERPRINTS).read_bytes()
    hub.down = True
    assert "is taken to be unchanged" in refresh_fingerprints(tmp_path, settings)[0]
    assert (tmp_path / FINGERPRINTS).read_bytes() == before
    with pytest.raises(InputError, match="Cannot read hf://datasets/org/chats"):
        refresh_fingerprints(tmp_path / "new", settings)


TREE = [
    *("top.jsonl", "data/a.jsonl", "data/b1.jsonl", "data/config.json", "data/.hidden.jsonl", "data/test/a.jsonl"),
    *("data/test/deep/c.jsonl", "data/__old__/d.jsonl", "more/data/e.jsonl"),
]


@pytest.mark.parametrize(
    "pattern",
    [
        *("data/*.jsonl", "data/*", "*.jsonl", "*/*.jsonl", "**", "data/**", "**/a.jsonl", "data/**/*.jsonl"),
        *("./data/?.jsonl", "data/[ab]*", "data/[!a]*", "data/*/*", "data/__old__/*", "data/config.json"),
    ],
)
def test_patterns_match_as_in_datasets(tmp_path, hub, pattern):
    data_files = pytest.importorskip("datasets.data_files")
    for name in TREE:
        hub.put(name, demonstrations(1))
    folder = str(tmp_path / "hub")
    wanted = sorted(os.path.relpath(path, folder) for path in data_files.resolve_pattern(pattern, folder))
    hub.card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": pattern}]}]}
    for address in ("hf://datasets/org/chats", f"hf://datasets/org/chats/{pattern}"):
        files = list_files(tmp_path, Source(kind="sft", path=address)).files
        assert [file.name.removeprefix("hf://datasets/org/chats/") for file in files] == wanted


@pytest.mark.parametrize(("pattern", "message"), [("gone/*", "for the split 'train'"), ("**.jsonl", "the pattern")])
def test_a_test_split_never_stands_in_for_a_cards_missing_train_files(hub, pattern, message):
    hub.put("test/a.jsonl", demonstrations(1))
    hub.card = {"configs": [{"config_name": "default", "data_files": {"train": pattern, "test": "test/*"}}]}
    with pytest.raises(InputError, match=message):
        show("hf://datasets/org/chats")


@pytest.mark.parametrize("rest", ["refs/pr/1", "refs/pr/1/data/", "refs%2Fpr%2F1/data/*.jsonl", "feature%2Fx"])
def test_a_revision_may_hold_slashes(hub, rest):
    hub.put("data/a.jsonl", demonstrations(2))
    assert len(show(f"hf://datasets/org/chats@{rest}")) == 2


def test_the_hubs_parquet_branch_has_a_folder_for_each_subset_and_split(hub):
    address = "hf://datasets/org/chats@refs/convert/parquet"
    hub.card = {"configs": [{"config_name": "en", "data_files": "on-main/*"}]}
    hub.put("en/partial-train/0000.parquet", demonstrations(2))
    hub.put("en/unseen/0000.parquet", demonstrations(3))
    assert len(show(address)) == len(show(f"{address}/en")) == 2
    assert len(show(address, split="unseen")) == len(show(f"{address}/en/unseen")) == 3
    hub.put("de/train/0000.parquet", demonstrations(4))
    assert len(show(address, subset="de")) == 4
    with pytest.raises(InputError, match="has the subsets de, en"):
        show(address)
