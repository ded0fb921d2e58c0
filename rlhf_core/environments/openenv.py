"""Plays the episodes of an OpenEnv server: turns become its actions, and its observations become messages."""

import json
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from ..rewards.thoughts import without_thoughts
from .argument_types import parse_argument
from .interface import Environment, Message, StepResult, ToolSchema
from .openenv_session import InvalidAction, OpenEnvSession, Outcome
from .tool_servers import ServerFailed, result_text, tool_schema

#: Every action and observation has this field. It is not meant for the policy, and may give the answer away.
_METADATA = "metadata"


class OpenEnv(Environment):
    """An environment that runs on an OpenEnv server. A subclass sets `url`, and overrides what does not fit.

        class Wordle(OpenEnv):
            url = "http://localhost:8000"

            def action(self, text):
                return {"message": f"[{text}]"}

    If the server's actions are calls of MCP tools, and `action` is not overridden, the policy is given those tools.
    """

    #: The server's address, without /ws.
    url: str = ""
    #: The headers of each request. `${NAME}` stands for an environment variable, whose value is kept out of samples.
    headers: Mapping[str, str] = MappingProxyType({})
    #: How long an episode waits for a server that is at its limit of sessions.
    wait_seconds: float = 240.0

    def reset_arguments(self, fields: dict[str, Any], seed: int) -> dict[str, Any]:
        """Return the arguments of the server's `reset`, from the row's other columns and the prompt's seed."""
        return {"seed": seed}

    def action(self, text: str) -> dict[str, Any]:
        """Turn a turn's text, without its reasoning, into an action. A `ValueError` goes to the model as an error.

        By default, the text is the value of the action's only required field, or else a JSON object of its fields.
        """
        field = _only_field(self._action_schema)
        if field:
            return {field: parse_argument(text, self._action_schema, field)}

        start = text.find("{")
        if start < 0:
            raise ValueError("the reply must be a JSON object")
        action, _ = json.JSONDecoder().raw_decode(text, start)
        return action

    def text(self, observation: dict[str, Any]) -> str:
        """Turn an observation into the text that the policy reads.

        By default, that is its fields as JSON, without `metadata`. A tool's result or a lone text stands by itself.
        """
        fields = {key: value for key, value in observation.items() if key != _METADATA and value is not None}
        if "tool_name" in fields and ("result" in fields or "error" in fields):
            return _tool_text(observation)

        values = list(fields.values())
        if not values:
            return ""
        if len(values) == 1 and isinstance(values[0], str):
            return values[0]
        return json.dumps(fields, ensure_ascii=False)

    def reset(self, prompt: str, messages: list[Message], fields: dict[str, Any], seed: int) -> list[Message]:
        """Start an episode on the server, and add its first observation to the row's messages."""
        self._session = OpenEnvSession(self.url, self.headers)
        has_own_action = type(self).action is not OpenEnv.action
        self._action_schema = {} if has_own_action else self._session.action_schema()
        self._takes_tool_calls = not has_own_action and _is_for_tools(self._action_schema)

        outcome = self._session.reset(self.reset_arguments(fields, seed), self.wait_seconds)
        if outcome.done:
            raise ServerFailed(f"The {self._session.name} ended the episode in `reset`, before its first turn.")

        additions = [self.text(outcome.observation)]
        if self._takes_tool_calls:
            self.tools = [*self.tools, *self._list_tools()]
        elif not has_own_action and not _only_field(self._action_schema):
            additions.append(_ask_for_json(self._action_schema))
        return _with_user_text(messages, [addition for addition in additions if addition])

    def step(self, message: Message) -> StepResult:
        """Send a turn to the server. If that takes only tool calls, a turn with none ends the episode."""
        if message.get("tool_calls"):
            return self._call_tools(message["tool_calls"])
        if self._takes_tool_calls:
            return StepResult([], 0.0, True)

        try:
            outcome = self._session.step(self.action(without_thoughts(message["content"]).text))
        except ValueError as error:
            return StepResult([_error_message("user", f"invalid action. {error}")], 0.0, False)
        return StepResult([{"role": "user", "content": self.text(outcome.observation)}], outcome.reward, outcome.done)

    def close(self) -> None:
        """End the session on the server."""
        self._session.close()

    def _list_tools(self) -> list[ToolSchema]:
        tools = None
        with suppress(InvalidAction):
            tools = self._session.step({"type": "list_tools"}).observation.get("tools")
        if not tools:
            raise ServerFailed(f"The {self._session.name} lists no tools. Define `action` to say what a turn does.")
        return [tool_schema(tool["name"], tool.get("description"), tool["input_schema"]) for tool in tools]

    def _call_tools(self, calls: list[dict[str, Any]]) -> StepResult:
        """Take one step for each call, until the episode is done."""
        messages = []
        reward = 0.0
        for call in calls:
            function = call["function"]
            action = {"type": "call_tool", "tool_name": function["name"], "arguments": function["arguments"]}
            outcome = self._session.step(action)
            messages.append(self._tool_message(outcome))
            reward += outcome.reward or 0.0
            if outcome.done:
                return StepResult(messages, reward, True)
        return StepResult(messages, reward, False)

    def _tool_message(self, outcome: Outcome) -> Message:
        text = self.text(outcome.observation)
        match outcome.observation:
            case {"error": {"error_type": "transport_error"}}:
                raise ServerFailed(f"The {self._session.name} could not reach its own tool ({text}).")
            case {"error": dict()} | {"result": {"is_error": True} | {"isError": True}}:
                return _error_message("tool", text)
        return {"role": "tool", "content": text}


def _action_fields(schema: dict[str, Any]) -> dict[str, Any]:
    return {name: field for name, field in schema.get("properties", {}).items() if name != _METADATA}


def _is_for_tools(schema: dict[str, Any]) -> bool:
    """Return whether the actions are MCP's. A server takes those if its own are the same, or have no fields."""
    fields = _action_fields(schema)
    kinds = json.dumps(fields.get("type"))
    return not fields or '"call_tool"' in kinds or '"list_tools"' in kinds


def _only_field(schema: dict[str, Any]) -> str | None:
    """Return the one field that makes up an action, or None if the policy has to choose among several."""
    fields = _action_fields(schema)
    names = schema.get("required") or list(fields)
    if len(names) != 1:
        return None

    # A required choice beside optional fields is a command and its arguments, such as `move` and `x`.
    is_choice = not {"enum", "$ref"}.isdisjoint(fields.get(names[0], ()))
    if is_choice and len(fields) > 1:
        return None
    return names[0]


def _ask_for_json(schema: dict[str, Any]) -> str:
    shown: dict[str, Any] = {"type": "object", "properties": _action_fields(schema)}
    for key in ("required", "$defs"):
        if key in schema:
            shown[key] = schema[key]
    return f"Reply with one JSON object that fits this schema: {json.dumps(shown, ensure_ascii=False)}"


def _with_user_text(messages: list[Message], texts: list[str]) -> list[Message]:
    """Add texts to the last message if it is the user's, since some templates refuse two such messages in a row."""
    if not texts:
        return messages
    if messages and messages[-1]["role"] == "user":
        content = "\n\n".join([messages[-1]["content"], *texts]).lstrip("\n")
        return [*messages[:-1], messages[-1] | {"content": content}]
    return [*messages, {"role": "user", "content": "\n\n".join(texts)}]


def _error_message(role: str, problem: str) -> Message:
    return {"role": role, "content": f"Error: {problem}", "is_error": True}


def _tool_text(observation: dict[str, Any]) -> str:
    """Return the text of a tool's observation. Its result may be that of MCP, or any value."""
    match observation:
        case {"error": {"message": str(message)}}:
            return message
        case {"result": {"content": [*blocks]} as result} if all(isinstance(block, dict) for block in blocks):
            return result_text(blocks, result.get("structured_content"))
        case {"result": str(text)}:
            return text
    return json.dumps(observation.get("result"), ensure_ascii=False)
