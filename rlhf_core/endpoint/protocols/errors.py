"""Writes an `ApiError` as OpenAI's API and Anthropic's do. Clients choose their exception and their retry by it."""

from collections.abc import Callable
from typing import Any

from ..chat import ApiError, Cause

#: Returns an error's HTTP status and its body.
ErrorFormat = Callable[[ApiError], tuple[int, dict[str, Any]]]

#: The status, type and code of each cause.
_OPENAI: dict[Cause, tuple[int, str, str | None]] = {
    "invalid_request": (400, "invalid_request_error", None),
    "context_length": (400, "invalid_request_error", "context_length_exceeded"),
    "authentication": (401, "invalid_request_error", "invalid_api_key"),
    "not_found": (404, "invalid_request_error", "not_found"),
    "too_large": (413, "invalid_request_error", "request_too_large"),
    "rate_limit": (429, "rate_limit_error", "rate_limit_exceeded"),
    "server": (500, "server_error", "server_error"),
    "overloaded": (503, "server_error", "server_is_overloaded"),
}
#: The status and type of each cause.
_ANTHROPIC: dict[Cause, tuple[int, str]] = {
    "invalid_request": (400, "invalid_request_error"),
    "context_length": (400, "invalid_request_error"),
    "authentication": (401, "authentication_error"),
    "not_found": (404, "not_found_error"),
    "too_large": (413, "request_too_large"),
    "rate_limit": (429, "rate_limit_error"),
    "server": (500, "api_error"),
    "overloaded": (529, "overloaded_error"),
}


def openai_error(error: ApiError) -> tuple[int, dict[str, Any]]:
    """Return the status and the body of an error in chat completions and responses."""
    status, kind, code = _OPENAI[error.cause]
    message = error.message
    if error.cause == "context_length":
        # Frameworks look for these words, and then shorten the conversation.
        message = f"This model's maximum context length is exceeded. {message}"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


def anthropic_error(error: ApiError) -> tuple[int, dict[str, Any]]:
    """Return the status and the body of an error in messages."""
    status, kind = _ANTHROPIC[error.cause]
    message = error.message
    if error.cause == "context_length":
        # This API has no code for it, so clients look for these words.
        message = f"prompt is too long: {message}"
    return status, {"type": "error", "error": {"type": kind, "message": message}}
