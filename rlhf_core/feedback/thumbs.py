"""Thumbs: the ratings that an application's users give to recorded replies.

The log of judgements holds a thumb with no text and no name, only the id of its reply. A snapshot lists it as `good:ID`
or `bad:ID`, so a stage keeps the verdict that it began with when a second thumb replaces the first.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..config.params import Params


class RatedReply(NamedTuple):
    """A thumb, as a snapshot lists it."""

    reply_id: str
    is_good: bool


def is_thumb(item: str) -> bool:
    """Return whether an item of a snapshot is a thumb, and not the id of an annotator's judgement."""
    return item.startswith(("good:", "bad:"))


def rated_reply(item: str) -> RatedReply:
    """Read a snapshot's item that is a thumb."""
    choice, _, reply_id = item.partition(":")
    return RatedReply(reply_id, choice == "good")


def thumbs_among(items: Iterable[str]) -> Iterator[RatedReply]:
    """Yield the thumbs among a snapshot's items."""
    return (rated_reply(item) for item in items if is_thumb(item))


def why_thumbs_are_unused(params: Params) -> str | None:
    """Name the settings without which no round learns from thumbs, or return None if rounds do learn from them."""
    needed = []
    if not params.dpo.is_unpaired:
        needed.append("dpo.loss to kto")
    if params.rounds.candidate != "dpo":
        needed.append("rounds.candidate to dpo")
    if not needed:
        return None
    return f"Thumbs are kept, but no round learns from them until you set {' and '.join(needed)} in params.yaml."
