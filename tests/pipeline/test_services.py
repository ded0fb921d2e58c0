"""What the services beside a run can do to it, and can see of it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from workspace_kit import make_workspace

from rlhf_core.config.files import load_settings
from rlhf_core.runtime.events import Reporter
from rlhf_flows import server, tracking


class Wandb(BaseHTTPRequestHandler):
    """Answers what a run needs to start. While the server `is_down`, it answers with an error that W&B retries."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("file_stream"):
            self.server.streamed.append(body)
        project = {"name": "tests", "entity": {"name": "team"}}
        data = {"upsertBucket": {"bucket": {"id": "run", "name": "run", "project": project}}}
        data |= {"viewer": {"id": "user", "entity": "team", "username": "team"}}
        data |= {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": []}}
        content = json.dumps({"data": data}).encode()
        self.send_response(503 if self.server.is_down else 200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Wandb) as mock:
        mock.is_down, mock.streamed = False, []
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{mock.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path))
        yield mock
        mock.shutdown()


def tracked(root, report):
    settings = load_settings(root, {"tracking": {"wandb_project": "tests", "tensorboard": False}})
    return tracking.tracking(root, "sft", settings, report)


def test_wandb_is_told_that_a_stage_failed(wandb_server, tmp_path):
    root = make_workspace(tmp_path / "workspace")
    with pytest.raises(ZeroDivisionError), tracked(root, Reporter()):
        raise ZeroDivisionError
    assert any(b'"exitcode":1' in body for body in wandb_server.streamed)


def test_a_finished_stage_does_not_wait_for_ever_for_wandb(wandb_server, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "FINISH_SECONDS", 1.0)
    root, events = make_workspace(tmp_path / "workspace"), []
    (root / "metrics").mkdir()
    (root / "metrics/sft.json").write_text('{"loss": 1}')

    def stage():
        with tracked(root, Reporter(events.append)):
            wandb_server.is_down = True

    (thread := threading.Thread(target=stage, daemon=True)).start()
    thread.join(300)
    assert not thread.is_alive() and wandb_server.is_down and not events


def test_no_other_user_can_read_prefects_database(tmp_path):
    (folder := tmp_path / ".rlhf/prefect").mkdir(parents=True, mode=0o755)
    with server.workspace_server(tmp_path, "127.0.0.1", 0):
        assert (folder / "prefect.db").exists() and folder.stat().st_mode & 0o077 == 0
