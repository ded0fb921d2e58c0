"""What runs in an environment's processes. `load` runs once, and each episode then has a fork of that process.

This module imports little, so that the forks are cheap.
"""

import asyncio
import atexit
import inspect
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, RunError, first_line
from ..runtime import signals
from ..runtime.functions import NamedFunction, find_function
from .tools import BadArguments, Tool

Message = dict[str, Any]
KIND = "environment"


@dataclass
class Reply:
    """What follows a turn of the policy."""

    messages: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    bad_calls: int = 0
    tool_error: str | None = None


class _Host:
    #: The class, and from `reset` on this process's one object of it.
    named: NamedFunction
    environment: Any
    tools: dict[str, Tool]
    #: The names of the tools that were given as schemas, and that `step` therefore answers.
    declared: list[str]
    loop: asyncio.Runner


def _ignore_notice(*_: object) -> None:
    """Do nothing. Unlike `SIG_IGN`, a handler is not passed on to the programs that a tool runs."""


def load(root: Path, source: str, files: Mapping[Path, bytes]) -> None:
    """Import the environment. Where this node does not have these very files, they are written to a folder first."""
    # A scheduler's notice goes to every process of a job, and the episodes in flight are still to be saved.
    signals.handle(signals.NOTICES, _ignore_notice)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.NOTICES)
    if not (root.is_dir() and all(path.is_file() and path.read_bytes() == code for path, code in files.items())):
        copy = Path(tempfile.mkdtemp(prefix="rlhf-environment-"))
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        for path, code in files.items():
            (target := copy / path.relative_to(path.anchor)).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(code)
        (root := copy / root.relative_to(root.anchor)).mkdir(parents=True, exist_ok=True)
        source = f"{copy}{source}" if source.startswith("/") else source
    os.chdir(root)
    _Host.named = find_function(root, KIND, source)
    if not inspect.isclass(_Host.named.load()):
        raise InputError(f"The {_Host.named} must be a class, with `reset` and `step`, or with `tools`.")


def _heed_notices() -> None:
    """Let a process that an episode forks be ended by a signal, as `multiprocessing` expects."""
    for number in signals.NOTICES:
        if signal.getsignal(number) is _ignore_notice:
            signal.signal(number, signal.SIG_DFL)


def _awaited(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    result = function(*arguments, **named)
    return _Host.loop.run(result) if inspect.iscoroutine(result) else result


def _call(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    try:
        return _awaited(function, *arguments, **named)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise RunError(_Host.named.blame(error)) from None


def _plain(value: Any) -> Any:
    """Reduce a value to JSON that can be tokenised. The sampler could not unpickle the user's own classes."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def _messages(value: Any, method: str) -> list[Message]:
    listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
    messages = [{"role": "user", "content": each} if isinstance(each, str) else each for each in listed]
    for each in messages:
        if not (isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))):
            wanted = "A message is a text, or a dictionary whose `role` and `content` are texts"
            raise RunError(f"The {_Host.named} gave {each!r:.80} from `{method}`. {wanted}.")
    return _plain(messages)


def _seed_libraries(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _first_messages(messages: list[Message], fields: dict[str, Any], seed: int) -> list[Message]:
    if not (method := getattr(_Host.environment, "reset", None)):
        return messages
    prompt = next((each["content"] for each in reversed(messages) if each["role"] == "user"), "")
    offered = {"prompt": prompt, "messages": messages, "fields": fields, "seed": seed}
    given = _messages(_call(method, **_Host.named.arguments(offered, method)), "reset") or messages
    if given[-1]["role"] == "assistant":
        raise RunError(f"The {_Host.named} ends its first messages with the assistant, whose turn is next.")
    return given


def reset(
    messages: list[Message],
    tools: list[dict[str, Any]] | None,
    fields: dict[str, Any],
    seed: int,
    shows_whole_schemas: bool,
) -> tuple[list[Message], list[dict[str, Any]] | None, bool]:
    """Begin this process's episode. Returns its first messages, its tools' schemas, and whether it has `step`."""
    _seed_libraries(seed)
    os.register_at_fork(after_in_child=_heed_notices)
    _Host.loop = asyncio.Runner()
    _Host.environment = _call(_Host.named.load())
    messages = _first_messages(messages, fields, seed)
    own = list(getattr(_Host.environment, "tools", None) or tools or ())
    _Host.tools = {tool.name: tool for tool in (_call(Tool, each) for each in own if callable(each))}
    if wrong := [each for each in own if not (callable(each) or isinstance(each, dict))]:
        raise RunError(f"The {_Host.named} has {wrong[0]!r:.80} in `tools`, which is no function and no schema.")
    declared = [{"type": "function", "function": each.get("function", each)} for each in own if not callable(each)]
    _Host.declared = [each["function"]["name"] for each in declared]
    has_step = hasattr(_Host.environment, "step")
    if not (_Host.tools or has_step):
        raise RunError(f"The {_Host.named} has no `step`, and no functions in `tools`.")
    schemas = [tool.schema if shows_whole_schemas else tool.schema_in_words for tool in _Host.tools.values()]
    return messages, _plain(schemas + declared) or None, has_step


def _run_tool(call: dict[str, Any], reply: Reply) -> str:
    """Run a call. Whatever is wrong with it becomes its result, for the model to read."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    try:
        if name in _Host.tools:
            result = _awaited(_Host.tools[name].function, **_Host.tools[name].checked(arguments))
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        fault = f"there is no tool {name}. The tools are: {', '.join([*_Host.tools, *_Host.declared])}"
    except BadArguments as error:
        fault = f"wrong arguments for {name}. {error}"
    except (Exception, SystemExit) as error:
        fault, reply.tool_error = first_line(error), reply.tool_error or _Host.named.blame(error)
    reply.bad_calls += 1
    return f"Error: {fault}"


def _result_of(call: dict[str, Any]) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}


def _step(message: Message, reply: Reply) -> None:
    if not (method := getattr(_Host.environment, "step", None)):
        reply.done = True
        return
    calls, result = list(message.get("tool_calls", ())), _call(method, message)
    if not (isinstance(result, tuple | list) and len(result) == 3):
        raise RunError(f"The {_Host.named} gave {result!r:.80} from `step`, and not (messages, reward, done).")
    if isinstance(result[2], float) or result[2] not in (True, False):
        raise RunError(
            f"The {_Host.named} gave {result[2]!r:.80} for `done`, and not True or False. `step` returns (messages, "
            "reward, done), in that order."
        )
    messages, reply.done = _messages(result[0], "step"), bool(result[2])
    try:
        reply.reward = 0.0 if result[1] is None else float(result[1])
    except (TypeError, ValueError):
        reply.reward = math.nan
    if not math.isfinite(reply.reward):
        raise RunError(f"The {_Host.named} gave the reward {result[1]!r:.80}, which is not a finite number.")
    if not reply.done and (not messages or any(each["role"] == "assistant" for each in messages)):
        raise RunError(f"The {_Host.named} is not done, so `step` must give messages, and none of the assistant.")
    reply.messages += [_result_of(calls.pop(0)) | x if x["role"] == "tool" and calls else x for x in messages]


def respond(message: Message) -> Reply:
    """Answer a turn. Its calls of functions are run here, and all else goes to the environment's `step`."""
    reply, calls = Reply(), message.get("tool_calls", [])
    for_step = [call for call in calls if call["function"]["name"] in _Host.declared]
    for call in [call for call in calls if call not in for_step]:
        reply.messages.append(_result_of(call) | {"content": _plain(_run_tool(call, reply))})
    if for_step or not calls:
        _step(message | {"tool_calls": for_step} if calls else message, reply)
    return reply


def close() -> None:
    if method := getattr(_Host.environment, "close", None):
        _call(method)
