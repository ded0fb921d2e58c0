"""The requests of the two side jobs that evaluate a model that exists, and the models that those jobs load.

`compare` scores one model for `rlhf compare`. `evaluate_candidate` evaluates a round's given candidate.
"""

from pathlib import Path

from ..config.params import Params
from ..config.round import Round
from ..config.tasks import Task
from ..models.files import ModelSource
from ..planner.model_uses import ModelUse
from ..rounds.history import GIVEN
from .model_locations import ModelLocations
from .requests import JobRequest, RequestedModel, request_of
from .required_models import evaluation_models

#: The outputs of the two jobs, in their own folders.
COMPARE_SAMPLES = "samples/compare.jsonl"
CANDIDATE_SAMPLES = f"samples/evaluate_{GIVEN}.jsonl"
#: The key of the answer in each row that `compare` writes. The first model of any evaluation has it.
ANSWER = "baseline"
#: The settings that decide both jobs' results, beside their requests.
EVALUATION_SETTINGS = [
    "seed",
    "precision",
    "scoring",
    "evaluate",
    "data.max_length",
    "data.max_prompt_length",
    "ppo.validate_every",
    "ppo.validation_prompts",
]


class CompareRequest(JobRequest, frozen=True):
    """Asks for one model's scores on the held-out prompts and the benchmarks."""

    model: RequestedModel
    tasks: tuple[Task, ...]
    #: The reward of the tasks that name none: a model, a function, a service or `none`.
    reward: str
    #: Whether the model reads the tokens that the prompts were prepared in.
    reads_prepared_tokens: bool


class CandidateRequest(JobRequest, frozen=True):
    """Asks for the evaluation of `models/candidate`, beside the SFT model and the round's parent."""

    round: Round
    tasks: tuple[Task, ...]


class GivenRewardLocations(ModelLocations):
    """The workspace's models, but with a reward for which the `reward` stage need not have run."""

    def __init__(self, root: Path, params: Params, reward: str) -> None:
        super().__init__(root, params)
        self.reward = reward

    @property
    def reward_model(self) -> ModelSource:
        """The given reward, if that is a model."""
        return ModelSource("reward.from", self.reward)


def compare_models(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models of the `compare` job."""
    request = request_of(locations, CompareRequest)
    with_reward = GivenRewardLocations(locations.root, params, request.reward)
    return evaluation_models(params, with_reward, request.model.source, None, request.tasks, count=1)


def candidate_models(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models of the `evaluate_candidate` job."""
    request = request_of(locations, CandidateRequest)
    candidate = ModelSource("--candidate", f"models/{GIVEN}")
    return evaluation_models(params, locations, locations.sft, candidate, request.tasks)
