"""Plays many episodes at once, each in a process of its own, while a sampler writes their turns."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from ..datasets.render.renderer import Renderer
from ..errors import RlhfError, RunError
from ..runtime import signals
from ..runtime.forks import Fork
from ..runtime.heartbeat import beat
from ..runtime.isolation import CallTimedOut, IsolatedProcess, ProcessCrashed
from ..trajectories import SamplingRequest, Trajectory, TurnRequest, TurnWriter
from . import episode_process
from .dialogue import Dialogue
from .episode import EnvironmentCall, EnvironmentSpec, Episode, EpisodeFailed, EpisodeSteps

#: Importing the environment may take this much longer than an episode.
IMPORT_SECONDS = 60.0
POLL_SECONDS = 0.2


class Player:
    """Plays the episodes of each task's environment.

    It keeps a process that has imported each environment. Every episode is a fork of it, so all start from one state.
    """

    def __init__(self, specs: Mapping[str, EnvironmentSpec], renderer: Renderer) -> None:
        #: The environments, by the names of their tasks.
        self.specs = specs
        self.dialogue = Dialogue(renderer)
        #: By the environment's source, since tasks may share one.
        self._parents: dict[str, IsolatedProcess] = {}
        try:
            for spec in specs.values():
                if spec.source not in self._parents:
                    self._import(spec)
        except BaseException:
            self.close()
            raise

    def _import(self, spec: EnvironmentSpec) -> None:
        with signals.shielding_children():
            parent = IsolatedProcess()
        self._parents[spec.source] = parent
        try:
            parent.call(spec.seconds + IMPORT_SECONDS, episode_process.load, spec.root, spec.source, spec.files)
        except (ProcessCrashed, CallTimedOut) as error:
            raise RunError(f"The environment {spec.source} {what_happened(error)} while it was imported.") from None

    def most_at_once(self, batch_size: int) -> int:
        """Return how many episodes may run at once, beside a sampler with this batch size."""
        return batch_size

    def play(
        self,
        requests: Sequence[SamplingRequest],
        taken: Iterable[int],
        writer: TurnWriter,
        max_new_tokens: int,
        at_once: int,
        lockstep: bool = False,
    ) -> dict[int, list[Trajectory]]:
        """Play one episode for each seed of some of the requests, and return the episodes by the request's index.

        `taken` yields the indices of the requests to play. It is asked for the next one only when fewer than `at_once`
        episodes are running. With `lockstep`, the environments' timing does not decide which turns share a batch.
        `max_new_tokens` holds for the requests that have no limit of their own.
        """
        groups = self._create_episodes(requests, max_new_tokens)
        played_groups: dict[int, list[Episode]] = {}

        def episodes_to_play() -> Iterator[Episode]:
            for index in taken:
                played_groups[index] = groups[index]
                yield from groups[index]

        try:
            self._play_to_the_end(episodes_to_play(), writer, at_once, lockstep)
        except (ProcessCrashed, CallTimedOut) as error:
            raise RunError(f"The process that starts the environments {what_happened(error)}.") from None

        trajectories = {}
        for index, group in played_groups.items():
            _fill_empty_episodes(group, writer)
            trajectories[index] = [episode.trajectory() for episode in group]
        return trajectories

    def try_out(self, request: SamplingRequest) -> str | None:
        """Reset and close one episode, with no turn between. Return its problem, or None if it has none."""
        (group,) = self._create_episodes([request], max_new_tokens=0)
        episode = group[0]
        pool = _EpisodePool(self._parents)
        pool.start(episode, episode.steps(skip_turns=True))
        while pool.running:
            pool.collect_replies(POLL_SECONDS)
        return episode.transcript.problem

    def close(self) -> None:
        """End the processes that have imported the environments."""
        for parent in self._parents.values():
            parent.close()

    def _create_episodes(self, requests: Sequence[SamplingRequest], max_new_tokens: int) -> list[list[Episode]]:
        """Create a group of episodes for each request. The episodes are numbered through all groups."""
        numbers = itertools.count()
        groups = []
        for request in requests:
            spec = self.specs[request.task]
            limit = request.max_new_tokens or max_new_tokens
            group = []
            for seed in request.seeds:
                group.append(Episode(next(numbers), request, seed, spec, self.dialogue, limit))
            groups.append(group)
        return groups

    def _play_to_the_end(self, episodes: Iterator[Episode], writer: TurnWriter, at_once: int, lockstep: bool) -> None:
        """Start episodes, collect their environments' replies and write their turns, until all have ended."""
        pool = _EpisodePool(self._parents)
        may_have_more = True

        def waits_for_lockstep() -> bool:
            """In lockstep, nothing new starts until every turn and every call of an environment has finished."""
            return lockstep and (writer.is_busy or bool(pool.waiting_for_replies))

        while may_have_more or pool.running:
            beat("playing episodes")

            if may_have_more and not waits_for_lockstep():
                free_places = at_once - len(pool.running)
                new_episodes = list(itertools.islice(episodes, free_places))
                may_have_more = len(new_episodes) == free_places
                for episode in new_episodes:
                    pool.start(episode, episode.steps())

            sampler_has_work = writer.is_busy or (bool(pool.turn_requests) and not lockstep)
            pool.collect_replies(0 if sampler_has_work else POLL_SECONDS)

            # In lockstep, every free place is filled before any turn starts.
            must_fill_places = lockstep and may_have_more and len(pool.running) < at_once
            if not waits_for_lockstep() and not must_fill_places:
                for turn_request in sorted(pool.turn_requests, key=lambda request: request.episode):
                    writer.add(turn_request)
                pool.turn_requests.clear()

            if writer.is_busy:
                for number, turn in writer.step().items():
                    pool.resume(number, turn)

            while pool.ended:
                writer.forget(pool.ended.pop())


def what_happened(error: ProcessCrashed | CallTimedOut) -> str:
    """Describe how a process failed, as words that follow its name. `CallTimedOut` has no message."""
    return str(error) or "hung"


def _fill_empty_episodes(group: Sequence[Episode], writer: TurnWriter) -> None:
    """Sample one token for each episode that failed before its first turn, so that its group keeps its size."""
    prompts = [episode.prompt for episode in group if episode.prompt]
    prompt = prompts[0] if prompts else group[0].request.prompt
    for episode in group:
        if episode.tokens:
            continue
        episode.prompt = prompt
        episode.add_turn(one_token_turn(writer, episode.number, prompt, episode.seed))


def one_token_turn(writer: TurnWriter, number: int, prompt: list[int], seed: int) -> Trajectory:
    """Have an idle sampler write one token after a prompt."""
    writer.add(TurnRequest(number, prompt, limit=1, seed=seed))
    while writer.is_busy:
        finished_turns = writer.step()
    writer.forget(number)
    return finished_turns[number]


@dataclass
class _RunningEpisode:
    """An episode that has started, with its process and its time limit."""

    spec: EnvironmentSpec
    steps: EpisodeSteps
    fork: Fork
    seconds_left: float
    #: The time by which its environment must answer. None while it waits for a turn instead.
    deadline: float | None = None
    last_call: EnvironmentCall | None = None
    last_seen_alive: float = 0.0

    def advance(self, result: Any) -> EnvironmentCall | TurnRequest:
        """Pass a result or a failure into the episode, and return what it waits for next."""
        if isinstance(result, EpisodeFailed):
            return self.steps.throw(result)
        return self.steps.send(result)

    def has_died(self, now: float) -> bool:
        """Return whether its process is gone. The check is only worth its cost during a slow call."""
        if now - self.last_seen_alive < POLL_SECONDS:
            return False
        self.last_seen_alive = now
        return self.fork.has_died()


class _EpisodePool:
    """The running episodes. Each one waits either for its environment's reply or for a turn of the policy."""

    def __init__(self, parents: Mapping[str, IsolatedProcess]) -> None:
        self.parents = parents
        self.running: dict[int, _RunningEpisode] = {}
        #: The turns that have not been passed to the sampler yet.
        self.turn_requests: list[TurnRequest] = []
        #: The episodes that have ended, and that the sampler has not been told to forget yet.
        self.ended: list[int] = []

    @property
    def waiting_for_replies(self) -> dict[int, _RunningEpisode]:
        """The episodes whose environment is in a call, by number."""
        return {number: episode for number, episode in self.running.items() if episode.deadline is not None}

    def start(self, episode: Episode, steps: EpisodeSteps) -> None:
        """Fork a process for an episode, and run the episode up to its first wait."""
        spec = episode.spec
        self.running[episode.number] = _RunningEpisode(spec, steps, Fork(self.parents[spec.source]), spec.seconds)
        self.resume(episode.number, None)

    def resume(self, number: int, result: Any) -> None:
        """Give an episode the result that it has waited for, and start whatever it asks for next."""
        episode = self.running[number]
        try:
            request = episode.advance(result)
        except StopIteration:
            del self.running[number]
            episode.fork.end()
            self.ended.append(number)
            return

        if isinstance(request, EnvironmentCall):
            now = time.monotonic()
            episode.deadline = now + episode.seconds_left
            episode.last_call = request
            episode.last_seen_alive = now
            episode.fork.start(request.function, *request.arguments)
        else:
            episode.deadline = None
            self.turn_requests.append(request)

    def collect_replies(self, seconds: float) -> None:
        """Wait at most this long, and resume each episode whose environment has answered, died or run out of time."""
        waiting = self.waiting_for_replies
        if not waiting:
            return
        ready_connections = wait([episode.fork.connection for episode in waiting.values()], seconds)

        now = time.monotonic()
        for number, episode in waiting.items():
            assert episode.deadline is not None
            if episode.fork.connection in ready_connections or episode.has_died(now):
                # A reply is only noticed between two of the sampler's passes. That delay is not the environment's
                # fault, so it keeps some time for its next call.
                least_seconds = min(1.0, episode.spec.seconds)
                episode.seconds_left = max(episode.deadline - now, least_seconds)
                self.resume(number, self._reply_or_failure(episode))
            elif now > episode.deadline:
                self.resume(number, self._timeout(episode))

    def _reply_or_failure(self, episode: _RunningEpisode) -> Any:
        try:
            return episode.fork.result()
        except ProcessCrashed as crash:
            return EpisodeFailed(f"The environment {episode.spec.source} {crash}.")
        except RlhfError as error:
            return EpisodeFailed(str(error))

    def _timeout(self, episode: _RunningEpisode) -> EpisodeFailed:
        assert episode.last_call
        spec = episode.spec
        problem = (
            f"The environment {spec.source} took more than episode_timeout_seconds ({spec.seconds:g}), "
            f"and was killed in {episode.last_call.place}."
        )
        return EpisodeFailed(problem, "timeout")
