"""Getting pairs for people to compare: when a new batch is due, and sampling it."""

import json
import subprocess
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ...config.params import NO_REWARD, Params
from ...config.yaml_files import write_whole
from ...errors import InputError, error_for, require_format
from ...feedback.index import STATE, open_index
from ...feedback.pool import read_pool
from ...feedback.questions import (
    REQUEST,
    PairRequest,
    gate_questions,
    last_batch,
    next_batch_file,
    read_request,
    unjudged,
)
from ...rounds.history import read_outcomes
from ...runtime.processes import ending_with_us
from ...stage_inputs.model_locations import REWARD_MODEL, SFT_MODEL
from ...stages.table import SAMPLE_PAIRS
from ...storage.journal import Journal, is_locked
from ...storage.lineage import read_record, record_id
from ..rounds.steps import CHAMPION
from ..upgrade import needs_upgrade

MODELS = ("champion", "ppo", "dpo", "sft")
#: Held while the page is served.
PAGE_LOCK = "labelling page"
PAGE_FILE = f"{STATE}/page.json"
PAGE_FORMAT = 1
#: The next batch is sampled while this share of the last one is left, so that people need not wait for it.
RESERVE = 0.25

#: What new pairs wait for: their sampling, the end of a run, or someone who mends what made the sampling fail.
Awaited = Literal["sampling", "run", "repair"]


class PageState(BaseModel, frozen=True):
    """What the page that is being served tells other commands."""

    format: int = PAGE_FORMAT
    #: The options of `rlhf label`.
    model: str | None = None
    pairs: int | None = None
    awaited: Awaited | None = None
    #: Why the last sampling failed.
    problem: str | None = None


def current_model(root: Path, name: str | None = None) -> str:
    """The folder of the model whose answers are judged. Once there are rounds, that is never a mere candidate."""
    if name and name not in MODELS:
        raise InputError(f"--model is {name}, but must be one of {', '.join(MODELS)}.")
    folders = [CHAMPION, SFT_MODEL] if read_outcomes(root) else [f"models/{each}" for each in MODELS]
    for folder in [f"models/{name}"] if name else folders:
        if (root / folder / "config.json").exists():
            return folder
    remedy = "`rlhf round` promotes one" if name == "champion" else f"`rlhf run {name or 'sft'}` makes it"
    raise InputError(f"There is no model in models/{name or 'sft'} to answer with. {remedy}.")


def is_batch_due(root: Path, model: str, pairs: int | None, reserve: float = 0.0) -> bool:
    """Whether the new pairs of this model are down to `reserve` of a batch, or another size of batch is asked for.

    The pairs that a round waits for count as new ones of any model.
    """
    batch = last_batch(root)
    if pairs and (not batch or batch.size != pairs):
        return True
    with open_index(root) as index:
        if not batch or batch.model != record_id(root / model):
            return not unjudged(index, gate_questions(root))
        return len(read_pool(index).unseen()) <= reserve * len(batch.questions)


def job_inputs(root: Path) -> dict[str, Any]:
    """What stands for DVC's hashes, in the job that samples a batch."""
    request = read_request(root)
    return {REQUEST: request.model_dump(), request.model: record_id(root / request.model)}


def run_job(root: Path) -> None:
    """Run the job in a process of its own, which shows its progress."""
    with subprocess.Popen(["rlhf", "stage", SAMPLE_PAIRS.name], cwd=root) as process, ending_with_us([process.pid]):
        try:
            status = process.wait()
        finally:
            process.terminate()  # it is still running if this process was asked to stop
    if status:
        journal = Journal(root, SAMPLE_PAIRS.name)
        reasons = [event["message"] for event in journal.read() if event["kind"] == "end"]
        raise error_for(status)(" ".join(["No pairs were sampled.", *reasons[-1:], f"The log is {journal.log}."]))


def sample_batch(root: Path, params: Params, model: str, pairs: int | None = None) -> None:
    """Sample a new batch of pairs. The caller holds the workspace's `run` lock."""
    if needs_upgrade(root):  # the job would try that itself, and find the lock taken
        raise InputError("The workspace is of an earlier release. Run `rlhf upgrade`, and pairs can be sampled.")
    reward = read_record(root / REWARD_MODEL)
    is_scored = bool(reward) and (reward.get("source") != NO_REWARD or bool(params.scoring.extra))
    pairs = pairs or params.feedback.pairs
    request = PairRequest(model=model, output=next_batch_file(root), pairs=pairs, is_scored=is_scored)
    (root / REQUEST).parent.mkdir(parents=True, exist_ok=True)
    write_whole(root / REQUEST, request.model_dump_json())
    run_job(root)


def write_page_state(root: Path, state: PageState) -> None:
    (root / STATE).mkdir(parents=True, exist_ok=True)
    write_whole(root / PAGE_FILE, state.model_dump_json())


def served_page(root: Path) -> PageState | None:
    """Return the state of the page, or None if none is being served."""
    if not is_locked(root, PAGE_LOCK):
        return None
    if not (root / PAGE_FILE).exists():
        return PageState()
    stored = json.loads((root / PAGE_FILE).read_bytes())
    require_format(PAGE_FILE, stored.get("format"), PAGE_FORMAT)
    return PageState.model_validate(stored)


def renew_batch(root: Path, params: Params) -> None:
    """Sample for the page that is being served, if a batch is due. The caller holds the workspace's `run` lock."""
    if page := served_page(root):
        model = current_model(root, page.model)
        if is_batch_due(root, model, page.pairs, RESERVE):
            sample_batch(root, params, model, page.pairs)
