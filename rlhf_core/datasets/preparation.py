"""Turns the raw files of a workspace into prepared data: read, select, tokenise, cut, split and mix."""

import contextlib
import gc
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.data import DataSettings, Kind, Source
from ..config.tasks import UNNAMED
from ..errors import InputError
from . import mixing, selection
from .io.locations import Listing
from .io.sources import KINDS, list_files, list_sources, naming_task, prompts_outside_tasks
from .prepared import RowTasks, write_rows, write_splits
from .reading import reason_in_words
from .render.renderer import Renderer
from .row_pool import ListedSources, Progress, RowPool
from .selection import KindSplits
from .task_splits import agree_on_splits
from .tokenising import token_summary

#: A kind's sources, by the name of their task. Without tasks, they all stand under `UNNAMED`.
SourcesByTask = dict[str, ListedSources]

#: Where a kind has no data of its own, the kinds that stand in for it, in order.
STAND_INS: dict[Kind, tuple[Kind, ...]] = {"sft": ("preference",), "prompts": ("preference", "sft")}
#: Pairs come first, so that a fault in them is not reported as a fault of a kind that they stand in for.
_READING_ORDER = sorted(KINDS, key=lambda kind: kind != "preference")
#: A source whose rows are each used more often than this in an epoch gets a warning, and not just a note.
_MANY_USES = 10
_NAMED_UNUSED_FILES = 5


@dataclass
class _TokenisedKind:
    """A kind whose rows are written. Its splits are written once those of all kinds are known."""

    #: One for each task, or a single one. Their rows are stored in this order.
    pools: list[RowPool]
    #: For each pool, the split of its rows.
    splits: list[KindSplits]
    #: The kind that stood in for this one, if any did.
    taken_from: Kind | None = None

    def has_training_rows(self) -> bool:
        """Return whether any row is left to train on."""
        return any(splits.train.any() for splits in self.splits)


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
    root: Path,
    out: Path,
    settings: DataSettings,
    renderer: Renderer,
    progress: Progress,
    tasks: Mapping[str, Source] | None = None,
) -> dict[str, Any]:
    """Write `out/KIND` for every kind of data, and return the counts and lengths of each.

    `tasks` has the source of each task's prompts. If there are any, they are the only prompts.
    """
    sources = list_all_sources(root, settings, tasks or {})
    if tasks:
        _note_unused_prompts(root, settings, sources["prompts"], progress)
    out.mkdir(parents=True, exist_ok=True)

    tokenised: dict[Kind, _TokenisedKind] = {}
    for kind in _READING_ORDER:
        tokenised[kind] = _tokenise_kind(kind, sources[kind], out / kind, settings, renderer, progress)
        stand_in = _find_stand_in(kind, tokenised)
        if stand_in:
            progress.note(f"There is no {kind} data, so it is taken from the {stand_in} data.")
            borrowed = {UNNAMED: _as_kind(kind, sources[stand_in][UNNAMED])}
            # Only a stage that samples needs such prompts, and that stage refuses them if too many are dropped.
            is_optional = kind == "prompts"
            tokenised[kind] = _tokenise_kind(kind, borrowed, out / kind, settings, renderer, progress, is_optional)
            tokenised[kind].taken_from = stand_in

    _remove_leaks_between_kinds(tokenised, settings, progress)

    summaries = {kind: _finish_kind(out / kind, result, progress) for kind, result in tokenised.items()}
    return {kind: summaries[kind] for kind in KINDS}


def list_all_sources(root: Path, settings: DataSettings, tasks: Mapping[str, Source]) -> dict[Kind, SourcesByTask]:
    """List the files of every kind of data. Raises `InputError` if a source cannot be found."""
    sources: dict[Kind, SourcesByTask] = {}
    for kind in KINDS:
        if kind == "prompts" and tasks:
            # In the order of their names, so that reordering the settings changes no byte.
            sources[kind] = {name: _list_task(root, name, tasks[name]) for name in sorted(tasks)}
        else:
            sources[kind] = {UNNAMED: list_sources(root, kind, settings)}
    return sources


def _list_task(root: Path, name: str, source: Source) -> ListedSources:
    with naming_task(name):
        return [(source, list_files(root.absolute(), source))]


def _note_unused_prompts(root: Path, settings: DataSettings, tasks: SourcesByTask, progress: Progress) -> None:
    """Tell the user of prompts that no task reads."""
    listings = [listing for sources in tasks.values() for _, listing in sources]
    unused = prompts_outside_tasks(root, settings, [file for listing in listings for file in listing.files])
    if not unused:
        return
    names = ", ".join(unused[:_NAMED_UNUSED_FILES])
    if len(unused) > _NAMED_UNUSED_FILES:
        names += f" and {len(unused) - _NAMED_UNUSED_FILES:,} more"
    progress.note(f"The tasks' prompts are the only prompts, so these are not used: {names}.")


def _find_stand_in(kind: Kind, tokenised: dict[Kind, _TokenisedKind]) -> Kind | None:
    """Return the kind whose data `kind` should use, or None if it has its own or no other can stand in."""
    if any(pool.counts.read for pool in tokenised[kind].pools):
        return None
    for other_kind in STAND_INS.get(kind, ()):
        if tokenised[other_kind].has_training_rows():
            return other_kind
    return None


def _as_kind(kind: Kind, sources: ListedSources) -> ListedSources:
    """Return another kind's sources, to be read as `kind`. Their notes are left out, as the user has seen them."""
    return [(source.model_copy(update={"kind": kind}), Listing(listing.files)) for source, listing in sources]


def _tokenise_kind(
    kind: Kind,
    sources: SourcesByTask,
    folder: Path,
    settings: DataSettings,
    renderer: Renderer,
    progress: Progress,
    is_optional: bool = False,
) -> _TokenisedKind:
    """Write one kind's rows to `folder`, and decide which of them are held out."""
    pools = [RowPool(kind, task, listed, settings, renderer, progress) for task, listed in sources.items()]
    with contextlib.ExitStack() as spools:
        for pool in pools:
            pool.read(spools.enter_context(tempfile.TemporaryFile(dir=folder.parent)))
        for pool, cap in zip(pools, _caps(pools, settings.max_samples), strict=True):
            pool.select(cap)
        write_rows(folder, itertools.chain.from_iterable(pool.tokenise() for pool in pools))

    if not is_optional:
        for pool in pools:
            pool.require_enough_left()
    return _TokenisedKind(pools, agree_on_splits([pool.split() for pool in pools], settings.held_out))


def _caps(pools: Sequence[RowPool], max_samples: int | None) -> list[int]:
    """Share `data.max_samples` equally among the tasks. What a small task cannot fill goes to the others."""
    if max_samples and pools[0].task and max_samples < 2 * len(pools):
        raise InputError(
            f"data.max_samples is {max_samples}, and each task needs a prompt to train on and one to hold out. "
            f"Raise it to at least {2 * len(pools)}."
        )
    sizes = [sum(pool.sizes) for pool in pools]
    return mixing.quotas(sizes, [1.0] * len(pools), max_samples)


def _remove_leaks_between_kinds(
    tokenised: dict[Kind, _TokenisedKind], settings: DataSettings, progress: Progress
) -> None:
    """Take out of each kind's training rows those whose prompt another kind holds out."""
    kinds: list[Kind] = [kind for kind in tokenised if kind != "pretrain"]
    joined = {kind: selection.join_splits(tokenised[kind].splits) for kind in kinds}
    for kind in kinds:
        result = tokenised[kind]
        leaked = selection.held_out_elsewhere(kind, joined, settings.held_out)
        if not leaked.any():
            continue
        leaks_by_pool = np.split(leaked, np.cumsum([len(pool) for pool in result.pools])[:-1])
        for pool, splits, leaked_in_pool in zip(result.pools, result.splits, leaks_by_pool, strict=True):
            splits.train &= ~leaked_in_pool
            pool.counts.left_out += Counter(in_held_out_split=int(leaked_in_pool.sum()))
            if leaked_in_pool.any() and not splits.train.any():
                raise InputError(
                    f"No {pool.name} data is left to train on: another kind of data holds out every one of its "
                    f"prompts. Add {pool.name} data on other prompts, or remove it."
                )
    selection.warn_of_shared_prompts({kind: selection.join_splits(tokenised[kind].splits) for kind in kinds}, progress)


def _finish_kind(folder: Path, result: _TokenisedKind, progress: Progress) -> dict[str, Any]:
    """Write a kind's splits, tell the user what became of its rows, and return its part of the stage's metrics."""
    joined = selection.join_splits(result.splits)
    summary = _summarise(result.pools, joined)

    uses = []
    for pool, splits in zip(result.pools, result.splits, strict=True):
        _report(pool, splits, progress)
        uses.append(_uses_in_an_epoch(pool, splits, progress))
        if pool.task:
            summary.setdefault("tasks", {})[pool.task] = _summarise([pool], splits)
        elif len(pool.sources) > 1:
            summary["sources"] = _count_by_source(pool, splits.train | splits.held_out)
        if pool.needs_repeats:
            summary["epoch"] = {"rows": int(uses[-1].sum()), "sources": _count_by_source(pool, uses[-1])}

    train = np.repeat(np.arange(len(joined.train)), np.concatenate(uses))
    write_splits(folder, train, np.flatnonzero(joined.held_out), _tasks_of_rows(result.pools))
    if result.taken_from:
        summary["taken_from"] = result.taken_from
    return summary


def _tasks_of_rows(pools: Sequence[RowPool]) -> RowTasks | None:
    """Return the task of each stored row, or None if the rows belong to no named task."""
    if not pools[0].task:
        return None
    numbers = np.repeat(np.arange(len(pools)), [len(pool) for pool in pools])
    return RowTasks([pool.task for pool in pools], numbers)


def _uses_in_an_epoch(pool: RowPool, splits: KindSplits, progress: Progress) -> NDArray[np.int64]:
    """Return how often training uses each row of a pool in an epoch, and tell the user which sources repeat."""
    if not pool.needs_repeats:
        return splits.train.astype(np.int64)

    sources = [source for source, _ in pool.sources]
    source_numbers = pool.source_numbers
    uses = mixing.uses_by_weight(sources, source_numbers, pool.row_hashes, splits.train)
    for number, source in enumerate(sources):
        source_uses = uses[splits.train & (source_numbers == number)]
        if source_uses.sum() == len(source_uses):
            continue
        text = (
            f"{pool.name}: to fill its share, the {len(source_uses):,} training rows of {source.path} are each used "
            f"{source_uses.mean():,.1f} times in an epoch of {uses.sum():,} rows."
        )
        if source_uses.mean() > _MANY_USES:
            progress.warn(f"{text} The model may learn them by heart.")
        else:
            progress.note(text)
    return uses


def _count_by_source(pool: RowPool, count_by_row: NDArray[Any]) -> dict[str, int]:
    """Add up a number of each row by source. Sources are numbered from 1."""
    totals = np.bincount(pool.source_numbers.astype(np.int64), weights=count_by_row, minlength=len(pool.sources))
    return {str(number): int(total) for number, total in enumerate(totals, 1)}


def _summarise(pools: Sequence[RowPool], splits: KindSplits) -> dict[str, Any]:
    """Return the counts and lengths of these pools together. A row that repeats counts once."""
    dropped: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    for pool in pools:
        dropped += pool.counts.dropped
        left_out += pool.counts.left_out
    return {
        "read": sum(pool.counts.read for pool in pools),
        "train": int(splits.train.sum()),
        "held_out": int(splits.held_out.sum()),
        "dropped": dict(sorted(dropped.items())),
        "left_out": dict(sorted(left_out.items())),
        **token_summary([pool.tokeniser for pool in pools]),
    }


def _report(pool: RowPool, splits: KindSplits, progress: Progress) -> None:
    """Tell the user what became of a pool's rows."""
    name = pool.name
    counts = pool.counts
    if not counts.read:
        return

    parts = [f"{splits.train.sum():,} to train on", f"{splits.held_out.sum():,} held out"]
    parts += [f"{count:,} left out ({reason_in_words(reason)})" for reason, count in counts.left_out.items()]
    progress.note(f"{name}: {counts.read:,} rows read; {', '.join(parts)}.")
    for line in counts.describe_drops():
        progress.warn(f"{name}: dropped {line}.")
    if pool.task and pool.settings.held_out and not splits.held_out.any():
        progress.warn(f"{name}: no prompt can be held out, so evaluations and the gate do not cover it. Add prompts.")

    tokeniser = pool.tokeniser
    if tokeniser.spell_control_tokens:
        progress.warn(
            f"{name}: {tokeniser.spell_control_tokens:,} rows spell out a control token of the tokenizer, which is "
            "encoded as text."
        )
    tokeniser.report_cuts(progress, f"{name}: ")
    tokeniser.remarks.report(progress, f"{name}: ")
