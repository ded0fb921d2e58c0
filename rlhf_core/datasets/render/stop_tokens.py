"""Finds the tokens that end a model's turn: in its tokenizer, its generation config and its chat template.

A "marker" is a token that was added to the vocabulary, such as `<|im_end|>` or `</think>`.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import InputError, first_line
from ..rows import Message, as_list
from .chat_template import (
    PROBE_ANSWER,
    PROBE_ARGUMENT,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_RESULT,
    PROBE_THOUGHT,
    ChatTemplate,
    Unrenderable,
)
from .encoder import any_of
from .turn_text import NextTurn

#: The last words of the assistant's probe turns, after which all is written by the template.
_PROBE_WORDS = re.compile(f"{PROBE_ANSWER['content']}|{PROBE_ARGUMENT}")


class StopTokens:
    """The tokens that stop sampling for one model. `template` is None for a model without a chat template."""

    def __init__(self, tokenizer: Any, template: ChatTemplate | None) -> None:
        added_tokens = tokenizer.added_tokens_decoder
        self._marker_ids = {token.content: id_ for id_, token in added_tokens.items() if token.content.strip()}
        self._any_marker = any_of(self._marker_ids)
        self._special_ids = {id_ for id_, token in added_tokens.items() if token.special}
        self._configured_ids = _configured_stops(tokenizer)

        #: What the template writes after an answer's text.
        self._after_answer = ""
        template_ids = []
        if template:
            template_ids = self._find_in_template(template)

        #: Every token that stops sampling. The first ends an ordinary answer.
        self.ids: list[int] = list(dict.fromkeys(template_ids[:1] + self._configured_ids + template_ids[1:]))
        if not self.ids:
            raise InputError("The tokenizer has no end-of-sequence token, so an answer could never end.")
        self._end_of_call = template_ids[-1] if template_ids else self.ids[0]

        #: The stop tokens that are markers, and not ordinary words, by their spelling.
        self.spelled = {text: id_ for text, id_ in self._marker_ids.items() if id_ in self.ids}
        self._any_stop = any_of(self.spelled)

    def cut(self, text: str, calls_tools: bool) -> tuple[str, int]:
        """Return a turn's text up to where sampling would stop, and the token that stops it.

        A turn whose text has no stop token gets the one that follows it in a conversation.
        """
        stop = self._any_stop.search(text)
        if stop:
            return text[: stop.start()], self.spelled[stop[0]]
        stop_id = self._end_of_call if calls_tools else self.ids[0]
        return text.removesuffix(self._after_answer), stop_id

    def _find_in_template(self, template: ChatTemplate) -> list[int]:
        """Return the token that ends an answer under this template, and then any other that ends a tool call."""
        next_turn = NextTurn(template, [PROBE_QUESTION])
        text = next_turn.text_of({**PROBE_ANSWER, "reasoning": PROBE_THOUGHT})
        before_answer, _, self._after_answer = text.rpartition(PROBE_ANSWER["content"])

        ids = self._answer_ends(template, before_answer)[:1]
        with suppress(Unrenderable):
            ids += self._call_ends(template, next_turn.text_of(PROBE_CALL), ids + self._configured_ids)
        return ids

    def _answer_ends(self, template: ChatTemplate, before_answer: str) -> list[int]:
        """Return the tokens that could end an answer, the likeliest first."""
        # A marker that also ends the thought would stop the model before it answers.
        in_thought = self._markers_in(before_answer)
        after_answer = [id_ for id_ in self._markers_in(self._after_answer) if id_ not in in_thought]

        # A stop token that only the whole conversation ends with comes too late.
        between_turns = self._markers_in(_text_between(template, PROBE_ANSWER, PROBE_QUESTION))
        configured = [id_ for id_ in after_answer if id_ in self._configured_ids and id_ in between_turns]
        if configured:
            return configured
        if after_answer:
            return after_answer
        return self._marker_opening_reply(template, PROBE_ANSWER, PROBE_QUESTION) or self._configured_ids

    def _call_ends(self, template: ChatTemplate, call_text: str, stop_ids: list[int]) -> list[int]:
        """Return the token that ends a tool call. There is none if no call is written, or `stop_ids` already end it."""
        in_call = self._markers_in(call_text)
        if PROBE_ARGUMENT not in call_text or set(in_call) & set(stop_ids):
            return []

        opening_result = self._marker_opening_reply(template, PROBE_CALL, PROBE_RESULT)
        if opening_result and opening_result[0] in stop_ids:
            return opening_result
        if in_call and in_call[-1] in self._special_ids:
            return [in_call[-1]]
        return opening_result

    def _markers_in(self, text: str) -> list[int]:
        return [self._marker_ids[spelling] for spelling in self._any_marker.findall(text)]

    def _marker_opening_reply(self, template: ChatTemplate, turn: Message, reply: Message) -> list[int]:
        """Return a list of the marker with which the reply to a turn starts, or an empty list."""
        end_of_turn = _after_probe_words(template.render([PROBE_QUESTION, turn])).rstrip()
        start_of_reply = _text_between(template, turn, reply).removeprefix(end_of_turn).lstrip()
        marker = self._any_marker.match(start_of_reply)
        if not marker:
            return []
        return [self._marker_ids[marker[0]]]


def _configured_stops(tokenizer: Any) -> list[int]:
    """Return the tokenizer's EOS, and then the stop tokens in the `generation_config.json` beside its files."""
    ids = []
    if tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)

    path = Path(tokenizer.name_or_path) / "generation_config.json"
    if tokenizer.name_or_path and path.is_file():
        try:
            stops = json.loads(path.read_bytes()).get("eos_token_id")
            ids += [int(stop) for stop in as_list(stops) if stop is not None]
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be used ({first_line(error)}).") from None
    return ids


def _text_between(template: ChatTemplate, turn: Message, reply: Message) -> str:
    """Return what the template writes between a probe turn's last words and the text of the reply to it."""
    try:
        text = template.render([PROBE_QUESTION, turn, reply], as_prompt=True)
    except Unrenderable:
        return ""
    before_reply = text.rpartition(reply["content"])[0]
    return _after_probe_words(before_reply)


def _after_probe_words(text: str) -> str:
    return _PROBE_WORDS.split(text)[-1]
