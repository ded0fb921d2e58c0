"""Decides when the labelling page needs a new batch of pairs, and samples it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ...config.params import NO_REWARD, Params
from ...config.yaml_files import write_atomically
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
from ...stage_inputs.model_locations import REWARD_MODEL, SFT_MODEL
from ...stages.table import SAMPLE_PAIRS
from ...storage.journal import Journal, is_locked
from ...storage.lineage import read_record, record_id
from ..rounds.steps import CHAMPION
from ..side_jobs import run_stage_command, why_it_failed
from ..upgrade import needs_upgrade

#: The models that can answer, in order of preference.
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
    """The state of the labelling page that is being served. It is kept in a file, for other commands to read."""

    format: int = PAGE_FORMAT
    #: The options of `rlhf label`.
    model: str | None = None
    pairs: int | None = None
    awaited: Awaited | None = None
    #: Why the last sampling failed.
    problem: str | None = None


def write_page_state(root: Path, state: PageState) -> None:
    """Write the page's state for other commands."""
    (root / STATE).mkdir(parents=True, exist_ok=True)
    write_atomically(root / PAGE_FILE, state.model_dump_json())


def served_page(root: Path) -> PageState | None:
    """Return the state of the page, or None if none is being served."""
    if not is_locked(root, PAGE_LOCK):
        return None
    if not (root / PAGE_FILE).exists():
        return PageState()
    stored = json.loads((root / PAGE_FILE).read_bytes())
    require_format(PAGE_FILE, stored.get("format"), PAGE_FORMAT)
    return PageState.model_validate(stored)


def current_model(root: Path, name: str | None = None) -> str:
    """Return the folder of the model whose answers people compare: the one named, or else the first of `MODELS`.

    Once there are rounds, the default is never a candidate that has not been promoted.
    """
    if name and name not in MODELS:
        raise InputError(f"--model is {name}, but must be one of {', '.join(MODELS)}.")

    has_rounds = bool(read_outcomes(root))
    if name:
        folders = [f"models/{name}"]
    elif has_rounds:
        folders = [CHAMPION, SFT_MODEL]
    else:
        folders = [f"models/{model}" for model in MODELS]
    for folder in folders:
        if (root / folder / "config.json").exists():
            return folder

    missing = name or "sft"
    remedy = "`rlhf round` promotes one" if missing == "champion" else f"`rlhf run {missing}` makes it"
    raise InputError(f"There is no model in models/{missing} to answer with. {remedy}.")


def is_batch_due(root: Path, model: str, pairs: int | None, reserve: float = 0.0) -> bool:
    """Return whether a new batch should be sampled.

    It should if `pairs` asks for another size, if the last batch is from another model, or if the unseen pairs are down
    to the share `reserve` of a batch. The pairs that a round waits for count as unseen pairs of any model.
    """
    batch = last_batch(root)
    if pairs and (not batch or batch.size != pairs):
        return True

    with open_index(root) as index:
        if not batch or batch.model != record_id(root / model):
            return not unjudged(index, gate_questions(root))
        unseen = read_pool(index).unseen()
        return len(unseen) <= reserve * len(batch.questions)


def job_inputs(root: Path) -> dict[str, Any]:
    """Return the inputs of the job that samples a batch. It is not a DVC stage, so DVC has no hashes for it."""
    request = read_request(root)
    return {REQUEST: request.model_dump(), request.model: record_id(root / request.model)}


def run_job(root: Path) -> None:
    """Run the sampling job in a process of its own, which shows its progress."""
    status = run_stage_command(root, [SAMPLE_PAIRS.name])
    if status:
        raise error_for(status)(f"No pairs were sampled. {why_it_failed(Journal(root, SAMPLE_PAIRS.name))}")


def _has_reward(root: Path, params: Params) -> bool:
    """Return whether the `reward` stage has run, and there is anything that can score answers."""
    record = read_record(root / REWARD_MODEL)
    if not record:
        return False
    has_task_reward = any(task.reward not in (None, NO_REWARD) for task in params.rl_tasks)
    return record.get("source") != NO_REWARD or bool(params.scoring.extra) or has_task_reward


def sample_batch(root: Path, params: Params, model: str, pairs: int | None = None) -> None:
    """Sample a new batch of pairs. The caller holds the workspace's `run` lock."""
    if needs_upgrade(root):  # the job would try that itself, and find the lock taken
        raise InputError("The workspace is of an earlier release. Run `rlhf upgrade`, and pairs can be sampled.")

    request = PairRequest(
        model=model,
        output=next_batch_file(root),
        pairs=pairs or params.feedback.pairs,
        is_scored=_has_reward(root, params),
    )
    (root / REQUEST).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(root / REQUEST, request.model_dump_json())
    run_job(root)


def renew_batch(root: Path, params: Params) -> None:
    """Sample for the page that is being served, if a batch is due. The caller holds the workspace's `run` lock."""
    page = served_page(root)
    if page is None:
        return
    model = current_model(root, page.model)
    if is_batch_due(root, model, page.pairs, RESERVE):
        sample_batch(root, params, model, page.pairs)
