"""The one table of stages. `dvc.yaml`, the memory plan and the launcher all follow from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..config.params import OWN_PAIRS, Params
from ..config.round import ROUND_FILE
from ..datasets.io.sources import KINDS
from ..planner.model_uses import ModelUse, StageModels
from ..stage_inputs import evaluation_requests, generate_request, required_models
from ..stage_inputs.model_locations import ModelLocations
from ..stage_inputs.snapshots import JUDGED_PAIRS, PPO_ROUND, RATINGS

#: The model that a round starts from. DVC fills this in from `data/round.yaml`.
PARENT = "${round.parent}"
#: The links in `data/links` that stand for what a setting names.
NAMED_LINKS = (
    "model",
    "template",
    "reward",
    "scoring",
    "judge",
    "ppo_loss",
    "ppo_advantage",
    "ppo_environment",
    "ppo_teacher",
    "dpo_loss",
)


@dataclass(frozen=True)
class StageDef:
    """One row of the table: what a stage reads, what it writes, and which models it loads."""

    name: str
    #: The module of this package whose `run(context)` does the work. Only the stage's own process imports it.
    module: str
    #: These three are as in `dvc.yaml`. Each stage also writes `metrics/NAME.json`.
    deps: Sequence[str]
    params: Sequence[Any]
    outs: Sequence[str]
    #: The column of `plots/NAME.json` that DVC draws, for a stage that trains.
    plot: str | None = None
    #: Lists the models that the stage loads under the given settings.
    models: Callable[[Params, ModelLocations], Sequence[ModelUse]] = lambda params, locations: ()
    #: Says, for each kind of prepared data, whether the stage needs training rows of it.
    data: Callable[[Params], Mapping[str, Any]] = lambda params: {}
    #: Says whether the stage has nothing to do under the given settings. It then loads no model.
    is_skipped: Callable[[Params, ModelLocations], bool] = lambda params, locations: False
    #: Whether its last checkpoint is kept, for a run with more steps.
    can_be_extended: bool = False

    @property
    def settings(self) -> list[str]:
        """The keys of `params.yaml` that the stage depends on."""
        return [key for key in self.params if isinstance(key, str)]

    @property
    def named_links(self) -> list[str]:
        """The keys of `data/links/targets.yaml` that the stage depends on."""
        return [link for link in NAMED_LINKS if f"data/links/{link}" in self.deps]

    @property
    def in_round(self) -> bool:
        """Whether the stage runs again in each round of DPO."""
        return any(PARENT in path for path in self.deps)

    def planned(self, locations: ModelLocations) -> StageModels:
        """Describe the stage's models for the memory plan."""

        def models_under(params: Params) -> Sequence[ModelUse]:
            if self.is_skipped(params, locations):
                return []
            return self.models(params, locations)

        return StageModels(self.name, models_under, self.can_be_extended)


_RAW = [f"data/raw/{kind}" for kind in KINDS]
_PREPARED = [f"data/prepared/{kind}" for kind in KINDS]
_PPO_FUNCTIONS = ["data/links/ppo_loss", "data/links/ppo_advantage", "data/links/ppo_imports"]
_PPO_OTHERS = ["data/links/ppo_teacher", "data/links/ppo_environment", PPO_ROUND]
_SCORERS = ["data/links/scoring", "data/links/judge"]
_SCORING_IMPORTS = ["data/links/scoring_imports"]
_SCORER_IMPORTS = [*_SCORING_IMPORTS, "data/links/judge_imports"]
_DPO_FUNCTIONS = ["data/links/dpo_loss", "data/links/dpo_imports"]
#: These decide which held-out prompts are left for an evaluation.
_VALIDATION = ["ppo.validate_every", "ppo.validation_prompts"]
#: These decide how the stages of DPO answer each task.
_DPO_TASKS = ["tasks", "ppo.max_turns", "ppo.max_turn_tokens"]

_TABLE = [
    StageDef(
        "prepare",
        module="prepare",
        deps=[*_RAW, "data/links/model", "data/links/template"],
        params=["model", "data", "sft.from", "tasks"],
        outs=_PREPARED,
    ),
    StageDef(
        "sft",
        module="sft",
        deps=["data/prepared/sft", "data/links/model", "data/links/template"],
        params=["seed", "precision", "model", "sft"],
        outs=["models/sft"],
        plot="loss",
        models=required_models.sft,
        data=lambda params: {"sft": not params.sft.from_},
    ),
    StageDef(
        "reward",
        module="reward",
        deps=["data/prepared/preference", "models/sft", "data/links/reward", "data/links/reward_imports", JUDGED_PAIRS],
        params=["seed", "precision", "reward"],
        outs=["models/reward"],
        plot="loss",
        models=required_models.reward,
        data=lambda params: {"preference": not params.shared_reward},
    ),
    StageDef(
        "ppo",
        module="ppo",
        deps=[
            "data/prepared/prompts",
            "data/prepared/pretrain",
            "models/${ppo.start}",
            "models/reward",
            "data/links/scoring",
            *_PPO_FUNCTIONS,
            *_SCORING_IMPORTS,
            *_PPO_OTHERS,
        ],
        params=["seed", "precision", "scoring", "ppo", "tasks"],
        outs=["models/ppo"],
        plot="reward",
        models=required_models.ppo,
        data=lambda params: {"prompts": params.runs_ppo, "pretrain": params.runs_ppo and params.ppo.ptx_coef},
        is_skipped=lambda params, locations: not locations.has_rl_signal,
        can_be_extended=True,
    ),
    StageDef(
        "evaluate_ppo",
        module="evaluate",
        deps=[
            "data/prepared/prompts",
            "models/sft",
            "models/reward",
            "models/ppo",
            *_SCORERS,
            *_SCORER_IMPORTS,
            PPO_ROUND,
        ],
        params=["seed", "precision", "scoring", "evaluate", "ppo.max_new_tokens", *_VALIDATION, "tasks"],
        outs=["samples/evaluate_ppo.jsonl"],
        models=required_models.evaluate_ppo,
        is_skipped=lambda params, locations: not locations.has_rl_signal,
    ),
    StageDef(
        "rollout",
        module="rollout",
        deps=["data/prepared/prompts", PARENT, "models/reward", "data/links/scoring", *_SCORING_IMPORTS],
        params=["seed", "precision", "scoring", "rollout", "dpo.pairs", {ROUND_FILE: ["round"]}, *_DPO_TASKS],
        outs=["data/rollout/pairs"],
        models=required_models.rollout,
        is_skipped=lambda params, locations: params.dpo.pairs == OWN_PAIRS,
        data=lambda params: {"prompts": params.dpo.pairs != OWN_PAIRS},
    ),
    StageDef(
        "dpo",
        module="dpo",
        # A model's record stands for it where it may also be the parent, since DVC refuses a path that is named twice.
        deps=["${dpo.pairs}", PARENT, "models/sft/rlhf.json", *_DPO_FUNCTIONS, RATINGS],
        params=["seed", "precision", "dpo", "rounds.reference"],
        outs=["models/dpo"],
        plot="loss",
        models=required_models.dpo,
        data=lambda params: {"preference": params.dpo.pairs == OWN_PAIRS and not params.dpo.is_unpaired},
    ),
    StageDef(
        "evaluate_dpo",
        module="evaluate",
        deps=[
            "data/prepared/prompts",
            "models/sft",
            "models/reward",
            "models/dpo",
            f"{PARENT}/rlhf.json",
            *_SCORERS,
            *_SCORER_IMPORTS,
        ],
        params=["seed", "precision", "scoring", "evaluate", "rollout.max_new_tokens", *_VALIDATION, *_DPO_TASKS],
        outs=["samples/evaluate_dpo.jsonl"],
        models=required_models.evaluate_dpo,
    ),
]
#: The stages of `dvc.yaml`, in order.
STAGES = {stage.name: stage for stage in _TABLE}
#: Samples pairs for `rlhf label`. It runs as a stage does, but is not in `dvc.yaml`, since no result depends on it.
SAMPLE_PAIRS = StageDef(
    "ask",
    module="sample_pairs",
    deps=[],
    params=["scoring"],
    outs=[],
    models=required_models.sample_pairs,
    data=lambda params: {"prompts": True},
)
#: All that `rlhf stage` runs in the workspace itself.
JOBS = STAGES | {SAMPLE_PAIRS.name: SAMPLE_PAIRS}
#: The jobs that a command asks for with a request, which `workspace/side_jobs.py` runs. A row's `params` are the
#: settings that must be the same for a resume, and its `outs` are paths in the job's own folder.
_SIDE_TABLE = [
    StageDef(
        "generate",
        module="generate",
        deps=[],
        params=["precision", "data.max_length", "data.max_prompt_length"],
        outs=[generate_request.RESPONSES_FILE],
        models=generate_request.generate_models,
    ),
    StageDef(
        "compare",
        module="compare",
        deps=[],
        params=evaluation_requests.EVALUATION_SETTINGS,
        outs=[evaluation_requests.COMPARE_SAMPLES],
        models=evaluation_requests.compare_models,
    ),
    StageDef(
        "evaluate_candidate",
        module="evaluate_candidate",
        deps=[],
        params=evaluation_requests.EVALUATION_SETTINGS,
        outs=[evaluation_requests.CANDIDATE_SAMPLES],
        models=evaluation_requests.candidate_models,
    ),
]
SIDE_JOBS = {job.name: job for job in _SIDE_TABLE}
#: Where stages and rounds write.
OUTPUTS = ["models/parent", "models/champion", "models/candidate", *(path for stage in _TABLE for path in stage.outs)]
