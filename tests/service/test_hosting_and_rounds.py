"""The whole loop: an application's traffic and thumbs go in, and a gated model comes back to serve it."""

import itertools
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from host_kit import Host
from test_deployments import serve
from tokenizer_kit import TURN_END, tiny_tokenizer
from workspace_kit import ROUNDS, command, leftovers, make_workspace, metrics

from rlhf_core.rounds.history import read_outcomes
from rlhf_core.workspace.git import tags

SEEDS = 32
#: The round learns from thumbs alone. The reward only scores it at the gate.
SETTINGS = {**ROUNDS, "reward.from": "letters.py:share_of_a", "rollout.prompts": 16}
SETTINGS |= {"dpo.loss": "kto", "dpo.only_ratings": True, "dpo.batch_size": 16}


def ask(host, seed):
    reply = host.chat(f"{1000 + seed}:", seed=seed, max_tokens=8).raise_for_status().json()
    return reply, reply["choices"][0]["message"]["content"]


def ask_and_rate(host, seed):
    reply, text = ask(host, seed)
    host.post("feedback", id=reply["id"], label=text.count("a") > text.count("b")).raise_for_status()


@contextmanager
def traffic(host, clients=3):
    """Yields each client's list of (model, seed, text). A request that fails is raised at the end."""
    done, logs = threading.Event(), [[] for _ in range(clients)]

    def client(log):
        for seed in itertools.cycle(range(SEEDS)):
            reply, text = ask(host, seed)
            log.append((reply["model"], seed, text))
            if done.wait(0.2):
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, log) for log in logs]
        try:
            yield logs
        finally:
            done.set()
            for each in running:
                each.result()


def has_settled_on(model, logs):
    return all([name for name, _, _ in log[-SEEDS:]] == [model] * SEEDS for log in logs)


def test_a_scheduled_round_learns_from_thumbs_and_the_host_follows_its_promotion_and_a_rollback(tmp_path):
    tokenizer = tiny_tokenizer(chat=True)
    tokenizer.eos_token = TURN_END
    root = make_workspace(tmp_path / "workspace", SETTINGS, tokenizer=tokenizer)
    command(root, "rlhf", "run", "sft")
    host = Host(root, "--record")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: ask_and_rate(host, seed), range(192)))

    with traffic(host) as logs:
        serving, _ = serve(root, "--interval", "3")
        serving.until(lambda: tags(root))
        serving.process.terminate()
        assert serving.process.wait(400) == 0
        (outcome,) = read_outcomes(root)
        assert outcome.promoted, outcome.verdict
        host.until(lambda: has_settled_on("round-0001", logs))

        command(root, "rlhf", "clean")
        command(root, "rlhf", "rollback", "sft")
        host.until(lambda: has_settled_on("sft", logs))
    host.until(lambda: len(host.engines()) == 1)
    host.stop()
    assert not leftovers(root) and "warning" not in host.output

    assert outcome.metrics["reward"] > outcome.metrics["baseline"]["reward"]
    assert (metrics(root, "dpo")["pairs"], metrics(root, "dpo")["answers"]) == (0, 192)
    for log in logs:
        assert [model for model, _ in itertools.groupby(name for name, _, _ in log)] == ["sft", "round-0001", "sft"]
    # A seed always gives the same reply from the same model, so a wrong name would show as a second text.
    replies = set(itertools.chain(*logs))
    assert len(replies) == 2 * SEEDS
    letters = {
        model: [text.count("a") for name, _, text in replies if name == model] for model in ("sft", "round-0001")
    }
    assert statistics.mean(letters["round-0001"]) > statistics.mean(letters["sft"]) + 0.3
