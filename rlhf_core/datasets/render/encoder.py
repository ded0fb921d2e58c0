"""Tokenises text piece by piece, so that a prompt's ids never depend on what follows it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

#: A Unicode noncharacter. Inside a control token's spelling it keeps the tokenizer from recognising the token.
BREAK = "\ufdd0"
#: How many characters of the text before a piece the tokenizer sees with it.
CONTEXT = 48


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these texts, the longest first. With no texts it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    alternatives = "|".join(re.escape(text) for text in longest_first)
    return re.compile(alternatives or "(?!)")


class Encoder:
    """Tokenises pieces of text. `stops` are spellings that count as control tokens, beside the special ones."""

    def __init__(self, tokenizer: Any, stops: Iterable[str] = ()) -> None:
        self.tokenizer = tokenizer
        spellings = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        spellings.update(stops, tokenizer.all_special_tokens)
        #: Matches the spelling of any control token that `BREAK` can be put inside.
        self.control = any_of(text for text in spellings if len(text) > 1)
        self._anchors = ["", "\n", tokenizer.eos_token or "\n"]

    def escape(self, value: Any) -> Any:
        """Put `BREAK` into each control token spelled in a value's strings, so that it is encoded as plain text."""
        if isinstance(value, str):
            return self.control.sub(_with_break, value)
        if isinstance(value, dict):
            return {key: self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def spelling(self, token: int | None) -> str:
        """Return a token's entry in the vocabulary, or "" for None."""
        if token is None:
            return ""
        return self.tokenizer.convert_ids_to_tokens(token) or ""

    def merges_across(self, before: str, text: str) -> bool:
        """Check whether a token of the two texts, once they are joined, would span their boundary."""
        context = _context_in(before)
        text_start = text[:CONTEXT].partition(BREAK)[0]
        context_ids, joined_ids = self.plain([context, context + text_start])
        return joined_ids[: len(context_ids)] != context_ids

    def plain(self, texts: list[str]) -> list[list[int]]:
        """Tokenise texts as they are, adding no special tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is not None and not backend.truncation and not backend.padding:
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def continuations(self, pieces: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Return, for each (text before, text), the ids that the text has in that place.

        They equal those of the joined text, unless a token of the joined text would span the boundary.
        """
        segments_by_piece = [_split_at_breaks(before, text) for before, text in pieces]

        # Each segment is tokenised after its context, and the context alone, all in one batch.
        texts: list[str] = []
        for segments in segments_by_piece:
            for context, segment in segments:
                texts += (context, context + segment)
        distinct_texts = list(dict.fromkeys(texts))
        ids_by_text = dict(zip(distinct_texts, self.plain(distinct_texts), strict=True))

        results = []
        for segments in segments_by_piece:
            ids = []
            for context, segment in segments:
                context_ids = ids_by_text[context]
                joined_ids = ids_by_text[context + segment]
                if joined_ids[: len(context_ids)] == context_ids:
                    ids += joined_ids[len(context_ids) :]
                else:
                    ids += self._encode_apart(segment, context_ids, joined_ids)
            results.append(ids)
        return results

    def _encode_apart(self, text: str, context_ids: list[int], joined_ids: list[int]) -> list[int]:
        """Encode `text` apart from its context. SentencePiece would put a space before it, which an anchor prevents."""
        joined_text = self.tokenizer.decode(joined_ids)
        for anchor in self._anchors:
            anchor_ids, anchored_ids = self.plain([anchor, anchor + text])
            if anchored_ids[: len(anchor_ids)] != anchor_ids:
                continue
            ids = anchored_ids[len(anchor_ids) :]
            if self.tokenizer.decode(context_ids + ids) == joined_text:
                return ids
        return self.plain([text])[0]


def _with_break(control_token: re.Match[str]) -> str:
    spelling = control_token[0]
    return spelling[0] + BREAK + spelling[1:]


def _context_in(before: str) -> str:
    """Return the end of a text that the tokenizer sees with the next piece. It holds no `BREAK`."""
    return before[-CONTEXT:].rpartition(BREAK)[2]


def _split_at_breaks(before: str, text: str) -> list[tuple[str, str]]:
    """Split a text at each `BREAK` into (context, segment). After a break, a newline stands in for the context."""
    first, *later = text.split(BREAK)
    return [(_context_in(before), first)] + [("\n", segment) for segment in later]
