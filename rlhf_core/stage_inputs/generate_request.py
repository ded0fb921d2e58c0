"""The request of the `generate` job, and the models that it loads."""

from dataclasses import replace

from pydantic import BaseModel

from ..config.params import Params
from ..config.reward_kinds import reward_kind_of
from ..config.tasks import Task
from ..models.files import ModelSource
from ..planner.model_uses import EPISODES, ModelUse
from .model_locations import ModelLocations
from .requests import JobRequest, RequestedModel, request_of
from .required_models import sampling_work

#: The job's output, in its own folder.
RESPONSES_FILE = "responses.jsonl"
#: The plan knows no prepared data of this kind, so it takes each prompt to be as long as the longest.
_OWN_FILE = "file"
#: No call to the sampler has more prompts than this, whatever the layout.
MOST_PROMPTS_PER_CALL = 4096


class RequestedReward(BaseModel, frozen=True):
    """One part of the reward."""

    #: The setting or option that names it.
    key: str
    source: str
    weight: float
    #: The names of the tasks whose answers it scores.
    tasks: tuple[str, ...]


class GenerateRequest(JobRequest, frozen=True):
    """Asks a model for answers to the rows of the spool."""

    model: RequestedModel
    rows: int
    samples: int
    temperature: float
    top_p: float
    top_k: int | None
    seed: int
    #: The tasks that the rows belong to.
    tasks: tuple[Task, ...]
    #: The parts of the reward, by the names that their workers have.
    rewards: dict[str, RequestedReward]
    #: The names of the tasks whose rows get `scores`.
    scored_tasks: tuple[str, ...]


def generate_models(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the sampler, and the parts of the reward that are models."""
    request = request_of(locations, GenerateRequest)
    work = sampling_work(request.tasks, min(request.rows, MOST_PROMPTS_PER_CALL), request.samples)
    if work.data != EPISODES:
        work = replace(work, data=_OWN_FILE)

    uses = [ModelUse("sampler", request.model.source, "sampler", work, tasks=request.tasks)]
    for name, reward in request.rewards.items():
        if reward_kind_of(reward.source) == "model":
            uses.append(ModelUse(name, ModelSource(reward.key, reward.source), "scorer", work))
    return uses
