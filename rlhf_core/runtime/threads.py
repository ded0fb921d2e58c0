"""Runs slow calls on threads, so that their waits overlap."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def once(function: Callable[[T], U]) -> Callable[[T], U]:
    """Wrap a function so that it succeeds only once. Later calls, from any thread, return that first result."""
    lock = threading.Lock()
    results: list[U] = []

    def first_result(argument: T) -> U:
        with lock:
            if not results:
                results.append(function(argument))
        return results[0]

    return first_result


def _run_into(future: Future[T], call: Callable[[], T]) -> None:
    """Run a call, and put its result or its exception into the future."""
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


def start_all(calls: Sequence[Callable[[], T]], at_most: int | None = None) -> list[Future[T]]:
    """Start the calls in order, on `at_most` threads. One that is cancelled before its turn does not run.

    The threads are daemons, because an executor's would hold up the end of a stage that was interrupted.
    """
    futures: list[Future[T]] = [Future() for _ in calls]
    queue = deque(zip(calls, futures, strict=True))

    def work() -> None:
        while True:
            try:
                call, future = queue.popleft()
            except IndexError:
                return
            if future.set_running_or_notify_cancel():
                _run_into(future, call)

    thread_count = len(calls)
    if at_most:
        thread_count = min(thread_count, at_most)
    for _ in range(thread_count):
        threading.Thread(target=work, daemon=True).start()
    return futures


def in_background(call: Callable[[], T]) -> Future[T]:
    """Start one call on a daemon thread, and return its future."""
    return start_all([call])[0]


def run_in_threads(calls: Sequence[Callable[[], T]], at_most: int | None = None) -> list[T]:
    """Run the calls on threads, and return their results in order. The first error is raised as soon as it happens."""
    futures = start_all(calls, at_most)
    try:
        for future in as_completed(futures):
            future.result()
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]
