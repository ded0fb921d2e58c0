"""Agents for tests, and a sampler that writes what it is told to."""

import sys

import numpy as np
from environment_kit import make_game

from rlhf_core.config.files import load_settings
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer
from rlhf_core.rl.generation import as_groups, environments_of, requests_for
from rlhf_core.trajectories import SamplingOptions, Trajectory

#: Without `site`, Python starts in a few milliseconds.
QUICK_PYTHON = (sys.executable, "-S")
#: The start of an agent that imports next to nothing. `ask` returns the model's message, or raises.
CLIENT = """
import json, os, socket, sys, threading, time

task = json.load(sys.stdin)


def send(messages, **options):
    body = json.dumps({"model": "any", "messages": messages, **options}).encode()
    port = os.environ["ANTHROPIC_BASE_URL"].rpartition(":")[2]
    head = f"POST /v1/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n"
    head += f"Content-Type: application/json\\r\\nAuthorization: Bearer {os.environ['OPENAI_API_KEY']}\\r\\n\\r\\n"
    connection = socket.socket()
    connection.connect(("127.0.0.1", int(port)))
    connection.sendall(head.encode() + body)
    return connection


def ask(messages, **options):
    with send(messages, **options) as connection:
        text = connection.makefile("rb").read().decode()
    reply, _ = json.JSONDecoder().raw_decode(text[text.index("{") :])
    if "error" in reply:
        raise RuntimeError(reply["error"]["message"])
    return {"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""}


def user(text):
    return {"role": "user", "content": text}


def at_once(*conversations):
    replies = {}

    def run(index):
        time.sleep(os.urandom(1)[0] / 20_000)
        replies[index] = ask(conversations[index])

    threads = [threading.Thread(target=run, args=(index,)) for index in range(len(conversations))]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return [replies[index] for index in range(len(conversations))]
"""
#: A retry, two ways on from one turn at once, and a fresh context. It drops the model's thoughts, as clients do.
BRANCHES = (
    CLIENT
    + """
ask(task["messages"])
history = [*task["messages"], ask(task["messages"])]
if sys.argv[1:] == ["in-turn"]:
    others = [ask([*history, user("1:")]), ask([*history, user("2:")])]
else:
    others = at_once([*history, user("1:")], [*history, user("2:")])
last = ask([user("7:")])
said = "".join(message["content"] for message in [history[-1], *others, last])
print(json.dumps({"reward": said.count("a") / 12}))
"""
)


class ScriptedTurns:
    """A `TurnWriter` that writes a token in each step. `script` gives a turn's text for the text of its prompt."""

    positions = None

    def __init__(self, renderer, script):
        self.renderer, self.script = renderer, script
        self.open, self.requests, self.cached = {}, [], set()

    @property
    def is_busy(self):
        return bool(self.open)

    def add(self, turn):
        assert turn.episode not in self.open
        text = self.script(self.renderer.spell(turn.tokens))
        tokens = [*self.renderer.encoder.plain([text])[0], self.renderer.terminator][: turn.limit]
        self.open[turn.episode] = ([], tokens)
        self.requests.append(turn)
        self.cached.add(turn.episode)

    def step(self):
        for written, tokens in self.open.values():
            written.append(tokens[len(written)])
        ended = [episode for episode, (written, tokens) in self.open.items() if written == tokens]
        return {episode: self.stop(episode) for episode in ended}

    def written(self, episode):
        return self.open[episode][0]

    def stop(self, episode):
        tokens, _ = self.open.pop(episode)
        return Trajectory.of(tokens, [-token for token in tokens])

    def forget(self, episode):
        self.cached.discard(episode)


def make_agent_game(root, settings=None, **model):
    """The workspace of `make_game`, played by the agent `BRANCHES`."""
    ppo = {"environment": None, "agent": [*QUICK_PYTHON, "agent.py"], "max_new_tokens": 200, "max_turn_tokens": 12}
    ppo |= {"rollout_batch_size": 16, "samples_per_prompt": 4}
    make_game(root, {f"ppo.{key}": value for key, value in ppo.items()} | (settings or {}), **model)
    (root / "agent.py").write_text(BRANCHES)
    return root


def assert_exact_branches(rig, root):
    """Each token's log-prob under the trainer is the sampler's, on every branch. Returns the largest gap."""
    folder, records = root / "models/sft", PreparedSplit(root / "data/prepared/prompts", "train").take(range(2))
    policy, sampler, renderer = rig.load(folder), rig.sampler(folder), Renderer(load_tokenizer(folder))
    sampling, settings = SamplingOptions(200, 0.7, renderer.stop_ids), load_settings(root)
    agent = environments_of(root, settings, settings.params.rl_tasks)
    samples = sampler.start(requests_for(records, 0, 4, 0), sampling, agent).result()
    outputs = policy.infer(as_groups(records, samples), 0.7).result()
    pairs = [pair for group in zip(samples, outputs, strict=True) for pair in zip(*group, strict=True)]
    assert [played.transcript.problem for played, _ in pairs] == [None] * 8
    assert all(played.transcript.turns == 5 and len(played.branches) >= 3 for played, _ in pairs)
    gap = max(np.abs(output.tokens - played.log_probs).max() for played, output in pairs)
    assert gap < 1e-4
    return gap
