"""Lays a conversation out as the sequences that are trained on, by one rule for every chat template.

Each turn of the assistant follows exactly the prompt that sampling would give it, and ends in a token that stops
sampling. Turns share a sequence for as long as the next prompt goes on from it, token for token.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .chat_template import ChatTemplate, Message, Tools, Unrenderable
from .encoder import BREAK, Encoder
from .stop_tokens import Stops
from .turn_text import Opening, split_reasoning

_SET_TEMPLATE = "Set model.chat_template to a Jinja file that does, or model.name to another model"

#: What a row may have to be warned of. Each goes after a number of rows.
REASONING_LOST = (
    "lose reasoning, which the chat template does not write. If the model can think, turn that on in "
    "model.template_args; otherwise move the reasoning into the answer's text"
)
TEXT_LOST = "lose some of the assistant's text, which the chat template does not write"
SYSTEM_MOVED = "have a system prompt, and the chat template has no such role, so it opens the user's first turn"


class Piece(NamedTuple):
    """A run of text. A trained one is a turn of the assistant, and has the token that ends it."""

    text: str
    stop: int | None = None


@dataclass
class Sequence:
    prompt: str
    #: How many of the conversation's messages the prompt holds, and the whole sequence.
    start: int
    end: int
    pieces: list[Piece] = field(default_factory=list)


@dataclass
class ChatSequences:
    template: ChatTemplate
    stops: Stops
    encoder: Encoder

    def opening(self, prompt: list[Message], tools: Tools, remarks: set[str]) -> Opening:
        """Render a prompt. Raises `Unrenderable` if the template skips its system prompt or its tools."""
        opening = Opening(self.template, [self._escaped(message) for message in prompt], self.encoder.escape(tools))
        for message in opening.history:
            _require_calls(opening.prompt, message)
            if message["role"] == "system" and not _appears(message["content"], opening.prompt):
                raise Unrenderable(f"the chat template does not write out the system prompt. {_SET_TEMPLATE}")
        if any(tool.get("function", tool).get("name", "") not in opening.prompt for tool in tools or ()):
            raise Unrenderable(f"the chat template does not write out the tools. {_SET_TEMPLATE}")
        if prompt and prompt[0]["role"] == "system" and not self.template.has_system_role:
            remarks.add(SYSTEM_MOVED)
        return opening

    def of(self, first: Opening, answer: list[Message], remarks: set[str]) -> list[Sequence]:
        """Lay out the turns that follow a prompt. What the user should know is added to `remarks`."""
        if answer[-1]["role"] != "assistant":
            raise Unrenderable("an answer must end with a turn of the assistant")
        messages = first.history + [self._escaped(message) for message in answer]
        sequences: list[Sequence] = []
        so_far = None  # the last sequence's text, if another turn can follow it
        for index, message in list(enumerate(messages))[len(first.history) :]:
            is_last = index == len(messages) - 1
            if message["role"] != "assistant" or (message.get("weight") == 0 and not is_last):
                continue
            opening = first if index == len(first.history) else Opening(self.template, messages[:index], first.tools)
            turn = self._turn(opening, message, remarks)
            if so_far and opening.prompt.startswith(so_far):
                sequences[-1].pieces.append(Piece(opening.prompt[len(so_far) :]))
            else:
                sequences.append(Sequence(opening.prompt, index, index))
            sequences[-1].pieces.append(turn)
            sequences[-1].end = index + 1
            goes_on = not is_last and not self.encoder.merges_across(opening.prompt, turn.text)
            so_far = opening.prompt + turn.text + self.encoder.spelling(turn.stop) if goes_on else None
        return sequences

    def _turn(self, opening: Opening, message: Message, remarks: set[str]) -> Piece:
        text, stop = self.stops.cut(opening.text_of(message), bool(message.get("tool_calls")))
        reasoning, plain = split_reasoning(message)
        _require_calls(text, message)
        if not _appears(reasoning, text):
            remarks.add(REASONING_LOST)
        if not _appears(plain["content"], text):
            remarks.add(TEXT_LOST)
        return Piece(text, stop)

    def _escaped(self, message: Message) -> Message:
        """Make the control tokens that a message spells plain text, but for the tags of the assistant's thought."""
        escaped = self.encoder.escape(message)
        if message["role"] == "assistant" and BREAK in escaped["content"]:
            for tag in ("think>", "/think>"):
                escaped["content"] = escaped["content"].replace(f"<{BREAK}{tag}", f"<{tag}", 1)
        return escaped


def _appears(said: str, text: str) -> bool:
    """Whether a template wrote `said` into `text`. It may have changed the spacing."""
    return said.strip() in text or all(word in text for word in said.split())


def _require_calls(text: str, message: Message) -> None:
    names = Counter(call["function"]["name"] for call in message.get("tool_calls") or ())
    if any(text.count(name) < count for name, count in names.items()):
        raise Unrenderable(f"the chat template does not write out tool calls. {_SET_TEMPLATE}")
