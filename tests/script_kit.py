"""A script that takes the policy's place in episodes, and a way to serve the other side on loopback."""

import socket
import threading
from contextlib import closing, contextmanager

import uvicorn
from tokenizer_kit import TURN_END, tiny_tokenizer

from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.environments.episode import EnvironmentSpec
from rlhf_core.environments.player import Player
from rlhf_core.environments.server_files import files_with_servers
from rlhf_core.trajectories import SamplingRequest, Trajectory

RENDERER = Renderer(tiny_tokenizer(chat=True))
END = RENDERER.tokenizer.convert_tokens_to_ids(TURN_END)
GO = [{"role": "user", "content": "Go"}]


class Script:
    """Writes each episode's turns from a list, and repeats the last."""

    def __init__(self, scripts):
        self.scripts, self.turns, self.batches = [list(each) for each in scripts], {}, []

    @property
    def is_busy(self):
        return bool(self.turns)

    def add(self, turn):
        script = self.scripts[turn.episode]
        text = script.pop(0) if len(script) > 1 else script[0]
        self.turns[turn.episode] = [*RENDERER.encoder.plain([text])[0], END][: turn.limit]

    def step(self):
        ended, self.turns = self.turns, {}
        self.batches.append(list(ended))
        return {episode: Trajectory.of(ids, [0.0] * len(ids)) for episode, ids in ended.items()}

    def forget(self, episode):
        pass


def call(name, arguments):
    return f'<call>{{"name": "{name}", "arguments": {arguments}}}</call>'


def player_of(root, source, files=None):
    files = files or {path: path.read_bytes() for path in files_with_servers(root, source)}
    return closing(Player({"": EnvironmentSpec(source, root, files, 12, 8000, 120)}, RENDERER))


def transcripts(player, *scripts, **fields):
    """Plays one episode for each script, all at once. Their seed is 7."""
    request = SamplingRequest([1], list(range(7, 7 + len(scripts))), GO, None, fields)
    return [episode.transcript for episode in player.play([request], [0], Script(scripts), 8000, 16)[0]]


def replies(transcript):
    return [
        message["content"] for message in transcript.messages[transcript.opening :] if message["role"] != "assistant"
    ]


@contextmanager
def serving(app):
    """Serves an ASGI app from a thread, and gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def dead_url():
    """Gives the URL of a port that we hold, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"
