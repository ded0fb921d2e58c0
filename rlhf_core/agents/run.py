"""An agent that is running: its process, its clock, and the calls that the sampler is answering for it."""

import time
from typing import Any

from ..endpoint.chat import ApiError, Started
from ..endpoint.prompts import prompt_tokens
from ..endpoint.reply_writer import ReplyWriter, Written
from ..environments.dialogue import Dialogue
from ..environments.episode import EpisodeFailed
from ..errors import RlhfError
from ..runtime.forks import Fork
from ..runtime.isolation import IsolatedProcess, ProcessCrashed
from ..trajectories import SamplingRequest
from . import agent_process
from .agent_process import AgentExit
from .calls import Call
from .contexts import Contexts
from .episode import AgentEpisode
from .inbox import MODEL_NAME, IncomingRequest, unknown_key


def start_agent(parent: IsolatedProcess, url: str, key: str, request: SamplingRequest) -> Fork:
    """Start an agent on a prompt's row."""
    task: dict[str, Any] = {"messages": request.messages, "fields": request.fields}
    if request.tools:
        task["tools"] = request.tools
    fork = Fork(parent)
    # A group's episodes are compared with each other, so they all get one seed, and with it one problem.
    fork.start(agent_process.run, url, key, task, request.seeds[0])
    return fork


def exit_of(fork: Fork, episode: AgentEpisode) -> AgentExit | None:
    """Return how an agent has ended. If its fork has broken, fail the episode and return None."""
    try:
        return fork.result()
    except (ProcessCrashed, RlhfError) as error:
        episode.fail(EpisodeFailed(f"{episode.name} {error}."))
        return None


def timeout_of(episode: AgentEpisode) -> EpisodeFailed:
    """Build the failure of an agent that has run out of time."""
    problem = (
        f"{episode.name} took more than episode_timeout_seconds ({episode.spec.seconds:g}), without the time in which "
        "it waited for the policy, and was killed."
    )
    return EpisodeFailed(problem, "timeout")


def send_token_count(incoming: IncomingRequest, dialogue: Dialogue) -> None:
    """Answer a request that only counts its prompt's tokens. It is no call of the episode."""
    try:
        count = len(prompt_tokens(dialogue, incoming.request))
    except ApiError as refusal:
        incoming.send(refusal)
        return
    incoming.send(Started("", MODEL_NAME, count))


class AgentRun:
    """Connects one agent's requests with its episode and with the sampler."""

    def __init__(self, episode: AgentEpisode, fork: Fork, writer: ReplyWriter) -> None:
        self.episode = episode
        self.fork = fork
        self.writer = writer
        most_tokens = episode.spec.prompt_limit + episode.max_new_tokens
        self._contexts = Contexts(episode.number, writer.turns, most_tokens)

        self._incoming: dict[Call, IncomingRequest] = {}
        #: The calls that the sampler has not been given yet.
        self.waiting: list[Call] = []
        #: Those that it is answering, by the numbers of their turns.
        self.writing: dict[int, Call] = {}

        self._seconds_left = episode.spec.seconds
        self._checked_at = time.monotonic()
        self._has_had_reply = False

    def _tokens_being_written(self) -> int:
        return sum(len(self.writer.turns.written(number)) for number in self.writing)

    def receive(self, incoming: IncomingRequest) -> None:
        """Accept a request, or refuse it."""
        if incoming.request.only_counts:
            send_token_count(incoming, self.episode.dialogue)
            return
        try:
            call = self.episode.accept(incoming.request, self._tokens_being_written())
        except ApiError as refusal:
            incoming.send(refusal)
            return
        incoming.send(Started(f"{call.seed:014x}", MODEL_NAME, len(call.prompt)))
        self._incoming[call] = incoming
        self.waiting.append(call)

    def start_turns(self) -> None:
        """Give the waiting calls to the sampler."""
        for call in sorted(self.waiting, key=lambda call: call.seed):
            turn = self._contexts.turn_for(call, self.episode.turn_limit(call))
            self.writer.add(turn, call.request)
            self.writing[turn.episode] = call
            self._contexts.trim(self.episode.open_calls)
        self.waiting.clear()

    def deliver(self, number: int, written: Written, is_out_of_tokens: bool = False) -> None:
        """Send the agent a turn that has ended."""
        call = self.writing.pop(number)
        incoming = self._incoming.pop(call)
        self._has_had_reply = True
        if incoming.is_abandoned:
            self.episode.abandon(call)
            return
        self.episode.answer(call, written, is_out_of_tokens)
        incoming.send(written.reply)

    def stop_needless_turns(self) -> None:
        """Stop each turn that the agent has given up, and all of them if one more token each would be too many."""
        is_out_of_tokens = self._tokens_being_written() + len(self.writing) > self.episode.tokens_left
        for number, call in list(self.writing.items()):
            if is_out_of_tokens or self._incoming[call].is_abandoned:
                self.deliver(number, self.writer.stop(number), is_out_of_tokens)

    def is_out_of_time(self) -> bool:
        """Run the agent's clock, unless it has waited for the policy since the last check. Return whether it is up."""
        now = time.monotonic()
        if not self._incoming and not self._has_had_reply:
            self._seconds_left -= now - self._checked_at
        self._checked_at = now
        self._has_had_reply = False
        return self._seconds_left < 0

    def close(self) -> None:
        """End the agent's processes, and free all that the sampler holds for it."""
        self.fork.end()
        for number in self.writing:
            self.writer.stop(number)
        for incoming in self._incoming.values():
            incoming.send(unknown_key())
        self._contexts.close()
