"""One episode from start to end. It is a coroutine, so that one loop can play many side by side."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets.render.chat_template import Message, Unrenderable
from ..trajectories import Ending, SamplingRequest, Trajectory, Transcript, TurnRequest
from . import episode_process
from .dialogue import Dialogue
from .tool_calls import Malformed

#: No token is longer, so an observation with more characters for each token that is left need not be tokenised.
LONGEST_TOKEN = 256
#: How much is recorded of an observation that did not fit.
LEFT_OUT_CHARACTERS = 300


@dataclass(frozen=True)
class EnvironmentSpec:
    """The user's environment and its limits, as a sampler on any node is given them."""

    source: str
    root: Path
    #: Its file, and the modules of the workspace that it imports.
    files: Mapping[Path, bytes]
    max_turns: int
    prompt_limit: int
    #: For all of an episode's calls together.
    seconds: float


@dataclass(frozen=True)
class EnvironmentCall:
    """A function of `hosting`, to be run in the episode's process."""

    #: Where in the user's code that spends its time.
    place: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


class EpisodeFailed(Exception):
    def __init__(self, problem: str, ending: Ending = "crashed") -> None:
        super().__init__(problem)
        self.ending = ending


#: It yields what it waits for, and is sent the result or thrown `EpisodeFailed`.
Steps = Generator[EnvironmentCall | TurnRequest, Any, None]


class Episode:
    def __init__(
        self,
        number: int,
        request: SamplingRequest,
        seed: int,
        spec: EnvironmentSpec,
        dialogue: Dialogue,
        max_new_tokens: int,
    ) -> None:
        self.number, self.request, self.seed = number, request, seed
        self.spec, self.dialogue, self.max_new_tokens = spec, dialogue, max_new_tokens
        self.transcript = Transcript()
        self.prompt: list[int] = []
        self.tokens: list[int] = []
        self.trained: list[bool] = []
        self.log_probs: list[float] = []

    def trajectory(self) -> Trajectory:
        return Trajectory.of(self.tokens, self.log_probs, self.trained, prompt=self.prompt, transcript=self.transcript)

    def add_turn(self, written: Trajectory) -> None:
        self.tokens += written.tokens.tolist()
        self.trained += [True] * len(written.tokens)
        self.log_probs += written.log_probs.tolist()

    def _open(self) -> Steps:
        request, transcript = self.request, self.transcript
        # A group's episodes are compared with each other, so they all get one task.
        arguments = (
            request.messages,
            request.tools,
            request.fields,
            request.seeds[0],
            self.dialogue.writes_whole_schemas,
        )
        transcript.messages, transcript.tools, has_step = yield EnvironmentCall(
            "`reset`", episode_process.reset, arguments
        )
        transcript.reward = 0.0 if has_step else None
        transcript.opening = len(transcript.messages)
        prompt = self.dialogue.first_prompt(transcript.messages, transcript.tools)
        if len(prompt) > self.spec.prompt_limit:
            raise EpisodeFailed(
                f"The first messages and tools of the environment {self.spec.source} have {len(prompt):,} tokens, and "
                f"data.max_prompt_length allows {self.spec.prompt_limit:,}. Raise that, with data.max_length."
            )
        self.prompt = prompt

    def _respond(
        self, written: Trajectory, is_whole: bool
    ) -> Generator[EnvironmentCall, Any, tuple[Message, episode_process.Reply]]:
        """Read a turn and get its reply. The calls of one that was cut off are not run."""
        transcript, text = self.transcript, self.dialogue.renderer.decode(written.tokens.tolist())
        earlier_calls = sum(len(each.get("tool_calls", ())) for each in transcript.messages)
        try:
            message = self.dialogue.message(text, transcript.tools if is_whole else None, earlier_calls)
        except Malformed as fault:
            transcript.messages.append(message := {"role": "assistant", "content": text})
            return message, episode_process.Reply([{"role": "user", "content": str(fault)}], bad_calls=1)
        transcript.messages.append(message)
        called = dict.fromkeys(f"`{call['function']['name']}`" for call in message.get("tool_calls", ()))
        return message, (yield EnvironmentCall(" or ".join(called) or "`step`", episode_process.respond, (message,)))

    def _observe(self, message: Message, observations: list[Message]) -> bool:
        """Append the observations, if that leaves room for another turn."""
        transcript, room = self.transcript, self.max_new_tokens - len(self.tokens)
        if sum(len(each["content"]) for each in observations) > LONGEST_TOKEN * room:
            return False
        first = transcript.messages[: transcript.opening]
        ids = self.dialogue.observation(first, transcript.tools, message, self.tokens[-1], observations)
        if len(ids) >= room:
            return False
        transcript.messages += observations
        self.tokens += ids
        self.trained += [False] * len(ids)
        return True

    def _take_turns(self) -> Generator[EnvironmentCall | TurnRequest, Any, Ending]:
        transcript, seed = self.transcript, self.seed
        while True:
            written = yield TurnRequest(
                self.number, self.prompt + self.tokens, self.max_new_tokens - len(self.tokens), seed
            )
            self.add_turn(written)
            transcript.turns += 1
            is_whole = self.tokens[-1] in self.dialogue.renderer.stop_ids
            message, reply = yield from self._respond(written, is_whole)
            if transcript.reward is not None:
                transcript.reward += reply.reward
            transcript.bad_calls += reply.bad_calls
            transcript.tool_error = transcript.tool_error or reply.tool_error
            if not is_whole:
                return "max_new_tokens"
            if reply.done or transcript.turns == self.spec.max_turns:
                return "done" if reply.done else "max_turns"
            if not self._observe(message, reply.messages):
                transcript.left_out = "\n".join(each["content"] for each in reply.messages)[:LEFT_OUT_CHARACTERS]
                return "max_new_tokens"
            seed = int(np.random.SeedSequence([self.seed, transcript.turns]).generate_state(1)[0])

    def steps(self, only_opens: bool = False) -> Steps:
        try:
            yield from self._open()
            if not only_opens:
                self.transcript.ending = yield from self._take_turns()
            yield EnvironmentCall("`close`", episode_process.close)
        except EpisodeFailed as failure:
            self.transcript.ending, self.transcript.problem = failure.ending, str(failure)
        except Unrenderable as error:
            problem = f"The messages of the environment {self.spec.source} cannot be used: {error}."
            self.transcript.ending, self.transcript.problem = "crashed", problem
