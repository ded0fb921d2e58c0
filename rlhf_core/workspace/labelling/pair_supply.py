"""Keeps the labelling page supplied with pairs from a background thread, and says what new pairs are waiting for."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.files import Settings, load_settings
from ...errors import RlhfError, first_line
from ...feedback.index import open_index
from ...feedback.pool import read_pool
from ...feedback.questions import batch_files, gate_questions
from ...storage.journal import BusyError, is_locked
from ...storage.lineage import record_id
from ..inputs.judgement_snapshots import update_snapshots
from ..locks import between_runs
from . import pair_sampling
from .pair_sampling import Awaited, PageState

POLL_SECONDS = 2.0
#: A plain `dvc repro` holds no lock between two stages. It is taken to have ended after this long without a stage.
QUIET_SECONDS = 10.0
#: A sampling that failed is tried again after this long, or as soon as the settings or the model change.
RETRY_SECONDS = 300.0

_WAITING_MESSAGES: dict[Awaited, str] = {
    "sampling": "New pairs are being sampled.",
    "run": "New pairs are due, and will be sampled when the run that is under way has ended.",
    "repair": "New pairs are due, but the last try to sample them failed.",
}


@dataclass(frozen=True)
class _FailedSampling:
    """A try to sample a batch that failed, and what it was made with."""

    message: str
    settings: Settings
    model_id: str
    #: By the monotonic clock.
    failed_at: float

    def would_repeat(self, settings: Settings, model_id: str) -> bool:
        """Return whether it is too early to try again with these settings and this model."""
        is_recent = time.monotonic() < self.failed_at + RETRY_SECONDS
        return is_recent and settings == self.settings and model_id == self.model_id


class PairSupply:
    """Samples a batch whenever one is due and the workspace is free. It never blocks a labeller's choice."""

    def __init__(self, root: Path, model: str | None = None, pairs: int | None = None) -> None:
        self.root = root
        self.state = PageState(model=model, pairs=pairs)
        self._stage_seen_at = -math.inf
        self._last_failure: _FailedSampling | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call `tend` regularly in a thread, until the block ends. The caller holds `PAGE_LOCK`.

        A sampling that is under way by then ends with this process.
        """
        pair_sampling.write_page_state(self.root, self.state)
        ended = threading.Event()
        threading.Thread(target=self._tend_until, args=(ended,), daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _tend_until(self, ended: threading.Event) -> None:
        while not ended.is_set():
            with suppress(OSError):  # the state could not be written, and the page itself still has it
                self.tend()
            ended.wait(POLL_SECONDS)

    def tend(self) -> None:
        """Check once whether a batch is due. If so, sample it, or note in the page's state why that cannot be done."""
        try:
            if is_locked(self.root, "stage"):
                self._stage_seen_at = time.monotonic()
            self._sample_if_due()
        except BusyError:
            self._set_awaited("run")
        except RlhfError as error:
            self._set_awaited("repair", str(error))
        except Exception as error:  # whatever a checkout or a full disk does, the page must get pairs afterwards
            self._set_awaited("repair", first_line(error))

    def _sample_if_due(self) -> None:
        model = pair_sampling.current_model(self.root, self.state.model)
        if not pair_sampling.is_batch_due(self.root, model, self.state.pairs, pair_sampling.RESERVE):
            self._set_awaited(None)
            return
        if time.monotonic() < self._stage_seen_at + QUIET_SECONDS:
            self._set_awaited("run")
            return

        settings = load_settings(self.root)
        model_id = record_id(self.root / model)
        if self._last_failure and self._last_failure.would_repeat(settings, model_id):
            self._set_awaited("repair", self._last_failure.message)
            return

        with between_runs(self.root):
            self._set_awaited("sampling")
            try:
                pair_sampling.renew_batch(self.root, settings.params)
            except RlhfError as error:
                self._last_failure = _FailedSampling(str(error), settings, model_id, time.monotonic())
                raise
            finally:
                # A retraction during the sampling found the workspace busy, and could not update the snapshots.
                update_snapshots(self.root, settings.params, new=False)
        self._set_awaited(None)

    def _set_awaited(self, awaited: Awaited | None, problem: str | None = None) -> None:
        """Note what new pairs wait for. A change is written to the page's state, and printed."""
        state = self.state.model_copy(update={"awaited": awaited, "problem": problem})
        if state == self.state:
            return
        self.state = state
        pair_sampling.write_page_state(self.root, state)
        if awaited:
            print(_waiting_message(state), flush=True)


def _waiting_message(state: PageState) -> str | None:
    if state.awaited is None:
        return None
    return f"{_WAITING_MESSAGES[state.awaited]} {state.problem or ''}".strip()


def labelling_status(root: Path) -> dict[str, Any] | None:
    """Count the pairs on offer, and say what new ones wait for. Returns None if people were never asked."""
    were_people_asked = (root / pair_sampling.PAGE_FILE).exists() or batch_files(root) or gate_questions(root)
    if not were_people_asked:
        return None

    page = pair_sampling.served_page(root)
    with open_index(root) as index:
        pool = read_pool(index)

    awaited = None
    if page:
        awaited = _waiting_message(page)
    elif not pool.unseen():
        awaited = "No new pairs are left. `rlhf label` samples more."
    return {"is_served": bool(page), "pairs": pool.total, "open": len(pool.missing), "awaited": awaited}
