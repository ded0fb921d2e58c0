"""From raw files to prepared data: read, select, tokenise, cut, split.

Rows pass through a file, and memory holds only a few numbers for each.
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

from ..config.data import DataSettings, Kind, Source
from ..errors import InputError
from . import selection
from .io.listing import Listing
from .io.sources import KINDS, sources_of
from .leaks import Sides, held_out_elsewhere, warn_of_shared_prompts
from .prepared import BATCH_ROWS, Record, write_rows, write_splits
from .reading import RowCounts, flaw, read_examples, words
from .render.renderer import Renderer
from .rows import Notices, ParsedRow
from .selection import Hashes, Mask
from .tokenising import Numbered, Tokeniser

Sources = list[tuple[Source, Listing]]

_BATCH_BYTES = 2**21
#: Where a kind has no data of its own, the kinds that stand in, in order.
STAND_INS: dict[Kind, tuple[Kind, ...]] = {"sft": ("preference",), "prompts": ("preference", "sft")}


class Progress(Notices, Protocol):
    def phase(self, name: str, total: int, unit: str) -> None: ...

    def advance(self, count: int) -> None: ...


@dataclass(frozen=True)
class _Index:
    """For each spooled example: its three hashes, its source's number, and whether its file is a held-out split."""

    whole: Hashes
    prompt: Hashes
    row: Hashes
    source: Hashes
    given_held_out: Mask


@dataclass
class _Tokenised:
    """A kind whose rows are written. Its splits are written once those of all kinds are known."""

    account: RowCounts
    tokeniser: Tokeniser
    sides: Sides
    #: For each record, the number of its source.
    origins: Hashes
    sources: int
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
    """Write `out/KIND` for every kind, and return the counts and lengths of each."""
    own = {kind: sources_of(root, kind, settings) for kind in KINDS}
    out.mkdir(parents=True, exist_ok=True)
    done: dict[Kind, _Tokenised] = {}
    # Pairs come first, so that a fault in them is not reported as one of a kind that they stand in for.
    for kind in sorted(KINDS, key=lambda kind: kind != "preference"):
        done[kind] = _tokenise_kind(kind, own[kind], out / kind, settings, renderer, progress)
        stand_in = next((other for other in STAND_INS.get(kind, ()) if done[other].sides.train.any()), None)
        if stand_in and not done[kind].account.read:
            progress.note(f"There is no {kind} data, so it is taken from the {stand_in} data.")
            sources = [
                (source.model_copy(update={"kind": kind}), Listing(found.files)) for source, found in own[stand_in]
            ]
            # Only a stage that samples needs such prompts, and that one refuses them if too many are dropped.
            is_optional = kind == "prompts"
            done[kind] = _tokenise_kind(kind, sources, out / kind, settings, renderer, progress, is_optional)
            done[kind].taken_from = stand_in
    _keep_kinds_apart(done, settings, progress)
    summary = {}
    for kind, each in done.items():
        write_splits(out / kind, np.flatnonzero(each.sides.train), np.flatnonzero(each.sides.held_out))
        summary[kind] = _summary(each)
        _report(kind, each, progress)
    return {kind: summary[kind] for kind in KINDS}


def _tokenise_kind(
    kind: Kind,
    sources: Sources,
    folder: Path,
    settings: DataSettings,
    renderer: Renderer,
    progress: Progress,
    is_optional: bool = False,
) -> _Tokenised:
    """Write one kind's rows to `folder`, and decide which of them it holds out."""
    account = RowCounts()
    tokeniser = Tokeniser(renderer, settings, account)
    with tempfile.TemporaryFile(dir=folder.parent) as spool:
        index = _spool(kind, sources, spool, settings, account, progress)
        unusable = account.dropped.total()
        usable = 1 - unusable / max(unusable + len(index.whole), 1)
        account.require_few_drops(kind, 1 - usable, settings)
        selected = _select(index, sources, settings, account)
        kept = array("q")  # for each record, the number of its example
        write_rows(folder, _records(kind, spool, selected, tokeniser, kept, progress))
    # What tokenising drops is known only for the selected rows, and is taken to hold for the others.
    usable *= 1 - (account.dropped.total() - unusable) / max(int(selected.sum()), 1)
    if not is_optional:
        account.require_few_drops(kind, 1 - usable, settings)
    if account.read and not kept and not is_optional:
        reasons = [*account.drops(), *(f"{count:,} {words(why)}" for why, count in account.left_out.items())]
        raise InputError(f"None of the {account.read:,} rows of {kind} data is left: {'; '.join(reasons)}.")
    numbers = np.asarray(kept)
    sides = _split(kind, index, numbers, sources, settings, progress)
    return _Tokenised(account, tokeniser, sides, index.source[numbers], len(sources))


def _keep_kinds_apart(done: dict[Kind, _Tokenised], settings: DataSettings, progress: Progress) -> None:
    """Take out of each kind's training rows those whose prompt another kind holds out."""
    sides: dict[Kind, Sides] = {kind: each.sides for kind, each in done.items() if kind != "pretrain"}
    leaks = {kind: held_out_elsewhere(kind, sides, settings.held_out) for kind in sides}
    for kind, leaked in leaks.items():
        if not leaked.any():
            continue
        sides[kind].train &= ~leaked
        done[kind].account.left_out["in_held_out_split"] += int(leaked.sum())
        if not sides[kind].train.any():
            raise InputError(
                f"No {kind} data is left to train on: another kind of data holds out every one of its prompts. "
                f"Add {kind} data on other prompts, or remove it."
            )
    warn_of_shared_prompts(sides, progress)


def _summary(done: _Tokenised) -> dict[str, Any]:
    summary = {
        "read": done.account.read,
        "train": int(done.sides.train.sum()),
        "held_out": int(done.sides.held_out.sum()),
        "dropped": dict(sorted(done.account.dropped.items())),
        "left_out": dict(sorted(done.account.left_out.items())),
        **done.tokeniser.summary(),
    }
    if done.sources > 1:
        origins = done.origins[done.sides.train | done.sides.held_out]
        counts = np.bincount(origins.astype(np.int64), minlength=done.sources)
        summary["sources"] = {str(number): int(count) for number, count in enumerate(counts, 1)}
    if done.taken_from:
        summary["taken_from"] = done.taken_from
    return summary


def _spool(
    kind: Kind, sources: Sources, spool: IO[bytes], settings: DataSettings, account: RowCounts, progress: Progress
) -> _Index:
    """Pickle every usable example of the sources into `spool`, and return their index."""
    numbers = array("Q")
    if files := sum(len(listing.files) for _, listing in sources):
        progress.phase(f"reading {kind}", files, "files")
    for number, (source, listing) in enumerate(sources):
        for note in listing.notes:
            progress.note(note)
        for file in listing.files:
            for where, example in read_examples(file, source, settings.bad_rows == "drop", account, progress):
                if reason := flaw(example):
                    account.drop(reason, where)
                    continue
                numbers.extend((*selection.hashes(example), number, file.held_out))
                parts = (example.prompt, example.answers, example.tools, example.fields, example.text)
                pickle.dump((where, *parts), spool)
                if account.read % 10_000 == 0:
                    progress.advance(0)  # a sign of life within a large file
            progress.advance(1)
    whole, prompt, row, origin, given = np.asarray(numbers).reshape(-1, 5).T
    return _Index(whole, prompt, row, origin, given.astype(bool))


def _select(index: _Index, sources: Sources, settings: DataSettings, account: RowCounts) -> Mask:
    """Choose the rows to use. A held-out split that the user names is used whole, and the others give way to it."""
    given = index.given_held_out
    distinct = selection.first_occurrences(index.whole, given) if settings.deduplicate else np.ones_like(given)
    leaked = distinct & selection.leaks(index.prompt, index.row, given)
    candidates = distinct & ~given & ~leaked
    available = [candidates & (index.source == number) for number in range(len(sources))]
    caps = [source.max_samples or len(given) for source, _ in sources]
    sizes = [min(int(rows.sum()), cap) for rows, cap in zip(available, caps, strict=True)]
    counts = selection.quotas(sizes, [source.weight for source, _ in sources], settings.max_samples)
    selected = distinct & given
    for rows, count in zip(available, counts, strict=True):
        selected |= selection.sample(index.whole, rows, count)
    account.left_out += Counter(
        duplicate=int((~distinct).sum()),
        in_held_out_split=int(leaked.sum()),
        not_sampled=int(candidates.sum()) - sum(counts),
    )
    return selected


def _records(
    kind: Kind, spool: IO[bytes], selected: Mask, tokeniser: Tokeniser, kept: "array[int]", progress: Progress
) -> Iterator[Record]:
    if selected.any():
        progress.phase(f"tokenising {kind}", int(selected.sum()), "rows")
    for batch in _batches(spool, selected):
        for number, record in tokeniser.records(batch):
            kept.append(number)
            yield record
        progress.advance(len(batch))


def _batches(spool: IO[bytes], selected: Mask) -> Iterator[list[Numbered]]:
    """Read the selected examples back in batches, capped in bytes too: tokenising takes about 100 times the input."""
    batch = []
    start = spool.seek(0)
    for number, wanted in enumerate(selected):
        where, *parts = pickle.load(spool)
        if wanted:
            batch.append((number, where, ParsedRow(*parts)))
        if len(batch) == BATCH_ROWS or (batch and spool.tell() - start > _BATCH_BYTES):
            yield batch
            batch = []
            start = spool.tell()
    if batch:
        yield batch


def _split(
    kind: Kind, index: _Index, numbers: Any, sources: Sources, settings: DataSettings, progress: Progress
) -> Sides:
    """Split the records, of which `numbers` gives the examples: as the user's files say, or else by hash."""
    prompts = index.prompt[numbers]
    given = index.given_held_out[numbers]
    if kind == "pretrain":  # nothing is measured on it
        return Sides(prompts, ~given, given)
    if any(file.held_out for _, listing in sources for file in listing.files):
        if not given.any():
            progress.warn(f"{kind}: no row of the held-out files can be used, so nothing is held out.")
        return Sides(prompts, ~given, given, named=index.prompt[index.given_held_out])
    split = selection.split(prompts, index.row[numbers], settings.held_out)
    if split.by_row:
        progress.note(
            f"{kind}: only {split.distinct_prompts} distinct prompt(s), so the data is split by row, and held-out "
            "rows share their prompts with training."
        )
    elif len(numbers) >= 100 and split.held_out.mean() > settings.held_out + 0.25:
        progress.warn(f"{kind}: {split.held_out.mean():.0%} of the rows are held out, as many share a few prompts.")
    return Sides(prompts, ~split.held_out, split.held_out, by_prompt=not split.by_row)


def _report(kind: Kind, done: _Tokenised, progress: Progress) -> None:
    account = done.account
    if not account.read:
        return
    parts = [f"{done.sides.train.sum():,} to train on", f"{done.sides.held_out.sum():,} held out"]
    parts += [f"{count:,} left out ({words(reason)})" for reason, count in account.left_out.items()]
    progress.note(f"{kind}: {account.read:,} rows read; {', '.join(parts)}.")
    for line in account.drops():
        progress.warn(f"{kind}: dropped {line}.")
    if count := done.tokeniser.spell_control_tokens:
        progress.warn(f"{kind}: {count:,} rows spell out a control token of the tokenizer, which is encoded as text.")
    done.tokeniser.tell_of_cuts(progress, f"{kind}: ")
    done.tokeniser.remarks.tell(progress, f"{kind}: ")
