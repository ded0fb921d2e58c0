"""Converts between an episode's messages and its tokens.

Sampled tokens are never rendered again. Each observation is tokenised on its own, and appended to them.
"""

import os
from functools import cached_property
from typing import Any

from ..datasets.render.chat_template import PROBE_ANSWER, PROBE_QUESTION, Unrenderable
from ..datasets.render.encoder import Encoder
from ..datasets.render.renderer import Renderer
from ..datasets.render.turn_text import NextTurn
from ..datasets.rows import Message, Tools
from ..errors import InputError
from .call_syntaxes import PROBE_KEY, PROBE_TOOL, PROBE_VALUE
from .tool_calls import PROBE_THOUGHT, CallFormat, infer_format

#: The text of a placeholder for the policy's turn. It shows where that turn ends in the template's output.
TURN_MARKER = "ProbeTurn"


def tool_call(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Build an entry of a message's `tool_calls`. Some templates insist on an id of nine letters and digits."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


class Dialogue:
    """Tokenises the prompts and observations of episodes, and parses their turns, under one chat template."""

    def __init__(self, renderer: Renderer) -> None:
        if renderer.chat is None:
            raise InputError("An environment needs a chat template, and the model has none. Set model.chat_template.")
        self.renderer = renderer
        self.chat = renderer.chat

        # Tags such as </tool_response> are tokens of their own, though they are not marked as special.
        added_tokens = renderer.tokenizer.added_tokens_decoder.values()
        tags = [token.content for token in added_tokens if token.content.startswith(("<", "["))]
        self._escape = Encoder(renderer.tokenizer, [*tags, *self.chat.stops.spelled]).escape

    @cached_property
    def call_format(self) -> CallFormat:
        """The format in which the template writes tool calls. Raises `Unrenderable` if it cannot be read back."""
        return infer_format(self.probe_prompt, self.probe_with_call, self.probe_with_thought)

    @cached_property
    def probe_prompt(self) -> str:
        """The text of a short question, as a prompt."""
        return self.chat.template.render([PROBE_QUESTION], None, as_prompt=True)

    @cached_property
    def probe_with_call(self) -> str:
        """The text of a turn that calls `PROBE_TOOL`."""
        probe_call = tool_call(0, PROBE_TOOL, {PROBE_KEY: PROBE_VALUE})
        return self.probe_turn({**PROBE_ANSWER, "content": "", "tool_calls": [probe_call]})

    @cached_property
    def probe_with_thought(self) -> str:
        """The text of a turn that has the thought `PROBE_THOUGHT`, and then an answer."""
        return self.probe_turn({**PROBE_ANSWER, "reasoning": PROBE_THOUGHT})

    def probe_turn(self, message: Message) -> str:
        """Render a turn as the model would write it after `probe_prompt`."""
        return self._turn_text(NextTurn(self.chat.template, [PROBE_QUESTION]), message)

    @cached_property
    def writes_whole_schemas(self) -> bool:
        """Whether the template shows all of an argument's schema. Some show only its type and description."""
        argument = {"type": "string", "description": PROBE_THOUGHT, "pattern": PROBE_VALUE}
        parameters = {"type": "object", "properties": {PROBE_KEY: argument}, "required": [PROBE_KEY]}
        function = {"name": PROBE_TOOL, "description": PROBE_THOUGHT, "parameters": parameters}
        try:
            prompt = self.chat.template.render(
                [PROBE_QUESTION], [{"type": "function", "function": function}], as_prompt=True
            )
        except Unrenderable:
            return False
        return PROBE_VALUE in prompt

    def first_prompt(self, messages: list[Message], tools: Tools) -> list[int]:
        """Tokenise an episode's first messages.

        Raises `Unrenderable` if the template cannot write them, or if there are tools whose calls could not be read.
        """
        tokens = self.renderer.prompt_ids(messages, tools)
        if tools:
            _ = self.call_format  # raises now, before anything is sampled
        return tokens

    def message(self, text: str, tools: Tools, earlier_calls: int) -> Message:
        """Parse the text of a turn into a message with its tool calls. Raises `MalformedCall` for a broken call."""
        if not tools:
            return {"role": "assistant", "content": text}

        content, calls = self.call_format.read(text, tools)
        message: Message = {"role": "assistant", "content": content}
        if calls:
            message["tool_calls"] = [
                tool_call(number, name, arguments) for number, (name, arguments) in enumerate(calls, earlier_calls)
            ]
        return message

    def observation(
        self, first_messages: list[Message], tools: Tools, turn: Message, stop_token: int, observations: list[Message]
    ) -> list[int]:
        """Tokenise what follows a turn's stop token: the observations, and the start of the policy's next turn."""
        opening = self.chat.opening(first_messages, tools, set())
        escaped = self._escape(observations)
        try:
            text = self._text_after_turn(opening, turn.get("tool_calls", []), escaped)
        except Unrenderable:
            # The template has no such role, or wants the user and the assistant to alternate.
            joined = "\n\n".join(observation["content"] for observation in escaped)
            text = self._text_after_turn(opening, [], [{"role": "user", "content": joined}])

        # The policy has already written the stop token.
        stop_text = self.renderer.encoder.spelling(stop_token)
        if text.lstrip().startswith(stop_text):
            text = text.lstrip().removeprefix(stop_text)
        return self.renderer.encoder.continuations([(stop_text, text)])[0]

    def _turn_text(self, opening: NextTurn, message: Message) -> str:
        """Render a turn as the model would write it, without its stop token."""
        text, _ = self.chat.stops.cut(opening.text_of(message), "tool_calls" in message)
        return text

    def _placeholder_turn(self, calls: list[dict[str, Any]], marker: str) -> Message:
        """Build a turn that calls the same tools as the policy's, and whose last value or text is the marker."""
        if not calls:
            return {**PROBE_ANSWER, "content": marker}
        marked_calls = []
        for call in calls:
            function = self._escape(call["function"]) | {"arguments": {PROBE_KEY: marker}}
            marked_calls.append(call | {"function": function})
        return {**PROBE_ANSWER, "content": "", "tool_calls": marked_calls}

    def _text_after_turn(self, opening: NextTurn, calls: list[dict[str, Any]], observations: list[Message]) -> str:
        """Return what the template writes between the end of a turn and the policy's next turn."""
        marker = TURN_MARKER
        while marker in str(observations):
            marker += str(len(marker))
        turn = self._placeholder_turn(calls, marker)

        def text_after_marker(messages: list[Message]) -> str:
            text = self.chat.template.render([*opening.history, turn, *messages], opening.tools, as_prompt=True)
            if marker not in text:
                return ""
            return text.rpartition(marker)[2]

        # A template may quote or escape a text, so a plain word is used to see whether it writes these roles at all.
        probes = [observation | {"content": PROBE_THOUGHT} for observation in observations]
        if text_after_marker(probes).count(PROBE_THOUGHT) < len(observations):
            raise Unrenderable("the chat template does not write out the environment's messages")

        # The text after the marker starts with the rest of the turn, such as the tags that close a call.
        text = text_after_marker(observations)
        rest_of_turn = self._turn_text(opening, turn).rpartition(marker)[2]
        shared_start = os.path.commonprefix([rest_of_turn, text])  # noqa: RUF071 (these are texts, not paths)
        return text.removeprefix(shared_start)
