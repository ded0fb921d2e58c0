"""Rows as `rlhf data show` prints them."""

import itertools
import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from ..config.data import DataSettings, Source
from ..errors import InputError
from ..trajectories import Group
from .io.listing import Listing
from .io.locations import list_files
from .reading import RowCounts, flaw, read_examples, words
from .render.renderer import Renderer, Unrenderable
from .rows import Notices, ParsedRow
from .tokenising import Remarks, Tokeniser

#: Valid inside a JSON string, but many programs would take them for the end of the line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def shown_lines(
    root: Path,
    source: Source,
    notices: Notices,
    *,
    drop_bad_rows: bool = False,
    limit: int | None = None,
    fields: bool = False,
    renderer: Renderer | None = None,
    settings: DataSettings | None = None,
) -> Iterator[str]:
    """Yield a line of JSON for each row of a source.

    With `renderer`, each has its tokens too. With `settings` as well, `notices` hears which rows do not fit them.
    """
    listing = list_files(root, source)
    account, unusable = RowCounts(), RowCounts()
    remarks = Remarks()
    tokeniser = Tokeniser(renderer, settings, unusable) if renderer and settings else None
    for note in listing.notes:
        notices.note(note)
    examples = _examples(listing, source, drop_bad_rows, account, notices)
    shown = 0
    for where, example in itertools.islice(examples, limit):
        row = _understood(example, source.kind) | ({"fields": example.fields} if fields else {})
        reason = flaw(example)
        try:
            row |= {"tokens": _tokens(example, renderer, remarks, where)} if renderer else {}
        except Unrenderable as error:
            reason, where, row["tokens"] = "not_renderable", f"{where}: {error}", None
        if reason:
            unusable.drop(reason, where)
        elif tokeniser:
            list(tokeniser.records([(shown, where, example)]))  # counts what `prepare` would drop or cut
        shown += 1
        yield json.dumps(row, ensure_ascii=False, default=str).translate(_LINE_BREAKS)
    examples.close()  # a file that the limit cut short says now how it was read
    for line in account.drops():
        notices.warn(f"not shown: {line}.")
    for reason, count in account.left_out.items():
        notices.warn(f"not shown, and left out of training: {count:,} {words(reason)}.")
    for line in unusable.drops():
        notices.warn(f"shown, but dropped before training: {line}.")
    remarks.tell(notices)
    if tokeniser:
        tokeniser.tell_of_cuts(notices, "shown whole, but ")
    if not shown:
        raise InputError(f"{source.path} holds no rows of {source.kind} data.")
    notices.note(f"{account.read:,} rows read, {shown:,} shown.")


def _examples(
    listing: Listing, source: Source, drop_bad_rows: bool, account: RowCounts, notices: Notices
) -> Generator[tuple[str, ParsedRow], None, None]:
    for file in listing.files:
        yield from read_examples(file, source, drop_bad_rows, account, notices)


def _understood(example: ParsedRow, kind: str) -> dict[str, Any]:
    if kind == "pretrain":
        return {"text": example.text}
    tools = {"tools": example.tools} if example.tools else {}
    if kind == "sft":
        return {"messages": example.prompt + example.answers[0], **tools}
    return {"prompt": example.prompt, **dict(zip(("chosen", "rejected"), example.answers, strict=False)), **tools}


def _tokens(example: ParsedRow, renderer: Renderer, remarks: Remarks, where: str) -> list[list[dict[str, Any]]]:
    """For each sequence that the model sees, its runs of trained and of untrained tokens."""
    if example.text is None:
        row = renderer.layout(example.prompt, example.answers, example.tools)
        remarks.add(row, where)
        groups = renderer.encode(row.groups)
    else:
        (ids,) = renderer.documents([example.text])
        groups = [Group(ids[:1], [ids[1:]])]
    return [_runs(group, number, renderer) for group in groups for number in range(len(group.answers) or 1)]


def _runs(group: Group, number: int, renderer: Renderer) -> list[dict[str, Any]]:
    answer = group.answers[number] if group.answers else []
    mask = [False] * len(group.prompt) + (group.trained[number] if group.trained else [True] * len(answer))
    runs = []
    for trained, run in itertools.groupby(zip(group.prompt + answer, mask, strict=True), lambda pair: pair[1]):
        ids = [token for token, _ in run]
        runs.append({"trained": trained, "text": renderer.spell(ids), "ids": ids})
    return runs
