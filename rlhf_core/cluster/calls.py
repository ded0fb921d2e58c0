"""A call to an actor that is under way."""

from collections.abc import Callable
from typing import Any

import ray

from ..runtime.threads import once


class ActorCall:
    """Its result is unpickled once, however often it is asked for, and by whichever threads."""

    def __init__(self, actor: Any, reference: Any) -> None:
        self.actor = actor
        self.reference = reference
        self._fetched: Callable[[Callable[[], Any]], Any] = once(lambda fetch: fetch())

    def result(self) -> Any:
        """Return the result, in the main thread and after Ray has said that it is ready."""
        return self._fetched(lambda: ray.get(self.reference))

    def result_in_thread(self) -> Any:
        """Wait for the result, in a thread that may outlive Ray."""
        return self._fetched(lambda: self.reference.future().result())
