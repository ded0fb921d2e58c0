"""An agent's calls of the policy, and how a request is recognised as going on from an earlier reply."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..datasets.render.turn_text import split_reasoning
from ..datasets.rows import Message
from ..endpoint.chat import ChatRequest, Reply
from ..endpoint.prompts import offered_tools
from ..trajectories import Trajectory


@dataclass(eq=False)
class Call:
    """One request of an agent, with the tokens that the policy read and wrote for it."""

    request: ChatRequest
    prompt: np.ndarray
    #: The earlier call whose prompt and turn are the start of `prompt`, if the request goes on from one.
    parent: "Call | None"
    seed: int
    #: Calls that were open at the same time have the same wave. Later calls have a higher one.
    wave: int
    #: These are set once the agent has its reply. A call that the agent gave up never has them.
    turn: Trajectory | None = None
    reply: Reply | None = None
    #: The digest of `conversation`.
    digest: bytes = b""

    @property
    def was_cut_short(self) -> bool:
        """Whether a limit ended the turn before it had the tokens that the agent asked for."""
        assert self.turn and self.reply
        return self.reply.finish == "length" and len(self.turn.tokens) != self.request.max_tokens

    @property
    def path(self) -> np.ndarray:
        """The prompt, and then the turn if there is one."""
        if self.turn is None:
            return self.prompt
        return np.concatenate([self.prompt, self.turn.tokens])

    @property
    def conversation(self) -> list[Message]:
        """The request's messages, and then the turn."""
        assert self.reply
        turn = {**self.reply.message, "content": self.request.prefill + self.reply.content}
        return [*self.request.messages, turn]

    def answer(self, turn: Trajectory, reply: Reply) -> None:
        """Record the turn that the agent is given."""
        self.turn = turn
        self.reply = reply
        self.digest = _digest(self.conversation, self.request)


def last_turn_index(messages: Sequence[Message]) -> int | None:
    """Return the index of the assistant's last message, or None if there is none."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return index
    return None


def find_parent(request: ChatRequest, calls: Sequence[Call]) -> Call | None:
    """Return the call whose conversation the request repeats, and then adds to. None if the request starts anew."""
    index = last_turn_index(request.messages)
    if index is None or index == len(request.messages) - 1:
        return None
    digest = _digest(request.messages[: index + 1], request)
    candidates = [call for call in calls if call.digest == digest]

    # Two turns can say the same after different thoughts. What else the client has sent back tells them apart.
    def likeness(call: Call) -> bool:
        return _details(call.conversation[-1]) == _details(request.messages[index])

    return max(reversed(candidates), key=likeness, default=None)


def _details(turn: Message) -> tuple[str, list[str]]:
    reasoning, _ = split_reasoning(turn)
    return reasoning, [call["id"] for call in turn.get("tool_calls", ())]


def _meaning(message: Message) -> list[object]:
    """Reduce a message to what every client keeps. Clients drop reasoning, trim text, and rewrite calls' JSON."""
    if message["role"] != "assistant":
        return [message["role"], message["content"]]
    _, plain = split_reasoning(message)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return ["assistant", plain["content"].strip(), functions]


def _digest(messages: Sequence[Message], request: ChatRequest) -> bytes:
    meanings = [_meaning(message) for message in messages]
    text = json.dumps([offered_tools(request), meanings], sort_keys=True)
    return hashlib.sha256(text.encode()).digest()
