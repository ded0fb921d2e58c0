"""The `tasks` block of `params.yaml`: a mix of tasks, each with its own prompts, reward, episodes and limits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from .data import ReadingOptions, Source
from .section import Command, OwnClass

#: The name of the one task of a job that has no `tasks` block.
UNNAMED = ""
AGENT_OR_ENVIRONMENT = "an agent runs its own episodes, so set either agent or environment, and the other to null"


def _check_name(name: str) -> str:
    # A name is a part of dotted keys, and of metrics such as `task/NAME/reward`.
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise ValueError("a task's name may have only letters, digits, _ and -, and 64 of them at most")
    return name


TaskName = Annotated[str, AfterValidator(_check_name)]


@dataclass(frozen=True)
class Task:
    """A task as a stage runs it, with the job's settings in place of those that it leaves out."""

    name: str
    #: Its share of the prompts, relative to the other tasks. At 0 it is evaluated, but never trained on.
    weight: float
    #: Its own reward. With None it has the one that the `reward` stage leaves.
    reward: str | None
    environment: str | None
    max_turns: int
    max_new_tokens: int
    #: The command of its agent. A task has an environment or an agent, and never both.
    agent: tuple[str, ...] | None = None
    max_turn_tokens: int | None = None

    @property
    def has_episodes(self) -> bool:
        """Return whether its answers are episodes, of an environment or of an agent."""
        return bool(self.environment or self.agent)


class TaskSettings(ReadingOptions):
    """One entry of `tasks`."""

    prompts: str = Field(min_length=1, description="Its prompts: anything that a source's `path` takes")
    weight: float = Field(1.0, ge=0, description="Its relative share of each step's prompts; 0 only evaluates it")
    reward: str | None = Field(None, min_length=1, description="Replaces `reward.from`, and takes what that does")
    environment: OwnClass | None = Field(None, description="Replaces `ppo.environment` or `ppo.agent`")
    agent: Command | None = Field(None, description="Replaces `ppo.agent` or `ppo.environment`")
    max_turns: int | None = Field(None, ge=1, description="Replaces `ppo.max_turns`")
    max_turn_tokens: int | None = Field(None, ge=1, description="Replaces `ppo.max_turn_tokens`")
    max_new_tokens: int | None = Field(None, ge=1, description="Replaces that of `ppo` and of `rollout`")

    @property
    def source(self) -> Source:
        """Return the source of its prompts."""
        options = {name: getattr(self, name) for name in ReadingOptions.model_fields}
        return Source(kind="prompts", path=self.prompts, **options)

    def resolve(self, name: str, defaults: Task) -> Task:
        """Return the task, with what it leaves out taken from `defaults`."""
        plays: TaskSettings | Task = defaults
        if self.environment or self.agent:
            plays = self
        return Task(
            name=name,
            weight=self.weight,
            reward=self.reward,
            environment=plays.environment,
            max_turns=self.max_turns or defaults.max_turns,
            max_new_tokens=self.max_new_tokens or defaults.max_new_tokens,
            agent=plays.agent,
            max_turn_tokens=self.max_turn_tokens or defaults.max_turn_tokens,
        )

    @model_validator(mode="after")
    def _check_agent_or_environment(self) -> Self:
        if self.environment and self.agent:
            raise ValueError(AGENT_OR_ENVIRONMENT)
        return self


def longest_answer(tasks: Iterable[Task]) -> int:
    """Return the most tokens that an answer to any of these tasks may have."""
    return max(task.max_new_tokens for task in tasks)
