"""Turns signals into an orderly stop, so that a stage can save a checkpoint first.

Ctrl-C or a scheduler's signal requests a stop. The stop arrives in the main thread as `KeyboardInterrupt`, the one
exception that Ray's waits let through. Inside a `deferred` block, where the state cannot be saved, it waits for the
end of the block. A second Ctrl-C, or the end of the `grace` time, interrupts at once.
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
    """How far this process has come with a stop."""

    #: The first signal that this process got. Later ones must not cut its clean-up short.
    received: int | None = None
    received_at: float = 0.0
    #: Whether a stop has been requested.
    is_requested: bool = False
    #: Whether the save was given up, because its time ran out or the user pressed Ctrl-C again.
    is_overdue: bool = False
    #: The arguments of the enclosing `grace` block. Outside one, the time is 0.
    grace_seconds: float = 0.0
    announce: Callable[[], None] | None = None
    #: How many `deferred` blocks are open.
    depth: int = 0
    #: Whether a stop is waiting for those blocks to end.
    is_waiting: bool = False


state = _State()


def handle(numbers: tuple[int, ...], handler: Callable[[int, FrameType | None], None]) -> None:
    """Install a signal handler. A SIGHUP that is ignored, as under `nohup`, stays ignored."""
    for number in numbers:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue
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
    """Make Ctrl-C and the schedulers' signals request a stop from now on."""
    handle((signal.SIGINT, *NOTICES), _on_signal)


def _give_up(*_: object) -> None:
    """Interrupt the main thread now, even in the middle of a save."""
    state.is_overdue = True
    raise KeyboardInterrupt


def begin_ending() -> None:
    """Mark the stage as stopping without interrupting it. It ends by itself, and waits only for its save."""
    state.is_requested = True


def request(has_deadline: bool = True) -> None:
    """Request a stop: raise `KeyboardInterrupt` now, or at the end of the open `deferred` block.

    With `has_deadline`, the save is given up once the grace time has passed.
    """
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
    """Allow `seconds` for saving after a stop is requested inside the block. `announce` is called at the request."""
    state.announce = announce  # first, because a signal handler uses it as soon as there is a grace time
    state.grace_seconds = seconds
    try:
        yield
    finally:
        if state.is_requested:
            signal.setitimer(signal.ITIMER_REAL, 0)
        state.grace_seconds = 0.0
        state.is_requested = False
        state.is_overdue = False
        state.is_waiting = False


@contextmanager
def ignoring_signals(on_ctrl_c: Callable[[], None]) -> Iterator[None]:
    """Ignore stop signals inside the block, whoever installed their handlers. Ctrl-C only calls `on_ctrl_c`."""

    def on_signal(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            on_ctrl_c()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may install handlers
        for number in (signal.SIGINT, *NOTICES):
            previous_handlers[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Block the schedulers' signals in the processes that start inside the block.

    A scheduler signals every process of a job, and a save needs them alive.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
