"""Requests to stop. Ctrl-C interrupts at once. SIGTERM and SIGHUP wait until the state can be saved.

Each of them arrives in the main thread as `KeyboardInterrupt`, the one exception that Ray's waits let through.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

#: How schedulers, spot machines and closed terminals give notice.
NOTICES = (signal.SIGTERM, signal.SIGHUP)


@dataclass
class _State:
    #: The first signal that this process got. Later ones must not cut its clean-up short.
    received: int | None = None
    is_requested: bool = False
    is_overdue: bool = False
    grace_seconds: float = 0.0
    announce: Callable[[], None] | None = None
    #: The depth of `deferred` blocks, and whether the interruption waits for their end.
    depth: int = 0
    is_waiting: bool = False


state = _State()


def handle(numbers: tuple[int, ...], handler: Callable[[int, FrameType | None], None]) -> None:
    """Install a signal handler. A SIGHUP that is ignored, as under `nohup`, stays ignored."""
    for number in numbers:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _on_signal(number: int, _: FrameType | None) -> None:
    if state.received is None:
        state.received = number
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        request()


def listen() -> None:
    handle((signal.SIGINT, *NOTICES), _on_signal)


def _give_up(*_: object) -> None:
    state.is_overdue = True
    raise KeyboardInterrupt


def request() -> None:
    """Ask for a stop: now, or at the end of the `deferred` block. After the grace time, nothing is waited for."""
    if state.is_requested:
        return
    state.is_requested = True
    if state.grace_seconds:
        signal.signal(signal.SIGALRM, _give_up)
        signal.setitimer(signal.ITIMER_REAL, state.grace_seconds)
        threading.Thread(target=state.announce, daemon=True).start()  # this thread may be in the middle of a write
    state.is_waiting = state.depth > 0
    if not state.is_waiting:
        raise KeyboardInterrupt


@contextmanager
def deferred() -> Iterator[None]:
    """Hold a requested stop back until the block ends, since the state inside it cannot be saved."""
    state.depth += 1
    try:
        yield
    finally:
        state.depth -= 1
    if state.is_waiting and not state.depth:
        state.is_waiting = False
        raise KeyboardInterrupt


@contextmanager
def grace(seconds: float, announce: Callable[[], None]) -> Iterator[None]:
    """Give a stop that is requested inside the block this long, and call `announce` when one is."""
    state.grace_seconds, state.announce = seconds, announce
    try:
        yield
    finally:
        if state.is_requested:
            signal.setitimer(signal.ITIMER_REAL, 0)
        state.grace_seconds = 0.0
        state.is_requested = state.is_overdue = state.is_waiting = False


@contextmanager
def ignoring_signals() -> Iterator[None]:
    """Let no further signal cut the block short, whoever has installed a handler for it."""
    numbers = (signal.SIGINT, *NOTICES) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Start processes that no notice reaches. A scheduler sends it to all of a job's, and a save needs them alive."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
