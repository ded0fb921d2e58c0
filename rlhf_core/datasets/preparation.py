"""Turns the raw files of a workspace into prepared data: read, select, tokenise, cut, split.

Parsed rows wait in a temporary file, the spool, so that memory holds only a few numbers for each.
"""

import contextlib
import gc
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..config.data import DataSettings, Kind, Source
from ..errors import InputError
from . import selection
from .io.locations import Listing
from .io.sources import KINDS, list_sources
from .prepared import BATCH_ROWS, PreparedRow, write_rows, write_splits
from .reading import RowCounts, drop_reason, read_parsed_rows, reason_in_words
from .render.renderer import Renderer
from .rows import Notices, ParsedRow
from .selection import Hashes, KindSplits, Mask
from .tokenising import RowBatch, Tokeniser

ListedSources = list[tuple[Source, Listing]]

#: Where a kind has no data of its own, the kinds that stand in for it, in order.
STAND_INS: dict[Kind, tuple[Kind, ...]] = {"sft": ("preference",), "prompts": ("preference", "sft")}
#: Pairs come first, so that a fault in them is not reported as a fault of a kind that they stand in for.
_READING_ORDER = sorted(KINDS, key=lambda kind: kind != "preference")
#: Tokenising takes about 100 times the memory of its input, so a batch is capped in bytes as well as in rows.
_BATCH_BYTES = 2**21
_ROWS_BETWEEN_SIGNS_OF_LIFE = 10_000


class Progress(Notices, Protocol):
    """Receives the progress of preparation, as well as its notices."""

    def phase(self, name: str, total: int, unit: str) -> None:
        """Start a phase that has `total` units of work."""

    def advance(self, count: int) -> None:
        """Count units of work as done."""


@dataclass(frozen=True)
class _SpoolIndex:
    """What selection has to know of the spooled rows. Each array has an entry for each row."""

    #: The three hashes of `selection.RowHashes`.
    whole: Hashes
    prompt: Hashes
    exchange: Hashes
    source_number: NDArray[np.uint64]
    in_held_out_file: Mask


@dataclass
class _TokenisedKind:
    """A kind whose rows are written. Its splits are written once those of all kinds are known."""

    counts: RowCounts
    tokeniser: Tokeniser
    splits: KindSplits
    #: For each prepared row, the number of its source.
    source_numbers: NDArray[np.uint64]
    source_count: int
    #: The kind that stood in for this one, if any did.
    taken_from: Kind | None = None


@contextlib.contextmanager
def _old_objects_not_collected() -> Iterator[None]:
    """Freeze existing objects, or the garbage collector rescans transformers and torch every few thousand rows."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_old_objects_not_collected()
def prepare_data(
    root: Path, out: Path, settings: DataSettings, renderer: Renderer, progress: Progress
) -> dict[str, Any]:
    """Write `out/KIND` for every kind of data, and return the counts and lengths of each."""
    sources = {kind: list_sources(root, kind, settings) for kind in KINDS}
    out.mkdir(parents=True, exist_ok=True)

    tokenised: dict[Kind, _TokenisedKind] = {}
    for kind in _READING_ORDER:
        tokenised[kind] = _tokenise_kind(kind, sources[kind], out / kind, settings, renderer, progress)
        stand_in = _find_stand_in(kind, tokenised)
        if stand_in:
            progress.note(f"There is no {kind} data, so it is taken from the {stand_in} data.")
            borrowed = _as_kind(kind, sources[stand_in])
            # Only a stage that samples needs such prompts, and that stage refuses them if too many are dropped.
            is_optional = kind == "prompts"
            tokenised[kind] = _tokenise_kind(kind, borrowed, out / kind, settings, renderer, progress, is_optional)
            tokenised[kind].taken_from = stand_in

    _remove_leaks_between_kinds(tokenised, settings, progress)

    for kind, result in tokenised.items():
        write_splits(out / kind, np.flatnonzero(result.splits.train), np.flatnonzero(result.splits.held_out))
        _report(kind, result, progress)
    return {kind: _summarise(tokenised[kind]) for kind in KINDS}


def _find_stand_in(kind: Kind, tokenised: dict[Kind, _TokenisedKind]) -> Kind | None:
    """Return the kind whose data `kind` should use, or None if it has its own or no other can stand in."""
    if tokenised[kind].counts.read:
        return None
    for other_kind in STAND_INS.get(kind, ()):
        if tokenised[other_kind].splits.train.any():
            return other_kind
    return None


def _as_kind(kind: Kind, sources: ListedSources) -> ListedSources:
    """Return another kind's sources, to be read as `kind`. Their notes are left out, as the user has seen them."""
    return [(source.model_copy(update={"kind": kind}), Listing(listing.files)) for source, listing in sources]


def _tokenise_kind(
    kind: Kind,
    sources: ListedSources,
    folder: Path,
    settings: DataSettings,
    renderer: Renderer,
    progress: Progress,
    is_optional: bool = False,
) -> _TokenisedKind:
    """Write one kind's rows to `folder`, and decide which of them are held out."""
    counts = RowCounts()
    tokeniser = Tokeniser(renderer, settings, counts)
    spool_numbers = array("q")  # for each prepared row, the number of its parsed row in the spool

    with tempfile.TemporaryFile(dir=folder.parent) as spool:
        index = _write_spool(kind, sources, spool, settings, counts, progress)
        dropped_in_reading = counts.dropped.total()
        usable_share = 1 - dropped_in_reading / max(dropped_in_reading + len(index.whole), 1)
        counts.require_few_drops(kind, 1 - usable_share, settings)

        selected = _select(index, sources, settings, counts)
        write_rows(folder, _tokenise_selected(kind, spool, selected, tokeniser, spool_numbers, progress))

    # What tokenising drops is known only for the selected rows, and is taken to hold for the others.
    dropped_in_tokenising = counts.dropped.total() - dropped_in_reading
    usable_share *= 1 - dropped_in_tokenising / max(int(selected.sum()), 1)
    if not is_optional:
        counts.require_few_drops(kind, 1 - usable_share, settings)
        if counts.read and not spool_numbers:
            raise _nothing_left(kind, counts)

    kept = np.asarray(spool_numbers)
    splits = _split(kind, index, kept, sources, settings, progress)
    return _TokenisedKind(counts, tokeniser, splits, index.source_number[kept], len(sources))


def _nothing_left(kind: Kind, counts: RowCounts) -> InputError:
    reasons = counts.describe_drops()
    reasons += [f"{count:,} {reason_in_words(reason)}" for reason, count in counts.left_out.items()]
    return InputError(f"None of the {counts.read:,} rows of {kind} data is left: {'; '.join(reasons)}.")


def _write_spool(
    kind: Kind, sources: ListedSources, spool: IO[bytes], settings: DataSettings, counts: RowCounts, progress: Progress
) -> _SpoolIndex:
    """Pickle every usable row of the sources into `spool`, and return their index."""
    file_count = sum(len(listing.files) for _, listing in sources)
    if file_count:
        progress.phase(f"reading {kind}", file_count, "files")

    drop_bad_rows = settings.bad_rows == "drop"
    entries = array("Q")  # five numbers for each row, in the order of the fields of `_SpoolIndex`
    for source_number, (source, listing) in enumerate(sources):
        for note in listing.notes:
            progress.note(note)
        for file in listing.files:
            for where, row in read_parsed_rows(file, source, drop_bad_rows, counts, progress):
                reason = drop_reason(row)
                if reason:
                    counts.drop(reason, where)
                    continue
                entries.extend((*selection.hash_row(row), source_number, file.held_out))
                pickle.dump((where, row.prompt, row.answers, row.tools, row.fields, row.text), spool)
                if counts.read % _ROWS_BETWEEN_SIGNS_OF_LIFE == 0:
                    progress.advance(0)
            progress.advance(1)

    whole, prompt, exchange, source_numbers, in_held_out_file = np.asarray(entries).reshape(-1, 5).T
    return _SpoolIndex(whole, prompt, exchange, source_numbers, in_held_out_file.astype(bool))


def _read_spool(spool: IO[bytes], selected: Mask) -> Iterator[RowBatch]:
    """Read the selected rows back in batches."""
    batch = []
    batch_start = spool.seek(0)
    for number, is_selected in enumerate(selected):
        where, *row_fields = pickle.load(spool)
        if is_selected:
            batch.append((number, where, ParsedRow(*row_fields)))
        if len(batch) == BATCH_ROWS or (batch and spool.tell() - batch_start > _BATCH_BYTES):
            yield batch
            batch = []
            batch_start = spool.tell()
    if batch:
        yield batch


def _select(index: _SpoolIndex, sources: ListedSources, settings: DataSettings, counts: RowCounts) -> Mask:
    """Choose the rows to use. A held-out split that the user names is used whole, and other rows give way to it."""
    held_out = index.in_held_out_file
    distinct = np.ones_like(held_out)
    if settings.deduplicate:
        distinct = selection.first_occurrences(index.whole, preferred=held_out)
    leaked = distinct & selection.leaks_from_held_out(index.prompt, index.exchange, held_out)
    candidates = distinct & ~held_out & ~leaked

    candidates_by_source = []
    sizes = []
    for source_number, (source, _) in enumerate(sources):
        source_candidates = candidates & (index.source_number == source_number)
        size = int(source_candidates.sum())
        candidates_by_source.append(source_candidates)
        sizes.append(min(size, source.max_samples or size))
    weights = [source.weight for source, _ in sources]
    quotas = selection.quotas(sizes, weights, settings.max_samples)

    selected = distinct & held_out
    for source_candidates, quota in zip(candidates_by_source, quotas, strict=True):
        selected |= selection.sample(index.whole, source_candidates, quota)

    counts.left_out += Counter(
        duplicate=int((~distinct).sum()),
        in_held_out_split=int(leaked.sum()),
        not_sampled=int(candidates.sum()) - sum(quotas),
    )
    return selected


def _tokenise_selected(
    kind: Kind, spool: IO[bytes], selected: Mask, tokeniser: Tokeniser, spool_numbers: "array[int]", progress: Progress
) -> Iterator[PreparedRow]:
    """Yield the prepared rows, and append to `spool_numbers` which spooled row each came from."""
    if selected.any():
        progress.phase(f"tokenising {kind}", int(selected.sum()), "rows")
    for batch in _read_spool(spool, selected):
        for number, prepared in tokeniser.records(batch):
            spool_numbers.append(number)
            yield prepared
        progress.advance(len(batch))


def _split(
    kind: Kind,
    index: _SpoolIndex,
    spool_numbers: NDArray[np.int64],
    sources: ListedSources,
    settings: DataSettings,
    progress: Progress,
) -> KindSplits:
    """Split the prepared rows as the user's held-out files say, or else by hash."""
    prompts = index.prompt[spool_numbers]
    in_held_out_file = index.in_held_out_file[spool_numbers]
    if kind == "pretrain":  # nothing is measured on it, so no share of it is held out
        return KindSplits(prompts, ~in_held_out_file, in_held_out_file)

    files = [file for _, listing in sources for file in listing.files]
    if any(file.held_out for file in files):
        if not in_held_out_file.any():
            progress.warn(f"{kind}: no row of the held-out files can be used, so nothing is held out.")
        return KindSplits(prompts, ~in_held_out_file, in_held_out_file, named=index.prompt[index.in_held_out_file])

    split = selection.split_by_hash(prompts, index.exchange[spool_numbers], settings.held_out)
    if split.by_row:
        progress.note(
            f"{kind}: only {split.distinct_prompts} distinct prompt(s), so the data is split by row, and held-out "
            "rows share their prompts with training."
        )
    elif len(spool_numbers) >= 100 and split.held_out.mean() > settings.held_out + 0.25:
        progress.warn(f"{kind}: {split.held_out.mean():.0%} of the rows are held out, as many share a few prompts.")
    return KindSplits(prompts, ~split.held_out, split.held_out, by_prompt=not split.by_row)


def _remove_leaks_between_kinds(
    tokenised: dict[Kind, _TokenisedKind], settings: DataSettings, progress: Progress
) -> None:
    """Take out of each kind's training rows those whose prompt another kind holds out."""
    splits: dict[Kind, KindSplits] = {kind: result.splits for kind, result in tokenised.items() if kind != "pretrain"}
    leaks = {kind: selection.held_out_elsewhere(kind, splits, settings.held_out) for kind in splits}
    for kind, leaked in leaks.items():
        if not leaked.any():
            continue
        splits[kind].train &= ~leaked
        tokenised[kind].counts.left_out["in_held_out_split"] += int(leaked.sum())
        if not splits[kind].train.any():
            raise InputError(
                f"No {kind} data is left to train on: another kind of data holds out every one of its prompts. "
                f"Add {kind} data on other prompts, or remove it."
            )
    selection.warn_of_shared_prompts(splits, progress)


def _summarise(result: _TokenisedKind) -> dict[str, Any]:
    """Return one kind's part of the stage's metrics."""
    summary = {
        "read": result.counts.read,
        "train": int(result.splits.train.sum()),
        "held_out": int(result.splits.held_out.sum()),
        "dropped": dict(sorted(result.counts.dropped.items())),
        "left_out": dict(sorted(result.counts.left_out.items())),
        **result.tokeniser.summary(),
    }
    if result.source_count > 1:
        used = result.splits.train | result.splits.held_out
        rows_by_source = np.bincount(result.source_numbers[used].astype(np.int64), minlength=result.source_count)
        summary["sources"] = {str(number): int(count) for number, count in enumerate(rows_by_source, 1)}
    if result.taken_from:
        summary["taken_from"] = result.taken_from
    return summary


def _report(kind: Kind, result: _TokenisedKind, progress: Progress) -> None:
    """Tell the user what became of one kind's rows."""
    counts = result.counts
    if not counts.read:
        return

    parts = [f"{result.splits.train.sum():,} to train on", f"{result.splits.held_out.sum():,} held out"]
    parts += [f"{count:,} left out ({reason_in_words(reason)})" for reason, count in counts.left_out.items()]
    progress.note(f"{kind}: {counts.read:,} rows read; {', '.join(parts)}.")
    for line in counts.describe_drops():
        progress.warn(f"{kind}: dropped {line}.")

    tokeniser = result.tokeniser
    if tokeniser.spell_control_tokens:
        progress.warn(
            f"{kind}: {tokeniser.spell_control_tokens:,} rows spell out a control token of the tokenizer, which is "
            "encoded as text."
        )
    tokeniser.report_cuts(progress, f"{kind}: ")
    tokeniser.remarks.report(progress, f"{kind}: ")
