"""What is needed to score a model that exists: prepared prompts, a reward and the tasks. Nothing here trains."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from ..config.files import Settings, update_settings
from ..config.params import Params
from ..config.tasks import Task
from ..datasets.io.fingerprints import refresh_fingerprints
from ..errors import InputError
from ..stage_inputs.model_locations import ModelLocations
from ..stages.table import STAGES
from ..storage.lineage import read_record
from .dvc.repository import freshness
from .inputs.judgement_snapshots import update_snapshots
from .inputs.link_targets import pin_hub_models
from .inputs.links import refresh_links


def refresh_without_training(root: Path, say: Callable[[str], None]) -> Settings:
    """Bring the stages' inputs in line with the settings, but take in no new judgements. Needs the `run` lock."""
    settings = update_settings(root, {})
    refresh_links(root, settings.params)
    for line in pin_hub_models(root, settings.params):
        say(line)
    refresh_fingerprints(root, settings.params)
    update_snapshots(root, settings.params, new=False)
    return settings


def require_trained(root: Path, params: Params, stage: str) -> None:
    """Refuse to go on if a stage is not up to date, and running it would train a model."""
    state = freshness(root)[stage]
    if state == "done":
        return
    uses = STAGES[stage].models(params, ModelLocations(root, params, ahead=True))
    if any(use.learns for use in uses):
        problem = "has not been trained" if state == "pending" else "is out of date"
        raise InputError(
            f"The gate needs models/{stage}, which {problem}, and --candidate trains nothing. "
            "Run `rlhf run reward` first."
        )


def evaluation_stage(folders: Iterable[Path], default: Literal["dpo", "ppo"]) -> Literal["dpo", "ppo"]:
    """Return the stage whose limits and episodes these models are evaluated with: the one that made them."""
    stages = {read_record(folder).get("stage") for folder in folders}
    if "ppo" in stages:
        return "ppo"
    if "dpo" in stages:
        return "dpo"
    return default


def tasks_of(params: Params, stage: Literal["dpo", "ppo"]) -> tuple[Task, ...]:
    """Return the tasks as that stage's evaluation runs them."""
    if stage == "ppo":
        return params.rl_tasks
    return params.dpo_tasks
