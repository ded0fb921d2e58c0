"""The steps of one episode: reset, the policy's turns with their observations, and close.

An episode is a generator that yields whatever it has to wait for, so that one loop can play many episodes at once.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets.render.chat_template import Unrenderable
from ..datasets.rows import Message
from ..trajectories import Ending, SamplingRequest, Trajectory, Transcript, TurnRequest
from . import episode_process
from .dialogue import Dialogue
from .episode_process import EnvironmentReply, EpisodeStart
from .tool_calls import MalformedCall

#: No token has more characters than this. So a very long observation can be refused without tokenising it.
LONGEST_TOKEN = 256
#: This many characters are recorded of an observation that did not fit.
LEFT_OUT_CHARACTERS = 300


@dataclass(frozen=True)
class EnvironmentSpec:
    """The user's environment and its limits, in a form that can be sent to a sampler on any node."""

    #: The value of `ppo.environment` or of a task's, such as `guess.py:Guess`.
    source: str
    root: Path
    #: The content of its file, and of the workspace's modules that it imports.
    files: Mapping[Path, bytes]
    max_turns: int
    #: The largest number of tokens in the first messages and the tools.
    prompt_limit: int
    #: The time limit for all of an episode's calls together.
    seconds: float
    #: The largest number of tokens in one turn. With None, a turn may take all that the episode has left.
    max_turn_tokens: int | None = None


@dataclass(frozen=True)
class EnvironmentCall:
    """A request to run a function of `episode_process` in the episode's own process."""

    #: The user's method or tool that it runs, for the message about a timeout.
    place: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


class EpisodeFailed(Exception):
    """An episode's environment crashed, hung or returned something that cannot be used."""

    def __init__(self, problem: str, ending: Ending = "crashed") -> None:
        super().__init__(problem)
        self.ending = ending


#: A running episode. It yields what it waits for. The player sends it the result, or throws `EpisodeFailed` into it.
EpisodeSteps = Generator[EnvironmentCall | TurnRequest, Any, None]


class Episode:
    """One episode, with the messages and the tokens that it has so far."""

    def __init__(
        self,
        number: int,
        request: SamplingRequest,
        seed: int,
        spec: EnvironmentSpec,
        dialogue: Dialogue,
        max_new_tokens: int,
    ) -> None:
        self.number = number
        self.request = request
        self.seed = seed
        self.spec = spec
        self.dialogue = dialogue
        self.max_new_tokens = max_new_tokens

        self.transcript = Transcript(task=request.task)
        self.prompt: list[int] = []
        #: The tokens after the prompt, and for each one whether the policy wrote it.
        self.tokens: list[int] = []
        self.trained: list[bool] = []
        #: The sampler's log-probs, for the policy's tokens only.
        self.log_probs: list[float] = []

    @property
    def tokens_left(self) -> int:
        """The number of tokens that turns and observations may still take."""
        return self.max_new_tokens - len(self.tokens)

    def trajectory(self) -> Trajectory:
        """Return the episode so far as a trajectory."""
        return Trajectory.of(self.tokens, self.log_probs, self.trained, prompt=self.prompt, transcript=self.transcript)

    def add_turn(self, turn: Trajectory) -> None:
        """Append the tokens of a turn that the policy has written."""
        self.tokens += turn.tokens.tolist()
        self.trained += [True] * len(turn.tokens)
        self.log_probs += turn.log_probs.tolist()

    def steps(self, skip_turns: bool = False) -> EpisodeSteps:
        """Play the episode. A failure is recorded in the transcript, and is not raised."""
        try:
            yield from self._reset()
            if not skip_turns:
                self.transcript.ending = yield from self._take_turns()
            yield EnvironmentCall("`close`", episode_process.close)
        except EpisodeFailed as failure:
            self.transcript.ending = failure.ending
            self.transcript.problem = str(failure)
        except Unrenderable as error:
            self.transcript.ending = "crashed"
            self.transcript.problem = f"The messages of the environment {self.spec.source} cannot be used: {error}."

    def _reset(self) -> EpisodeSteps:
        """Reset the environment, and tokenise its first messages as the prompt."""
        request = self.request
        # A group's episodes are compared with each other, so they all get one seed, and with it one problem.
        group_seed = request.seeds[0]
        arguments = (request.messages, request.tools, request.fields, group_seed, self.dialogue.writes_whole_schemas)
        start: EpisodeStart = yield EnvironmentCall("`reset`", episode_process.reset, arguments)

        self.transcript.messages = start.messages
        self.transcript.tools = start.tools
        self.transcript.opening = len(start.messages)
        if start.has_step:
            self.transcript.reward = 0.0

        prompt = self.dialogue.first_prompt(start.messages, start.tools)
        if len(prompt) > self.spec.prompt_limit:
            raise EpisodeFailed(
                f"The first messages and tools of the environment {self.spec.source} have {len(prompt):,} tokens, and "
                f"data.max_prompt_length allows {self.spec.prompt_limit:,}. Raise that, with data.max_length."
            )
        self.prompt = prompt

    def _take_turns(self) -> Generator[EnvironmentCall | TurnRequest, Any, Ending]:
        """Alternate between the policy and the environment, and return the reason that the episode ended."""
        transcript = self.transcript
        seed = self.seed
        while True:
            limit = min(self.tokens_left, self.spec.max_turn_tokens or self.tokens_left)
            turn = yield TurnRequest(self.number, self.prompt + self.tokens, limit, seed)
            self.add_turn(turn)
            transcript.turns += 1
            is_finished = self.tokens[-1] in self.dialogue.renderer.stop_ids

            message, reply = yield from self._get_reply(turn, is_finished)
            self._record(reply)

            is_at_turn_limit = len(turn.tokens) == limit and self.tokens_left > 0
            if not is_finished and not is_at_turn_limit:
                return "max_new_tokens"
            if reply.done:
                return "done"
            if transcript.turns == self.spec.max_turns:
                return "max_turns"
            if not self._append_observations(message, reply.messages):
                left_out = "\n".join(observation["content"] for observation in reply.messages)
                transcript.left_out = left_out[:LEFT_OUT_CHARACTERS]
                return "max_new_tokens"

            seed = int(np.random.SeedSequence([self.seed, transcript.turns]).generate_state(1)[0])

    def _get_reply(
        self, turn: Trajectory, is_finished: bool
    ) -> Generator[EnvironmentCall, Any, tuple[Message, EnvironmentReply]]:
        """Add a turn to the transcript as a message. Return that message, and the environment's reply to it."""
        transcript = self.transcript
        text = self.dialogue.renderer.decode(turn.tokens.tolist())
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in transcript.messages)
        # The calls of a turn that was cut off are not run.
        tools = transcript.tools if is_finished else None

        try:
            message = self.dialogue.message(text, tools, earlier_calls)
        except MalformedCall as error:
            message = {"role": "assistant", "content": text}
            transcript.messages.append(message)
            return message, EnvironmentReply([{"role": "user", "content": str(error)}], bad_calls=1)

        transcript.messages.append(message)
        reply = yield EnvironmentCall(_who_answers(message), episode_process.respond, (message,))
        return message, reply

    def _record(self, reply: EnvironmentReply) -> None:
        """Add a reply's reward and errors to the transcript."""
        transcript = self.transcript
        if transcript.reward is not None:
            transcript.reward += reply.reward
        transcript.bad_calls += reply.bad_calls
        if not transcript.tool_error:
            transcript.tool_error = reply.tool_error

    def _append_observations(self, turn: Message, observations: list[Message]) -> bool:
        """Append the observations if that leaves room for another turn, and return whether it did."""
        transcript = self.transcript
        characters = sum(len(observation["content"]) for observation in observations)
        if characters > LONGEST_TOKEN * self.tokens_left:
            return False

        first_messages = transcript.messages[: transcript.opening]
        stop_token = self.tokens[-1]
        tokens = []
        if stop_token not in self.dialogue.renderer.stop_ids:
            # The turn was cut at `max_turn_tokens`. The policy did not choose this end, so it is not trained.
            stop_token = self.dialogue.renderer.terminator
            tokens.append(stop_token)
        tokens += self.dialogue.observation(first_messages, transcript.tools, turn, stop_token, observations)
        if len(tokens) >= self.tokens_left:
            return False

        transcript.messages += observations
        self.tokens += tokens
        self.trained += [False] * len(tokens)
        return True


def _who_answers(message: Message) -> str:
    """Name the user's code that answers a turn: the tools that the turn calls, or else `step`."""
    tool_names = [f"`{call['function']['name']}`" for call in message.get("tool_calls", ())]
    if not tool_names:
        return "`step`"
    return " or ".join(dict.fromkeys(tool_names))
