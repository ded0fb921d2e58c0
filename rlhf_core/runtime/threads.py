"""Waiting for several slow calls at once."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import TypeVar

T = TypeVar("T")


def side_by_side(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Run each call in a thread, and return their results. The first error is raised as soon as it happens.

    The threads are daemons, because an executor's would hold up the end of a stage that was interrupted.
    """

    def run(call: Callable[[], T], outcome: Future[T]) -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    outcomes: list[Future[T]] = [Future() for _ in calls]
    for call, outcome in zip(calls, outcomes, strict=True):
        threading.Thread(target=run, args=(call, outcome), daemon=True).start()
    for outcome in as_completed(outcomes):
        outcome.result()
    return [outcome.result() for outcome in outcomes]
