"""A hub on loopback that takes uploads: tokens, private repositories, commits, and LFS in one part or in several."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

#: Each token's role. The fine-grained one may read every repository, and write to none.
ROLES = {"hf_writer": "write", "hf_reader": "read", "hf_narrow": "fineGrained"}
ORGANISATIONS = ("me", "team")
PART_BYTES = 20_000
REPO = r"([\w.-]+/[\w.-]+)"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def is_lfs(name):
    return name.endswith((".safetensors", ".bin"))


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def oid(name, content):
    return sha256(content) if is_lfs(name) else blob_id(content)


def front_matter(card):
    return yaml.safe_load(card.split("---\n")[1]) if card.startswith("---\n") else {}


@dataclass
class Repo:
    private: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs"})
    commits: int = 0

    @property
    def sha(self):
        return blob_id(repr(sorted(self.files.items())).encode())


class Refusal(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    def role(self):
        role = ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if not role:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return role

    def repo(self, name, writes=False):
        repo = self.server.repos.get(name)
        if repo is None:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        if (repo.private or writes) and self.role() != "write" and writes:
            raise Refusal(403, "You have read access but not the required permissions")
        return repo

    def whoami(self):
        return {"name": "me", "auth": {"accessToken": {"role": self.role()}}}

    def auth_check(self, name):
        self.repo(name, writes=True)
        return {}

    def info(self, name):
        repo = self.repo(name)
        siblings = []
        for file, content in repo.files.items():
            lfs = {"size": len(content), "sha256": sha256(content), "pointerSize": 130} if is_lfs(file) else None
            siblings.append({"rfilename": file, "size": len(content), "blobId": blob_id(content), "lfs": lfs})
        card = front_matter(repo.files.get("README.md", b"").decode())
        return {"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings, "cardData": card}

    def tree(self, name, folder):
        files = {file: content for file, content in self.repo(name).files.items() if file.startswith(folder)}
        if not files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [{"type": "file", "path": file, "size": len(c), "oid": blob_id(c)} for file, c in files.items()]

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if self.role() != "write" or asked["organization"] not in ORGANISATIONS:
            raise Refusal(403, "You don't have the rights to create a model under this namespace")
        if name in self.server.repos:
            raise Refusal(409, "You already created this model repo")
        self.server.repos[name] = Repo(private=asked.get("visibility") == "private" or bool(asked.get("private")))
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        base = front_matter(json.loads(self.body)["content"]).get("base_model", "a/b")
        if not re.fullmatch(REPO, base):
            raise Refusal(400, "base_model is not valid")
        return {}

    def preupload(self, name):
        stored = self.repo(name, writes=True).files
        files = []
        for file in json.loads(self.body)["files"]:
            path = file["path"]
            known = oid(path, stored[path]) if path in stored else None
            mode = "lfs" if is_lfs(path) else "regular"
            files.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": known})
        return {"files": files}

    def batch(self, name):
        self.repo(name, writes=True)
        objects = json.loads(self.body)["objects"]
        for wanted in objects:
            if wanted["oid"] in self.server.objects:
                continue
            url = f"{self.server.url}/lfs/{wanted['oid']}"
            upload = {"href": f"{url}?X-Amz-Signature=signed"}
            if wanted["size"] > PART_BYTES:
                parts = range(1, -(-wanted["size"] // PART_BYTES) + 1)
                upload["header"] = {"chunk_size": str(PART_BYTES), **{str(n): f"{url}/{n}" for n in parts}}
            wanted["actions"] = {"upload": upload}
        return {"objects": objects}

    def put_part(self, object_id, number):
        self.server.parts[object_id, int(number)] = self.body
        self.extra["ETag"] = number
        return {}

    def join_parts(self, object_id):
        self.body = b"".join(self.server.parts[object_id, p["partNumber"]] for p in json.loads(self.body)["parts"])
        return self.put_object(object_id)

    def put_object(self, object_id):
        self.server.before_storing(object_id)
        if sha256(self.body) != object_id:
            raise Refusal(400, "The content has another hash")
        self.server.objects[object_id] = self.body
        self.server.received.append(object_id)
        return {}

    def commit(self, name):
        repo = self.repo(name, writes=True)
        header, *changes = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repo.sha) != repo.sha:
            raise Refusal(412, "A commit has happened since")
        for change in changes:
            value = change["value"]
            if change["key"] == "deletedFile":
                del repo.files[value["path"]]
            elif change["key"] == "lfsFile":
                repo.files[value["path"]] = self.server.objects[value["oid"]]
            else:
                repo.files[value["path"]] = base64.b64decode(value["content"])
        repo.commits += 1
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    def resolve(self, name, file):
        repo = self.repo(name)
        self.extra["X-Repo-Commit"] = repo.sha
        if file not in repo.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.extra["ETag"] = oid(file, repo.files[file])
        return repo.files[file]

    ROUTES = (
        ("GET /api/whoami-v2", whoami),
        (f"GET /api/models/{REPO}/auth-check/write", auth_check),
        (f"GET /api/models/{REPO}(?:/revision/\\w+)?", info),
        (f"GET /api/models/{REPO}/tree/\\w+/?(.*)", tree),
        ("POST /api/repos/create", create),
        ("POST /api/validate-yaml", validate),
        (f"POST /api/models/{REPO}/preupload/main", preupload),
        (f"POST /{REPO}.git/info/lfs/objects/batch", batch),
        (r"PUT /lfs/(\w+)/(\d+)", put_part),
        (r"POST /lfs/(\w+)", join_parts),
        (r"PUT /lfs/(\w+)", put_object),
        (f"POST /api/models/{REPO}/commit/main", commit),
        (f"(?:GET|HEAD) /{REPO}/resolve/\\w+/(.+)", resolve),
    )

    def route(self):
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        for pattern, handle in self.ROUTES:
            if match := re.fullmatch(pattern, request):
                return handle(self, *match.groups())
        raise Refusal(404, f"No route for {request}")

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.extra = {}
        try:
            status, answer = 200, self.route()
        except Refusal as refusal:
            status, message, *code = refusal.args
            answer = {"error": message}
            self.extra |= {"X-Error-Message": message, "X-Error-Code": "".join(code)}
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **self.extra}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repos, server.objects, server.parts, server.received = {}, {}, {}, []
        server.before_storing = lambda object_id: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
