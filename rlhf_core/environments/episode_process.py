"""The code that runs inside an environment's processes, and calls the user's class.

`load` runs once, in a parent process. Each episode is a fork of that process, in which the player calls `reset`, then
`respond` for each turn, and then `close`. This module imports little, so that the forks are cheap.
"""

import asyncio
import inspect
import json
import math
import os
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, RunError, first_line
from ..runtime.functions import NamedFunction, find_function
from . import node_setup
from .interface import Environment, Message, ToolSchema, defines, method_of
from .tool_servers import ServerFailed, ServerTool, ToolError, ToolServer
from .tools import BadArguments, Tool


@dataclass(frozen=True)
class EpisodeStart:
    """How an episode begins, as `reset` returns it."""

    messages: list[Message]
    tools: list[ToolSchema] | None
    #: Whether the environment has a `step` of its own. Without one it gives no rewards.
    has_step: bool


@dataclass
class EnvironmentReply:
    """The environment's response to one turn of the policy."""

    messages: list[Message] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    #: The number of the turn's tool calls that could not be read or run.
    bad_calls: int = 0
    #: The first exception that a tool raised.
    tool_error: str | None = None


class _EnvironmentHost:
    """Runs one episode of the user's environment, and checks everything that it returns."""

    def __init__(self, environment_class: NamedFunction) -> None:
        self.environment_class = environment_class
        self.name = f"The {environment_class}"
        self.event_loop = asyncio.Runner()
        #: It need not be a subclass, so its methods are looked up with `method_of`.
        self.environment: Environment = self._call(environment_class.load())
        self.function_tools: dict[str, Tool | ServerTool] = {}
        self.tool_servers: list[ToolServer] = []
        #: The names of the tools that were given as schemas. `step` answers their calls.
        self.schema_tool_names: list[str] = []

    def _run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call the user's code, and wait for its result if it is `async`."""
        result = function(*arguments, **keywords)
        if inspect.iscoroutine(result):
            return self.event_loop.run(result)
        return result

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call the user's code, and turn any exception into a `RunError` that names the file and line."""
        try:
            return self._run(function, *arguments, **keywords)
        except ServerFailed:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise RunError(self.environment_class.blame(error)) from None

    def _read_messages(self, returned: Any, method_name: str) -> list[Message]:
        """Convert the messages that a method returned to a list of dictionaries."""
        if returned is None:
            return []
        if not isinstance(returned, list | tuple):
            returned = [returned]

        messages = []
        for message in returned:
            if isinstance(message, str):
                message = {"role": "user", "content": message}
            if not _is_message(message):
                raise RunError(
                    f"{self.name} gave {message!r:.80} from `{method_name}`. "
                    "A message is a text, or a dictionary whose `role` and `content` are texts."
                )
            messages.append(message)
        return _as_plain_json(messages)

    def first_messages(self, row_messages: list[Message], fields: dict[str, Any], seed: int) -> list[Message]:
        """Call the environment's `reset`, and return the messages that the episode starts with."""
        if not defines(self.environment, "reset") or self.environment.reset is None:
            return row_messages

        prompt = ""
        for message in row_messages:
            if message["role"] == "user":
                prompt = message["content"]
        available = {"prompt": prompt, "messages": row_messages, "fields": fields, "seed": seed}
        arguments = self.environment_class.arguments(available, self.environment.reset)
        returned = self._call(self.environment.reset, **arguments)

        messages = self._read_messages(returned, "reset") or row_messages
        if messages[-1]["role"] == "assistant":
            raise RunError(f"{self.name} ends its first messages with the assistant, whose turn is next.")
        return messages

    def set_up_tools(self, row_tools: list[ToolSchema] | None) -> list[ToolSchema]:
        """Register the environment's tools, or else the row's. Return those that were given as schemas."""
        entries = getattr(self.environment, "tools", None) or row_tools or Environment.tools
        other_entries = []
        for entry in entries:
            if callable(entry):
                tool = self._call(Tool, entry)
                self.function_tools[tool.name] = tool
            elif isinstance(entry, ToolServer):
                self.tool_servers.append(entry)
            else:
                other_entries.append(entry)

        schemas: list[ToolSchema] = []
        for entry in other_entries:
            if not isinstance(entry, dict):
                raise RunError(f"{self.name} has {entry!r:.80} in `tools`, which is no function and no schema.")
            schemas.append({"type": "function", "function": entry.get("function", entry)})
        self.schema_tool_names = [schema["function"]["name"] for schema in schemas]
        for name in self.schema_tool_names:
            if name in self.function_tools:
                raise RunError(f"{self.name} has two tools named {name}. Rename the function.")

        for server in self.tool_servers:
            self._add_tools_of(server)
        return schemas

    def _add_tools_of(self, server: ToolServer) -> None:
        for tool in server.list_tools():
            if tool.name in self.function_tools or tool.name in self.schema_tool_names:
                raise RunError(
                    f"{self.name} has two tools named {tool.name}. "
                    f"Give the {server} a `prefix`, or leave its tool out with `only`."
                )
            self.function_tools[tool.name] = tool

    def respond(self, message: Message) -> EnvironmentReply:
        """Run the turn's calls of functions, and pass everything else to the environment's `step`."""
        reply = EnvironmentReply()
        calls = message.get("tool_calls", [])
        calls_for_step = []
        for call in calls:
            if call["function"]["name"] in self.schema_tool_names:
                calls_for_step.append(call)
            else:
                result = _as_plain_json(self._run_tool(call, reply))
                reply.messages.append(_tool_message(call) | {"content": result})

        if not calls:
            self._step(message, reply)
        elif calls_for_step:
            self._step(message | {"tool_calls": calls_for_step}, reply)
        return reply

    def _run_tool(self, call: dict[str, Any], reply: EnvironmentReply) -> str:
        """Run one tool call, and return its result. An error is counted in `reply`, and returned for the model."""
        name = call["function"]["name"]
        if name not in self.function_tools:
            reply.bad_calls += 1
            known_names = ", ".join([*self.function_tools, *self.schema_tool_names])
            return f"Error: there is no tool {name}. The tools are: {known_names}"

        tool = self.function_tools[name]
        try:
            arguments = tool.checked(call["function"]["arguments"])
            result = self._run(tool.function, **arguments)
            if isinstance(result, str):
                return result
            return json.dumps(result, ensure_ascii=False, default=str)
        except ServerFailed:
            raise
        except ToolError as error:
            problem = str(error)
            self._note_error(reply, f"the error {problem!r:.200} from the tool {name}")
        except BadArguments as error:
            problem = f"wrong arguments for {name}. {error}"
        except (Exception, SystemExit) as error:
            problem = first_line(error)
            if reply.tool_error is None:
                reply.tool_error = self.environment_class.blame(error)
        reply.bad_calls += 1
        return f"Error: {problem}"

    def _note_error(self, reply: EnvironmentReply, what: str) -> None:
        """Keep the turn's first error, for the warning in the log."""
        if reply.tool_error is None:
            reply.tool_error = f"{self.name} gave {what}."

    def _step(self, message: Message, reply: EnvironmentReply) -> None:
        """Call the environment's `step`, and add its result to `reply`."""
        unanswered_calls = list(message.get("tool_calls", ()))
        result = self._call(method_of(self.environment, "step"), message)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise RunError(f"{self.name} gave {result!r:.80} from `step`, and not (messages, reward, done).")

        messages, reward, done = result
        reply.done = self._read_done(done)
        observations = self._read_messages(messages, "step")
        reply.reward = self._read_reward(reward)
        speaks_for_the_policy = any(observation["role"] == "assistant" for observation in observations)
        if not reply.done and (not observations or speaks_for_the_policy):
            raise RunError(f"{self.name} is not done, so `step` must give messages, and none of the assistant.")

        for observation in observations:
            if observation.pop("is_error", False):
                reply.bad_calls += 1
                self._note_error(reply, f"{observation['content']!r:.200} from `step`")
            # Tool results answer the calls in their order, so `step` need not repeat each call's name and id.
            if observation["role"] == "tool" and unanswered_calls:
                observation = _tool_message(unanswered_calls.pop(0)) | observation
            reply.messages.append(observation)

    def _read_done(self, done: Any) -> bool:
        # 1.0 equals True, but a float in this place is most likely the reward.
        if isinstance(done, float) or done not in (True, False):
            raise RunError(
                f"{self.name} gave {done!r:.80} for `done`, and not True or False. "
                "`step` returns (messages, reward, done), in that order."
            )
        return bool(done)

    def _read_reward(self, reward: Any) -> float:
        if reward is None:
            return 0.0
        try:
            value = float(reward)
        except (TypeError, ValueError):
            value = math.nan
        if not math.isfinite(value):
            raise RunError(f"{self.name} gave the reward {reward!r:.80}, which is not a finite number.")
        return value

    def close(self) -> None:
        """Call the environment's `close`, and then end the sessions of its servers."""
        self._call(method_of(self.environment, "close"))
        for server in self.tool_servers:
            server.close()


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


def _tool_message(call: dict[str, Any]) -> Message:
    """Return the message that answers a tool call, still without its content."""
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}


def _as_plain_json(value: Any) -> Any:
    """Reduce a value to JSON that can be tokenised. The sampler could not unpickle the user's own classes."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return json.loads(text.encode(errors="replace"))


#: The user's class. `load` sets it in the parent process, and every fork inherits it.
_environment_class: NamedFunction
#: This fork's episode. `reset` sets it.
_host: _EnvironmentHost


def load(root: Path, source: str, files: Mapping[Path, bytes]) -> None:
    """Import the environment. If this node does not have exactly these files, import a temporary copy of them."""
    global _environment_class

    node_setup.outlive_notices()
    copy = node_setup.copy_if_missing(root, files)
    if copy:
        root = node_setup.inside(copy, root)
        if source.startswith("/"):
            source = f"{copy}{source}"

    os.chdir(root)
    _environment_class = find_function(root, "environment", source)
    if not inspect.isclass(_environment_class.load()):
        raise InputError(f"The {_environment_class} must be a class, with `reset` and `step`, or with `tools`.")


def reset(
    messages: list[Message],
    tools: list[ToolSchema] | None,
    fields: dict[str, Any],
    seed: int,
    template_writes_whole_schemas: bool,
) -> EpisodeStart:
    """Start this process's episode, from the messages, tools and fields of a prompt's row."""
    global _host

    _seed_libraries(seed)
    os.register_at_fork(after_in_child=node_setup.restore_default_signals)
    _host = _EnvironmentHost(_environment_class)
    messages = _host.first_messages(messages, fields, seed)
    declared_schemas = _host.set_up_tools(tools)

    has_step = defines(_host.environment, "step")
    if not has_step and not _host.function_tools:
        raise RunError(f"{_host.name} has no `step`, and no functions in `tools`.")

    if template_writes_whole_schemas:
        function_schemas = [tool.schema for tool in _host.function_tools.values()]
    else:
        function_schemas = [tool.schema_in_words for tool in _host.function_tools.values()]
    schemas = _as_plain_json(function_schemas + declared_schemas)
    return EpisodeStart(messages, schemas or None, has_step)


def respond(message: Message) -> EnvironmentReply:
    """Answer one turn of the policy in this process's episode."""
    return _host.respond(message)


def close() -> None:
    """End this process's episode."""
    _host.close()


def _seed_libraries(seed: int) -> None:
    """Seed Python's generator, and NumPy's and torch's if they have been imported."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
