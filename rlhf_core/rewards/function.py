"""A reward from the user's Python function. This is the stage's side: `function_process.py` makes the calls."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..errors import RunError
from ..runtime.isolation import CallTimedOut, IsolatedProcess, ProcessCrashed
from ..runtime.threads import run_in_threads
from . import function_process
from .conventions import field_names
from .interface import BadRewards, ExternalReward, RewardInput
from .message_probe import wants_messages
from .timeouts import describe_timeout, timeout_multiple

#: Importing the function may take this much longer than a call.
IMPORT_SECONDS = 30.0
#: The number of the short-lived process that runs `wants_messages`. Those that score are numbered from 0.
_PROBE_PROCESS = -1

T = TypeVar("T")


class RewardFunction(ExternalReward):
    """Calls the user's function in processes that last as long as the stage.

    A whole batch goes to one process, unless the function scores each answer by itself.
    """

    may_not_apply = True

    def __init__(
        self, root: Path, source: str, timeout: float, processes: int = 4, warn: Callable[[str], None] = print
    ) -> None:
        self.root = root.resolve()
        self.source = source
        self.timeout = timeout
        self.max_processes = processes
        self.warn = warn
        self.name = f"The {function_process.KIND} {source}"
        self._processes: dict[int, IsolatedProcess] = {}
        self._known_fields: tuple[str, ...] = ()

        #: Starting a process imports the function, and sets this.
        self.traits: function_process.FunctionTraits
        self._process(0)
        #: Whether the function is given lists of messages. It is None until that is known, and it then gets strings.
        self.takes_messages = self.traits.takes_messages

    def __call__(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        if not inputs:
            return []
        inputs = self._with_known_fields(inputs)
        self._probe_if_in_doubt(inputs)

        try:
            return self._score(inputs)
        except BadRewards:
            if self.takes_messages or self.traits.takes_messages is not None:
                raise
            # It may have failed because it needs messages: these rows may be the first whose answers it reads.
            self._probe(inputs)
            if not self.takes_messages:
                raise
        return self._score(inputs)

    def adapt_to(self, inputs: Sequence[RewardInput]) -> None:
        """Learn the data's fields, check the function's arguments, and find out whether it takes messages."""
        if not inputs:
            return
        inputs = self._with_known_fields(inputs)
        self._call_in(self._process(0), function_process.require_arguments, inputs[0])
        self._probe_if_in_doubt(inputs)

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        """Raise if the function fails on every batch. It may well fail on answers that the policy would never write."""
        if self.traits.untracked_modules:
            modules = ", ".join(self.traits.untracked_modules)
            self.warn(f"{self.name} loads {modules} without a plain `import`, so an edit there reruns no stage.")

        for batch in batches[:-1]:
            with suppress(BadRewards):
                self(batch)
                return
        self(batches[-1])

    def close(self) -> None:
        """End the function's processes. A later call starts new ones."""
        processes = self._processes
        self._processes = {}
        for process in list(processes.values()):
            process.close()

    def _process(self, number: int) -> IsolatedProcess:
        """Return one of the function's processes. Start it if it is not running."""
        process = self._processes.get(number)
        if process is None or process.has_ended:
            process = IsolatedProcess()
            self._processes[number] = process
            self.traits = self._call_in(process, function_process.describe, is_import=True)
        return process

    def _call_in(
        self,
        process: IsolatedProcess,
        function: Callable[..., T],
        *arguments: Any,
        answers: int = 0,
        is_import: bool = False,
    ) -> T:
        """Run `function(root, source, *arguments)` in a process, with the time limit for this many answers."""
        multiple = timeout_multiple(answers)
        seconds = multiple * self.timeout
        if is_import:
            seconds += IMPORT_SECONDS

        try:
            return process.call(seconds, function, self.root, self.source, *arguments)
        except CallTimedOut:
            problem = f"{describe_timeout(self.timeout, multiple)}, and was killed"
        except ProcessCrashed as crash:
            problem = str(crash)
        if is_import:
            problem += " while its file was being imported"
        raise RunError(f"{self.name} {problem}.")

    def _with_known_fields(self, inputs: Sequence[RewardInput]) -> list[RewardInput]:
        """Add the names of all fields seen so far to each input, so that a field is available in every batch."""
        self._known_fields = tuple(sorted({*self._known_fields, *field_names(inputs)}))
        return [replace(answer, known_fields=self._known_fields) for answer in inputs]

    def _probe_if_in_doubt(self, inputs: Sequence[RewardInput]) -> None:
        if self.takes_messages is None and self.traits.may_be_trl:
            self._probe(inputs)

    def _probe(self, inputs: Sequence[RewardInput]) -> None:
        """Find out whether the function takes messages. A separate process keeps that from changing its state."""
        process = self._process(_PROBE_PROCESS)
        try:
            self.takes_messages = self._call_in(process, wants_messages, inputs, answers=len(inputs))
        finally:
            self._processes.pop(_PROBE_PROCESS, None)
            process.close()

    def _split_batch(self, answers: int) -> tuple[int, int]:
        """Return the number of processes that share a batch, and the number of answers in each call."""
        if not self.traits.is_independent:
            return 1, answers
        processes = min(self.max_processes, answers)
        if self.traits.is_async:  # its calls overlap within a process
            return processes, math.ceil(answers / processes)
        # One answer at a time, so that a slow one holds up no others.
        return processes, 1

    def _score(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        """Score a batch. Each process has a thread here, which sends it chunks until none are left."""
        processes, chunk_size = self._split_batch(len(inputs))
        if not self.traits.may_read_ids:
            # The ids are as large as the texts, so they are not sent in vain.
            inputs = [replace(answer, completion_ids=()) for answer in inputs]
        chunk_starts = deque(range(0, len(inputs), chunk_size))
        rewards: list[float | None] = [None] * len(inputs)

        def score_chunks(process_number: int) -> None:
            while True:
                try:
                    start = chunk_starts.popleft()
                except IndexError:
                    return
                chunk = slice(start, start + chunk_size)
                process = self._process(process_number)
                takes_messages = bool(self.takes_messages)
                rewards[chunk] = self._call_in(
                    process, function_process.score, inputs[chunk], takes_messages, start, answers=chunk_size
                )

        try:
            run_in_threads([functools.partial(score_chunks, number) for number in range(processes)])
        except BaseException:
            chunk_starts.clear()
            if processes > 1:  # the other processes are still in their calls
                self.close()
            raise
        return rewards
