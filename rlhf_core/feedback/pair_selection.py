"""Which pairs of sampled answers are worth a person's time."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..config.params import FeedbackSettings
from .events import Purpose


@dataclass(frozen=True)
class SelectedPair:
    prompt: int
    answers: tuple[int, int]
    purpose: Purpose
    wanted: int = 1


def _pairs(texts: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs of answers that a person could tell apart, in the order of sampling."""
    words = [text.split() for text in texts]
    numbers = itertools.combinations(range(len(texts)), 2)
    return [(a, b) for a, b in numbers if words[a] and words[b] and words[a] != words[b]]


def choose_pairs(
    texts: Sequence[Sequence[str]],
    rewards: Sequence[Sequence[float | None]],
    settings: FeedbackSettings,
    seed: Sequence[int],
) -> list[SelectedPair]:
    """Choose `settings.pairs` pairs, at most one for each prompt. The prompts must be in a random order.

    The random pairs are the first answers to the first prompts, whatever their rewards. The others are those whose
    rewards are closest. Where there are too few rewards for that, more are random.
    """
    options = {prompt: pairs for prompt, own in enumerate(texts) if (pairs := _pairs(own))}
    count = min(settings.pairs, len(options))
    by_chance = list(options)[: math.ceil(count * settings.random_share)]
    closest = []
    for prompt in options.keys() - by_chance:
        scores = np.array(rewards[prompt], dtype=float)
        gaps = [(abs(scores[a] - scores[b]), prompt, (a, b)) for a, b in options[prompt]]
        closest += sorted(gap for gap in gaps if not np.isnan(gap[0]))[:1]
    unsure = {prompt: pair for _, prompt, pair in sorted(closest)[: count - len(by_chance)]}
    by_chance = [prompt for prompt in options if prompt not in unsure][: count - len(unsure)]
    picks: list[tuple[int, tuple[int, int], Purpose]] = [(prompt, options[prompt][0], "random") for prompt in by_chance]
    picks += [(prompt, pair, "unsure") for prompt, pair in unsure.items()]
    # Both kinds, and the overlap, are spread over the batch, in case people stop half way.
    chance = np.random.default_rng(seed)
    shared = set(chance.permutation(count)[: math.ceil(count * settings.overlap)])
    return [SelectedPair(*picks[number], 1 + (number in shared)) for number in map(int, chance.permutation(count))]
