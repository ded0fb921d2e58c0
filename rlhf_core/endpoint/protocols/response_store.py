"""Keeps responses in memory, so that a later request can name one in `previous_response_id`."""

import json
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_STORED_BYTES = 128 * 2**20
#: About what Python needs for an entry, beside its items.
_ENTRY_BYTES = 500


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StoredResponse:
    """The input and output items of one response. Those of earlier responses are in `previous`, and not copied."""

    id: str
    items_json: bytes
    previous: "StoredResponse | None"
    #: The end user whose conversation it is, if a request has named one.
    user: str | None = None

    @property
    def size(self) -> int:
        """The bytes of memory that it takes, without the earlier responses."""
        return len(self.items_json) + len(self.user or "") + _ENTRY_BYTES

    def items(self) -> list[dict[str, Any]]:
        """Return its own items."""
        return json.loads(self.items_json)

    def chain(self) -> Iterator["StoredResponse"]:
        """Yield this response, and then each earlier one of its conversation."""
        response: StoredResponse | None = self
        while response is not None:
            yield response
            response = response.previous


class ResponseStore:
    """The most recently continued responses that fit into `max_bytes`. Each is found only with the key that made it."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self._responses: OrderedDict[tuple[str, str], StoredResponse] = OrderedDict()

    def get(self, key: str, response_id: str) -> StoredResponse | None:
        """Return a response, or None if this key has none of that id."""
        return self._responses.get((key, response_id))

    def add(
        self,
        key: str,
        response_id: str,
        items: list[dict[str, Any]],
        previous: StoredResponse | None,
        user: str | None = None,
    ) -> None:
        """Store a response, and drop the oldest ones that no longer fit."""
        items_json = json.dumps(items, ensure_ascii=False).encode(errors="surrogatepass")
        # Earlier responses count as newer. So none is dropped while a later one still holds it in memory.
        for response in StoredResponse(response_id, items_json, previous, user).chain():
            replaced = self._responses.pop((key, response.id), None)
            if replaced is not None:
                self.size -= replaced.size
            self._responses[key, response.id] = response
            self.size += response.size

        while self.size > self.max_bytes:
            _, oldest = self._responses.popitem(last=False)
            self.size -= oldest.size
