"""`params.yaml`: the settings that define the result. DVC tracks them. Defaults are those for real models."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from .algorithms import PREFERENCE_LOSSES
from .data import DataSettings
from .optimisation import Optimisation
from .ppo import PpoSettings
from .section import Section, choice

ROLLOUT_PAIRS = "data/rollout/pairs"
OWN_PAIRS = "data/prepared/preference"
NO_REWARD = "none"
NOTHING_RANKS = f"with reward.from: none nothing can rank sampled answers; set dpo.pairs to {OWN_PAIRS}"
#: The workspace's format. It rises in each release that adds a setting, changes `dvc.yaml` or corrects a result.
FORMAT = 3


class ModelSettings(Section):
    name: str = Field("Qwen/Qwen2.5-1.5B-Instruct", min_length=1, description="A hub name or a folder")
    revision: str = Field("main", min_length=1, description="Branch, tag or commit of a hub model; a branch is pinned")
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


class TrainingSettings(Optimisation):
    """Passes over a fixed dataset."""

    batch_size: int = Field(128, ge=1, description="Rows in one optimiser step, over all workers")
    epochs: int = Field(1, ge=1, description="Passes over the data")
    max_steps: int | None = Field(None, ge=1, description="Stop earlier than the epochs would")


class SftSettings(TrainingSettings):
    from_: str | None = Field(None, alias="from", min_length=1, description="An existing model, used untrained")


class RewardSettings(TrainingSettings):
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


class ScoringSettings(Section):
    """The reward that PPO, rollout and evaluation see: a weighted sum."""

    weight: float = Field(1.0, description="Weight of the `reward` stage's result")
    extra: tuple[WeightedSource, ...] = Field((), description="More rewards, each `{source: ..., weight: ...}`")


class DpoSettings(TrainingSettings):
    learning_rate: float = Field(5e-7, ge=0, description="Peak rate of AdamW")
    pairs: Literal["data/rollout/pairs", "data/prepared/preference"] = Field(
        "data/rollout/pairs", description="`data/prepared/preference` gives offline DPO on your own pairs"
    )
    loss: Annotated[str, choice(PREFERENCE_LOSSES, or_function=True)] = Field(
        "dpo", description="A built-in loss, or your own as `file.py:function`"
    )
    beta: float = Field(0.1, gt=0, description="Strength of the tie to the reference; about 2 for SimPO")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="Share of pairs taken to be mislabelled")
    margin: float = Field(0.5, ge=0, description="SimPO's target margin, gamma")
    nll_coef: float = Field(0.0, ge=0, description="Weight of an added SFT loss on the chosen answers")
    good_weight: float = Field(1.0, gt=0, description="KTO's weight of a good answer")
    bad_weight: float = Field(1.0, gt=0, description="KTO's weight of a bad answer")
    only_ratings: bool = Field(False, description="KTO learns from the ratings alone, and not from `pairs` too")

    @property
    def is_unpaired(self) -> bool:
        return self.loss in PREFERENCE_LOSSES and PREFERENCE_LOSSES[self.loss].unpaired

    @model_validator(mode="after")
    def _unpaired_has_its_own_settings(self) -> Self:
        if self.only_ratings and not self.is_unpaired:
            raise ValueError("only_ratings goes with loss kto, since the other losses need pairs")
        if self.is_unpaired and (self.nll_coef or self.batch_size < 2):
            raise ValueError("kto needs a batch_size of at least 2, and has no nll_coef")
        return self

    @model_validator(mode="after")
    def _smoothing_needs_a_logistic_loss(self) -> Self:
        if self.label_smoothing and self.loss in PREFERENCE_LOSSES and not PREFERENCE_LOSSES[self.loss].smoothing:
            raise ValueError(f"label_smoothing has no meaning for loss {self.loss}; set it to 0")
        return self


class RolloutSettings(Section):
    prompts: int = Field(2048, ge=1, description="Prompts in one round")
    samples_per_prompt: int = Field(8, ge=2, description="The best and the worst of these make a pair")
    max_new_tokens: int = Field(512, ge=1, description="Longest answer")
    temperature: float = Field(1.0, gt=0, description="Sampling temperature")


class JudgeSettings(Section):
    model: str = Field(min_length=1, description="A classifier or, without a label, anything `reward.from` takes")
    label: str | None = Field(None, description="The classifier's label that counts as a success")


class EvaluateSettings(Section):
    prompts: int = Field(512, ge=1, description="Most held-out prompts that are answered")
    max_new_tokens: int | None = Field(None, ge=1, description="null is that of `ppo` or `rollout`")
    temperature: float = Field(1.0, ge=0, description="0 is greedy")
    samples_per_prompt: int = Field(1, ge=1, description="Answers to each prompt, and so the largest k of pass@k")
    pass_score: float = Field(1.0, description="The score from which an answer passes, for pass@k")
    pass_part: str | None = Field(None, min_length=1, description="The reward's part that is that score; null is all")
    judge: JudgeSettings | None = Field(
        None, description="`{model: ..., label: ...}`: a scorer that training never sees"
    )

    @model_validator(mode="after")
    def _greedy_answers_are_all_one(self) -> Self:
        if self.samples_per_prompt > 1 and not self.temperature:
            raise ValueError("at temperature 0 all answers to a prompt are the same, so samples_per_prompt must be 1")
        return self


class GateSettings(Section):
    """What a round's candidate has to meet, on held-out prompts. null turns a limit off."""

    confidence: float = Field(0.95, gt=0, lt=1, description="Of the interval around the gain in reward")
    min_gain: float = Field(0.0, description="The whole interval has to lie above this")
    max_kl: float | None = Field(20.0, gt=0, description="KL to the SFT model, per answer")
    max_length_ratio: float | None = Field(2.0, ge=1, description="Length against the SFT model's, either way")
    max_repetition_rise: float | None = Field(0.1, ge=0, description="Repetition over the SFT model's")
    max_judge_loss: float | None = Field(0.0, ge=0, description="How far the judge may fall below the champion's")
    stages: tuple[str, ...] | None = Field(
        None, description="Your stages of `dvc.yaml` that are checks; null is all that read the candidate"
    )
    people: int | None = Field(None, ge=1, description="Wait until people have compared this many pairs of answers")
    min_people_win_rate: float = Field(0.5, ge=0, lt=1, description="The candidate's share of wins must lie above this")


class RoundsSettings(Section):
    reference: Literal["previous", "sft"] = Field("previous", description="DPO's reference: the round's parent or SFT")
    stop_after_rejections: int = Field(3, ge=1, description="Rejections in a row, with the same settings")
    refresh_reward: bool = Field(True, description="New judgements retrain the reward model before each round")
    candidate: Literal["dpo", "ppo"] = Field("dpo", description="The stage whose model a round puts to the gate")
    gate: GateSettings = GateSettings()


class FeedbackSettings(Section):
    """What `rlhf label` asks. No stage depends on it."""

    pairs: int = Field(200, ge=1, le=100_000, description="Pairs in a batch")
    samples_per_prompt: int = Field(4, ge=2, le=64, description="Answers from which a prompt's pair is chosen")
    random_share: float = Field(0.25, ge=0, le=1, description="Share of pairs that are chosen without the reward")
    overlap: float = Field(0.1, ge=0, le=1, description="Share of pairs that a second person judges too")
    guidelines: str | None = Field(None, min_length=1, description="A Markdown file that the page shows to labellers")


class Params(Section):
    format: int = Field(FORMAT, ge=1, description="Version of the workspace's format, which `rlhf upgrade` raises")
    seed: int = Field(0, ge=0, description="Seeds data order, new weights and sampling")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field("auto", description="`auto` is bf16 where it is fast")
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    sft: SftSettings = SftSettings()
    reward: RewardSettings = RewardSettings()
    scoring: ScoringSettings = ScoringSettings()
    ppo: PpoSettings = PpoSettings()
    rollout: RolloutSettings = RolloutSettings()
    dpo: DpoSettings = DpoSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    rounds: RoundsSettings = RoundsSettings()
    feedback: FeedbackSettings = FeedbackSettings()

    @property
    def has_reward(self) -> bool:
        return self.reward.from_ != NO_REWARD or bool(self.scoring.extra)

    @property
    def runs_ppo(self) -> bool:
        """Whether RL has anything to learn from."""
        return self.has_reward or self.ppo.has_own_signal

    @model_validator(mode="after")
    def _some_reward_counts(self) -> Self:
        own = [] if self.reward.from_ == NO_REWARD else [self.scoring.weight]
        if self.has_reward and not any([*own, *(extra.weight for extra in self.scoring.extra)]):
            raise ValueError("every weight under `scoring` is 0, so each answer would score 0; give one a weight")
        return self

    @model_validator(mode="after")
    def _pairs_can_be_made(self) -> Self:
        if not self.runs_ppo and self.dpo.pairs == ROLLOUT_PAIRS:
            raise ValueError(f"{NOTHING_RANKS}, or name something to learn from in reward.from or ppo.environment")
        return self
