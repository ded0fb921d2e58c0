"""A mirror of the hub on loopback. It serves models' files, and answers 404 to everything else, listings included."""

import hashlib
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Mirror(BaseHTTPRequestHandler):
    def commit(self, model, revision, file):
        """The branch of a model named `moving` is at a new commit once its config has been fetched."""
        moved = model.endswith("/moving") and model in self.server.fetched
        if self.command == "GET" and file == "config.json":
            self.server.fetched.add(model)
        moved = moved or model in self.server.earlier
        return hashlib.sha1(f"{model}{moved or ''}".encode()).hexdigest() if revision == "main" else revision

    def do_HEAD(self):
        wanted = re.fullmatch(r"/([^/]+/[^/]+)/resolve/(main|[0-9a-f]{40})/([^?]+)", self.path)
        exists = wanted and (self.server.models / wanted[1]).is_dir()
        file = exists and self.server.models / wanted[1] / wanted[3]
        if exists and wanted[1] in self.server.earlier and wanted[2] == hashlib.sha1(wanted[1].encode()).hexdigest():
            file = self.server.earlier[wanted[1]] / wanted[3]
        if exists and wanted[1].endswith("/gated"):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", 0)
            return self.end_headers()
        content = file.read_bytes() if file and file.is_file() else None
        if content == b"forbidden":
            return self.send_error(403)
        self.send_response(404 if content is None else 200)
        if exists:
            self.send_header("X-Repo-Commit", self.commit(*wanted.groups()))
        if content is not None:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        elif wanted:
            self.send_header("X-Error-Code", "EntryNotFound" if exists else "RepoNotFound")
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """Save models under `mirror.models`, by their names on the hub, and run commands with `mirror.environment`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.models = tmp_path_factory.mktemp("mirror")
        server.fetched, server.earlier = set(), {}

        def push(model, tensors):
            """Move a model's branch to a second commit, which has these tensors."""
            from safetensors.torch import load_file, save_file

            folder = server.models / model
            server.earlier[model] = shutil.copytree(folder, tmp_path_factory.mktemp("commit") / "files")
            changed = load_file(server.earlier[model] / "model.safetensors") | tensors
            save_file(changed, folder / "model.safetensors", {"format": "pt"})

        server.push = push
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub-cache")),
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
