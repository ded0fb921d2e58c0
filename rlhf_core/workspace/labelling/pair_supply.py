"""Keeps the labelling page supplied with pairs, in the background, and says what new ones wait for."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...config.files import load_settings
from ...errors import RlhfError, first_line
from ...feedback.index import open_index
from ...feedback.pool import read_pool
from ...feedback.questions import batch_files, gate_questions
from ...storage.journal import BusyError, is_locked
from ...storage.lineage import record_id
from ..inputs.judgement_snapshots import take_in
from ..locks import between_runs
from . import pair_sampling
from .pair_sampling import Awaited, PageState

POLL_SECONDS = 2.0
#: A plain `dvc repro` holds no lock between two stages. It is taken to have ended after this long without a stage.
QUIET_SECONDS = 10.0
#: A sampling that failed is tried again after this long, or as soon as the settings or the model change.
RETRY_SECONDS = 300.0

_SENTENCES: dict[Awaited, str] = {
    "sampling": "New pairs are being sampled.",
    "run": "New pairs are due, and will be sampled when the run that is under way has ended.",
    "repair": "New pairs are due, but the last try to sample them failed.",
}


class PairSupply:
    """Samples a batch whenever one is due and the workspace is free. It holds nothing that a choice needs."""

    def __init__(self, root: Path, model: str | None = None, pairs: int | None = None) -> None:
        self.root = root
        self.state = PageState(model=model, pairs=pairs)
        self._stage_seen_at = -math.inf
        #: Of the last sampling that failed: why, with which settings and model, and when.
        self._failure: str | None = None
        self._failed_with: object = None
        self._failed_at = -math.inf

    def _await(self, awaited: Awaited | None, problem: str | None = None) -> None:
        state = self.state.model_copy(update={"awaited": awaited, "problem": problem})
        if state == self.state:
            return
        self.state = state
        pair_sampling.write_page_state(self.root, state)
        if awaited:
            print(_sentence(state), flush=True)

    def _watch_stages(self) -> None:
        if is_locked(self.root, "stage"):
            self._stage_seen_at = time.monotonic()

    def _sample_if_due(self) -> None:
        model = pair_sampling.current_model(self.root, self.state.model)
        if not pair_sampling.is_batch_due(self.root, model, self.state.pairs, pair_sampling.RESERVE):
            self._await(None)
            return
        if time.monotonic() < self._stage_seen_at + QUIET_SECONDS:
            self._await("run")
            return
        settings = load_settings(self.root)
        inputs = (settings, record_id(self.root / model))
        if inputs == self._failed_with and time.monotonic() < self._failed_at + RETRY_SECONDS:
            self._await("repair", self._failure)
            return
        with between_runs(self.root):
            self._await("sampling")
            try:
                pair_sampling.renew_batch(self.root, settings.params)
            except RlhfError as error:
                self._failure = str(error)
                self._failed_with = inputs
                self._failed_at = time.monotonic()
                raise
            finally:
                take_in(self.root, settings.params, new=False)  # a retraction meanwhile has found the workspace busy
        self._await(None)

    def tend(self) -> None:
        """Look once whether a batch is due, and sample it or note why that cannot be done."""
        try:
            self._watch_stages()
            self._sample_if_due()
        except BusyError:
            self._await("run")
        except RlhfError as error:
            self._await("repair", str(error))
        except Exception as error:  # whatever a checkout or a full disk does, the page must get pairs afterwards
            self._await("repair", first_line(error))

    def _tend_until(self, ended: threading.Event) -> None:
        while not ended.is_set():
            with suppress(OSError):  # the state could not be written, and the page itself still has it
                self.tend()
            ended.wait(POLL_SECONDS)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Tend the pairs in a thread. The caller holds `PAGE_LOCK`. A sampling under way ends with this process."""
        pair_sampling.write_page_state(self.root, self.state)
        ended = threading.Event()
        threading.Thread(target=self._tend_until, args=(ended,), daemon=True).start()
        try:
            yield
        finally:
            ended.set()


def _sentence(state: PageState) -> str | None:
    if state.awaited is None:
        return None
    return f"{_SENTENCES[state.awaited]} {state.problem or ''}".strip()


def labelling_status(root: Path) -> dict[str, Any] | None:
    """Count the pairs on offer, and say what new ones wait for. Returns None if people were never asked."""
    if not ((root / pair_sampling.PAGE_FILE).exists() or batch_files(root) or gate_questions(root)):
        return None
    page = pair_sampling.served_page(root)
    with open_index(root) as index:
        pool = read_pool(index)
    awaited = None
    if page:
        awaited = _sentence(page)
    elif not pool.unseen():
        awaited = "No new pairs are left. `rlhf label` samples more."
    return {"is_served": bool(page), "pairs": pool.total, "open": len(pool.missing), "awaited": awaited}
