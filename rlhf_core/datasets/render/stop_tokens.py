"""Finds the tokens that end a model's turn: in its tokenizer, its generation config and its chat template."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import InputError, first_line
from .chat_template import ANSWER, ARGUMENT, CALL, QUESTION, RESULT, THOUGHT, ChatTemplate, Message, Unrenderable
from .turn_text import Opening

_OWN_WORDS = re.compile(f"{ANSWER['content']}|{ARGUMENT}")


def _configured_stops(tokenizer: Any) -> list[int]:
    """The stop tokens in the `generation_config.json` beside the tokenizer's files."""
    path = Path(tokenizer.name_or_path) / "generation_config.json"
    if not (tokenizer.name_or_path and path.is_file()):
        return []
    try:
        stops = json.loads(path.read_bytes()).get("eos_token_id")
        return [int(stop) for stop in (stops if isinstance(stops, list) else [stops]) if stop is not None]
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be used ({first_line(error)}).") from None


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Stops:
    def __init__(self, tokenizer: Any, template: ChatTemplate | None) -> None:
        added = tokenizer.added_tokens_decoder
        self._markers = {token.content: i for i, token in added.items() if token.content.strip()}
        self._any_marker = _any_of(self._markers)
        self._special = {i for i, token in added.items() if token.special}
        self._known = [i for i in (tokenizer.eos_token_id, *_configured_stops(tokenizer)) if i is not None]
        #: What the template writes after an answer's text.
        self._closing = ""
        ends = self._ends_in(template) if template else []
        #: Every token that stops sampling. The first ends an ordinary answer.
        self.ids: list[int] = list(dict.fromkeys([*ends[:1], *self._known, *ends[1:]]))
        if not self.ids:
            raise InputError("The tokenizer has no end-of-sequence token, so an answer could never end.")
        self._after_call = ends[-1] if ends else self.ids[0]
        #: Those that are markers, and not ordinary words, by their spelling.
        self.spelled = {text: i for text, i in self._markers.items() if i in self.ids}
        self._any_stop = _any_of(self.spelled)

    def cut(self, text: str, calls_tools: bool) -> tuple[str, int]:
        """Split a turn's text where sampling would stop. A turn that has no stop token gets the one that follows it."""
        if found := self._any_stop.search(text):
            return text[: found.start()], self.spelled[found[0]]
        return text.removesuffix(self._closing), self._after_call if calls_tools else self.ids[0]

    def _markers_in(self, text: str) -> list[int]:
        return [self._markers[found] for found in self._any_marker.findall(text)]

    def _ends_in(self, template: ChatTemplate) -> list[int]:
        """The token that ends an answer under this template and, if it writes tool calls, the one that ends a call."""
        opening = Opening(template, [QUESTION])
        thought, _, self._closing = opening.text_of({**ANSWER, "reasoning": THOUGHT}).rpartition(ANSWER["content"])
        # A marker that also ends the thought would stop the model before it answers.
        closing = [i for i in self._markers_in(self._closing) if i not in self._markers_in(thought)]
        # A stop token that only the whole conversation ends with comes too late.
        between_turns = self._markers_in(self._between(template, ANSWER, QUESTION))
        known = [i for i in closing if i in self._known and i in between_turns]
        ends = (known or closing or self._next_marker(template, ANSWER, QUESTION) or self._known)[:1]
        with suppress(Unrenderable):
            ends += self._end_of_call(template, opening.text_of(CALL), [*ends, *self._known])
        return ends

    def _end_of_call(self, template: ChatTemplate, text: str, stops: list[int]) -> list[int]:
        inside = self._markers_in(text)
        if ARGUMENT not in text or set(inside) & set(stops):
            return []
        following = self._next_marker(template, CALL, RESULT)
        last = [i for i in inside[-1:] if i in self._special]
        return [i for i in following if i in stops] or last or following

    @staticmethod
    def _between(template: ChatTemplate, turn: Message, reply: Message) -> str:
        """What the template writes between the last of a turn's own words and the text of the reply to it."""
        with suppress(Unrenderable):
            text = template.render([QUESTION, turn, reply], as_prompt=True)
            return _OWN_WORDS.split(text.rpartition(reply["content"])[0])[-1]
        return ""

    def _next_marker(self, template: ChatTemplate, turn: Message, reply: Message) -> list[int]:
        """The marker with which the reply to a turn starts, if it starts with one."""
        ending = _OWN_WORDS.split(template.render([QUESTION, turn]))[-1].rstrip()
        found = self._any_marker.match(self._between(template, turn, reply).removeprefix(ending).lstrip())
        return [self._markers[found[0]]] if found else []
