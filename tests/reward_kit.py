"""Episodes, and a local server that stands in for a reward service or a judge."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rlhf_core.rewards.interface import RewardInput


def episodes(*texts, **fields):
    question = {"role": "user", "content": "7 + 5?"}
    return [RewardInput("7 + 5?", text, [question, {"role": "assistant", "content": text}], fields) for text in texts]


@contextmanager
def serving(respond):
    """Yields a URL. `respond(request, body)` returns a status, a text and, if it likes, headers. None hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = respond(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if reply is None:
                return
            status, text, *headers = reply
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in dict(*headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def chat_completion(content, finish_reason="stop", **message):
    return 200, json.dumps({"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]})


def judged_answer(body):
    return (
        body["messages"][0]["content"].partition("\nBEGIN ANSWER ")[2].partition("\n")[2].partition("\nEND ANSWER")[0]
    )


def write_judge(root, url, **settings):
    judge = {"endpoint": f"{url}/v1", "model": "judge", "rubric": "Rate how helpful it is.", "scale": [1, 10]}
    (root / "judge.yaml").write_text(json.dumps(judge | settings))
    return "judge.yaml"
