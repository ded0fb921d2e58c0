"""Offers the tools of an MCP server in an environment, through the official `mcp` package.

An environment's file imports this module, and so `mcp`, once in the parent process. Each episode is a fork of that
process, and opens its own session when it first needs one.
"""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..runtime.process_setup import NO_TELEMETRY
from .server_access import MAX_MESSAGE_BYTES, Secrets, shown_url
from .tool_servers import ServerFailed, ServerTool, ToolError, ToolServer, result_text, tool_schema

try:
    import httpcore2  # noqa: F401 (httpx2 would import it in each episode)
    import httpx2
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, MCPError, StdioServerParameters, types
    from mcp.client.streamable_http import streamable_http_client
except ImportError:
    raise ImportError("McpServer needs the package `mcp`, 2.4 or later. Install this package's `mcp` extra.") from None

#: Only connecting has a limit of its own. `episode_timeout_seconds` limits the calls.
CONNECT_SECONDS = 30.0
#: With these codes the two sides do not understand each other, whatever the model has asked for.
_BROKEN_PROTOCOL = (types.PARSE_ERROR, types.INVALID_REQUEST)
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")


class McpServer(ToolServer):
    """An MCP server, as an entry of an environment's `tools`.

        class Researcher:
            tools = [
                McpServer(command=["python", "notes.py"]),
                McpServer(url="https://example.com/mcp", headers={"Authorization": "Bearer ${SEARCH_TOKEN}"}),
            ]

    - `command` starts the server anew for each episode, and `env` adds to the few variables that it inherits.
    - `url` connects to a running server over streamable HTTP, and sends `headers`.
    - `only` names the tools that the policy may call. By default it may call all.
    - `prefix` goes before each tool's name, to tell it from another server's.

    In `env` and `headers`, `${NAME}` stands for an environment variable, whose value is kept out of samples.
    """

    def __init__(
        self,
        *,
        command: Sequence[str | Path] | None = None,
        env: Mapping[str, str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        only: Sequence[str] | None = None,
        prefix: str = "",
    ) -> None:
        if bool(command) == bool(url):
            raise InputError("An McpServer needs either `command` or `url`.")
        if (command and headers) or (url and env):
            raise InputError("An McpServer takes `env` only with `command`, and `headers` only with `url`.")
        if isinstance(command, str) or isinstance(only, str):
            raise InputError('An McpServer\'s `command` and `only` are lists, such as ["python", "server.py"].')

        self.command = [str(word) for word in command or ()]
        self.env = dict(env or {})
        self.url = url
        self.headers = dict(headers or {})
        self.only = only
        self.prefix = prefix
        if url:
            self._name = f"MCP server {shown_url('MCP server', url, ('http', 'https'))}"
        else:
            self._name = f"MCP server `{_shown_command(self.command)}`"
        #: By process, because a session's thread does not survive a fork.
        self._sessions: dict[int, _Session] = {}

    def __str__(self) -> str:
        return self._name

    def list_tools(self) -> list[ServerTool]:
        """Return the tools that the policy may call, in the server's order."""
        listed = self._session().list_tools()
        names = [tool.name for tool in listed]
        if not names:
            raise ServerFailed(f"The {self} has no tools.")
        for name in self.only or ():
            if name not in names:
                raise InputError(f"The {self} has no tool {name}, which `only` names. It has: {', '.join(names)}.")

        tools = []
        for tool in listed:
            if self.only is None or tool.name in self.only:
                schema = tool_schema(self.prefix + tool.name, tool.description, tool.input_schema)
                tools.append(ServerTool(self, tool.name, self._session().secrets.hide_within(schema)))
        return tools

    def call(self, name: str, /, **arguments: Any) -> str:
        """Call any of the server's tools in this episode's session, and return its text. Its error is a `ToolError`."""
        return self._session().call(name, arguments)

    def close(self) -> None:
        """End this episode's session, and with it the server's process."""
        session = self._sessions.pop(os.getpid(), None)
        if session:
            session.close()

    def _session(self) -> "_Session":
        if os.getpid() not in self._sessions:
            self._sessions[os.getpid()] = _Session(self)
        return self._sessions[os.getpid()]


class _Session:
    """One episode's connection. It has a thread of its own, so it answers the server while the policy writes too."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.secrets = Secrets(str(server))
        #: The HTTP status of the latest request. `mcp` reports a gateway's 503 as it does a tool's exception.
        self._status = 200

        self._resources = ExitStack()
        self._portal = self._resources.enter_context(start_blocking_portal())
        try:
            self._client = self._connect()
        except InputError:
            self.close()
            raise
        except Exception as error:
            self.close()
            raise self._failure("could not be reached" if server.url else "did not start", error) from None

    def list_tools(self) -> list[types.Tool]:
        """Return the tools of all pages."""
        tools = []
        cursors: list[str | None] = [None]
        while True:
            try:
                page = self._portal.call(partial(self._client.list_tools, cursor=cursors[-1]))
            except Exception as error:
                raise self._failure("did not list its tools", error) from None
            tools += page.tools
            if not page.next_cursor:
                return tools
            if page.next_cursor in cursors:
                raise ServerFailed(f"The {self.server} lists the same page of tools again and again.")
            cursors.append(page.next_cursor)

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Call a tool, and return its result as text."""
        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and self._is_about_the_call(error):
                raise ToolError(self.secrets.hide(error.message)) from None
            raise self._failure(f"failed in a call of {name}", error) from None

        content = [block.model_dump(mode="json", by_alias=True) for block in result.content]
        text = result_text(self.secrets.hide_within(content), self.secrets.hide_within(result.structured_content))
        if result.is_error:
            raise ToolError(text)
        return text

    def close(self) -> None:
        """End the session. Every call has had its answer, so a server that is gone by now does no harm."""
        with suppress(Exception):
            self._resources.close()

    def _connect(self) -> Client:
        """Connect with the `initialize` handshake, or without it if the server refuses that.

        `mcp` would try them in the other order. But only the handshake gives a session over HTTP, and older servers
        log pages of warnings when they are asked for the newer protocol.
        """
        try:
            return self._open_client("legacy")
        except Exception as error:
            if type(_innermost(error)) is not MCPError:
                raise
        return self._open_client("auto")

    def _open_client(self, mode: str) -> Client:
        # The model reads a result as text, so one that strays from its output schema is still of use.
        client = Client(self._transport(), mode=mode, cache=None, validate_tool_results=False)
        return self._resources.enter_context(self._portal.wrap_async_context_manager(client))

    def _transport(self) -> Any:
        server = self.server
        if server.url:
            return self._http_transport(server.url, self.secrets.filled_headers(server.headers))

        variables = {name: os.environ.get(name, value) for name, value in NO_TELEMETRY.items()}
        variables |= self.secrets.filled(server.env)
        return StdioServerParameters(command=server.command[0], args=server.command[1:], env=variables)

    @asynccontextmanager
    async def _http_transport(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        hooks = {"response": [self._note_status]}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks=hooks) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code

    def _is_about_the_call(self, error: MCPError) -> bool:
        """Return whether a working server has refused this call, as many do for wrong arguments or an exception."""
        if type(error) is not MCPError:  # its subclasses are a closed connection, a lost session and the like
            return False
        if self._status >= 300:
            return self._status == 400 and error.code == types.INVALID_PARAMS
        return error.code not in _BROKEN_PROTOCOL

    def _failure(self, what: str, error: BaseException) -> ServerFailed:
        cause = self.secrets.hide(first_line(_innermost(error)))
        if self._status >= 300:
            cause = f"HTTP {self._status}, {cause}"
        return ServerFailed(f"The {self.server} {what} ({cause}).")


def _innermost(error: BaseException) -> BaseException:
    """Return the exception that the task groups of `mcp` have wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _shown_command(command: Sequence[str]) -> str:
    """Name a command by its program and its script. Any other word may be a secret."""
    scripts = [word for word in command[1:] if word.endswith(_SCRIPT_SUFFIXES)]
    return " ".join([Path(command[0]).name, *scripts[:1]])
