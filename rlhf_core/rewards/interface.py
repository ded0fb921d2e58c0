"""What a reward function, a reward service or an LLM judge is given, and what it must return.

A reward function is called with a batch. It names the arguments that it wants, out of `RewardArguments` and the
fields of the prompt rows, and returns one `RewardValue` for each answer:

    def mentions_topic(completions, topic):
        return [float(word in text) for text, word in zip(completions, topic)]

It may be `async`. Two optional attributes change how it is called:

    mentions_topic.independent = True  # it scores each answer alone, so a batch may be split over processes
    mentions_topic.takes_messages = True  # `prompts` and `completions` hold lists of messages, as in TRL

`conventions.py` builds the arguments of functions that were written for TRL, verl or OpenRLHF.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NotRequired, SupportsFloat, TypedDict

import numpy as np

from ..errors import RunError

#: The fields in which a row may keep its right answer. verl's `reward_model.ground_truth` comes before all of them.
REFERENCE_FIELDS = ("answer", "ground_truth", "label", "labels", "solution")


class RewardArguments(TypedDict):
    """The arguments that a reward function can name. Each is a list with one item for each answer.

    A function can also name any field of the prompt rows. It gets None for a row that lacks that field.
    A reward service gets the first four lists as JSON.
    """

    #: The text of the last user message.
    prompts: list[str]
    #: All that the model wrote, with tags such as `<think>`.
    completions: list[str]
    #: The whole conversation, which ends with the answer.
    messages: list[list[dict[str, Any]]]
    #: The prompt row's other fields.
    fields: list[dict[str, Any]]
    #: The prompt as the model read it, with its chat template.
    rendered_prompts: NotRequired[list[str]]
    #: The text of the answer's stop token. It is empty if the answer was cut off.
    endings: NotRequired[list[str]]


#: One answer's reward. It is a finite number, or a dictionary with that number under "score", whose other numbers are
#: recorded but not trained on. A function may also give None, which means that it does not apply to this answer.
RewardValue = SupportsFloat | Mapping[str, Any] | None
#: What a reward function returns: a list, an array or a tensor, or a dictionary with one of those under "rewards".
RewardResult = Iterable[RewardValue] | Mapping[str, Iterable[RewardValue]]


@dataclass(frozen=True)
class RewardInput:
    """One answer to be scored, with its prompt. The arguments of every kind of reward are built from these."""

    #: The text of the last user message.
    prompt: str
    completion: str
    #: The whole conversation, which ends with the answer.
    messages: list[dict[str, Any]]
    #: The prompt row's other fields.
    fields: dict[str, Any]
    completion_ids: Sequence[int] | np.ndarray = ()
    #: The prompt as the model read it, with its chat template.
    rendered_prompt: str | None = None
    #: The text of the answer's stop token. It is empty if the answer was cut off.
    ending: str = ""
    #: The number of training steps that are done, and the total number.
    progress: tuple[int, int] = (0, 1)
    #: The fields that any prompt has. A function may name them, and gets None for those that this row lacks.
    known_fields: tuple[str, ...] = ()

    @property
    def references(self) -> list[Any]:
        """The right answer from each field in which the row keeps one, in order of priority."""
        candidates = []
        verl_settings = self.fields.get("reward_model")
        if isinstance(verl_settings, Mapping):
            candidates.append(verl_settings.get("ground_truth"))
        for name in REFERENCE_FIELDS:
            candidates.append(self.fields.get(name))
        return [value for value in candidates if value is not None]


class ExternalReward:
    """The base class of the rewards that need no model workers: functions, services and LLM judges."""

    #: Whether None means "does not apply". Otherwise it means "unknown", and any sum with it is unknown too.
    may_not_apply = False

    def __call__(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        """Return a number or None for each answer."""
        raise NotImplementedError

    def adapt_to(self, inputs: Sequence[RewardInput]) -> None:
        """Use a fixed sample of the data to settle anything that must not depend on which batch comes first."""

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        """Raise if the reward does not work. The first batch is small, and the others may be tried if it fails."""
        self(batches[0])

    def close(self) -> None:
        """End the reward's processes and its waits, if it has any."""


class DetailedReward(float):
    """A reward that came in a dictionary with further numbers. Those are recorded, but not trained on."""

    details: Mapping[str, float]


class BadRewards(RunError):
    """A call gave no usable rewards."""


def reward_arguments(inputs: Sequence[RewardInput]) -> RewardArguments:
    """Build the lists that both a reward function and a reward service are given."""
    return RewardArguments(
        prompts=[answer.prompt for answer in inputs],
        completions=[answer.completion for answer in inputs],
        messages=[answer.messages for answer in inputs],
        fields=[answer.fields for answer in inputs],
    )


def checked_rewards(
    result: RewardResult, count: int, first_index: int = 0, allow_none: bool = False
) -> list[float | None]:
    """Convert what a reward returned to a list of `count` finite numbers.

    Raises `BadRewards` with a message such as "gave NaN for answer 3", before which the caller puts the reward's name.
    Such a message counts the answers from `first_index`.
    """
    values: Any = result
    if isinstance(values, Mapping) and "rewards" in values:
        values = values["rewards"]
    if hasattr(values, "tolist") and getattr(values, "ndim", 0) < 2:
        values = values.tolist()
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise BadRewards(f"gave a {type(values).__name__}, not a list of numbers")

    rewards: list[float | None] = []
    for index, value in enumerate(values, first_index):
        if value is None and allow_none:
            rewards.append(None)
        else:
            rewards.append(_read_reward(value, index))
    if len(rewards) != count:
        raise BadRewards(f"gave {len(rewards)} rewards for {count} answers")
    return rewards


def _read_reward(value: Any, index: int) -> float:
    """Convert one `RewardValue` to a finite number."""
    if isinstance(value, Mapping) and "score" in value:
        reward = DetailedReward(_read_reward(value["score"], index))
        details = {}
        for name, detail in value.items():
            if name != "score" and isinstance(detail, Real) and math.isfinite(detail):
                details[str(name)] = float(detail)
        reward.details = details
        return reward

    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRewards(f"gave {value!r:.60} for answer {index}, which is not a number") from None
    if math.isnan(number):
        raise BadRewards(f"gave NaN for answer {index}")
    if math.isinf(number):
        raise BadRewards(f"gave infinity for answer {index}")
    return number
