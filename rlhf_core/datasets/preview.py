"""Formats the rows of a source for `rlhf data show`."""

import itertools
import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from ..config.data import DataSettings, Source
from ..errors import InputError
from ..trajectories import Group
from .io.locations import Listing
from .io.sources import list_files
from .reading import RowCounts, drop_reason, read_parsed_rows, reason_in_words
from .render.chat_template import Unrenderable
from .render.renderer import Renderer
from .rows import Notices, ParsedRow
from .tokenising import RenderingRemarks, Tokeniser

#: These are valid inside a JSON string, but many programs would take them for the end of the line.
_ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def preview_lines(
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

    With `renderer`, each line has the row's tokens too. With `settings` as well, `notices` is told which rows do not
    fit the length limits.
    """
    listing = list_files(root, source)
    for note in listing.notes:
        notices.note(note)

    reading_counts = RowCounts()
    shown_but_dropped = RowCounts()
    remarks = RenderingRemarks()
    tokeniser = None
    if renderer and settings:
        tokeniser = Tokeniser(renderer, settings, shown_but_dropped)

    rows = _read_files(listing, source, drop_bad_rows, reading_counts, notices)
    shown = 0
    for where, row in itertools.islice(rows, limit):
        output = _describe_row(row, source.kind)
        if fields:
            output["fields"] = row.fields

        reason = drop_reason(row)
        if renderer:
            try:
                output["tokens"] = _describe_tokens(row, renderer, remarks, where)
            except Unrenderable as error:
                output["tokens"] = None
                reason = "not_renderable"
                where = f"{where}: {error}"
        if reason:
            shown_but_dropped.drop(reason, where)
        elif tokeniser:
            list(tokeniser.records([(shown, where, row)]))  # counts what `prepare` would drop or cut

        shown += 1
        yield json.dumps(output, ensure_ascii=False, default=str).translate(_ESCAPED_LINE_BREAKS)
    rows.close()  # a file that the limit cut short says now how it was read

    _report_unused_rows(reading_counts, shown_but_dropped, notices)
    remarks.report(notices)
    if tokeniser:
        tokeniser.report_cuts(notices, "shown whole, but ")
    if not shown:
        raise InputError(f"{source.path} holds no rows of {source.kind} data.")
    notices.note(f"{reading_counts.read:,} rows read, {shown:,} shown.")


def _read_files(
    listing: Listing, source: Source, drop_bad_rows: bool, counts: RowCounts, notices: Notices
) -> Generator[tuple[str, ParsedRow], None, None]:
    for file in listing.files:
        yield from read_parsed_rows(file, source, drop_bad_rows, counts, notices)


def _report_unused_rows(reading_counts: RowCounts, shown_but_dropped: RowCounts, notices: Notices) -> None:
    for line in reading_counts.describe_drops():
        notices.warn(f"not shown: {line}.")
    for reason, count in reading_counts.left_out.items():
        notices.warn(f"not shown, and left out of training: {count:,} {reason_in_words(reason)}.")
    for line in shown_but_dropped.describe_drops():
        notices.warn(f"shown, but dropped before training: {line}.")


def _describe_row(row: ParsedRow, kind: str) -> dict[str, Any]:
    """Return a row in the standard JSON shape of its kind."""
    if kind == "pretrain":
        return {"text": row.text}

    output: dict[str, Any] = {}
    if kind == "sft":
        output["messages"] = row.prompt + row.answers[0]
    else:
        output["prompt"] = row.prompt
    if kind == "preference":
        output["chosen"], output["rejected"] = row.answers
    if row.tools:
        output["tools"] = row.tools
    return output


def _describe_tokens(
    row: ParsedRow, renderer: Renderer, remarks: RenderingRemarks, where: str
) -> list[list[dict[str, Any]]]:
    """Return, for each sequence that the model sees, its runs of trained and of untrained tokens."""
    if row.text is None:
        rendered = renderer.layout(row.prompt, row.answers, row.tools)
        remarks.add(rendered, where)
        groups = renderer.encode(rendered.groups)
    else:
        (ids,) = renderer.documents([row.text])
        groups = [Group(ids[:1], [ids[1:]])]

    sequences = []
    for group in groups:
        prompt_mask = [False] * len(group.prompt)
        if not group.answers:
            sequences.append(_token_runs(group.prompt, prompt_mask, renderer))
        for number, answer in enumerate(group.answers):
            answer_mask = group.trained[number] if group.trained else [True] * len(answer)
            sequences.append(_token_runs(group.prompt + answer, prompt_mask + answer_mask, renderer))
    return sequences


def _token_runs(ids: list[int], loss_mask: list[bool], renderer: Renderer) -> list[dict[str, Any]]:
    """Split a sequence wherever its loss mask changes."""
    runs = []
    start = 0
    for trained, flags in itertools.groupby(loss_mask):
        end = start + len(list(flags))
        run_ids = ids[start:end]
        runs.append({"trained": trained, "text": renderer.spell(run_ids), "ids": run_ids})
        start = end
    return runs
