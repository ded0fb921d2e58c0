"""Between an episode's messages and its tokens. What was sampled is never rendered again, and only added to."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..datasets.render.chat_template import ANSWER, QUESTION, Message, Tools, Unrenderable
from ..datasets.render.encoder import Encoder
from ..datasets.render.renderer import Renderer
from ..datasets.render.turn_text import Opening
from ..errors import InputError
from .call_syntaxes import KEY, NAME, VALUE
from .tool_calls import THOUGHT, CallFormat, infer_format

#: The words of a turn that stands in for the policy's.
MARK = "ProbeTurn"


def _call(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    # Some templates insist on an id of nine letters and digits.
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


class Dialogue:
    def __init__(self, renderer: Renderer) -> None:
        if renderer.chat is None:
            raise InputError("ppo.environment needs a chat template, and the model has none. Set model.chat_template.")
        self.renderer, self.chat, tokenizer = renderer, renderer.chat, renderer.tokenizer
        # Tags such as </tool_response> are tokens of their own, though not marked as special.
        tags = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content[:1] in ("<", "[")]
        self._escape = Encoder(tokenizer, [*tags, *self.chat.stops.spelled]).escape

    def _written(self, opening: Opening, message: Message) -> str:
        """A turn as the model would write it, without its stop token."""
        return self.chat.stops.cut(opening.text_of(message), "tool_calls" in message)[0]

    @cached_property
    def call_format(self) -> CallFormat:
        opening = Opening(self.chat.template, [QUESTION])
        call = {**ANSWER, "content": "", "tool_calls": [_call(0, NAME, {KEY: VALUE})]}
        ordinary = {**ANSWER, "reasoning": THOUGHT}
        prompt = self.chat.template.render([QUESTION], None, as_prompt=True)
        return infer_format(prompt, self._written(opening, call), self._written(opening, ordinary))

    @cached_property
    def writes_whole_schemas(self) -> bool:
        """Whether the template shows all of an argument's schema. Some pick out its type and description."""
        argument = {"type": "string", "description": THOUGHT, "pattern": VALUE}
        parameters = {"type": "object", "properties": {KEY: argument}, "required": [KEY]}
        tool = {"type": "function", "function": {"name": NAME, "description": THOUGHT, "parameters": parameters}}
        with suppress(Unrenderable):
            return VALUE in self.chat.template.render([QUESTION], [tool], as_prompt=True)
        return False

    def first_prompt(self, messages: list[Message], tools: Tools) -> list[int]:
        """Tokenise an episode's first messages. Raises `Unrenderable`, also if its calls could not be read."""
        ids = self.renderer.prompt_ids(messages, tools)
        assert not tools or self.call_format
        return ids

    def message(self, text: str, tools: Tools, earlier_calls: int) -> Message:
        """Make a message of a finished turn's text. Raises `Malformed`."""
        content, calls = self.call_format.read(text, tools) if tools else (text, [])
        numbered = [_call(number, *call) for number, call in enumerate(calls, earlier_calls)]
        return {"role": "assistant", "content": content, **({"tool_calls": numbered} if calls else {})}

    def _after_turn(self, opening: Opening, calls: list[dict[str, Any]], observations: list[Message]) -> str:
        """What the template writes from the end of a turn up to the policy's next."""
        mark = MARK
        while mark in str(observations):
            mark += str(len(mark))
        marked = [call | {"function": self._escape(call["function"]) | {"arguments": {KEY: mark}}} for call in calls]
        turn = {**ANSWER, "content": "", "tool_calls": marked} if calls else {**ANSWER, "content": mark}

        def followed_by(messages: list[Message]) -> str:
            whole = self.chat.template.render([*opening.history, turn, *messages], opening.tools, as_prompt=True)
            return whole.rpartition(mark)[2] if mark in whole else ""

        # A template may quote or escape a text, so whether it writes these roles is tried with a plain word.
        if followed_by([each | {"content": THOUGHT} for each in observations]).count(THOUGHT) < len(observations):
            raise Unrenderable("the chat template does not write out the environment's messages")
        after = followed_by(observations)
        own_end = self._written(opening, turn).rpartition(mark)[2]
        return after[len(os.path.commonprefix([own_end, after])) :]  # noqa: RUF071 (of texts)

    def observation(
        self, first: list[Message], tools: Tools, turn: Message, stop: int, observations: list[Message]
    ) -> list[int]:
        """Tokenise what follows a turn that ended with `stop`: the observations, and the cue for the next turn."""
        opening, escaped, text = self.chat.opening(first, tools, set()), self._escape(observations), None
        with suppress(Unrenderable):
            text = self._after_turn(opening, turn.get("tool_calls", []), escaped)
        if text is None:  # the template has no such role, or wants the user and the assistant to alternate
            joined = {"role": "user", "content": "\n\n".join(each["content"] for each in escaped)}
            text = self._after_turn(opening, [], [joined])
        sampled = self.renderer.encoder.spelling(stop)
        if text.lstrip().startswith(sampled):
            text = text.lstrip().removeprefix(sampled)
        return self.renderer.encoder.continuations([(sampled, text)])[0]
