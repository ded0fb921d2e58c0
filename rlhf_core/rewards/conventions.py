"""Builds the arguments of a reward function, in the convention of the tool that it was written for.

The conventions are this project's (`interface.py`), TRL's, verl's and OpenRLHF's. A function's argument names show
which one it follows.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .interface import REFERENCE_FIELDS, RewardInput, reward_arguments

#: All arguments that are available for one call, by name. The function is given those that it names.
Arguments = dict[str, Any]


def field_names(inputs: Sequence[RewardInput]) -> list[str]:
    """List the fields that these rows have, and those that other prompts are known to have."""
    names: list[str] = []
    for answer in inputs:
        names.extend(answer.fields)
        names.extend(answer.known_fields)
    return list(dict.fromkeys(names))


def _field_lists(inputs: Sequence[RewardInput]) -> Arguments:
    """Build a list for each field, with None for the rows that lack it."""
    lists = {}
    for name in field_names(inputs):
        lists[name] = [answer.fields.get(name) for answer in inputs]
    return lists


def _has_references(inputs: Sequence[RewardInput]) -> bool:
    """Return whether any prompt has a field for its right answer."""
    reference_fields = {"reward_model", *REFERENCE_FIELDS}
    return not reference_fields.isdisjoint(field_names(inputs))


def _first_reference(answer: RewardInput) -> Any:
    references = answer.references
    return references[0] if references else None


def _reference(answer: RewardInput, preferred_field: str) -> Any:
    """Return the row's right answer, from the preferred field if the row has it. None if the row has no answer."""
    reference = answer.fields.get(preferred_field)
    if reference is None:
        return _first_reference(answer)
    return reference


def _rendered_prompts(inputs: Sequence[RewardInput]) -> list[str]:
    return [answer.rendered_prompt or answer.prompt for answer in inputs]


def _default_calls(inputs: Sequence[RewardInput]) -> list[Arguments]:
    """Build the one call of `f(prompts, completions, ...)`."""
    arguments = _field_lists(inputs)
    arguments.update(reward_arguments(inputs))
    if _has_references(inputs):
        arguments["answer"] = [_reference(answer, "answer") for answer in inputs]
    return [arguments]


def _verl_calls(inputs: Sequence[RewardInput]) -> list[Arguments]:
    """Build a call of `f(data_source, solution_str, ground_truth, extra_info)` for each answer."""
    calls = []
    for answer in inputs:
        arguments: Arguments = dict.fromkeys(["data_source", *answer.known_fields])
        arguments.update(answer.fields)
        if _has_references([answer]):
            arguments["ground_truth"] = _reference(answer, "ground_truth")
        arguments["solution_str"] = answer.completion
        arguments["extra_info"] = answer.fields.get("extra_info") or {}
        calls.append(arguments)
    return calls


def _verl_batch_calls(inputs: Sequence[RewardInput]) -> list[Arguments]:
    """Build the one call of `f(data_sources, solution_strs, ground_truths, extra_infos)`."""
    rows = _verl_calls(inputs)
    arguments = _field_lists(inputs)
    for name in ("data_source", "solution_str", "ground_truth", "extra_info"):
        if name in rows[0]:
            arguments[f"{name}s"] = [row.get(name) for row in rows]
    return [arguments]


def _openrlhf_calls(inputs: Sequence[RewardInput]) -> list[Arguments]:
    """Build the one call of `f(queries, prompts, labels)`."""
    prompts = _rendered_prompts(inputs)
    queries = []
    for prompt, answer in zip(prompts, inputs, strict=True):
        queries.append(prompt + answer.completion + answer.ending)

    arguments = _field_lists(inputs)
    arguments["queries"] = queries
    arguments["prompts"] = prompts
    arguments["labels"] = [_first_reference(answer) for answer in inputs]
    return [arguments]


@dataclass(frozen=True)
class Convention:
    """One tool's way of calling reward functions."""

    #: Builds the arguments of each call that a batch takes.
    build_calls: Callable[[Sequence[RewardInput]], list[Arguments]]
    #: Whether each answer gets a call of its own. Otherwise the batch gets one call.
    per_answer: bool = False


#: This project's convention and TRL's. They differ only in what `prompts` and `completions` hold.
DEFAULT_CONVENTION = Convention(_default_calls)
#: Each convention, by the name of an argument that identifies it. The first match counts.
CONVENTIONS = {
    "completions": DEFAULT_CONVENTION,
    "messages": DEFAULT_CONVENTION,
    "solution_str": Convention(_verl_calls, per_answer=True),
    "solution_strs": Convention(_verl_batch_calls),
    "queries": Convention(_openrlhf_calls),
}


def convention_of(parameters: Collection[str]) -> Convention:
    """Return the convention that a function with these parameter names follows."""
    for name, convention in CONVENTIONS.items():
        if name in parameters:
            return convention
    return DEFAULT_CONVENTION


def message_arguments(inputs: Sequence[RewardInput]) -> Arguments:
    """Build `prompts` and `completions` as TRL does for chat data, where each item is a list of messages."""
    prompts = []
    completions = []
    for answer in inputs:
        prompts.append(answer.messages[:-1] or [{"role": "user", "content": answer.prompt}])
        completions.append([{"role": "assistant", "content": answer.completion}])
    return {"prompts": prompts, "completions": completions}


def completion_id_lists(inputs: Sequence[RewardInput]) -> list[list[int]]:
    """Build TRL's `completion_ids`. The lists share one Python int for each id, which cuts their size to a fifth."""
    arrays = [np.asarray(answer.completion_ids, dtype=np.int32) for answer in inputs]
    largest_id = max(ids.max(initial=0) for ids in arrays)
    shared_ints = np.arange(largest_id + 1).astype(object)
    return [shared_ints[ids].tolist() for ids in arrays]


def rendering_arguments(inputs: Sequence[RewardInput]) -> Arguments:
    """Build `rendered_prompts` and `endings`, which are the texts before and after each answer."""
    return {
        "rendered_prompts": _rendered_prompts(inputs),
        "endings": [answer.ending for answer in inputs],
    }


def trl_trainer_arguments(inputs: Sequence[RewardInput]) -> Arguments:
    """Build TRL's `trainer_state` and its two logging callbacks. What a function logs through those is not kept."""
    steps_done, total_steps = inputs[0].progress
    trainer_state = SimpleNamespace(
        global_step=steps_done, max_steps=total_steps, epoch=steps_done / total_steps, num_train_epochs=1
    )
    return {
        "trainer_state": trainer_state,
        "log_metric": lambda name, value: None,
        "log_extra": lambda column, values: None,
    }
