"""`params.yaml`: the settings that define the result. DVC tracks them. Defaults are those for real models."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from .algorithms import PREFERENCE_LOSSES, RL_ALGORITHMS, Averaging, RLAlgorithm
from .data import Data
from .section import Section

ROLLOUT_PAIRS = "data/rollout/pairs"
OWN_PAIRS = "data/prepared/preference"
NO_REWARD = "none"
KL_COEF = 0.02
#: The workspace's format. It rises when `dvc.yaml` gains a stage or a dependency, and not for a new setting.
FORMAT = 2


def _choice(names: Collection[str] = (), or_function: bool = False) -> Any:
    """A validator that takes one of `names` and, with `or_function`, a function in a file of the user's."""

    def check(value: str) -> str:
        if value in names or (or_function and re.fullmatch(r".+\.py:\w+", value)):
            return value
        raise ValueError(f"it must be {' or '.join([*names, *(['file.py:function'] if or_function else [])])}")

    return AfterValidator(check)


OwnFunction = Annotated[str, _choice(or_function=True)]


class Model(Section):
    name: str = Field("Qwen/Qwen2.5-1.5B-Instruct", min_length=1, description="A hub name or a folder")
    revision: str = Field("main", min_length=1, description="Branch, tag or commit of a hub model")
    chat_template: str | None = Field(None, description="A Jinja file that replaces the model's own template")
    template_args: dict[str, JsonValue] = Field({}, description="For the chat template: `{enable_thinking: true}`")

    @field_validator("template_args")
    @classmethod
    def _not_the_conversation(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(arguments.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise ValueError(f"{taken[0]} comes from each row, and cannot be set here")
        if odd := [name for name in arguments if not name.isidentifier()]:
            raise ValueError(f"{odd[0]!r} cannot be the name of a template's variable")
        return arguments


class Lora(Section):
    rank: int = Field(0, ge=0, description="0 trains every weight")
    alpha: float | None = Field(None, gt=0, description="null is twice the rank")
    targets: tuple[str, ...] = Field((), description="Module names; empty is every linear layer but the head")
    quantize: Literal["nf4"] | None = Field(None, description="`nf4` holds the frozen weights in 4 bits: QLoRA")

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2 * self.rank

    @model_validator(mode="after")
    def _only_frozen_weights_are_quantised(self) -> Self:
        if self.quantize and not self.rank:
            raise ValueError("4-bit weights cannot be trained, so quantize needs a rank above 0, such as 16")
        return self


class Optimisation(Section):
    """What every trained model has."""

    learning_rate: float = Field(1e-5, ge=0, description="Peak rate of AdamW")
    schedule: Literal["constant", "linear", "cosine"] = Field("cosine", description="Decay after the warm-up")
    warmup: float = Field(0.03, ge=0, lt=1, description="Share of the steps over which the rate rises")
    weight_decay: float = Field(0.0, ge=0, description="On matrices only")
    max_grad_norm: float = Field(1.0, ge=0, description="0 turns clipping off")
    balance_coef: float = Field(0.001, ge=0, description="Weight of a mixture-of-experts model's balance loss")
    lora: Lora = Lora()


class Training(Optimisation):
    """Passes over a fixed dataset."""

    batch_size: int = Field(128, ge=1, description="Rows in one optimiser step, over all workers")
    epochs: int = Field(1, ge=1, description="Passes over the data")
    max_steps: int | None = Field(None, ge=1, description="Stop earlier than the epochs would")


class Sft(Training):
    from_: str | None = Field(None, alias="from", min_length=1, description="An existing model, used untrained")


class Reward(Training):
    from_: str | None = Field(
        None,
        alias="from",
        min_length=1,
        description="An existing reward model, `file.py:function`, `module:function`, a URL, or `none`",
    )
    learning_rate: float = Field(9e-6, ge=0, description="Peak rate of AdamW")
    eval_pairs: int = Field(2000, ge=1, description="Most held-out pairs that accuracy is measured on")


class WeightedSource(Section):
    source: str = Field(min_length=1, description="As `reward.from`")
    weight: float = Field(1.0, description="Its weight in the sum")


class Scoring(Section):
    """The reward that PPO, rollout and evaluation see: a weighted sum."""

    weight: float = Field(1.0, description="Weight of the `reward` stage's result")
    extra: tuple[WeightedSource, ...] = Field((), description="More rewards, each `{source: ..., weight: ...}`")


class Dpo(Training):
    learning_rate: float = Field(5e-7, ge=0, description="Peak rate of AdamW")
    pairs: Literal["data/rollout/pairs", "data/prepared/preference"] = Field(
        "data/rollout/pairs", description="`data/prepared/preference` gives offline DPO on your own pairs"
    )
    loss: Annotated[str, _choice(PREFERENCE_LOSSES, or_function=True)] = Field(
        "dpo", description="A built-in loss, or your own as `file.py:function`"
    )
    beta: float = Field(0.1, gt=0, description="Strength of the tie to the reference; about 2 for SimPO")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="Share of pairs taken to be mislabelled")
    margin: float = Field(0.5, ge=0, description="SimPO's target margin, gamma")
    nll_coef: float = Field(0.0, ge=0, description="Weight of an added SFT loss on the chosen answers")

    @model_validator(mode="after")
    def _smoothing_needs_a_logistic_loss(self) -> Self:
        if self.label_smoothing and self.loss in PREFERENCE_LOSSES and not PREFERENCE_LOSSES[self.loss].smoothing:
            raise ValueError(f"label_smoothing has no meaning for loss {self.loss}; set it to 0")
        return self


class Ppo(Optimisation):
    algorithm: Annotated[str, _choice(RL_ALGORITHMS)] = Field("ppo", description="A built-in RL algorithm")
    loss: OwnFunction | None = Field(None, description="`file.py:function`, in place of the algorithm's loss")
    advantage: OwnFunction | None = Field(None, description="`file.py:function`, in place of its advantage")
    learning_rate: float = Field(1e-6, ge=0, description="Peak rate of the policy")
    schedule: Literal["constant", "linear", "cosine"] = Field("constant", description="Decay after the warm-up")
    steps: int = Field(200, ge=1, description="Times that answers are sampled and learnt from")
    rollout_batch_size: int = Field(512, ge=1, description="Answers sampled in one step")
    samples_per_prompt: int | None = Field(None, ge=1, description="null is the algorithm's default")
    max_new_tokens: int = Field(512, ge=1, description="Longest answer")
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
    kl_coef: float = Field(KL_COEF, ge=0, description="Weight of the per-token KL to the SFT model")
    kl_target: float | None = Field(None, gt=0, description="Adapt `kl_coef` towards this KL per answer")
    kl_horizon: int = Field(10000, ge=1, description="Answers over which `kl_coef` adapts")
    critic_learning_rate: float = Field(9e-6, ge=0, description="Peak rate of the critic")
    critic_warmup_steps: int = Field(0, ge=0, description="First steps in which only the critic learns")
    value_clip: float = Field(0.2, gt=0, description="Clip range of the critic's values")
    normalise_reward: bool = Field(False, description="Standardise rewards by their running mean and deviation")
    reward_clip: float | None = Field(10.0, gt=0, description="Rewards are kept within plus and minus this")
    missing_eos_penalty: float = Field(0.0, ge=0, description="Taken from the reward of an unfinished answer")
    importance_cap: float = Field(2.0, ge=1, description="Cap on the trainer-to-sampler importance weight")
    ptx_coef: float = Field(0.0, ge=0, description="Weight of a language-model loss on `data/raw/pretrain`")
    ptx_batch_size: int = Field(16, ge=1, description="Pretraining rows in each optimiser step")
    ema_decay: float | None = Field(None, gt=0, lt=1, description="Also export a moving average of the weights")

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
    def first_kl_coef(self) -> float:
        """`kl_coef`, or 0 for an algorithm without a KL penalty if the user has asked for none."""
        return self.kl_coef if self.needs.kl or self.kl_coef != KL_COEF or self.kl_target else 0.0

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
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, which must then be above 0")
        return self


class Rollout(Section):
    prompts: int = Field(2048, ge=1, description="Prompts in one round")
    samples_per_prompt: int = Field(8, ge=2, description="The best and the worst of these make a pair")
    max_new_tokens: int = Field(512, ge=1, description="Longest answer")
    temperature: float = Field(1.0, gt=0, description="Sampling temperature")


class Judge(Section):
    model: str = Field(min_length=1, description="A classifier or, without a label, anything `reward.from` takes")
    label: str | None = Field(None, description="The classifier's label that counts as a success")


class Evaluate(Section):
    prompts: int = Field(512, ge=1, description="Most held-out prompts that are answered")
    max_new_tokens: int | None = Field(None, ge=1, description="null is that of `ppo` or `rollout`")
    temperature: float = Field(1.0, ge=0, description="0 is greedy")
    judge: Judge | None = Field(None, description="`{model: ..., label: ...}`: a scorer that training never sees")


class Gate(Section):
    """What a round's candidate has to meet, on held-out prompts. null turns a limit off."""

    confidence: float = Field(0.95, gt=0, lt=1, description="Of the interval around the gain in reward")
    min_gain: float = Field(0.0, description="The whole interval has to lie above this")
    max_kl: float | None = Field(20.0, gt=0, description="KL to the SFT model, per answer")
    max_length_ratio: float | None = Field(2.0, ge=1, description="Length against the SFT model's, either way")
    max_repetition_rise: float | None = Field(0.1, ge=0, description="Repetition over the SFT model's")
    max_judge_loss: float | None = Field(0.0, ge=0, description="How far the judge may fall below the champion's")


class Rounds(Section):
    reference: Literal["previous", "sft"] = Field("previous", description="DPO's reference: the round's parent or SFT")
    stop_after_rejections: int = Field(3, ge=1, description="Rejections in a row, with the same settings")
    gate: Gate = Gate()


class Params(Section):
    format: int = Field(FORMAT, ge=1, description="Version of the workspace's format, which `rlhf upgrade` raises")
    seed: int = Field(0, ge=0, description="Seeds data order, new weights and sampling")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field("auto", description="`auto` is bf16 where it is fast")
    model: Model = Model()
    data: Data = Data()
    sft: Sft = Sft()
    reward: Reward = Reward()
    scoring: Scoring = Scoring()
    ppo: Ppo = Ppo()
    rollout: Rollout = Rollout()
    dpo: Dpo = Dpo()
    evaluate: Evaluate = Evaluate()
    rounds: Rounds = Rounds()

    @property
    def has_reward(self) -> bool:
        return self.reward.from_ != NO_REWARD or bool(self.scoring.extra)

    @model_validator(mode="after")
    def _some_reward_counts(self) -> Self:
        own = [] if self.reward.from_ == NO_REWARD else [self.scoring.weight]
        if self.has_reward and not any([*own, *(extra.weight for extra in self.scoring.extra)]):
            raise ValueError("every weight under `scoring` is 0, so each answer would score 0; give one a weight")
        return self

    @model_validator(mode="after")
    def _pairs_can_be_made(self) -> Self:
        if not self.has_reward and self.dpo.pairs == ROLLOUT_PAIRS:
            raise ValueError(f"with reward.from: none nothing can rank sampled answers; set dpo.pairs to {OWN_PAIRS}")
        return self
