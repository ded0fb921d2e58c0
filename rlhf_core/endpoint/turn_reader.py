"""Reads one turn while it is being written: it finds stop strings, streams the text, and builds the reply."""

import hashlib
from collections.abc import Sequence
from typing import Any

from ..datasets.render.encoder import BREAK
from ..environments.call_syntaxes import PROBE_TOOL
from ..environments.dialogue import Dialogue
from ..environments.tool_calls import MalformedCall
from ..trajectories import TurnRequest
from .chat import ChatRequest, Delta, Finish, Reply
from .prompts import given_text, offered_tools
from .turn_parts import TurnParts, marks_of

#: So many of a prompt's last tokens show whether it opens a thought.
PROMPT_END_TOKENS = 32
#: Splitting a turn costs time in its length. So after each this many tokens, a piece of the stream has one more token.
TOKENS_PER_SLOWDOWN = 2048
#: What a decoder gives for the first bytes of a character.
PARTIAL_CHARACTER = "\ufffd"
#: A character has at most four bytes, so one that is still partial after so many tokens will stay so.
CHARACTER_TOKENS = 8


class TurnReader:
    """Turns the tokens of one turn into the events of its reply."""

    def __init__(self, dialogue: Dialogue, turn: TurnRequest, request: ChatRequest) -> None:
        self.dialogue = dialogue
        self.request = request
        #: What the ids of its calls are made from. A client may send one seed with every turn of a conversation.
        self._id_source = f"{turn.seed} {len(turn.tokens)}"
        self.tools = offered_tools(request)
        self.marks = marks_of(dialogue)

        #: The start of the turn, which the request has dictated. No thought follows it.
        self.given = given_text(dialogue, request).replace(BREAK, "")
        self.thought_closing = None
        if not self.given:
            prompt_end = dialogue.renderer.spell(turn.tokens[-PROMPT_END_TOKENS:])
            self.thought_closing = self.marks.closing_after(prompt_end)

        self.has_met_stop_string = False
        self.has_malformed_call = False
        self._text = ""
        #: `_text` holds the tokens before `_decoded`. Those from `_context` on are decoded again, for their spacing.
        self._context = 0
        self._decoded = 0
        self._streamed_at = 0
        self._sent = {"reasoning": "", "content": ""}

    @property
    def needs_watching(self) -> bool:
        """Whether `follow` has to see the turn after each token."""
        return self.request.stream or bool(self.request.stop)

    def follow(self, tokens: Sequence[int]) -> list[Delta]:
        """Take the turn's tokens so far. Return what can be streamed of them, and set `has_met_stop_string`."""
        new_text = self._decode(tokens)
        for stop in self.request.stop:
            if stop in self._text[-len(new_text) - len(stop) :]:
                content = self._split(self._text).content
                self.has_met_stop_string |= stop in (content or "")

        is_due = len(tokens) - self._streamed_at > len(tokens) // TOKENS_PER_SLOWDOWN
        if not self.request.stream or self.has_met_stop_string or not is_due:
            return []
        self._streamed_at = len(tokens)
        return self._deltas()

    def _decode(self, tokens: Sequence[int]) -> str:
        """Add the new tokens to the text, once they end in a whole character. Return what was added."""
        renderer = self.dialogue.renderer
        known = renderer.spell(list(tokens[self._context : self._decoded]))
        with_new = renderer.spell(list(tokens[self._context :]))
        if with_new.endswith(PARTIAL_CHARACTER) and len(tokens) - self._decoded < CHARACTER_TOKENS:
            return ""

        new_text = with_new[len(known) :]
        self._text += new_text
        self._context = self._decoded
        self._decoded = len(tokens)
        return new_text

    def _split(self, text: str) -> TurnParts:
        if self.given:
            return TurnParts("", text.removesuffix(self.marks.content_closing))
        return self.marks.split(text, self.thought_closing)

    def _deltas(self) -> list[Delta]:
        """Return the text that has not been sent, as far as it is sure to be in the reply."""
        if self.request.tool_choice == "required":
            return []
        call_starts = self.marks.call_starts if self.tools else ()
        parts = self._split(self.marks.settled(self._text, [*self.request.stop, *call_starts]))

        if parts.content is None:
            return self._unsent(Delta("reasoning", _before_any(parts.reasoning, call_starts).rstrip()))
        # White space waits for the next word, because that before a call is not a part of the content.
        content = _before_any(self.marks.before_control_tokens(parts.content), call_starts).rstrip()
        return self._unsent(Delta("reasoning", parts.reasoning)) + self._unsent(Delta("content", content))

    def _unsent(self, whole: Delta) -> list[Delta]:
        sent = self._sent[whole.kind]
        if len(whole.text) <= len(sent):
            return []
        self._sent[whole.kind] = whole.text
        return [Delta(whole.kind, whole.text[len(sent) :])]

    def reply(self, tokens: list[int]) -> Reply:
        """Build the reply from all of the turn's tokens."""
        text, stop_string = self._cut_at_stop_string(self.dialogue.renderer.decode(tokens))
        finish: Finish = "length"
        if stop_string:
            finish = "stop_string"
        elif tokens and tokens[-1] in self.dialogue.renderer.stop_ids:
            finish = "stop"

        calls: list[dict[str, Any]] = []
        if self.tools and finish != "length":  # the calls of a turn that was cut off are not to be run
            text, calls = self._take_calls(text)

        parts = self._split(text)
        content = parts.content or ""
        if calls:
            finish = "tool_calls"
            content = self.marks.before_control_tokens(content)

        return Reply(
            content=self._with_sent_start("content", content),
            finish=finish,
            completion_tokens=len(tokens),
            reasoning=self._with_sent_start("reasoning", parts.reasoning),
            tool_calls=calls,
            stop_string=None if calls else stop_string,
        )

    def _cut_at_stop_string(self, text: str) -> tuple[str, str | None]:
        """Return the text before the first stop string in its content, and that string. A thought has none."""
        content = self._split(text).content or ""
        found = [stop for stop in self.request.stop if stop in content]
        if not found:
            return text, None
        first = min(found, key=content.index)
        return text[: text.rindex(content) + content.index(first)], first

    def _take_calls(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """Return the text before the turn's calls, and the calls. A call that cannot be read stays text."""
        assert self.tools
        try:
            before_calls, found = self.dialogue.call_format.read(self.given + text, self.tools)
        except MalformedCall:
            self.has_malformed_call = True
            return text, []
        if not self.request.parallel_tool_calls:
            found = found[:1]

        calls = []
        for number, (name, arguments) in enumerate(found):
            # Some templates insist on an id of nine characters.
            call_id = hashlib.sha256(f"{self._id_source} {number}".encode()).hexdigest()[:9]
            calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        if calls:
            before_calls = before_calls.removesuffix(self.marks.call_heading.replace(PROBE_TOOL, found[0].name))
        return before_calls[len(self.given) :], calls

    def _with_sent_start(self, kind: str, text: str) -> str:
        """Keep what has been streamed, where it has turned out to belong to a call that began in an unusual way."""
        if text.startswith(self._sent[kind]):
            return text
        return self._sent[kind]


def _before_any(text: str, marks: Sequence[str]) -> str:
    for mark in marks:
        text = text.partition(mark)[0]
    return text
