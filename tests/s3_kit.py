"""A real S3 server on loopback: SeaweedFS, from `micromamba create -p ./.venv-s3 -c conda-forge seaweedfs`."""

import contextlib
import http.client
import json
import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

KEY, SECRET = "test-key", "test-secret"
PORTS = [f"{server}.port{grpc}" for server in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    bucket: str = "test-bucket"

    @property
    def environment(self):
        """What makes s3fs, boto and DVC use this server, and look nowhere else for credentials."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": f"{os.devnull}/none",  # DVC refuses one that exists and is no plain file
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def filesystem(self):
        import s3fs

        return s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": "us-east-1"},
            skip_instance_cache=True,
            use_listings_cache=False,
        )


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait_until_listening(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


class Outage(socketserver.ThreadingTCPServer):
    """A way to the server that a test can cut. While it is `down`, connections are dropped.

    `passed` counts the bytes that the server got and sent, with all of HTTP's own.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, server):
        self.target, self.down = ("127.0.0.1", int(server.endpoint.rpartition(":")[2])), False
        self.passed, self.lock = Counter(), threading.Lock()
        super().__init__(("127.0.0.1", 0), None)
        self.environment = S3Server(f"http://127.0.0.1:{self.server_address[1]}").environment
        self.environment["AWS_MAX_ATTEMPTS"] = "1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(self.target) as upstream:
            other = {client: upstream, upstream: client}
            while not self.down:
                for ready in select.select(list(other), [], [], 0.1)[0]:
                    if not (data := ready.recv(2**16)):
                        return
                    with self.lock:
                        self.passed["got" if ready is client else "sent"] += len(data)
                    other[ready].sendall(data)

    def __exit__(self, *_):
        self.down = True
        self.shutdown()
        self.server_close()


class _Passing(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.server.rule(self):
            status, code = refusal
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            content = b"<DeleteResult>%s</DeleteResult>" % content if status == 200 else content
            headers = [("Content-Length", len(content))]
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.target)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, content = reply.status, reply.read()
                headers = [pair for pair in reply.getheaders() if pair[0].lower() != "transfer-encoding"]
                headers += [] if reply.getheader("Content-Length") else [("Content-Length", len(content))]
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class Refusing(ThreadingHTTPServer):
    """A way to the server. Where `rule` gives a status and an error's code for a request, that is the answer."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.target, self.rule = server.endpoint.removeprefix("http://"), lambda request: None
        self.environment = S3Server(f"http://127.0.0.1:{self.server_port}").environment | {"AWS_MAX_ATTEMPTS": "1"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Seaweed:
    """The server's process. It can be killed, and started again on the same data and ports."""

    def __init__(self, folder):
        weed = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[1] / ".venv-s3" / "bin")
        if weed is None:
            pytest.skip("needs SeaweedFS: micromamba create -p ./.venv-s3 -c conda-forge seaweedfs")
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        options = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # elects itself within seconds
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
        }
        self.command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.folder, self.ports, self.server = folder, ports, S3Server(f"http://127.0.0.1:{ports['s3.port']}")

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)
        _wait_until_listening(self.ports["s3.port"], self.process, self.folder / "log")

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():
            for left_behind in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left_behind.unlink()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    seaweed = Seaweed(tmp_path_factory.mktemp("s3"))
    try:
        seaweed.start()
        seaweed.server.filesystem().mkdir(seaweed.server.bucket)
        yield seaweed
    finally:
        seaweed.kill()


@pytest.fixture(scope="session")
def s3_server(seaweed):
    """A running server with one empty bucket. Apply its `environment` to use it. The first upload takes 15 s."""
    return seaweed.server
