"""What a function, a service or a judge is given, and what it has to give back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..errors import RunError

#: `reward_timeout_seconds` is for a call with up to this many answers, and a larger call gets it for each such share.
ANSWERS_PER_TIMEOUT = 512
#: The fields in which a row may keep its right answer, after verl's `reward_model.ground_truth`.
REFERENCE_FIELDS = ("answer", "ground_truth", "label", "labels", "solution")


def timeouts_for(answers: int) -> int:
    """How many times `reward_timeout_seconds` a call with this many answers may take."""
    return max(1, math.ceil(answers / ANSWERS_PER_TIMEOUT))


def overdue(timeout: float, timeouts: int) -> str:
    """Say that a call was late. The sentence lacks its subject."""
    times = f"{timeouts} times " if timeouts > 1 else ""
    return f"did not answer within {times}reward_timeout_seconds ({timeout:g})"


@dataclass(frozen=True)
class RewardInput:
    """One answer to one prompt."""

    #: The last thing that the user said.
    prompt: str
    completion: str
    #: The whole conversation, which ends with the answer.
    messages: list[dict[str, Any]]
    fields: dict[str, Any]
    completion_ids: Sequence[int] | np.ndarray = ()
    #: The prompt as the model read it, template and all, and the text of the stop token if the answer has one.
    rendered_prompt: str | None = None
    ending: str = ""
    #: The steps of training that are done, and all of them.
    progress: tuple[int, int] = (0, 1)
    #: The fields that any prompt has. A function may name them, and gets None for those that this row lacks.
    known_fields: tuple[str, ...] = ()

    @property
    def references(self) -> list[Any]:
        """The right answer, from each place where the row keeps one."""
        verl = self.fields.get("reward_model")
        nested = verl.get("ground_truth") if isinstance(verl, Mapping) else None
        flat = [self.fields.get(name) for name in REFERENCE_FIELDS]
        return [value for value in (nested, *flat) if value is not None]


class ExternalReward:
    """A reward that needs no workers. Called with episodes, it gives each one a number, or None."""

    #: Whether None means "does not apply". Otherwise it means "unknown", and then so is any sum with it.
    may_not_apply = False

    def __call__(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        raise NotImplementedError

    def adapt_to(self, episodes: Sequence[RewardInput]) -> None:
        """Settle, from a fixed sample of the data, whatever must not depend on the first batch."""

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        """Raise if the reward does not work. The first batch is a small one, and the others are second chances."""
        self(batches[0])

    def close(self) -> None:
        """End its processes and its waits, if it has any."""


class Detailed(float):
    """A reward that came in a dictionary with further numbers, which are recorded and not trained on."""

    details: Mapping[str, float]


class BadRewards(RunError):
    """A call gave no usable rewards."""


def columns_of(episodes: Sequence[RewardInput]) -> dict[str, list[Any]]:
    return {
        "prompts": [episode.prompt for episode in episodes],
        "completions": [episode.completion for episode in episodes],
        "messages": [episode.messages for episode in episodes],
        "fields": [episode.fields for episode in episodes],
    }


def _number(reward: Any, index: int) -> float:
    if isinstance(reward, Mapping) and "score" in reward:
        detailed = Detailed(_number(reward["score"], index))
        others = {str(name): x for name, x in reward.items() if name != "score" and isinstance(x, Real)}
        detailed.details = {name: float(x) for name, x in others.items() if math.isfinite(x)}
        return detailed
    try:
        value = float(reward)
    except (TypeError, ValueError, OverflowError):
        raise BadRewards(f"gave {reward!r:.60} for answer {index}, which is not a number") from None
    if not math.isfinite(value):
        raise BadRewards(f"gave {'NaN' if math.isnan(value) else 'infinity'} for answer {index}")
    return value


def checked(rewards: Any, count: int, first: int = 0, allow_none: bool = False) -> list[float | None]:
    """Read `count` finite numbers, for the answers from number `first` on. An error's message lacks its subject."""
    if isinstance(rewards, Mapping) and "rewards" in rewards:
        rewards = rewards["rewards"]
    if hasattr(rewards, "tolist") and getattr(rewards, "ndim", 0) < 2:
        rewards = rewards.tolist()
    if isinstance(rewards, str | Mapping) or not hasattr(rewards, "__iter__"):
        raise BadRewards(f"gave a {type(rewards).__name__}, not a list of numbers")
    values = [None if x is None and allow_none else _number(x, index) for index, x in enumerate(rewards, first)]
    if len(values) != count:
        raise BadRewards(f"gave {len(values)} rewards for {count} answers")
    return values
