"""`params.yaml`: the settings that define the result. DVC tracks them. Defaults are those for real models."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_serializer, field_validator, model_validator

from .algorithms import PREFERENCE_LOSSES
from .data import DataSettings, Source
from .optimisation import Optimisation
from .ppo import PpoSettings
from .section import Section, choice
from .tasks import UNNAMED, Task, TaskName, TaskSettings

#: The two values of `dpo.pairs`: the pairs that the `rollout` stage samples, and the user's own.
ROLLOUT_PAIRS = "data/rollout/pairs"
OWN_PAIRS = "data/prepared/preference"
#: The value of `reward.from` that turns the reward off.
NO_REWARD = "none"
NOTHING_RANKS = f"with reward.from: none nothing can rank sampled answers; set dpo.pairs to {OWN_PAIRS}"
#: The workspace's format. It rises in each release that adds a setting, changes `dvc.yaml` or corrects a result.
FORMAT = 3

#: The variables of a chat template that come from each row.
_ROW_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class ModelSettings(Section):
    """The `model` block: the base model and its chat template."""

    name: str = Field("Qwen/Qwen2.5-1.5B-Instruct", min_length=1, description="The base model: a hub name or folder")
    revision: str = Field("main", min_length=1, description="A hub model's branch, tag or commit; a branch is pinned")
    chat_template: str | None = Field(None, description="A Jinja file that replaces the model's template")
    template_args: dict[str, JsonValue] = Field({}, description="Chat template variables: `{enable_thinking: true}`")

    @field_validator("template_args")
    @classmethod
    def _check_template_args(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        reserved = sorted(arguments.keys() & _ROW_VARIABLES)
        if reserved:
            raise ValueError(f"{reserved[0]} comes from each row, and cannot be set here")

        for name in arguments:
            if not name.isidentifier():
                raise ValueError(f"{name!r} cannot be the name of a template's variable")
        return arguments


class TrainingSettings(Optimisation):
    """The base of the blocks that train for some epochs on a fixed dataset: `sft`, `reward` and `dpo`."""

    batch_size: int = Field(128, ge=1, description="Rows per optimiser step, over all workers")
    epochs: int = Field(1, ge=1, description="Passes over the data")
    max_steps: int | None = Field(None, ge=1, description="Stop early, after this many steps")


class SftSettings(TrainingSettings):
    """The `sft` block: supervised fine-tuning."""

    from_: str | None = Field(None, alias="from", min_length=1, description="Use this model, and skip SFT")


class RewardSettings(TrainingSettings):
    """The `reward` block: how the reward model is trained, or which reward to use instead."""

    from_: str | None = Field(
        None,
        alias="from",
        min_length=1,
        description="Use this reward: a model, `file.py:function`, `module:function`, a URL, a judge's YAML or `none`",
    )
    learning_rate: float = Field(9e-6, ge=0, description="Peak learning rate of AdamW")
    eval_pairs: int = Field(2000, ge=1, description="Maximum held-out pairs for measuring accuracy")


class WeightedSource(Section):
    """One entry of `scoring.extra`: a further reward and its weight."""

    source: str = Field(min_length=1, description="Anything that `reward.from` takes")
    weight: float = Field(1.0, description="Its weight in the sum")


class ScoringSettings(Section):
    """The `scoring` block: the weighted sum of rewards that RL, rollout and evaluation use."""

    weight: float = Field(1.0, description="Weight of the `reward` stage's reward, or a task's own")
    extra: tuple[WeightedSource, ...] = Field((), description="More rewards to add: `{source: ..., weight: ...}`")


class DpoSettings(TrainingSettings):
    """The `dpo` block, which sets up every preference loss."""

    learning_rate: float = Field(5e-7, ge=0, description="Peak learning rate of AdamW")
    pairs: Literal["data/rollout/pairs", "data/prepared/preference"] = Field(
        "data/rollout/pairs",
        description="`data/rollout/pairs`, or `data/prepared/preference` for offline DPO on your own pairs",
    )
    loss: Annotated[str, choice(PREFERENCE_LOSSES, or_function=True)] = Field(
        "dpo", description="A built-in loss, or your `file.py:function`"
    )
    beta: float = Field(0.1, gt=0, description="Higher stays closer to the reference; about 2 for SimPO")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="Share of pairs assumed to be mislabelled")
    margin: float = Field(0.5, ge=0, description="SimPO's target margin, gamma")
    nll_coef: float = Field(0.0, ge=0, description="Weight of an extra SFT loss on chosen answers")
    good_weight: float = Field(1.0, gt=0, description="KTO's weight for good answers")
    bad_weight: float = Field(1.0, gt=0, description="KTO's weight for bad answers")
    only_ratings: bool = Field(False, description="KTO uses only ratings, and ignores `pairs`")

    @property
    def is_unpaired(self) -> bool:
        """Return whether the loss learns from single good or bad answers, as KTO does."""
        return self.loss in PREFERENCE_LOSSES and PREFERENCE_LOSSES[self.loss].unpaired

    @model_validator(mode="after")
    def _check_kto_settings(self) -> Self:
        if self.only_ratings and not self.is_unpaired:
            raise ValueError("only_ratings goes with loss kto, since the other losses need pairs")
        if self.is_unpaired and (self.nll_coef or self.batch_size < 2):
            raise ValueError("kto needs a batch_size of at least 2, and has no nll_coef")
        return self

    @model_validator(mode="after")
    def _check_label_smoothing(self) -> Self:
        built_in = PREFERENCE_LOSSES.get(self.loss)
        if self.label_smoothing and built_in and not built_in.smoothing:
            raise ValueError(f"label_smoothing has no meaning for loss {self.loss}; set it to 0")
        return self


class RolloutSettings(Section):
    """The `rollout` block: how the answers for a round's DPO pairs are sampled."""

    prompts: int = Field(2048, ge=1, description="Prompts per round")
    samples_per_prompt: int = Field(8, ge=2, description="Answers per prompt; the best and worst form a pair")
    max_new_tokens: int = Field(512, ge=1, description="Maximum tokens per answer")
    temperature: float = Field(1.0, gt=0, description="Sampling temperature")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens with this total probability")
    top_k: int | None = Field(None, ge=1, description="Sample from this many of the likeliest tokens; null is all")


class JudgeSettings(Section):
    """The `evaluate.judge` block: a second scorer, which training never sees."""

    model: str = Field(min_length=1, description="A classifier or, without `label`, anything `reward.from` takes")
    label: str | None = Field(None, description="The classifier's label for a success")


class EvaluateSettings(Section):
    """The `evaluate` block: how models are scored on held-out prompts."""

    prompts: int = Field(512, ge=1, description="Maximum held-out prompts to answer")
    max_new_tokens: int | None = Field(
        None, ge=1, description="Maximum tokens per answer; null follows `ppo` or `rollout`"
    )
    temperature: float = Field(1.0, ge=0, description="Sampling temperature; 0 is greedy")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens with this total probability")
    top_k: int | None = Field(None, ge=1, description="Sample from this many of the likeliest tokens; null is all")
    samples_per_prompt: int = Field(1, ge=1, description="Answers per prompt: the largest k of pass@k")
    pass_score: float = Field(1.0, description="Lowest score that passes, for pass@k")
    pass_part: str | None = Field(None, min_length=1, description="The reward part that must pass; null is the total")
    judge: JudgeSettings | None = Field(
        None, description="A scorer that training never sees: `{model: ..., label: ...}`"
    )
    benchmarks: tuple[str, ...] = Field((), description="lm-evaluation-harness tasks: their names, or their files")
    benchmark_items: int | None = Field(None, ge=1, description="Maximum items per benchmark; null is all")
    benchmark_length: int = Field(4096, ge=2, description="Maximum tokens of a benchmark's item and its answer")
    benchmark_chat: bool = Field(False, description="Put the benchmarks' items into the chat template")

    @model_validator(mode="after")
    def _check_greedy_sampling(self) -> Self:
        if self.samples_per_prompt > 1 and not self.temperature:
            raise ValueError("at temperature 0 all answers to a prompt are the same, so samples_per_prompt must be 1")
        return self


class GateSettings(Section):
    """The promotion gate: the limits that a round's candidate must meet on held-out prompts. null turns one off."""

    confidence: float = Field(0.95, gt=0, lt=1, description="Confidence of the interval around the reward gain")
    min_gain: float = Field(0.0, description="The whole interval must lie above this")
    max_kl: float | None = Field(20.0, gt=0, description="Maximum KL to the SFT model, per answer")
    max_length_ratio: float | None = Field(2.0, ge=1, description="Maximum length ratio to the SFT model, either way")
    max_repetition_rise: float | None = Field(0.1, ge=0, description="Maximum rise in repetition over the SFT model")
    max_judge_loss: float | None = Field(0.0, ge=0, description="Maximum fall in judge score below the champion")
    max_task_loss: float | None = Field(0.0, ge=0, description="Maximum clear fall below the champion on any task")
    max_benchmark_loss: float | None = Field(0.0, ge=0, description="The same for any benchmark")
    stages: tuple[str, ...] | None = Field(
        None, description="Your `dvc.yaml` stages that act as checks; null is all that read the candidate"
    )
    people: int | None = Field(None, ge=1, description="Wait until annotators have compared this many pairs")
    min_people_win_rate: float = Field(0.5, ge=0, lt=1, description="The candidate's win rate must exceed this")


class RoundsSettings(Section):
    """The `rounds` block: how repeated rounds of training run, and when they stop."""

    reference: Literal["previous", "sft"] = Field(
        "previous", description="DPO's reference: `previous` (the round's parent) or `sft`"
    )
    stop_after_rejections: int = Field(
        3, ge=1, description="Stop after this many straight rejections with equal settings"
    )
    refresh_reward: bool = Field(True, description="Retrain the reward model on new judgements before each round")
    candidate: Literal["dpo", "ppo"] = Field("dpo", description="Whose model faces the promotion gate: `dpo` or `ppo`")
    recorded_share: float = Field(
        0.5, ge=0, le=1, description="Share of a task's prompts that recorded conversations may take; 0 uses none"
    )
    recorded_task: TaskName | None = Field(
        None, description="The task that recorded prompts join; null is the only one that can score them"
    )
    gate: GateSettings = GateSettings()


class FeedbackSettings(Section):
    """The `feedback` block: what `rlhf label` asks annotators. No stage depends on it."""

    pairs: int = Field(200, ge=1, le=100_000, description="Pairs per labelling batch")
    samples_per_prompt: int = Field(4, ge=2, le=64, description="Answers to choose each pair from")
    random_share: float = Field(0.25, ge=0, le=1, description="Share of pairs chosen without the reward")
    overlap: float = Field(0.1, ge=0, le=1, description="Share of pairs that a second annotator judges")
    guidelines: str | None = Field(None, min_length=1, description="A Markdown file shown to annotators")


class Params(Section):
    """All settings of `params.yaml`."""

    format: int = Field(FORMAT, ge=1, description="The workspace's format, which `rlhf upgrade` raises")
    seed: int = Field(0, ge=0, description="Seeds data order, new weights and sampling")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="`bf16`, `fp16` or `fp32`; `auto` is bf16 where that is fast"
    )
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    tasks: dict[TaskName, TaskSettings] = Field({}, description="A mix of tasks: `NAME: {prompts: ..., reward: ...}`")
    sft: SftSettings = SftSettings()
    reward: RewardSettings = RewardSettings()
    scoring: ScoringSettings = ScoringSettings()
    ppo: PpoSettings = PpoSettings()
    rollout: RolloutSettings = RolloutSettings()
    dpo: DpoSettings = DpoSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    rounds: RoundsSettings = RoundsSettings()
    feedback: FeedbackSettings = FeedbackSettings()

    @field_validator("tasks")
    @classmethod
    def _sort_tasks(cls, tasks: dict[str, TaskSettings]) -> dict[str, TaskSettings]:
        """Sort by name. DVC ignores the order of keys, so no result may depend on it."""
        if tasks and not any(task.weight for task in tasks.values()):
            raise ValueError("every task's weight is 0, so there is nothing to train on")
        return dict(sorted(tasks.items()))

    @field_serializer("tasks")
    def _leave_out_task_defaults(self, tasks: dict[str, TaskSettings]) -> dict[str, JsonValue]:
        """Keep each task in `params.yaml` as short as the user wrote it."""
        return {name: task.model_dump(mode="json", exclude_defaults=True) for name, task in tasks.items()}

    @property
    def task_sources(self) -> dict[str, Source]:
        """Return the source of each named task's prompts."""
        return {name: task.source for name, task in self.tasks.items()}

    @property
    def rl_tasks(self) -> tuple[Task, ...]:
        """Return the tasks as RL runs them. A job without `tasks` has one, which has no name."""
        return self._resolved_tasks(self.ppo.environment, self.ppo.agent, self.ppo.max_new_tokens)

    @property
    def dpo_tasks(self) -> tuple[Task, ...]:
        """Return the tasks as `rollout` runs them: with its limit, and with only their own environments and agents."""
        return self._resolved_tasks(None, None, self.rollout.max_new_tokens)

    def tasks_of(self, candidate: Literal["dpo", "ppo"]) -> tuple[Task, ...]:
        """Return the tasks as a round runs them, whose candidate comes from this stage."""
        if candidate == "ppo":
            return self.rl_tasks
        return self.dpo_tasks

    def _resolved_tasks(
        self, environment: str | None, agent: tuple[str, ...] | None, max_new_tokens: int
    ) -> tuple[Task, ...]:
        defaults = Task(
            name=UNNAMED,
            weight=1.0,
            reward=None,
            environment=environment,
            max_turns=self.ppo.max_turns,
            max_new_tokens=max_new_tokens,
            agent=agent,
            max_turn_tokens=self.ppo.max_turn_tokens,
        )
        if not self.tasks:
            return (defaults,)
        return tuple(task.resolve(name, defaults) for name, task in self.tasks.items())

    def answer_limits(self, blocks: Iterable[str], with_agents: bool = True) -> dict[str, int]:
        """Return the `max_new_tokens` in use where these blocks (`ppo`, `rollout`) sample, by their dotted keys."""
        limits = {}
        for block in blocks:
            tasks = self.rl_tasks if block == "ppo" else self.dpo_tasks
            for task in tasks:
                if task.agent and not with_agents:
                    continue
                if task.name and self.tasks[task.name].max_new_tokens:
                    limits[f"tasks.{task.name}.max_new_tokens"] = task.max_new_tokens
                else:
                    limits[f"{block}.max_new_tokens"] = getattr(self, block).max_new_tokens
        return limits

    @property
    def shared_reward(self) -> str | None:
        """Return the reward of the tasks that name none. None stands for a reward model that has to be trained."""
        if self.reward.from_:
            return self.reward.from_
        if self.tasks and all(task.reward or task.environment or task.agent for task in self.tasks.values()):
            return NO_REWARD
        return None

    def is_scored(self, task: Task) -> bool:
        """Return whether anything gives a task's answers a reward."""
        has_main_reward = (task.reward or self.shared_reward) != NO_REWARD
        return has_main_reward or bool(self.scoring.extra) or task.has_episodes

    @property
    def has_reward(self) -> bool:
        """Return whether anything can rank the answers that `rollout` samples."""
        return any(self.is_scored(task) for task in self.dpo_tasks)

    @property
    def runs_ppo(self) -> bool:
        """Return whether RL has anything to learn from: a reward, a teacher, an environment or an agent."""
        return self.has_reward or self.ppo.has_own_signal

    @model_validator(mode="after")
    def _check_reward_weights(self) -> Self:
        weights = [extra.weight for extra in self.scoring.extra]
        if any((task.reward or self.shared_reward) != NO_REWARD for task in self.rl_tasks):
            weights.append(self.scoring.weight)

        if weights and not any(weights):
            raise ValueError("every weight under `scoring` is 0, so each answer would score 0; give one a weight")
        return self

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not self.tasks:
            return self
        for task in self.rl_tasks:
            if not self.is_scored(task) and not self.ppo.needs.teacher:
                raise ValueError(f"nothing scores the task {task.name}; give it a reward, an environment or an agent")
            for limit in ("max_turns", "max_turn_tokens"):
                if getattr(self.tasks[task.name], limit) and not task.has_episodes:
                    raise ValueError(
                        f"tasks.{task.name}.{limit} has no effect, because the task has no environment or agent"
                    )
        return self

    @model_validator(mode="after")
    def _check_recorded_task(self) -> Self:
        name = self.rounds.recorded_task
        if name and not (name in self.tasks and self.tasks[name].weight):
            raise ValueError(f"rounds.recorded_task is {name}, and no task of that name has a weight above 0")
        return self

    @model_validator(mode="after")
    def _check_pairs_can_be_ranked(self) -> Self:
        if not self.runs_ppo and self.dpo.pairs == ROLLOUT_PAIRS:
            raise ValueError(
                f"{NOTHING_RANKS}, or name something to learn from in reward.from, ppo.environment or ppo.agent"
            )
        return self
