"""Selects the pairs of sampled answers that are worth a labeller's time."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..config.params import FeedbackSettings
from .events import Purpose

#: The indices of two answers to one prompt.
AnswerPair = tuple[int, int]


@dataclass(frozen=True)
class SelectedPair:
    """A pair to ask about, given by the index of its prompt and the indices of its two answers."""

    prompt: int
    answers: AnswerPair
    purpose: Purpose
    #: How many labellers should judge it.
    wanted: int = 1


def _distinct_pairs(texts: Sequence[str]) -> list[AnswerPair]:
    """Return the pairs of answers that are not empty and differ in more than spacing, in the order of sampling."""
    words = [text.split() for text in texts]
    pairs = itertools.combinations(range(len(texts)), 2)
    return [(a, b) for a, b in pairs if words[a] and words[b] and words[a] != words[b]]


def _closest_pairs(
    candidates: dict[int, list[AnswerPair]], rewards: Sequence[Sequence[float | None]], count: int
) -> dict[int, AnswerPair]:
    """Return up to `count` pairs with the smallest gaps in reward, at most one for each prompt, by prompt."""
    closest_per_prompt = []
    for prompt, pairs in candidates.items():
        scores = np.array(rewards[prompt], dtype=float)  # a missing reward becomes NaN
        gaps = []
        for a, b in pairs:
            gap = abs(scores[a] - scores[b])
            if not np.isnan(gap):
                gaps.append((gap, prompt, (a, b)))
        if gaps:
            closest_per_prompt.append(min(gaps))

    closest_per_prompt.sort()
    return {prompt: pair for _, prompt, pair in closest_per_prompt[:count]}


def share_out(count: int, weights: Mapping[str, float], available: Mapping[str, int]) -> Counter[str]:
    """Divide `count` among tasks by weight. What a task cannot fill goes to the others, and a weight of 0 gets none."""
    counts: Counter[str] = Counter()
    for _ in range(count):
        open_tasks = [task for task, weight in weights.items() if weight and counts[task] < available.get(task, 0)]
        if not open_tasks:
            break
        furthest_behind = min(open_tasks, key=lambda task: (counts[task] + 0.5) / weights[task])
        counts[furthest_behind] += 1
    return counts


def _choose_in_task(
    candidates: dict[int, list[AnswerPair]], rewards: Sequence[Sequence[float | None]], count: int, random_share: float
) -> list[SelectedPair]:
    """Choose `count` pairs among those of one task's prompts."""
    least_random = math.ceil(count * random_share)
    later_candidates = dict(list(candidates.items())[least_random:])
    unsure = _closest_pairs(later_candidates, rewards, count - least_random)

    other_prompts = [prompt for prompt in candidates if prompt not in unsure]
    random_prompts = other_prompts[: count - len(unsure)]
    selected = [SelectedPair(prompt, candidates[prompt][0], "random") for prompt in random_prompts]
    return selected + [SelectedPair(prompt, pair, "unsure") for prompt, pair in unsure.items()]


def choose_pairs(
    texts: Sequence[Sequence[str]],
    rewards: Sequence[Sequence[float | None]],
    settings: FeedbackSettings,
    seed: Sequence[int],
    tasks: Sequence[str] | None = None,
    weights: Mapping[str, float] | None = None,
) -> list[SelectedPair]:
    """Choose `settings.pairs` pairs, at most one for each prompt. The prompts must be in a random order.

    The random pairs are the first answers to the first prompts, whatever their rewards. The others are the pairs
    whose rewards are closest, where the reward model is unsure. If too few answers have rewards, more are random.

    `tasks` names each prompt's task. The tasks share the pairs by `weights`. Gaps in reward are compared only within
    a task, since each has its own scale.
    """
    tasks = tasks or [""] * len(texts)
    weights = weights or dict.fromkeys(tasks, 1.0)
    candidates: dict[str, dict[int, list[AnswerPair]]] = {}
    for prompt, answers in enumerate(texts):
        pairs = _distinct_pairs(answers)
        if pairs:
            candidates.setdefault(tasks[prompt], {})[prompt] = pairs

    available = {task: len(prompts) for task, prompts in candidates.items()}
    selected = []
    for task, task_count in share_out(settings.pairs, weights, available).items():
        selected += _choose_in_task(candidates[task], rewards, task_count, settings.random_share)
    count = len(selected)

    generator = np.random.default_rng(seed)
    second_opinions = math.ceil(count * settings.overlap)
    for position in generator.permutation(count)[:second_opinions]:
        selected[position] = replace(selected[position], wanted=2)

    # Both kinds, and the second opinions, are spread over the batch, in case labellers stop half way.
    return [selected[position] for position in generator.permutation(count)]
