"""Requests to stop. Ctrl-C and a scheduler's signals wait until the state can be saved. A second Ctrl-C does not.

Each of them arrives in the main thread as `KeyboardInterrupt`, the one exception that Ray's waits let through.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

#: How schedulers, spot machines and closed terminals give notice. Each would otherwise end a process at once.
NOTICES = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
#: Has a worker write its stacks. No scheduler sends it.
DUMP_STACKS = signal.SIGVTALRM
#: One Ctrl-C can arrive twice within this time: for the process, and for its group.
ECHO_SECONDS = 0.1


@dataclass
class _State:
    #: The first signal that this process got. Later ones must not cut its clean-up short.
    received: int | None = None
    received_at: float = 0.0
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
        state.received_at = time.monotonic()
        request(has_deadline=number != signal.SIGINT)  # no kill follows Ctrl-C
        return
    is_another_ctrl_c = number == signal.SIGINT and time.monotonic() - state.received_at > ECHO_SECONDS
    if is_another_ctrl_c and state.grace_seconds and not state.is_overdue:
        _give_up()


def listen() -> None:
    handle((signal.SIGINT, *NOTICES), _on_signal)


def _give_up(*_: object) -> None:
    state.is_overdue = True
    raise KeyboardInterrupt


def begin_ending() -> None:
    """Note that the stage ends by itself, and that all it still waits for is its save."""
    state.is_requested = True


def request(has_deadline: bool = True) -> None:
    """Ask for a stop: now, or at the end of the `deferred` block. A deadline is the grace time from now."""
    if state.is_requested:
        return
    state.is_requested = True
    if state.grace_seconds:
        if has_deadline:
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
def ignoring_signals(on_ctrl_c: Callable[[], None]) -> Iterator[None]:
    """Let no further signal cut the block short, whoever has installed a handler for it."""

    def on_signal(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            on_ctrl_c()

    numbers = (signal.SIGINT, *NOTICES) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, on_signal) for number in numbers}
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
