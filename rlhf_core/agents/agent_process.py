"""Runs the user's agent as a program. Each run has a fork of its own, which ends all that the agent leaves behind.

`load` runs once, in the forks' parent. This module imports little, so that the forks are cheap.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..environments import node_setup
from ..errors import InputError, RunError
from ..runtime.processes import descendants, end_processes, has_children

#: A line that is meant as the reward, whether or not it is good JSON.
REWARD_LINE = re.compile(r"""\s*\{.*["']reward["']\s*:""")
#: A frame of a Python traceback, unless it is in an installed package or in Python's own library.
_OWN_FRAME = re.compile(r'File "(?!.*/lib/python)(?:.*/)?([^/]+)", (line \d+)')
#: A longer line is read in pieces.
LINE_BYTES = 2**20
#: The time for reading the rest of the output, once every process that could write has ended.
OUTPUT_SECONDS = 30.0
#: Agent frameworks send traces or usage figures to their makers unless they are told not to.
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}

#: The agent's command on this node. `load` sets it.
_command: list[str]


@dataclass(frozen=True)
class AgentExit:
    """How an agent's program ended."""

    status: int
    #: The last line of its standard output, and of its standard error, that is not blank.
    last_line: str
    last_error_line: str
    #: The last place in its own code that a traceback names, such as `agent.py, line 7`.
    error_place: str = ""
    #: Whether any line of its standard output was meant as the reward.
    has_reward_line: bool = False
    #: Whether a scheduler's notice to stop came meanwhile. That reaches the agent too, and may have ended it.
    had_notice: bool = False


def load(root: Path, command: tuple[str, ...], files: Mapping[Path, bytes]) -> None:
    """Move into the workspace, or into a copy of the agent's files if this node lacks them, and find its program."""
    global _command

    node_setup.outlive_notices()
    _command = list(command)
    copy = node_setup.copy_if_missing(root, files)
    if copy:
        root = node_setup.inside(copy, root)
        for index, word in enumerate(command):
            if Path(word) in files:
                _command[index] = str(node_setup.inside(copy, Path(word)))
    os.chdir(root)

    # `python` then means the interpreter that trains, even where its environment was never activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if not shutil.which(_command[0]):
        raise InputError(
            f"The agent `{shlex.join(command)}` cannot start, because {command[0]} is not a program on PATH or an "
            "executable file. For a Python script, write [python, agent.py]."
        )


def run(url: str, key: str, task: dict[str, Any], seed: int) -> AgentExit:
    """Run the agent to its end, with `task` as JSON on its standard input."""
    with tempfile.TemporaryFile() as standard_input:
        standard_input.write(json.dumps(task).encode() + b"\n")
        standard_input.seek(0)
        try:
            agent = subprocess.Popen(
                _command,
                stdin=standard_input,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_variables(url, key, seed),
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"could not be started ({error.strerror})") from None

    assert agent.stdout and agent.stderr
    output = _Output(agent.stdout, sys.stdout.buffer)
    errors = _Output(agent.stderr, sys.stderr.buffer)
    status = agent.wait()
    if has_children():  # they would hold the pipes open
        end_processes(descendants(), grace=0)
    output.wait()
    errors.wait()
    return AgentExit(
        status,
        output.last_line,
        errors.last_line,
        error_place=errors.last_place,
        has_reward_line=output.has_reward_line,
        had_notice=node_setup.has_had_notice,
    )


def _variables(url: str, key: str, seed: int) -> dict[str, str]:
    """Build the agent's environment variables. The keys of the real services are replaced, so none is sent here."""
    variables = {**NO_TELEMETRY, "PYTHONHASHSEED": "0", **os.environ}
    variables.pop("ANTHROPIC_AUTH_TOKEN", None)
    variables.update(
        OPENAI_BASE_URL=f"{url}/v1",
        OPENAI_API_BASE=f"{url}/v1",
        OPENAI_API_KEY=key,
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_API_KEY=key,
        RLHF_SEED=str(seed),
    )
    not_proxied = variables.get("no_proxy") or variables.get("NO_PROXY")
    if not_proxied != "*":
        hosts = ",".join(filter(None, [not_proxied, "127.0.0.1"]))
        variables.update(no_proxy=hosts, NO_PROXY=hosts)
    return variables


class _Output:
    """Copies one of the agent's streams to the log, without the line of its reward, and notes how it ended."""

    def __init__(self, stream: IO[bytes], log: IO[bytes]) -> None:
        self.last_line = ""
        self.last_place = ""
        self.has_reward_line = False
        self._thread = threading.Thread(target=self._copy, args=(stream, log), daemon=True)
        self._thread.start()

    def _copy(self, stream: IO[bytes], log: IO[bytes]) -> None:
        while line := stream.readline(LINE_BYTES):
            text = line.decode(errors="replace").strip()
            if text:
                self.last_line = text
            if frame := _OWN_FRAME.match(text):
                self.last_place = ", ".join(frame.groups())
            if REWARD_LINE.match(text):
                self.has_reward_line = True
            else:
                log.write(line)

    def wait(self) -> None:
        """Wait for the stream to end."""
        self._thread.join(OUTPUT_SECONDS)
