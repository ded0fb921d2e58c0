"""Tokenises text piece by piece, so that a prompt's ids never depend on what follows it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

#: A Unicode noncharacter. Inside a control token's spelling it keeps the tokenizer from recognising the token.
BREAK = "\ufdd0"
#: Characters of the text before a piece that the tokenizer sees with it.
CONTEXT = 48


class Encoder:
    def __init__(self, tokenizer: Any, stops: Iterable[str] = ()) -> None:
        self.tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special} | set(stops)
        spellings = sorted((text for text in special | set(tokenizer.all_special_tokens) if len(text) > 1), key=len)
        self.control = re.compile("|".join(map(re.escape, reversed(spellings))) or "(?!)")
        self._anchors = ["", "\n", tokenizer.eos_token or "\n"]

    def escape(self, value: Any) -> Any:
        """Put `BREAK` into each control token spelled in a value's strings, so that it is encoded as plain text."""
        if isinstance(value, str):
            return self.control.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.tokenizer.convert_ids_to_tokens(token) or ""

    def merges_across(self, before: str, text: str) -> bool:
        """Whether a token of the two texts, once joined, would span their boundary."""
        before = before[-CONTEXT:].rpartition(BREAK)[2]
        start, joined = self.plain([before, before + text[:CONTEXT].partition(BREAK)[0]])
        return joined[: len(start)] != start

    def plain(self, texts: list[str]) -> list[list[int]]:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None or backend.truncation or backend.padding:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def continuations(self, pieces: Sequence[tuple[str, str]]) -> list[list[int]]:
        """For each (text before, text), the ids that the text has in that place.

        They equal those of the joined text, unless a token of the joined text would span the boundary.
        """
        split = []
        for before, text in pieces:
            head, *rest = text.split(BREAK)
            split.append([(before[-CONTEXT:].rpartition(BREAK)[2], head), *(("\n", part) for part in rest)])
        texts = list({text: None for parts in split for before, part in parts for text in (before, before + part)})
        known = dict(zip(texts, self.plain(texts), strict=True))
        results = []
        for parts in split:
            ids = []
            for before, part in parts:
                start, joined = known[before], known[before + part]
                ids += joined[len(start) :] if joined[: len(start)] == start else self._apart(start, joined, part)
            results.append(ids)
        return results

    def _apart(self, start: list[int], joined: list[int], text: str) -> list[int]:
        """Encode `text` on its own. SentencePiece would put a space before it, which an anchor prevents."""
        wanted = self.tokenizer.decode(joined)
        for anchor in self._anchors:
            head, ids = self.plain([anchor, anchor + text])
            if ids[: len(head)] == head and self.tokenizer.decode(start + ids[len(head) :]) == wanted:
                return ids[len(head) :]
        return self.plain([text])[0]
