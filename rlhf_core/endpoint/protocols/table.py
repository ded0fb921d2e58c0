"""The table of protocols: the path of each, and how it reads and writes."""

from dataclasses import dataclass

from . import chat_completions, messages, responses
from .errors import ErrorFormat, anthropic_error, openai_error
from .exchange import Exchange


@dataclass(frozen=True)
class Protocol:
    """One API that the endpoint answers."""

    exchange: type[Exchange]
    error_format: ErrorFormat
    #: What the ids of its replies begin with.
    id_prefix: str


#: By the path that takes its POST requests.
PROTOCOLS = {
    "/v1/chat/completions": Protocol(chat_completions.ChatCompletion, openai_error, chat_completions.ID_PREFIX),
    "/v1/responses": Protocol(responses.ModelResponse, openai_error, responses.ID_PREFIX),
    "/v1/messages": Protocol(messages.AnthropicMessage, anthropic_error, messages.ID_PREFIX),
    "/v1/messages/count_tokens": Protocol(messages.TokenCount, anthropic_error, messages.ID_PREFIX),
}
