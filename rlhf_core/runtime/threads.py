"""Waiting for several slow calls at once."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def once(function: Callable[[T], U]) -> Callable[[T], U]:
    """Make a function whose later calls, from any thread, return what the first that succeeded did."""
    lock = threading.Lock()
    results: list[U] = []

    def first_result(argument: T) -> U:
        with lock:
            if not results:
                results.append(function(argument))
        return results[0]

    return first_result


def _settle(call: Callable[[], T], outcome: Future[T]) -> None:
    try:
        outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)


def start_all(calls: Sequence[Callable[[], T]], at_most: int | None = None) -> list[Future[T]]:
    """Start the calls in order, on `at_most` threads. One that is cancelled before its turn does not run.

    The threads are daemons, because an executor's would hold up the end of a stage that was interrupted.
    """
    outcomes: list[Future[T]] = [Future() for _ in calls]
    waiting = deque(zip(calls, outcomes, strict=True))

    def work() -> None:
        with suppress(IndexError):
            while True:
                call, outcome = waiting.popleft()
                if outcome.set_running_or_notify_cancel():
                    _settle(call, outcome)

    for _ in range(min(len(calls), at_most or len(calls))):
        threading.Thread(target=work, daemon=True).start()
    return outcomes


def in_background(call: Callable[[], T]) -> Future[T]:
    return start_all([call])[0]


def side_by_side(calls: Sequence[Callable[[], T]], at_most: int | None = None) -> list[T]:
    """Run the calls in threads, and return their results. The first error is raised as soon as it happens."""
    outcomes = start_all(calls, at_most)
    try:
        for outcome in as_completed(outcomes):
            outcome.result()
    finally:
        for outcome in outcomes:
            outcome.cancel()
    return [outcome.result() for outcome in outcomes]
