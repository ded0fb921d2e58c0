"""Getting pairs for people to compare: when a new batch is due, and sampling it."""

import subprocess
from pathlib import Path
from typing import Any

from ..config.params import NO_REWARD, Params
from ..config.yaml_files import write_whole
from ..errors import InputError, error_for
from ..feedback.index import open_index
from ..feedback.questions import REQUEST, Request, batch_files, next_batch_file, read_batch, read_request, unjudged
from ..rounds.history import read_outcomes
from ..runtime.processes import ending_with_us
from ..stages.sources import REWARD_MODEL, SFT_MODEL
from ..stages.table import ASK
from ..storage.journal import BusyError, Journal, workspace_lock
from ..storage.lineage import read_record, record_id
from .rounds import CHAMPION

MODELS = ("champion", "ppo", "dpo", "sft")
#: Held while the page is served.
PAGE_LOCK = "labelling page"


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


def is_batch_due(root: Path, model: str, pairs: int | None) -> bool:
    """Whether the last batch is used up, or is of another model, or of another size than is asked for."""
    files = batch_files(root)
    batch = read_batch(files[-1]) if files else None
    if batch is None or batch.model != record_id(root / model) or pairs not in (None, batch.size):
        return True
    with open_index(root) as index:
        return not unjudged(index, batch.questions)


def job_inputs(root: Path) -> dict[str, Any]:
    """What stands for DVC's hashes, in the job that samples a batch."""
    request = read_request(root)
    return {REQUEST: request.model_dump(), request.model: record_id(root / request.model)}


def run_job(root: Path) -> None:
    """Run the job in a process of its own, which shows its progress."""
    with subprocess.Popen(["rlhf", "stage", ASK.name], cwd=root) as process, ending_with_us([process.pid]):
        if status := process.wait():
            raise error_for(status)(f"No pairs were sampled. The log is {Journal(root, ASK.name).log}.")


def sample_batch(root: Path, params: Params, model: str, pairs: int | None = None) -> None:
    """Sample a new batch of pairs. The caller holds the workspace's `run` lock."""
    reward = read_record(root / REWARD_MODEL)
    is_scored = bool(reward) and (reward.get("source") != NO_REWARD or bool(params.scoring.extra))
    pairs = pairs or params.feedback.pairs
    request = Request(model=model, output=next_batch_file(root), pairs=pairs, is_scored=is_scored)
    (root / REQUEST).parent.mkdir(parents=True, exist_ok=True)
    write_whole(root / REQUEST, request.model_dump_json())
    run_job(root)


def is_page_served(root: Path) -> bool:
    try:
        with workspace_lock(root, PAGE_LOCK):
            return False
    except BusyError:
        return True


def renew_batch(root: Path, params: Params) -> None:
    """After a round, give the page that is being served the champion's answers, in a batch of the same size."""
    if is_page_served(root) and is_batch_due(root, model := current_model(root), None):
        sample_batch(root, params, model, read_request(root).pairs if (root / REQUEST).exists() else None)
