"""The `ppo` block of `params.yaml`, which sets up every RL algorithm."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .algorithms import RL_ALGORITHMS, Averaging, RLAlgorithm
from .optimisation import Optimisation
from .section import OwnClass, OwnFunction, choice

#: The weight of the KL penalty where there is one, and `kl_coef` is null.
USUAL_KL_COEF = 0.02


class PpoSettings(Optimisation):
    algorithm: Annotated[str, choice(RL_ALGORITHMS)] = Field("ppo", description="A built-in RL algorithm")
    start: Literal["sft", "dpo", "champion"] = Field("sft", description="The first policy, and the KL's reference")
    teacher: str | None = Field(None, min_length=1, description="The model that `distill` learns from")
    environment: OwnClass | None = Field(None, description="`file.py:Class`, for episodes of several turns")
    max_turns: int = Field(8, ge=1, description="The policy's turns in an episode")
    max_staleness: int = Field(0, ge=0, le=64, description="Steps by which sampling and scoring run ahead of learning")
    loss: OwnFunction | None = Field(None, description="`file.py:function`, in place of the algorithm's loss")
    advantage: OwnFunction | None = Field(None, description="`file.py:function`, in place of its advantage")
    learning_rate: float = Field(1e-6, ge=0, description="Peak rate of the policy")
    schedule: Literal["constant", "linear", "cosine"] = Field("constant", description="Decay after the warm-up")
    steps: int = Field(200, ge=1, description="Times that answers are sampled and learnt from")
    extend: Literal["auto", "continue", "restart"] = Field(
        "auto", description="What raising `steps` does; `auto` continues unless the rate decays"
    )
    rollout_batch_size: int = Field(512, ge=1, description="Answers sampled in one step")
    samples_per_prompt: int | None = Field(None, ge=1, description="null is the algorithm's default")
    max_new_tokens: int = Field(512, ge=1, description="Longest answer, or episode with its observations")
    temperature: float = Field(1.0, gt=0, description="Used for sampling and for scoring the samples")
    epochs: int = Field(1, ge=1, description="Passes over each step's answers")
    minibatches: int = Field(4, ge=1, description="Optimiser steps in one pass")
    clip: float = Field(0.2, gt=0, description="Clip range of the probability ratio")
    clip_low: float | None = Field(None, gt=0, description="Clip range below 1; null is the algorithm's, or `clip`")
    clip_high: float | None = Field(None, gt=0, description="Clip range above 1; null is the algorithm's, or `clip`")
    averaging: Averaging | None = Field(None, description="What the loss is a mean over; null is the algorithm's")
    max_resamples: int | None = Field(
        None, ge=0, description="Further batches that replace groups with equal rewards; null is the algorithm's"
    )
    overlong_share: float | None = Field(
        None, ge=0, le=1, description="Last share of `max_new_tokens` in which length costs; null is the algorithm's"
    )
    overlong_penalty: float = Field(1.0, ge=0, description="What an answer of `max_new_tokens` then loses")
    gamma: float = Field(1.0, gt=0, le=1, description="Discount")
    lam: float = Field(0.95, ge=0, le=1, description="GAE's lambda")
    entropy_coef: float = Field(0.0, ge=0, description="Weight of a bonus for the policy's entropy")
    kl_penalty: bool | None = Field(None, description="Turns the KL penalty on or off; null follows `kl_coef`")
    kl_coef: float | None = Field(
        None, ge=0, description="Weight of the per-token KL to the first policy; null is the algorithm's, 0.02 or 0"
    )
    report_kl: bool = Field(False, description="Measure the KL with no penalty too, which takes a reference model")
    kl_target: float | None = Field(None, gt=0, description="Adapt `kl_coef` towards this KL per answer")
    kl_horizon: int = Field(10000, ge=1, description="Answers over which `kl_coef` adapts")
    critic_learning_rate: float = Field(9e-6, ge=0, description="Peak rate of the critic")
    critic_warmup_steps: int = Field(0, ge=0, description="First steps in which only the critic learns")
    value_clip: float = Field(0.2, gt=0, description="Clip range of the critic's values")
    normalise_reward: bool = Field(False, description="Standardise rewards by their running mean and deviation")
    reward_clip: float | None = Field(None, gt=0, description="Rewards are kept within plus and minus this")
    missing_eos_penalty: float = Field(0.0, ge=0, description="Taken from the reward of an unfinished answer")
    importance_cap: float = Field(2.0, ge=1, description="Cap on the trainer-to-sampler importance weight")
    ptx_coef: float = Field(0.0, ge=0, description="Weight of a language-model loss on `data/raw/pretrain`")
    ptx_batch_size: int = Field(16, ge=1, description="Pretraining rows in each optimiser step")
    ema_decay: float | None = Field(None, gt=0, lt=1, description="Also export a moving average of the weights")
    validate_every: int | None = Field(None, ge=1, description="Steps between two validations on held-out prompts")
    validation_prompts: int = Field(256, ge=1, description="Held-out prompts kept for it, up to half of them")
    keep: Literal["last", "best"] = Field("last", description="The step to publish; `best` is by validation")

    @property
    def needs(self) -> RLAlgorithm:
        return RL_ALGORITHMS[self.algorithm]

    @property
    def samples(self) -> int:
        return self.samples_per_prompt or self.needs.group_size

    def part(self, name: str) -> Any:
        """A setting's value or, where that is null, the algorithm's own."""
        return getattr(self.needs, name) if getattr(self, name) is None else getattr(self, name)

    @property
    def clip_bounds(self) -> tuple[float, float]:
        return self.part("clip_low") or self.clip, self.part("clip_high") or self.clip

    @property
    def has_own_signal(self) -> bool:
        """Whether it can learn with no reward configured."""
        return self.needs.teacher or bool(self.environment)

    @property
    def first_kl_coef(self) -> float:
        """The weight of the KL penalty in the first step."""
        if self.kl_penalty is False:
            return 0.0
        if self.kl_coef is not None:
            return self.kl_coef
        return USUAL_KL_COEF if self.part("kl_penalty") else 0.0

    @model_validator(mode="after")
    def _parts_have_what_they_need(self) -> Self:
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
    def _parts_work_together(self) -> Self:
        if self.needs.group_size > 1 and self.samples < 2 and not self.advantage:
            raise ValueError(
                f"{self.algorithm} compares answers to one prompt, so samples_per_prompt must be 2 or more"
            )
        if self.part("max_resamples") and self.samples < 2:
            raise ValueError("max_resamples compares answers to one prompt, so samples_per_prompt must be 2 or more")
        if self.rollout_batch_size % self.samples:
            raise ValueError(
                f"rollout_batch_size ({self.rollout_batch_size}) must be a multiple of "
                f"samples_per_prompt ({self.samples})"
            )
        if self.minibatches > self.rollout_batch_size // self.samples:
            raise ValueError(
                f"minibatches ({self.minibatches}) is more than the "
                f"{self.rollout_batch_size // self.samples} prompts of a step"
            )
        if self.critic_warmup_steps and not self.needs.critic:
            raise ValueError(f"{self.algorithm} has no critic, so critic_warmup_steps must be 0")
        if self.critic_warmup_steps >= self.steps:
            raise ValueError("critic_warmup_steps must be fewer than steps, or the policy never learns")
        return self
