"""The `ppo` block of `params.yaml`, which sets up every RL algorithm."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .algorithms import RL_ALGORITHMS, Averaging, RLAlgorithm
from .optimisation import Optimisation
from .section import Command, OwnClass, OwnFunction, choice
from .tasks import AGENT_OR_ENVIRONMENT

#: The weight of the KL penalty if it is on and `kl_coef` is null.
USUAL_KL_COEF = 0.02
#: The values of `start` that name a model of the pipeline itself.
OWN_STARTS = ("sft", "dpo", "champion")


class PpoSettings(Optimisation):
    """The `ppo` block. Where a setting is null, the algorithm's row in `RL_ALGORITHMS` gives its value."""

    algorithm: Annotated[str, choice(RL_ALGORITHMS)] = Field("ppo", description="A built-in RL algorithm")
    start: str = Field(
        "sft", min_length=1, description="The initial policy and KL reference: `sft`, `dpo`, `champion` or any model"
    )
    teacher: str | None = Field(None, min_length=1, description="The model that `distill` learns from")
    environment: OwnClass | None = Field(None, description="Your `file.py:Class` for multi-turn episodes")
    agent: Command | None = Field(None, description="Your agent's command, run for each episode: `[python, agent.py]`")
    max_turns: int = Field(8, ge=1, description="Maximum policy turns per episode")
    max_turn_tokens: int | None = Field(None, ge=1, description="Maximum tokens per turn of an episode")
    max_staleness: int = Field(0, ge=0, le=64, description="Steps that sampling and scoring run ahead of learning")
    loss: OwnFunction | None = Field(None, description="Your `file.py:function` to replace the loss")
    advantage: OwnFunction | None = Field(None, description="Your `file.py:function` to replace the advantage")
    learning_rate: float = Field(1e-6, ge=0, description="The policy's peak learning rate")
    schedule: Literal["constant", "linear", "cosine"] = Field("constant", description="Decay after the warm-up")
    steps: int = Field(200, ge=1, description="RL steps; each samples, then learns")
    extend: Literal["auto", "continue", "restart"] = Field(
        "auto", description="After raising `steps`, `continue` or `restart`; `auto` continues unless the rate decays"
    )
    rollout_batch_size: int = Field(512, ge=1, description="Answers sampled per step")
    curriculum: Literal["none", "difficulty"] = Field(
        "none", description="`difficulty` draws most the prompts that are sometimes solved; `none` draws all alike"
    )
    samples_per_prompt: int | None = Field(None, ge=1, description="Answers per prompt; null follows the algorithm")
    max_new_tokens: int = Field(512, ge=1, description="Maximum tokens per answer, or per episode with observations")
    temperature: float = Field(1.0, gt=0, description="Temperature for sampling and for log-probs")
    epochs: int = Field(1, ge=1, description="Passes over each step's answers")
    minibatches: int = Field(4, ge=1, description="Optimiser steps per pass")
    clip: float = Field(0.2, gt=0, description="Clip range of the probability ratio")
    clip_low: float | None = Field(None, gt=0, description="Range below 1; null follows the algorithm, then `clip`")
    clip_high: float | None = Field(None, gt=0, description="Range above 1; null follows the algorithm, then `clip`")
    averaging: Averaging | None = Field(None, description="What the loss averages over; null follows the algorithm")
    max_resamples: int | None = Field(
        None, ge=0, description="Extra batches to replace groups with equal rewards; null follows the algorithm"
    )
    overlong_share: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Penalise length in this last share of `max_new_tokens`; null follows the algorithm",
    )
    overlong_penalty: float = Field(1.0, ge=0, description="That penalty at `max_new_tokens`")
    gamma: float = Field(1.0, gt=0, le=1, description="Discount factor")
    lam: float = Field(0.95, ge=0, le=1, description="GAE's lambda")
    entropy_coef: float = Field(0.0, ge=0, description="Weight of the entropy bonus")
    kl_penalty: bool | None = Field(None, description="Turn the KL penalty on or off; null follows `kl_coef`")
    kl_coef: float | None = Field(
        None, ge=0, description="Weight of the per-token KL penalty; null is 0.02 or 0, by algorithm"
    )
    report_kl: bool = Field(False, description="Measure KL without a penalty; loads a reference model")
    kl_target: float | None = Field(None, gt=0, description="Adapt `kl_coef` towards this KL per answer")
    kl_horizon: int = Field(10000, ge=1, description="Answers over which `kl_coef` adapts")
    critic_learning_rate: float = Field(9e-6, ge=0, description="The critic's peak learning rate")
    critic_warmup_steps: int = Field(0, ge=0, description="First steps, in which only the critic learns")
    value_clip: float = Field(0.2, gt=0, description="Clip range of the critic's values")
    normalise_reward: bool = Field(False, description="Standardise rewards by their running mean and deviation")
    reward_clip: float | None = Field(None, gt=0, description="Clip rewards to plus or minus this")
    missing_eos_penalty: float = Field(0.0, ge=0, description="Subtracted from an unfinished answer's reward")
    importance_cap: float = Field(2.0, ge=1, description="Cap on the trainer-to-sampler importance weight")
    ptx_coef: float = Field(0.0, ge=0, description="Weight of a language-model loss on `data/raw/pretrain`")
    ptx_batch_size: int = Field(16, ge=1, description="Pretraining rows per optimiser step")
    ema_decay: float | None = Field(None, gt=0, lt=1, description="Also export a moving average of the weights")
    validate_every: int | None = Field(None, ge=1, description="Steps between validations on held-out prompts")
    validation_prompts: int = Field(256, ge=1, description="Held-out prompts reserved for validation, at most half")
    keep: Literal["last", "best"] = Field("last", description="Export the `last` step, or the `best` by validation")

    @property
    def needs(self) -> RLAlgorithm:
        """Return the chosen algorithm's row, with its needs and defaults."""
        return RL_ALGORITHMS[self.algorithm]

    @property
    def group_size(self) -> int:
        """Return the number of answers that are sampled for each prompt."""
        return self.samples_per_prompt or self.needs.group_size

    @property
    def has_one_on_policy_update(self) -> bool:
        """Return whether a step has a single update, on answers that the current policy wrote."""
        return self.epochs == 1 and self.minibatches == 1 and not self.max_staleness

    def resolved(self, name: str) -> Any:
        """Return a setting's value, or the algorithm's default if the setting is null."""
        value = getattr(self, name)
        if value is None:
            return getattr(self.needs, name)
        return value

    @property
    def clip_bounds(self) -> tuple[float, float]:
        """Return how far the probability ratio may move below and above 1."""
        low = self.resolved("clip_low") or self.clip
        high = self.resolved("clip_high") or self.clip
        return low, high

    @property
    def has_episodes(self) -> bool:
        """Return whether this block names an environment or an agent."""
        return bool(self.environment or self.agent)

    @property
    def has_own_signal(self) -> bool:
        """Return whether RL can learn without a configured reward, from a teacher, an environment or an agent."""
        return self.needs.teacher or self.has_episodes

    @property
    def first_kl_coef(self) -> float:
        """Return the weight of the KL penalty in the first step."""
        if self.kl_penalty is False:
            return 0.0
        if self.kl_coef is not None:
            return self.kl_coef
        if self.resolved("kl_penalty"):
            return USUAL_KL_COEF
        return 0.0

    @field_validator("start")
    @classmethod
    def _check_start(cls, start: str) -> str:
        """`dvc.yaml` has `models/${ppo.start}`, which has to stay inside that folder."""
        parts = PurePosixPath(start).parts
        if ".." in parts or not start.strip("./"):
            raise ValueError("name a folder outside the workspace by its full path")
        if parts[0] in ("ppo", "reward", "parent"):
            raise ValueError("RL cannot start from that. Keep a run with `rlhf run --name NAME`, and start from NAME")
        return start

    @model_validator(mode="after")
    def _check_required_settings(self) -> Self:
        if self.environment and self.agent:
            raise ValueError(AGENT_OR_ENVIRONMENT)
        if self.needs.teacher and not self.teacher:
            raise ValueError(f"{self.algorithm} learns from another model, so teacher must name one")
        if self.needs.teacher and self.max_resamples:
            raise ValueError(f"{self.algorithm} does not compare rewards, so max_resamples must be 0")
        if self.kl_target and not self.first_kl_coef:
            raise ValueError("kl_target adapts the KL penalty, so kl_coef must be above 0, and kl_penalty not false")
        if self.keep == "best" and not self.validate_every:
            raise ValueError("keep: best chooses among the validated steps, so validate_every must be set")
        return self

    @model_validator(mode="after")
    def _check_batch_sizes(self) -> Self:
        if self.needs.group_size > 1 and self.group_size < 2 and not self.advantage:
            raise ValueError(
                f"{self.algorithm} compares answers to one prompt, so samples_per_prompt must be 2 or more"
            )
        if self.resolved("max_resamples") and self.group_size < 2:
            raise ValueError("max_resamples compares answers to one prompt, so samples_per_prompt must be 2 or more")
        if self.curriculum != "none" and self.group_size < 2:
            raise ValueError("curriculum compares answers to one prompt, so samples_per_prompt must be 2 or more")
        if self.rollout_batch_size % self.group_size:
            raise ValueError(
                f"rollout_batch_size ({self.rollout_batch_size}) must be a multiple of "
                f"samples_per_prompt ({self.group_size})"
            )

        prompts = self.rollout_batch_size // self.group_size
        if self.minibatches > prompts:
            raise ValueError(f"minibatches ({self.minibatches}) is more than the {prompts} prompts of a step")
        return self

    @model_validator(mode="after")
    def _check_critic_warmup(self) -> Self:
        if self.critic_warmup_steps and not self.needs.critic:
            raise ValueError(f"{self.algorithm} has no critic, so critic_warmup_steps must be 0")
        if self.critic_warmup_steps >= self.steps:
            raise ValueError("critic_warmup_steps must be fewer than steps, or the policy never learns")
        return self
