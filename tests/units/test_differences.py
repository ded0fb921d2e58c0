"""Paired intervals, with and without noise between seeds."""

import numpy as np
import pytest

from rlhf_core.rounds.differences import Scores, measure_difference
from rlhf_core.rounds.intervals import student_quantile

PROMPTS = 64
#: Each prompt has two answers.
ANSWERS = [number // 2 for number in range(2 * PROMPTS)]
TRIALS = 1000


def difference(runs, others, prompts, comparisons=1):
    return measure_difference([Scores(runs, prompts)], [Scores(others, prompts)], comparisons)


def simulated_runs(rng, difficulty, seeds, seed_noise, is_binary, level=0.0):
    """A setting is better at some prompts than at others, each seed shifts a whole run, and each answer has luck."""
    by_prompt = level + difficulty + 0.3 * rng.normal(size=PROMPTS)
    scores = np.repeat(by_prompt, 2) + seed_noise * rng.normal(size=(seeds, 1)) + rng.normal(size=(seeds, len(ANSWERS)))
    if is_binary:
        return (scores > 0).astype(float)
    return scores


def coverage(seeds, seed_noise, is_binary):
    """Return the share of comparisons of equal settings whose interval covers zero."""
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        difficulty = rng.normal(size=PROMPTS)
        sides = [simulated_runs(rng, difficulty, seeds, seed_noise, is_binary) for _ in range(2)]
        low, high = difference(*sides, ANSWERS).interval
        covered += low <= 0 <= high
    return covered / TRIALS


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0.0), (2, 0.3), (3, 0.3), (5, 0.3), (3, 0.0)])
def test_the_interval_of_equal_models_covers_zero_about_95_times_in_100(seeds, seed_noise, is_binary):
    covered = coverage(seeds, seed_noise, is_binary)
    print(f"seeds {seeds}, noise between them {seed_noise}, binary {is_binary}: {covered:.1%}")
    assert 0.93 <= covered <= 0.99


def test_one_seed_cannot_show_the_noise_between_seeds():
    assert coverage(seeds=1, seed_noise=0.3, is_binary=False) < 0.65


def test_among_many_equal_models_one_is_called_better_or_worse_at_most_5_times_in_100():
    rng = np.random.default_rng(0)
    false_alarms = 0
    excused = 0
    for _ in range(300):
        difficulty = rng.normal(size=PROMPTS)
        first, *others = [simulated_runs(rng, difficulty, 1, 0.0, False) for _ in range(7)]
        differences = [difference(other, first, ANSWERS, comparisons=6) for other in others]
        false_alarms += any(each.is_clear for each in differences)
        excused += any("so many comparisons" in each.words for each in differences)
    assert false_alarms <= 20 < excused


def test_a_real_difference_is_found_in_either_direction():
    rng = np.random.default_rng(0)
    difficulty = 5 * rng.normal(size=PROMPTS)
    low = simulated_runs(rng, difficulty, 3, 0.1, False)
    high = simulated_runs(rng, difficulty, 3, 0.1, False, level=1.0)
    assert difference(high, low, ANSWERS).verdict == "better"
    assert difference(low, high, ANSWERS).verdict == "worse"
    same = difference(low[:1], low[:1], ANSWERS)
    assert (same.gain, same.interval, same.words) == (0, (0, 0), "within the noise")


def test_answers_to_one_prompt_count_once_and_unscored_ones_are_left_out():
    gains = np.array([[1.0, 2, 3, 4, 5, 6]])
    once = difference(gains, 0 * gains, range(6))
    assert once.interval == pytest.approx((1.5367, 5.4633), abs=1e-4)  # 3.5 +- 2.5706 * sqrt(3.5 / 6)

    repeated = np.append(np.repeat(gains, 10), np.nan)[None]
    assert difference(repeated, np.zeros((1, 61)), [number // 10 for number in range(61)]) == once
    assert difference(gains[:, :5], 0 * gains[:, :5], range(5)).verdict == "too few prompts"
    assert difference(gains * np.nan, gains, range(6)) is None


@pytest.mark.parametrize(("confidence", "degrees", "t"), [(0.95, 1, 12.706), (0.999, 3, 12.924), (0.99, 120, 2.617)])
def test_students_quantiles_are_those_of_the_tables(confidence, degrees, t):
    assert student_quantile(confidence, degrees) == pytest.approx(t, abs=1e-3)


def test_in_a_mix_the_gain_is_weighted_by_task_and_its_interval_still_covers_zero():
    def mix(runs):
        return [Scores(runs[:, :24], ANSWERS[:24], weight=3), Scores(runs[:, 24:], ANSWERS[24:], weight=1)]

    gains = np.array([[1.0] * 24 + [5.0] * 104])
    assert measure_difference(mix(gains), mix(0 * gains)).gain == 2

    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        difficulty = rng.normal(size=PROMPTS)
        low, high = measure_difference(*[mix(simulated_runs(rng, difficulty, 3, 0.3, True)) for _ in range(2)]).interval
        covered += low <= 0 <= high
    print(f"a mix of two tasks: {covered / TRIALS:.1%}")
    assert 0.93 <= covered / TRIALS <= 0.98
