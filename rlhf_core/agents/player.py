"""Runs many agents at once, each as a program of its own, while a sampler answers their calls."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import wait

from ..datasets.render.renderer import Renderer
from ..endpoint.app import make_app
from ..endpoint.chat import ApiError
from ..endpoint.reply_writer import ReplyWriter, Written
from ..endpoint.server import Server
from ..environments.dialogue import Dialogue
from ..environments.player import POLL_SECONDS, one_token_turn, what_happened
from ..errors import RunError
from ..runtime import signals
from ..runtime.forks import PARENT_SECONDS, Fork
from ..runtime.heartbeat import beat
from ..runtime.isolation import CallTimedOut, IsolatedProcess, ProcessCrashed
from ..trajectories import SamplingRequest, Trajectory, TurnWriter
from . import agent_process
from .contexts import STRIDE
from .episode import AgentEpisode
from .inbox import Inbox, unknown_key
from .run import AgentRun, exit_of, send_token_count, start_agent, timeout_of
from .spec import AgentSpec


class AgentPlayer:
    """Plays the episodes of each task's agent. It serves the endpoint on this node's loopback address."""

    def __init__(self, specs: Mapping[str, AgentSpec], renderer: Renderer) -> None:
        #: The agents, by the names of their tasks.
        self.specs = specs
        self.dialogue = Dialogue(renderer)
        self.inbox = Inbox()
        self._server = Server(make_app(self.inbox))
        #: The process that starts an agent, by the agent's command.
        self._parents: dict[tuple[str, ...], IsolatedProcess] = {}
        try:
            for spec in specs.values():
                if spec.command not in self._parents:
                    self._load(spec)
        except BaseException:
            self.close()
            raise

    def _load(self, spec: AgentSpec) -> None:
        with signals.shielding_children():
            parent = IsolatedProcess()
        self._parents[spec.command] = parent
        parent.call(PARENT_SECONDS, agent_process.load, spec.root, spec.command, spec.files)

    def most_at_once(self, batch_size: int) -> int:
        """Return how many episodes may run at once, beside a sampler with this batch size."""
        return min(batch_size, *(spec.at_once for spec in self.specs.values()))

    def start(self, episode: AgentEpisode, key: str) -> Fork:
        """Start an episode's agent."""
        return start_agent(self._parents[episode.spec.command], self._server.url, key, episode.request)

    def play(
        self,
        requests: Sequence[SamplingRequest],
        taken: Iterable[int],
        writer: TurnWriter,
        max_new_tokens: int,
        at_once: int,
        lockstep: bool = False,
    ) -> dict[int, list[Trajectory]]:
        """Play one episode for each seed of some of the requests, as `Player.play` does with an environment."""
        first_numbers = [0, *itertools.accumulate(len(request.seeds) for request in requests)]
        played: dict[int, range] = {}

        def episodes_to_play() -> Iterator[AgentEpisode]:
            for index in taken:
                request = requests[index]
                played[index] = range(first_numbers[index], first_numbers[index + 1])
                limit = request.max_new_tokens or max_new_tokens
                spec = self.specs[request.task]
                for number, seed in zip(played[index], request.seeds, strict=True):
                    yield AgentEpisode(number, request, seed, spec, self.dialogue, limit, writer.positions)

        pool = _AgentPool(self, ReplyWriter(writer, self.dialogue))
        try:
            pool.play(episodes_to_play(), at_once, lockstep)
        except (ProcessCrashed, CallTimedOut) as error:
            raise RunError(f"The process that starts the agents {what_happened(error)}.") from None

        trajectories = {}
        for index, numbers in played.items():
            group = {number: pool.ended[number] for number in numbers}
            _give_lowest_reward(group, pool.lacking_reward)
            trajectories[index] = _with_tokens(group, requests[index], writer)
        return trajectories

    def try_out(self, request: SamplingRequest) -> str | None:
        """Run an agent up to its first call that is accepted. Return its problem, or None if it has none."""
        spec = self.specs[request.task]
        episode = AgentEpisode(0, request, request.seeds[0], spec, self.dialogue, spec.prompt_limit, None)
        key = self.inbox.new_key()
        fork = self.start(episode, key)
        deadline = time.monotonic() + spec.seconds
        accepted = []

        while not episode.calls and not episode.transcript.problem:
            ready = wait([self.inbox.bell, fork.connection], POLL_SECONDS)
            if fork.connection in ready:
                episode.end(exit_of(fork, episode))
            elif time.monotonic() > deadline:
                episode.fail(timeout_of(episode))
            for incoming in self.inbox.take():
                if incoming.request.only_counts:
                    send_token_count(incoming, self.dialogue)
                    continue
                try:
                    episode.accept(incoming.request, being_written=0)
                    accepted.append(incoming)
                except ApiError as refusal:
                    incoming.send(refusal)

        fork.end()
        self.inbox.revoke(key)
        for incoming in accepted:
            incoming.send(unknown_key())
        return episode.transcript.problem

    def close(self) -> None:
        """End the agents and the server."""
        for parent in self._parents.values():
            parent.close()
        self._server.close()
        self.inbox.close()


def _give_lowest_reward(group: Mapping[int, Trajectory], lacking_reward: set[int]) -> None:
    """Give the episodes that lack a reward the lowest of their group. With negative rewards, their 0 would win."""
    transcripts = {number: episode.transcript for number, episode in group.items() if episode.transcript}
    rewards = [transcript.reward for transcript in transcripts.values() if transcript.reward is not None]
    for number in lacking_reward.intersection(transcripts):
        transcripts[number].reward = min(rewards)


def _with_tokens(group: Mapping[int, Trajectory], request: SamplingRequest, writer: TurnWriter) -> list[Trajectory]:
    """Sample one token for each episode that failed before its first turn, so that its group keeps its size."""
    prompts = [episode.prompt for episode in group.values() if episode.prompt]
    prompt = prompts[0] if prompts else request.prompt
    filled = []
    for (number, episode), seed in zip(group.items(), request.seeds, strict=True):
        if not len(episode.tokens):
            turn = one_token_turn(writer, number, prompt, seed)
            episode = replace(turn, prompt=prompt, transcript=episode.transcript)
        filled.append(episode)
    return filled


class _AgentPool:
    """The running agents of one batch, and the loop that serves them."""

    def __init__(self, player: AgentPlayer, writer: ReplyWriter) -> None:
        self.player = player
        self.inbox = player.inbox
        self.writer = writer
        #: The running agents, by key.
        self.runs: dict[str, AgentRun] = {}
        #: The episodes that have ended, by number.
        self.ended: dict[int, Trajectory] = {}
        #: Those among them that a limit cut off before their agents gave a reward.
        self.lacking_reward: set[int] = set()
        self._restarted: set[int] = set()

    def play(self, episodes: Iterator[AgentEpisode], at_once: int, lockstep: bool) -> None:
        """Start agents, take their calls and write their turns, until all have ended."""
        may_have_more = True
        while may_have_more or self.runs:
            beat("running agents")

            if may_have_more:
                free_places = at_once - len(self.runs)
                new_episodes = list(itertools.islice(episodes, free_places))
                may_have_more = len(new_episodes) == free_places
                for episode in new_episodes:
                    self._start(episode)
            if not self.runs:
                break

            # In lockstep, turns start together, when every place has an agent that waits for one.
            all_wait = not self.writer.is_busy and all(run.waiting for run in self.runs.values())
            if all_wait or not lockstep:
                for run in sorted(self.runs.values(), key=lambda run: run.episode.number):
                    run.start_turns()

            if self.writer.is_busy:
                self._write_one_token()
            self._collect(0 if self.writer.is_busy else POLL_SECONDS)

    def _start(self, episode: AgentEpisode) -> None:
        key = self.inbox.new_key()
        self.runs[key] = AgentRun(episode, self.player.start(episode, key), self.writer)

    def _write_one_token(self) -> None:
        for run in self.runs.values():
            run.stop_needless_turns()
        if not self.writer.is_busy:
            return
        by_episode = {run.episode.number: run for run in self.runs.values()}
        for number, written in self.writer.step():
            assert isinstance(written, Written)
            by_episode[number % STRIDE].deliver(number, written)

    def _collect(self, seconds: float) -> None:
        """Wait at most this long. Then take the new requests, and end the episodes that are over."""
        ready = wait([self.inbox.bell, *(run.fork.connection for run in self.runs.values())], seconds)
        for incoming in self.inbox.take():
            if incoming.key in self.runs:
                self.runs[incoming.key].receive(incoming)
            else:
                incoming.send(unknown_key())

        for key, run in list(self.runs.items()):
            if run.fork.connection in ready:
                self._end(key, exit_of(run.fork, run.episode))
                continue
            if run.is_out_of_time():
                run.episode.fail(timeout_of(run.episode))
            if run.episode.is_over:
                self._end(key, None)

    def _end(self, key: str, agent_exit: agent_process.AgentExit | None) -> None:
        self.inbox.revoke(key)
        run = self.runs.pop(key)
        run.close()

        episode = run.episode
        # A scheduler's notice is not the agent's fault, and what is saved after it has to be what would have been.
        if agent_exit and agent_exit.had_notice and episode.number not in self._restarted:
            self._restarted.add(episode.number)
            self._start(episode.anew())
            return
        episode.end(agent_exit)
        self.ended[episode.number] = episode.trajectory()
        if episode.lacks_reward:
            self.lacking_reward.add(episode.number)
