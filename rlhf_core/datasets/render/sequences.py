"""Lays a conversation out as the sequences that are trained on, by one rule for every chat template.

Each turn of the assistant follows exactly the prompt that sampling would give it, and ends in a token that stops
sampling. Turns share a sequence for as long as the next prompt goes on from it, token for token.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..rows import Message, Tools
from .chat_template import ChatTemplate, Unrenderable
from .encoder import BREAK, Encoder
from .stop_tokens import StopTokens
from .turn_text import NextTurn, split_reasoning

_SET_TEMPLATE = "Set model.chat_template to a Jinja file that does, or model.name to another model"

# Remarks that the user is warned of. Each follows a number of rows: "3 rows lose reasoning, ...".
REASONING_LOST = (
    "lose reasoning, which the chat template does not write. If the model can think, turn that on in "
    "model.template_args; otherwise move the reasoning into the answer's text"
)
TEXT_LOST = "lose some of the assistant's text, which the chat template does not write"
SYSTEM_MOVED = "have a system prompt, and the chat template has no such role, so it opens the user's first turn"


class TextPiece(NamedTuple):
    """A run of text after a sequence's prompt: a trained turn of the assistant, or what lies between two."""

    text: str
    #: The token that ends a trained turn. An untrained piece has none.
    stop: int | None = None


@dataclass
class TextSequence:
    """One training sequence as text."""

    prompt: str
    #: How many of the conversation's messages the prompt holds.
    start: int
    #: How many of them the whole sequence holds.
    end: int
    pieces: list[TextPiece] = field(default_factory=list)


@dataclass
class ChatSequences:
    """Lays conversations out under one chat template. Its methods add to `remarks` what the user should know."""

    template: ChatTemplate
    stops: StopTokens
    encoder: Encoder

    def opening(self, prompt: list[Message], tools: Tools, remarks: set[str]) -> NextTurn:
        """Render a prompt. Raises `Unrenderable` if the template skips its system prompt, its tools or its calls."""
        history = [self._escape(message) for message in prompt]
        next_turn = NextTurn(self.template, history, self.encoder.escape(tools))

        for message in history:
            _require_calls(message, next_turn.prompt)
            if message["role"] == "system" and not _appears_in(message["content"], next_turn.prompt):
                raise Unrenderable(f"the chat template does not write out the system prompt. {_SET_TEMPLATE}")
        for tool in tools or []:
            function = tool.get("function", tool)
            if function.get("name", "") not in next_turn.prompt:
                raise Unrenderable(f"the chat template does not write out the tools. {_SET_TEMPLATE}")

        if prompt and prompt[0]["role"] == "system" and not self.template.has_system_role:
            remarks.add(SYSTEM_MOVED)
        return next_turn

    def lay_out_answer(self, opening: NextTurn, answer: list[Message], remarks: set[str]) -> list[TextSequence]:
        """Return the sequences that train the turns which follow a prompt."""
        if answer[-1]["role"] != "assistant":
            raise Unrenderable("an answer must end with a turn of the assistant")
        messages = opening.history + [self._escape(message) for message in answer]
        answer_start = len(opening.history)

        sequences: list[TextSequence] = []
        open_text = None  # the last sequence's text, if another turn can follow it
        for index in range(answer_start, len(messages)):
            message = messages[index]
            is_last = index == len(messages) - 1
            if message["role"] != "assistant" or (message.get("weight") == 0 and not is_last):
                continue

            next_turn = opening
            if index > answer_start:
                next_turn = NextTurn(self.template, messages[:index], opening.tools)
            turn = self._trained_piece(next_turn, message, remarks)

            if open_text and next_turn.prompt.startswith(open_text):
                sequences[-1].pieces.append(TextPiece(next_turn.prompt.removeprefix(open_text)))
            else:
                sequences.append(TextSequence(next_turn.prompt, start=index, end=index))
            sequences[-1].pieces.append(turn)
            sequences[-1].end = index + 1

            # If a token spans the start of this turn, then a later prompt has other tokens than this sequence.
            open_text = None
            if not is_last and not self.encoder.merges_across(next_turn.prompt, turn.text):
                open_text = next_turn.prompt + turn.text + self.encoder.spelling(turn.stop)
        return sequences

    def _trained_piece(self, next_turn: NextTurn, message: Message, remarks: set[str]) -> TextPiece:
        """Render a turn of the assistant up to its stop token, and check that nothing of it is lost."""
        text, stop = self.stops.cut(next_turn.text_of(message), calls_tools=bool(message.get("tool_calls")))
        _require_calls(message, text)
        reasoning, plain = split_reasoning(message)
        if not _appears_in(reasoning, text):
            remarks.add(REASONING_LOST)
        if not _appears_in(plain["content"], text):
            remarks.add(TEXT_LOST)
        return TextPiece(text, stop)

    def _escape(self, message: Message) -> Message:
        """Make the control tokens that a message spells plain text, except for the tags of the assistant's thought."""
        escaped = self.encoder.escape(message)
        if message["role"] == "assistant" and BREAK in escaped["content"]:
            for tag in ("think>", "/think>"):
                escaped["content"] = escaped["content"].replace(f"<{BREAK}{tag}", f"<{tag}", 1)
        return escaped


def _appears_in(content: str, rendered: str) -> bool:
    """Whether a template wrote `content` into `rendered`. It may have changed the spacing."""
    return content.strip() in rendered or all(word in rendered for word in content.split())


def _require_calls(message: Message, rendered: str) -> None:
    """Raise `Unrenderable` unless `rendered` names each tool as often as the message calls it."""
    calls = message.get("tool_calls")
    if not calls:
        return
    calls_by_tool = Counter(call["function"]["name"] for call in calls)
    if any(rendered.count(name) < count for name, count in calls_by_tool.items()):
        raise Unrenderable(f"the chat template does not write out tool calls. {_SET_TEMPLATE}")
