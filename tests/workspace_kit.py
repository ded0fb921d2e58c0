"""A workspace with a tiny model and a task that it learns in seconds: answers should have many a's and few b's."""

import json
import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from model_kit import save_model
from safetensors.torch import load_file

import rlhf_flows
from rlhf_core.runtime import fork_server
from rlhf_core.runtime.processes import descendants, end_processes
from rlhf_core.storage.journal import Journal

STARTED = []

SETTINGS = {
    "precision": "fp32",
    "data.max_length": 64,
    "sft": {"batch_size": 16, "epochs": 3, "learning_rate": 0.02},
    "reward": {"batch_size": 16, "epochs": 2, "learning_rate": 0.003},
    "ppo": {
        "steps": 8,
        "rollout_batch_size": 32,
        "minibatches": 2,
        "max_new_tokens": 8,
        "learning_rate": 0.003,
        "critic_learning_rate": 0.001,
    },
    "rollout": {"prompts": 48, "samples_per_prompt": 4, "max_new_tokens": 8},
    "dpo": {"batch_size": 8, "learning_rate": 0.003},
    "evaluate": {"prompts": 64, "judge": {"model": "letters.py:share_of_a"}},
    "roles.sampler.engine": "builtin",
}

#: Small steps, so that several rounds have something to gain. With only two letters, every answer repeats itself.
ROUNDS = {
    "dpo.learning_rate": 0.001,
    "rounds.gate.max_repetition_rise": None,
}

LETTERS = """
def share_of_a(completions):
    return [text.count("a") / max(1, len(text)) for text in completions]


def wanted_letter(completions, wanted):
    return [text.count(letter) for text, letter in zip(completions, wanted)]
"""


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_workspace(root, settings=None, init=rlhf_flows.init, **model):
    chance = random.Random(0)

    def answer(share):
        return " " + "".join("a" if chance.random() < share else "b" for _ in range(5))

    save_model(root.parent / f"{root.name}-model", **model)
    changes = {**SETTINGS, "model.name": str(root.parent / f"{root.name}-model"), **(settings or {})}
    init(root, blank=True, settings=changes)
    raw = root / "data/raw"
    write_rows(raw / "sft/rows.jsonl", [{"prompt": f"{i}:", "completion": answer(0.5)} for i in range(240)])
    pairs = [{"prompt": f"{i}:", "chosen": answer(0.9), "rejected": answer(0.15)} for i in range(240)]
    write_rows(raw / "preference/rows.jsonl", pairs)
    write_rows(raw / "prompts/rows.jsonl", [{"prompt": f"{i}:", "wanted": "b"} for i in range(700)])
    write_rows(raw / "pretrain/rows.jsonl", [{"text": "cdcdcdcd" + "cd" * i} for i in range(8)])
    (root / "letters.py").write_text(LETTERS)
    return root


def metrics(root, stage):
    return json.loads((root / "metrics" / f"{stage}.json").read_text())


def curve(root, stage, name):
    return [row.get(name) for row in json.loads((root / "plots" / f"{stage}.json").read_text())]


def weights(folder):
    return {name: x.clone() for file in sorted(folder.glob("*.safetensors")) for name, x in load_file(file).items()}


def events(root, stage):
    path = Journal(root, stage).events
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


#: In a command's environment, this has it start and end a fork server of its own, as a user's does.
OWN_FORK_SERVER = {fork_server.SERVER: None}


def _environment_of_command(root, changes):
    """A command forks from the tests' shared server, unless it has variables that Ray reads on import."""
    environment = {**os.environ, "RLHF_TEST_MARK": str(root), **changes}
    if any(name.startswith("RAY_") for name in changes):
        environment = {**environment, **OWN_FORK_SERVER, **changes}
    return {name: value for name, value in environment.items() if value is not None}


def start(root, *arguments, environment=None):
    """Every process that this starts carries a mark, by which `leftovers` finds it."""
    process = subprocess.Popen(
        arguments,
        cwd=root,
        env=_environment_of_command(root, environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    STARTED.append(process)
    return process


def end_started():
    """For a test that failed half way."""
    while STARTED:
        if (process := STARTED.pop()).poll() is None:
            end_processes([psutil.Process(process.pid), *descendants(process.pid)], grace=0)


def finish(process, expect=0):
    output = process.communicate(timeout=900)[0]
    print(output, file=sys.stderr)
    assert process.returncode == expect
    assert "Traceback" not in output
    return output


def command(root, *arguments, expect=0, environment=None):
    return finish(start(root, *arguments, environment=environment), expect)


def _is_shared_fork_server(process):
    """Forks have their server's command line and environment too, but their parent is that server."""
    with suppress(psutil.Error):
        is_shared = process.environ().get(fork_server.SERVER) == os.environ.get(fork_server.SERVER)
        return (
            is_shared and fork_server.__name__ in process.cmdline() and process.parent().cmdline() != process.cmdline()
        )
    return False


def leftovers(root, seconds=30):
    """The processes of this workspace's commands that are still there after a wait."""
    marked = [
        process
        for process in psutil.process_iter(["environ", "cwd"])
        if (process.info["environ"] or {}).get("RLHF_TEST_MARK") == str(root) or process.info["cwd"] == str(root)
    ]
    alive = psutil.wait_procs([process for process in marked if not _is_shared_fork_server(process)], seconds)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
