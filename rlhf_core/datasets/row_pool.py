"""Takes the rows of one kind of data, or of one task, from their files to tokens and a split.

Parsed rows wait in a temporary file, the spool, so that memory holds only a few numbers for each.
"""

import pickle
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Protocol

import numpy as np
from numpy.typing import NDArray

from ..config.data import DataSettings, Kind, Source
from ..errors import InputError
from . import mixing, selection
from .io.locations import Listing
from .io.sources import naming_task
from .prepared import BATCH_ROWS, PreparedRow
from .reading import RowCounts, drop_reason, read_parsed_rows, reason_in_words
from .render.renderer import Renderer
from .rows import Notices, ParsedRow
from .selection import Hashes, KindSplits, Mask
from .tokenising import RowBatch, Tokeniser

ListedSources = list[tuple[Source, Listing]]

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


class RowPool:
    """Rows that are deduplicated, checked and split together: those of a task, or all of a kind that has no tasks.

    Call `read`, `select`, `tokenise` and `split`, in that order.
    """

    def __init__(
        self,
        kind: Kind,
        task: str,
        sources: ListedSources,
        settings: DataSettings,
        renderer: Renderer,
        progress: Progress,
    ) -> None:
        self.kind = kind
        #: The task's name, or "" if there is none.
        self.task = task
        self.sources = sources
        self.settings = settings
        self.progress = progress
        #: What messages call these rows.
        self.name = f"task {task}" if task else kind
        self.counts = RowCounts()
        self.tokeniser = Tokeniser(renderer, settings, self.counts)
        #: For each source, how many of its rows could be selected. Named held-out rows are not among them.
        self.sizes: list[int] = []
        #: Whether a source is too small for its weight, so that its rows have to repeat.
        self.needs_repeats = False
        self._spool_numbers = array("q")  # for each prepared row, the number of its parsed row in the spool

    def __len__(self) -> int:
        return len(self._spool_numbers)

    @property
    def source_numbers(self) -> NDArray[np.uint64]:
        """For each prepared row, the number of its source."""
        return self._index.source_number[np.asarray(self._spool_numbers)]

    @property
    def row_hashes(self) -> Hashes:
        """For each prepared row, the hash of its content."""
        return self._index.whole[np.asarray(self._spool_numbers)]

    def read(self, spool: IO[bytes]) -> None:
        """Parse the files into `spool`, and find the rows that could be selected."""
        with naming_task(self.task):
            self._index = _write_spool(self.name, self.sources, spool, self.settings, self.counts, self.progress)
        if self.task and not self.counts.read:
            source, _ = self.sources[0]
            raise InputError(
                f"tasks.{self.task}.prompts: {source.path} holds no prompts. Add some, or remove the task."
            )

        self._spool = spool
        self._dropped_in_reading = self.counts.dropped.total()
        self._usable_share = 1 - self._dropped_in_reading / max(self._dropped_in_reading + len(self._index.whole), 1)
        self.counts.require_few_drops(self.name, 1 - self._usable_share, self.settings)
        self._find_candidates()

    def _find_candidates(self) -> None:
        """Remove duplicates. A held-out split that the user names is used whole, and other rows give way to it."""
        index = self._index
        held_out = index.in_held_out_file
        distinct = np.ones_like(held_out)
        if self.settings.deduplicate:
            distinct = selection.first_occurrences(index.whole, preferred=held_out)
        leaked = distinct & selection.leaks_from_held_out(index.prompt, index.exchange, held_out)
        self.counts.left_out += Counter(duplicate=int((~distinct).sum()), in_held_out_split=int(leaked.sum()))

        self._selected = distinct & held_out
        self._candidates = distinct & ~held_out & ~leaked
        for number, (source, _) in enumerate(self.sources):
            size = int(self._candidates_of(number).sum())
            self.sizes.append(min(size, source.max_samples or size))

    def _candidates_of(self, source_number: int) -> Mask:
        return self._candidates & (self._index.source_number == source_number)

    def select(self, cap: int | None) -> None:
        """Choose the rows to use: at most `cap`, besides those of a named held-out split."""
        weights = [source.weight for source, _ in self.sources]
        quotas = mixing.quotas(self.sizes, weights, cap)
        for number, quota in enumerate(quotas):
            self._selected |= selection.sample(self._index.whole, self._candidates_of(number), quota)
        self.counts.left_out += Counter(not_sampled=int(self._candidates.sum()) - sum(quotas))
        self.needs_repeats = mixing.needs_repeats(self.sizes, weights, sum(quotas))

    def tokenise(self) -> Iterator[PreparedRow]:
        """Yield the prepared rows."""
        if self._selected.any():
            self.progress.phase(f"tokenising {self.name}", int(self._selected.sum()), "rows")
        for batch in _read_spool(self._spool, self._selected):
            for number, prepared in self.tokeniser.records(batch):
                self._spool_numbers.append(number)
                yield prepared
            self.progress.advance(len(batch))

    def require_enough_left(self) -> None:
        """Raise `InputError` if tokenising has dropped more than `data.max_dropped` allows, or no row is left."""
        counts = self.counts
        # What tokenising drops is known only for the selected rows, and is taken to hold for the others.
        dropped_in_tokenising = counts.dropped.total() - self._dropped_in_reading
        usable_share = self._usable_share * (1 - dropped_in_tokenising / max(int(self._selected.sum()), 1))
        counts.require_few_drops(self.name, 1 - usable_share, self.settings)

        if counts.read and not self._spool_numbers:
            reasons = counts.describe_drops()
            reasons += [f"{count:,} {reason_in_words(reason)}" for reason, count in counts.left_out.items()]
            raise InputError(f"None of the {counts.read:,} rows of {self.name} data is left: {'; '.join(reasons)}.")

    def split(self) -> KindSplits:
        """Split the prepared rows as the user's held-out files say, or else by hash."""
        index = self._index
        kept = np.asarray(self._spool_numbers)
        prompts = index.prompt[kept]
        in_held_out_file = index.in_held_out_file[kept]
        if self.kind == "pretrain":  # nothing is measured on it, so no share of it is held out
            return KindSplits(prompts, ~in_held_out_file, in_held_out_file)

        files = [file for _, listing in self.sources for file in listing.files]
        if any(file.held_out for file in files):
            if not in_held_out_file.any():
                self.progress.warn(f"{self.name}: no row of the held-out files can be used, so nothing is held out.")
            return KindSplits(prompts, ~in_held_out_file, in_held_out_file, named=index.prompt[index.in_held_out_file])

        split = selection.split_by_hash(prompts, index.exchange[kept], self.settings.held_out)
        if split.by_row:
            self.progress.note(
                f"{self.name}: only {split.distinct_prompts} distinct prompt(s), so the data is split by row, and "
                "held-out rows share their prompts with training."
            )
        elif len(kept) >= 100 and split.held_out.mean() > self.settings.held_out + 0.25:
            self.progress.warn(
                f"{self.name}: {split.held_out.mean():.0%} of the rows are held out, as many share a few prompts."
            )
        return KindSplits(prompts, ~split.held_out, split.held_out, by_prompt=not split.by_row)


def _write_spool(
    name: str, sources: ListedSources, spool: IO[bytes], settings: DataSettings, counts: RowCounts, progress: Progress
) -> _SpoolIndex:
    """Pickle every usable row of the sources into `spool`, and return their index."""
    file_count = sum(len(listing.files) for _, listing in sources)
    if file_count:
        progress.phase(f"reading {name}", file_count, "files")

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
