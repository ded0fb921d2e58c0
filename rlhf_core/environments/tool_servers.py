"""Describes a server whose tools an environment offers, and turns the schemas and results of MCP into our own."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ..errors import RunError
from .interface import ToolSchema
from .tools import in_words, without_references


class ToolError(Exception):
    """A server ran or refused a call, and reports an error. The message is the server's own, for the model."""


class ServerFailed(RunError):
    """A server is dead, out of reach or broken. That is not the policy's doing, so the episode is unscored."""


class ToolServer(ABC):
    """An entry of an environment's `tools` that stands for several tools. Its `str` names it in messages."""

    @abstractmethod
    def list_tools(self) -> list["ServerTool"]:
        """Return the tools that the policy may call. Raises `ServerFailed`."""

    @abstractmethod
    def call(self, name: str, /, **arguments: Any) -> str:
        """Call a tool by the server's name for it, and return its result. Raises `ToolError` or `ServerFailed`."""

    @abstractmethod
    def close(self) -> None:
        """End this episode's session."""


@dataclass(frozen=True)
class ServerTool:
    """One tool of a server. It has the attributes of `Tool`, but the server checks the arguments."""

    server: ToolServer
    name_on_server: str
    schema: ToolSchema

    @property
    def name(self) -> str:
        """The name by which the policy calls it."""
        return self.schema["function"]["name"]

    @property
    def schema_in_words(self) -> ToolSchema:
        """The schema for a template that writes only types and descriptions."""
        return in_words(without_references(self.schema))

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as they are."""
        return arguments

    def function(self, /, **arguments: Any) -> str:
        """Call the tool."""
        return self.server.call(self.name_on_server, **arguments)


def tool_schema(name: str, description: str | None, input_schema: dict[str, Any]) -> ToolSchema:
    """Put a server's tool in the form that chat templates take. They read `properties` even if there are none."""
    parameters = dict(input_schema)
    parameters.setdefault("properties", {})
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def result_text(content: list[dict[str, Any]], structured_content: Any) -> str:
    """Return the text of an MCP tool's result. The structured form counts only if no block has text."""
    lines = [_block_text(block) for block in content]
    has_text = any(block.get("type") == "text" for block in content)
    if structured_content is not None and not has_text:
        lines.append(json.dumps(structured_content, ensure_ascii=False))
    return "\n".join(lines)


def _block_text(block: dict[str, Any]) -> str:
    """Return a content block's text, or a note on what the model cannot be shown."""
    kind = block.get("type")
    if kind == "resource_link":
        return f"[resource: {block.get('uri')}]"

    item = block.get("resource") or block
    if isinstance(item.get("text"), str):
        return item["text"]
    return f"[{item.get('mimeType') or kind} left out: only text can be shown]"
