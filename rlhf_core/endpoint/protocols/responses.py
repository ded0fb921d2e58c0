"""OpenAI's responses. `response_items.py` has the items, and `response_store.py` the earlier responses."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from ...datasets.rows import excerpt
from ..chat import ApiError, ChatRequest, Delta, Reply, Started
from . import request_parts, response_items
from .errors import openai_error
from .exchange import Exchange, named_event
from .fields import Fields
from .response_items import Item
from .response_store import StoredResponse

ID_PREFIX = "resp_"
#: The fields that would change the answer and that no sampler honours, each with the values at which it does nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **request_parts.UNSUPPORTED_SAMPLING,
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "moderation": (),
}
#: How the names of the events begin that carry each kind of text.
TEXT_EVENTS = {"reasoning": "response.reasoning_text", "content": "response.output_text"}


def _read_tools(body: Fields) -> dict[str, Any]:
    tools = []
    for tool in body.children("tools"):
        tool.one_of("type", ["function"], default="function")
        tools.append(request_parts.tool_schema(tool))

    if not isinstance(body.get("tool_choice"), dict):
        choice = body.one_of("tool_choice", ["auto", "none", "required"], default="auto")
        return request_parts.tool_settings(tools, choice, None)
    named = body.child("tool_choice")
    named.one_of("type", ["function"], default="function")
    return request_parts.tool_settings(tools, "required", named.required_text("name"))


def _usage(started: Started, reply: Reply) -> dict[str, Any]:
    return {
        "input_tokens": started.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": started.prompt_tokens + reply.completion_tokens,
    }


def _not_stored(path: str, public_id: str) -> ApiError:
    return ApiError(
        "not_found",
        f"`{path}` names {excerpt(public_id)}, which is not stored. Only recent responses are kept, until the endpoint "
        "stops. Send the whole conversation in `input`.",
    )


class ModelResponse(Exchange):
    """A request to `/v1/responses`, and its reply."""

    def read(self, body: Fields) -> ChatRequest:
        body.refuse_unsupported(UNSUPPORTED)
        body.child("text").refuse_unsupported({"format": ({}, {"type": "text"})})
        self._body = body
        self._stores = body.flag("store", default=True)
        self._metadata = body.child("metadata").values
        self._user = request_parts.openai_user(body)
        self._previous = self._previous_response(body)
        self._input = self._input_items(body)
        self._output: list[Item] = []
        self._sequence_numbers = count()
        self._is_open = False

        messages = response_items.read_items(self._earlier_items() + self._input)
        if body.text("instructions"):
            messages.insert(0, {"role": "system", "content": body.text("instructions")})
        return ChatRequest(
            messages=request_parts.require_messages(messages, "input"),
            parallel_tool_calls=body.flag("parallel_tool_calls", default=True),
            max_tokens=body.integer("max_output_tokens", 1),
            stop=request_parts.stop_strings(body, "stop"),
            user=self._user,
            stream=body.flag("stream"),
            **_read_tools(body),
            **request_parts.sampling_settings(body),
        )

    def _continue_from(self, response_id: str) -> StoredResponse | None:
        """Find a stored response. A request that names no user takes on its user, so that a retraction covers both."""
        response = self.caller.store.get(self.caller.key, response_id)
        if response and not self._user:
            self._user = response.user
        return response

    def _previous_response(self, body: Fields) -> StoredResponse | None:
        public_id = body.text("previous_response_id")
        if not public_id:
            return None
        previous = self._continue_from(public_id.removeprefix(ID_PREFIX))
        if previous is None:
            raise _not_stored("previous_response_id", public_id)
        return previous

    def _earlier_items(self) -> list[Fields]:
        if self._previous is None:
            return []
        responses = reversed(list(self._previous.chain()))
        return [Fields(item, "previous_response_id") for response in responses for item in response.items()]

    def _input_items(self, body: Fields) -> list[Fields]:
        if isinstance(body.get("input"), str):
            return [Fields({"role": "user", "content": body.text("input")}, "input")]
        return [self._resolve(item) for item in body.children("input")]

    def _resolve(self, item: Fields) -> Fields:
        """Return the stored item that a reference names. Any other item is returned as it is."""
        if item.text("type") != "item_reference":
            return item
        public_id = item.required_text("id")
        response = self._continue_from(response_items.reply_of_item(public_id))
        if response is not None:
            for stored in response.items():
                if stored.get("id") == public_id:
                    return Fields(stored, item.path)
        raise _not_stored(item.path, public_id)

    def whole(self, started: Started, replies: list[Reply]) -> dict[str, Any]:
        [reply] = replies
        self._begin(started)
        if reply.reasoning:
            self._output.append(self._text_item("reasoning", reply.reasoning))
        if reply.content or not reply.tool_calls:
            self._output.append(self._text_item("content", reply.content))
        for call in reply.tool_calls:
            self._output.append(response_items.call_item(call, started.id, len(self._output)))
        return self._finish(reply)

    def _begin(self, started: Started) -> None:
        """Set up the response as it is before any output. It repeats the request's settings, as clients expect."""
        self._started = started
        self._response = {
            "id": ID_PREFIX + started.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": started.model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": self._body.get("instructions"),
            "previous_response_id": self._body.get("previous_response_id"),
            "tools": self._body.array("tools"),
            "tool_choice": self._body.get("tool_choice") or "auto",
            "parallel_tool_calls": self.request.parallel_tool_calls,
            "max_output_tokens": self.request.max_tokens,
            "temperature": self._body.get("temperature"),
            "top_p": self._body.get("top_p"),
            "text": {"format": {"type": "text"}},
            "metadata": self._metadata,
            "store": self._stores,
        }

    def _text_item(self, kind: str, text: str) -> Item:
        return response_items.text_item(kind, text, self._started.id, len(self._output))

    def _finish(self, reply: Reply) -> dict[str, Any]:
        """Store the response, unless the request forbids it, and return it."""
        response = self._response | {"status": "completed", "output": self._output}
        response["usage"] = _usage(self._started, reply)
        if reply.finish == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._stores:
            items = [item.values for item in self._input] + self._output
            self.caller.store.add(self.caller.key, self._started.id, items, self._previous, self._user)
        return response

    def open_stream(self, started: Started) -> Iterator[str]:
        self._begin(started)
        self._is_open = True
        self._open_kind: str | None = None
        self._open_texts: list[str] = []
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def stream_delta(self, choice: int, delta: Delta) -> Iterator[str]:
        if delta.kind != self._open_kind:
            yield from self._open_text(delta.kind)
        self._open_texts.append(delta.text)
        yield self._event(f"{TEXT_EVENTS[delta.kind]}.delta", **self._part_place, delta=delta.text, logprobs=[])

    def finish_choice(self, choice: int, reply: Reply) -> Iterator[str]:
        if not reply.content and not reply.tool_calls:
            yield from self._open_text("content")
        yield from self._close_text()

        for call in reply.tool_calls:
            item = response_items.call_item(call, self._started.id, len(self._output))
            place = {"item_id": item["id"], "output_index": len(self._output)}
            yield self._item_added(item | {"arguments": ""})
            yield self._event("response.function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event(
                "response.function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
            yield self._item_done(item)

    def close_stream(self, replies: list[Reply]) -> Iterator[str]:
        [reply] = replies
        response = self._finish(reply)
        yield self._event(f"response.{response['status']}", response=response)

    def fail_stream(self, error: ApiError) -> Iterator[str]:
        _, body = openai_error(error)
        details = {"code": body["error"]["code"] or "invalid_prompt", "message": body["error"]["message"]}
        # The event's schema has the details at the top. The `openai` client raises only if it finds them in `error`.
        yield self._event("error", **details, param=None, error=body["error"])
        if self._is_open:
            response = self._response | {"status": "failed", "output": self._output, "error": details}
            yield self._event("response.failed", response=response)

    def _open_text(self, kind: str) -> Iterator[str]:
        yield from self._close_text()
        item = self._text_item(kind, "")
        self._open_kind = kind
        self._part_place = {"item_id": item["id"], "output_index": len(self._output), "content_index": 0}
        yield self._item_added(item | {"content": []})
        yield self._event("response.content_part.added", **self._part_place, part=item["content"][0])

    def _close_text(self) -> Iterator[str]:
        if self._open_kind is None:
            return
        text = "".join(self._open_texts)
        item = self._text_item(self._open_kind, text)
        yield self._event(f"{TEXT_EVENTS[self._open_kind]}.done", **self._part_place, text=text, logprobs=[])
        yield self._event("response.content_part.done", **self._part_place, part=item["content"][0])
        yield self._item_done(item)
        self._open_kind = None
        self._open_texts = []

    def _item_added(self, item: Item) -> str:
        begun = item | {"status": "in_progress"}
        return self._event("response.output_item.added", output_index=len(self._output), item=begun)

    def _item_done(self, item: Item) -> str:
        self._output.append(item)
        return self._event("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event({"type": kind, "sequence_number": next(self._sequence_numbers), **fields})
