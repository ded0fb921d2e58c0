"""Plays many episodes side by side, each in a process of its own, while a sampler writes their turns."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from ..datasets.render.renderer import Renderer
from ..errors import RlhfError, RunError
from ..runtime import signals
from ..runtime.forks import Fork
from ..runtime.heartbeat import beat
from ..runtime.isolation import Crashed, IsolatedProcess, Overdue
from ..trajectories import SamplingRequest, Trajectory, TurnRequest, TurnWriter
from . import episode_process
from .dialogue import Dialogue
from .episode import EnvironmentCall, EnvironmentSpec, Episode, EpisodeFailed, Steps

#: Importing the environment may take this much longer than an episode.
IMPORT_SECONDS = 60.0
POLL_SECONDS = 0.2


@dataclass
class _Live:
    steps: Steps
    fork: Fork
    seconds_left: float
    #: While it waits for its environment: when that has to have answered.
    deadline: float | None = None
    #: The last thing that its environment was asked.
    call: EnvironmentCall | None = None
    #: When its process was last known to be alive.
    seen_alive: float = 0.0

    def has_died(self, now: float) -> bool:
        """Whether its process is gone. Only a call that takes a while is worth the look."""
        if now - self.seen_alive < POLL_SECONDS:
            return False
        self.seen_alive = now
        return self.fork.has_died()


class _UnderWay:
    """The episodes that are under way. Each waits for its environment, or for a turn."""

    def __init__(self, spec: EnvironmentSpec, parent: IsolatedProcess) -> None:
        self.spec, self.parent = spec, parent
        self.live: dict[int, _Live] = {}
        #: The turns that the sampler has yet to be given, and the episodes that it has yet to hear have ended.
        self.turns: list[TurnRequest] = []
        self.ended: list[int] = []

    @property
    def calling(self) -> dict[int, _Live]:
        return {number: each for number, each in self.live.items() if each.deadline is not None}

    def begin(self, number: int, steps: Steps) -> None:
        self.live[number] = _Live(steps, Fork(self.parent), self.spec.seconds)
        self.resume(number, None)

    def resume(self, number: int, result: Any) -> None:
        live = self.live[number]
        try:
            wanted = live.steps.throw(result) if isinstance(result, EpisodeFailed) else live.steps.send(result)
        except StopIteration:
            self.live.pop(number).fork.end()
            self.ended.append(number)
            return
        live.deadline = time.monotonic() + live.seconds_left if isinstance(wanted, EnvironmentCall) else None
        if isinstance(wanted, EnvironmentCall):
            live.call = wanted
            live.seen_alive = time.monotonic()
            live.fork.start(wanted.function, *wanted.arguments)
        else:
            self.turns.append(wanted)

    def _result(self, live: _Live) -> Any:
        try:
            return live.fork.result()
        except Crashed as crash:
            return EpisodeFailed(f"The environment {self.spec.source} {crash}.")
        except RlhfError as error:
            return EpisodeFailed(str(error))

    def collect(self, seconds: float) -> None:
        """Resume the episodes whose environments have answered or are overdue, after at most this long a wait."""
        calling = self.calling
        ready = wait([each.fork.connection for each in calling.values()], seconds) if calling else []
        now = time.monotonic()
        for number, live in calling.items():
            assert live.call and live.deadline is not None
            if live.fork.connection in ready or live.has_died(now):
                # An answer is noticed only between two of the sampler's passes, which is not the environment's fault.
                live.seconds_left = max(live.deadline - now, min(1.0, self.spec.seconds))
                self.resume(number, self._result(live))
            elif now > live.deadline:
                limit = f"episode_timeout_seconds ({self.spec.seconds:g})"
                problem = f"took more than {limit}, and was killed in {live.call.place}"
                self.resume(number, EpisodeFailed(f"The environment {self.spec.source} {problem}.", "timeout"))


class Player:
    """Holds the process that has imported the environment. Every episode starts from that same state."""

    def __init__(self, spec: EnvironmentSpec, renderer: Renderer) -> None:
        self.spec, self.dialogue = spec, Dialogue(renderer)
        with signals.shielding_children():
            self._parent = IsolatedProcess()
        try:
            self._parent.call(spec.seconds + IMPORT_SECONDS, episode_process.load, spec.root, spec.source, spec.files)
        except (Crashed, Overdue) as error:
            raise RunError(f"The environment {spec.source} {str(error) or 'hung'} while it was imported.") from None

    def _episodes(self, requests: Sequence[SamplingRequest], max_new_tokens: int) -> list[list[Episode]]:
        numbers = iter(range(sum(len(request.seeds) for request in requests)))
        return [
            [Episode(next(numbers), request, seed, self.spec, self.dialogue, max_new_tokens) for seed in request.seeds]
            for request in requests
        ]

    def try_out(self, request: SamplingRequest) -> str | None:
        """Open one episode and close it again. Returns its problem, if it has one."""
        episode, playing = self._episodes([request], 0)[0][0], _UnderWay(self.spec, self._parent)
        playing.begin(0, episode.steps(only_opens=True))
        while playing.live:
            playing.collect(POLL_SECONDS)
        return episode.transcript.problem

    def _play(self, episodes: Iterator[Episode], writer: TurnWriter, at_once: int, lockstep: bool) -> None:
        playing = _UnderWay(self.spec, self._parent)
        may_have_more = True

        def may_go_on() -> bool:
            return not (lockstep and (writer.is_busy or playing.calling))

        while may_have_more or playing.live:
            beat("playing episodes")
            if may_have_more and may_go_on():
                room = at_once - len(playing.live)
                new = list(itertools.islice(episodes, room))
                may_have_more = len(new) == room
                for episode in new:
                    playing.begin(episode.number, episode.steps())
            playing.collect(0 if writer.is_busy or (playing.turns and not lockstep) else POLL_SECONDS)
            # In lockstep, as many as there is room for have begun before any turn does.
            if may_go_on() and not (lockstep and may_have_more and len(playing.live) < at_once):
                for turn in sorted(playing.turns, key=lambda turn: turn.episode):
                    writer.add(turn)
                playing.turns.clear()
            for number, written in writer.step().items() if writer.is_busy else ():
                playing.resume(number, written)
            while playing.ended:
                writer.forget(playing.ended.pop())

    @staticmethod
    def _stand_in(group: Sequence[Episode], writer: TurnWriter) -> None:
        """Give each episode that failed before its first turn one token, so that its group keeps its size."""
        prompt = next((each.prompt for each in group if each.prompt), group[0].request.prompt)
        for episode in [each for each in group if not each.tokens]:
            episode.prompt = prompt
            writer.add(TurnRequest(episode.number, prompt, 1, episode.seed))
            while writer.is_busy:
                written = writer.step()
            episode.add_turn(written[episode.number])
            writer.forget(episode.number)

    def play(
        self,
        requests: Sequence[SamplingRequest],
        taken: Iterable[int],
        writer: TurnWriter,
        max_new_tokens: int,
        at_once: int,
        lockstep: bool = False,
    ) -> dict[int, list[Trajectory]]:
        """Play an episode for each seed of some of the requests, and return them by the request's number.

        `taken` yields those numbers, and is asked for the next only when there is room for another episode. In
        `lockstep`, timing does not decide what is batched.
        """
        groups = self._episodes(requests, max_new_tokens)
        own: dict[int, list[Episode]] = {}

        def episodes() -> Iterator[Episode]:
            for number in taken:
                own[number] = groups[number]
                yield from groups[number]

        try:
            self._play(episodes(), writer, at_once, lockstep)
        except (Crashed, Overdue) as error:
            raise RunError(f"The process that starts the environments {str(error) or 'hung'}.") from None
        for group in own.values():
            self._stand_in(group, writer)
        return {number: [episode.trajectory() for episode in group] for number, group in own.items()}

    def close(self) -> None:
        self._parent.close()
