"""The arguments that reward functions expect, for each tool that people write them for."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .interface import REFERENCE_FIELDS, RewardInput, columns_of

Arguments = dict[str, Any]


def field_names(episodes: Sequence[RewardInput]) -> list[str]:
    """Name the fields that these rows have, and those that other prompts are known to have."""
    return list(dict.fromkeys(name for episode in episodes for name in (*episode.fields, *episode.known_fields)))


def _fields(episodes: Sequence[RewardInput]) -> Arguments:
    return {name: [episode.fields.get(name) for episode in episodes] for name in field_names(episodes)}


def _has_references(episodes: Sequence[RewardInput]) -> bool:
    """Whether any prompt has a field for its right answer."""
    return not {"reward_model", *REFERENCE_FIELDS}.isdisjoint(field_names(episodes))


def _reference(episode: RewardInput, own_field: str) -> Any:
    """Return the row's right answer: that in `own_field`, or else its first. None if it has none."""
    own = episode.fields.get(own_field)
    return next(iter(episode.references), None) if own is None else own


def _lists(episodes: Sequence[RewardInput]) -> list[Arguments]:
    arguments = _fields(episodes) | columns_of(episodes)
    if _has_references(episodes):
        arguments["answer"] = [_reference(episode, "answer") for episode in episodes]
    return [arguments]


def _verl_row(episode: RewardInput) -> Arguments:
    arguments = {"data_source": None, **dict.fromkeys(episode.known_fields), **episode.fields}
    if _has_references([episode]):
        arguments["ground_truth"] = _reference(episode, "ground_truth")
    return arguments | {"solution_str": episode.completion, "extra_info": episode.fields.get("extra_info") or {}}


def _verl(episodes: Sequence[RewardInput]) -> list[Arguments]:
    return [_verl_row(episode) for episode in episodes]


def _verl_batch(episodes: Sequence[RewardInput]) -> list[Arguments]:
    rows = _verl(episodes)
    names = [name for name in ("data_source", "solution_str", "ground_truth", "extra_info") if name in rows[0]]
    return [_fields(episodes) | {f"{name}s": [row.get(name) for row in rows] for name in names}]


def _openrlhf(episodes: Sequence[RewardInput]) -> list[Arguments]:
    prompts = [episode.rendered_prompt or episode.prompt for episode in episodes]
    queries = [prompt + episode.completion + episode.ending for prompt, episode in zip(prompts, episodes, strict=True)]
    labels = [next(iter(episode.references), None) for episode in episodes]
    return [_fields(episodes) | {"queries": queries, "prompts": prompts, "labels": labels}]


@dataclass(frozen=True)
class Convention:
    #: Builds what each call is offered. A function gets the part that it names.
    calls: Callable[[Sequence[RewardInput]], list[Arguments]]
    #: Whether there is a call for each answer, and not one for the batch.
    per_answer: bool = False


#: Ours and TRL's, which differ only in what `prompts` and `completions` hold.
LISTS = Convention(_lists)
#: Each convention, by an argument that gives it away. The first match counts.
CONVENTIONS = {
    "completions": LISTS,
    "messages": LISTS,
    "solution_str": Convention(_verl, per_answer=True),
    "solution_strs": Convention(_verl_batch),
    "queries": Convention(_openrlhf),
}


def convention_of(parameters: Collection[str]) -> Convention:
    return next((convention for name, convention in CONVENTIONS.items() if name in parameters), LISTS)


def as_messages(episodes: Sequence[RewardInput]) -> Arguments:
    """Build `prompts` and `completions` as TRL does for chat data: each item is a list of messages."""
    return {
        "prompts": [episode.messages[:-1] or [{"role": "user", "content": episode.prompt}] for episode in episodes],
        "completions": [[{"role": "assistant", "content": episode.completion}] for episode in episodes],
    }


def completion_ids(episodes: Sequence[RewardInput]) -> Arguments:
    """Build TRL's lists of token ids. They share one number for each id, which makes them a fifth of the size."""
    arrays = [np.asarray(episode.completion_ids, dtype=np.int32) for episode in episodes]
    numbers = np.arange(1 + max(ids.max(initial=0) for ids in arrays)).astype(object)
    return {"completion_ids": [numbers[ids].tolist() for ids in arrays]}


def renderings(episodes: Sequence[RewardInput]) -> Arguments:
    """Build the texts around each answer: its prompt as the model read it, and its stop token if it has one."""
    return {
        "rendered_prompts": [episode.rendered_prompt or episode.prompt for episode in episodes],
        "endings": [episode.ending for episode in episodes],
    }


def trl_extras(episodes: Sequence[RewardInput]) -> Arguments:
    """Build what else TRL passes besides the data. What a function logs through the two callbacks is not kept."""
    done, steps = episodes[0].progress
    return {
        "trainer_state": SimpleNamespace(global_step=done, max_steps=steps, epoch=done / steps, num_train_epochs=1),
        "log_metric": lambda name, value: None,
        "log_extra": lambda column, values: None,
    }
