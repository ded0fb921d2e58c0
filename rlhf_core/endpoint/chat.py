"""A request and its reply, in one form for all protocols, and the interface of whatever answers them."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ..datasets.rows import Message, Tools


@dataclass(frozen=True)
class ChatRequest:
    """A request for the model's next turn.

    Messages have the form that prepared rows have. Each has a `role` (system, user, assistant or tool) and a `content`
    that is a string. The assistant's may have `reasoning`, and `tool_calls` whose arguments are dicts. A tool's has a
    `tool_call_id`.
    """

    messages: list[Message]
    #: Each is `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`.
    tools: Tools = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    #: The tool that has to be called, if `tool_choice` is `required` and names one.
    required_tool: str | None = None
    #: If False, a reply keeps only its first call.
    parallel_tool_calls: bool = True
    #: Text that the turn begins with. The reply holds only what follows it.
    prefill: str = ""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    #: These four are None where the client gives none. Training ignores them.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    #: The application's name for the person who is asking.
    user: str | None = None
    #: Whether the client reads the reply while it is written.
    stream: bool = False
    #: Whether the client wants only the count of the prompt's tokens, and leaves after `Started`.
    only_counts: bool = False


@dataclass(frozen=True)
class Started:
    """The first event of a reply: the request was accepted."""

    #: Letters and digits. A protocol puts its own prefix before it, such as `chatcmpl-`.
    id: str
    model: str
    prompt_tokens: int


@dataclass(frozen=True)
class Delta:
    """A piece of a reply that is being written. All reasoning comes before the content."""

    kind: Literal["reasoning", "content"]
    text: str


def assistant_message(content: str = "", reasoning: str = "", tool_calls: list[Any] | None = None) -> Message:
    """Return a turn of the assistant as a message."""
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning"] = reasoning
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


#: Why a turn ended: at a stop token, with calls of tools, at its token limit, or at one of the request's stop strings.
Finish = Literal["stop", "tool_calls", "length", "stop_string"]


@dataclass(frozen=True)
class Reply:
    """The last event of a reply: the whole turn. Its texts begin with the deltas that came before it, if any did."""

    content: str
    finish: Finish
    completion_tokens: int
    reasoning: str = ""
    #: Each is `{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    stop_string: str | None = None

    @property
    def message(self) -> Message:
        """The turn as a message of a conversation."""
        return assistant_message(self.content, self.reasoning, self.tool_calls)


Event = Started | Delta | Reply

Cause = Literal[
    "invalid_request",
    "context_length",
    "authentication",
    "not_found",
    "too_large",
    "rate_limit",
    "overloaded",
    "server",
]


class ApiError(Exception):
    """A request is refused, or has failed. Each protocol turns the cause into its own status and body."""

    def __init__(self, cause: Cause, message: str, retry_after: float | None = None) -> None:
        super().__init__(cause, message, retry_after)
        self.cause = cause
        self.message = message
        #: The seconds after which the request is worth repeating.
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message


class Backend(Protocol):
    """What answers an endpoint's requests. Its methods are called in the server's event loop."""

    def admit(self, key: str) -> None:
        """Raise an `ApiError` if a request with this key may not come in. Its body has not been read yet."""

    def model_name(self) -> str:
        """Return the name that `/v1/models` lists."""

    def answer(self, key: str, request: ChatRequest) -> AsyncGenerator[Event, None]:
        """Yield `Started`, any number of `Delta`, and a `Reply`, or raise an `ApiError`.

        The server closes the generator early if the client leaves.
        """
