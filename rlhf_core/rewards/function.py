"""A reward from the user's Python function, which runs in processes of its own."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..errors import RunError
from ..runtime.isolation import Crashed, IsolatedProcess, Overdue
from ..runtime.threads import side_by_side
from . import function_process
from .conventions import field_names
from .interface import BadRewards, ExternalReward, RewardInput, overdue, timeouts_for
from .message_probe import wants_messages

#: Importing the function may take this much longer than a call.
IMPORT_SECONDS = 30.0

T = TypeVar("T")


class RewardFunction(ExternalReward):
    """A batch goes whole to one lasting process, unless the function scores each answer by itself."""

    may_not_apply = True

    def __init__(
        self, root: Path, source: str, timeout: float, processes: int = 4, warn: Callable[[str], None] = print
    ) -> None:
        self.root, self.source, self.timeout, self.most_processes = root.resolve(), source, timeout, processes
        self.warn, self.name = warn, f"The {function_process.KIND} {source}"
        self._processes: dict[int, IsolatedProcess] = {}
        self._process(0)
        #: None while that is not known, and the function then gets strings.
        self.takes_messages = self.traits.takes_messages
        self._known_fields: tuple[str, ...] = ()

    def _ask(
        self,
        process: IsolatedProcess,
        function: Callable[..., T],
        *arguments: Any,
        answers: int = 0,
        loading: bool = False,
    ) -> T:
        timeouts = timeouts_for(answers)
        seconds = timeouts * self.timeout + loading * IMPORT_SECONDS
        try:
            return process.call(seconds, function, self.root, self.source, *arguments)
        except Overdue:
            problem = f"{overdue(self.timeout, timeouts)}, and was killed"
        except Crashed as crash:
            problem = str(crash)
        raise RunError(f"{self.name} {problem}{' while its file was being imported' * loading}.")

    def _process(self, number: int) -> IsolatedProcess:
        """Return one of the function's processes, which is started on its first use."""
        process = self._processes.get(number)
        if process is None or process.has_ended:
            process = self._processes[number] = IsolatedProcess()
            self.traits = self._ask(process, function_process.describe, loading=True)
        return process

    def _probe(self, episodes: Sequence[RewardInput]) -> None:
        """Find out whether the function takes messages, in a process whose state then reaches no real call."""
        process = self._process(-1)
        try:
            self.takes_messages = self._ask(process, wants_messages, episodes, answers=len(episodes))
        finally:
            self._processes.pop(-1, process).close()

    def _with_known_fields(self, episodes: Sequence[RewardInput]) -> list[RewardInput]:
        """Tell each episode of all the fields seen so far, so that a call is offered them whatever its batch."""
        self._known_fields = tuple(sorted({*self._known_fields, *field_names(episodes)}))
        return [replace(episode, known_fields=self._known_fields) for episode in episodes]

    def _probe_if_in_doubt(self, episodes: Sequence[RewardInput]) -> None:
        if self.takes_messages is None and self.traits.may_be_trl:
            self._probe(episodes)

    def adapt_to(self, episodes: Sequence[RewardInput]) -> None:
        if episodes:
            episodes = self._with_known_fields(episodes)
            self._ask(self._process(0), function_process.require_arguments, episodes[0])
            self._probe_if_in_doubt(episodes)

    def _score(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        processes = min(self.most_processes, len(episodes)) if self.traits.is_independent else 1
        # Answers go out one at a time, so that a slow one holds up no others. Async calls overlap within a process.
        size = 1 if self.traits.is_independent and not self.traits.is_async else math.ceil(len(episodes) / processes)
        if not self.traits.may_read_ids:  # they are as large as the texts
            episodes = [replace(episode, completion_ids=()) for episode in episodes]
        waiting = deque(range(0, len(episodes), size))
        rewards: list[float | None] = [None] * len(episodes)

        def work(number: int) -> None:
            while (first := _take(waiting)) is not None:
                part = slice(first, first + size)
                arguments = (episodes[part], bool(self.takes_messages), first)
                rewards[part] = self._ask(self._process(number), function_process.score, *arguments, answers=size)

        try:
            side_by_side([functools.partial(work, number) for number in range(processes)])
        except BaseException:
            waiting.clear()
            if processes > 1:  # the others are still in their calls
                self.close()
            raise
        return rewards

    def __call__(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        if not episodes:
            return []
        episodes = self._with_known_fields(episodes)
        self._probe_if_in_doubt(episodes)
        try:
            return self._score(episodes)
        except BadRewards:
            if self.takes_messages or self.traits.takes_messages is not None:
                raise
            self._probe(episodes)  # these rows may be the first whose answers it reads
            if not self.takes_messages:
                raise
        return self._score(episodes)

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        """Pass if any batch gets rewards: a function may well fail on answers that the policy would never write."""
        if untracked := ", ".join(self.traits.untracked):
            self.warn(f"{self.name} loads {untracked} without a plain `import`, so an edit there reruns no stage.")
        for batch in batches[:-1]:
            with suppress(BadRewards):
                self(batch)
                return
        self(batches[-1])

    def close(self) -> None:
        processes, self._processes = self._processes, {}
        for process in list(processes.values()):
            process.close()


def _take(waiting: deque[int]) -> int | None:
    """Take the next item of a queue that other threads take from too."""
    with suppress(IndexError):
        return waiting.popleft()
    return None
