import itertools
import math
import random
from statistics import fmean

import pytest

from rlhf_core.rewards.interface import checked_rewards
from rlhf_core.rewards.pass_rates import pass_at, pass_rates
from rlhf_core.rewards.totals import Reward, RewardPart, combine_parts
from rlhf_core.storage.samples import KEPT_RUNS, LONGEST_FIELD, TRAINING, Outcome, sample_log, sample_logs


def answers(count, text="answer"):
    rewards = random.Random(0).sample(range(count), count)
    return [{"prompt": "why?", "text": text, "reward": reward} for reward in rewards]


def size(log):
    return sum(file.stat().st_size for file in log.folder.iterdir())


@pytest.mark.parametrize("text", ["short", "é\u2028\ud800\n" * 50_000], ids=["short", "long"])
def test_a_step_stays_in_its_room_with_its_best_its_worst_and_an_even_spread(tmp_path, text):
    log = sample_log(tmp_path, "run")
    log.write(TRAINING, 1, answers(513, text), room=1000)
    stored = log.read(TRAINING, 1)
    kept = [answer["reward"] for answer in stored.answers]
    assert size(log) <= 1000 and stored.sampled == 513
    assert kept[:2] == [512, 0] and all(reward % 16 == 0 for reward in kept)


def test_a_longer_run_thins_the_steps_that_it_takes_over_and_old_runs_go(tmp_path):
    first = sample_log(tmp_path, "0")
    for step in (1, 2, 3):
        first.write(TRAINING, step, answers(50), room=10_000)
    assert len(first.read(TRAINING, 3).answers) == 50
    log = first
    for number in range(1, 6):
        earlier, log = log, sample_log(tmp_path, str(number))
        log.begin(earlier, done=2, room=500)
    assert log.steps() == [1, 2] and size(log) <= 1000 and len(sample_logs(tmp_path)) == KEPT_RUNS


def test_fields_are_stored_once_for_each_prompt_and_a_large_one_is_cut(tmp_path):
    log = sample_log(tmp_path, "run")
    fields = {"answer": [4, 2], "tests": ["assert f(1)"] * 100_000}
    log.write(TRAINING, 1, [answer | {"group": 0, "fields": fields} for answer in answers(16)], room=10**6)
    stored = log.read(TRAINING, 1).answers
    assert [answer["fields"]["answer"] for answer in stored] == [[4, 2]] * 16
    assert "[...]" in stored[-1]["fields"]["tests"] and size(log) < 2 * LONGEST_FIELD


def test_a_file_of_format_1_opens(tmp_path):
    log = sample_log(tmp_path, "run")
    log.folder.mkdir(parents=True)
    lines = '{"format": 1, "step": 1, "sampled": 2}\n{"group": 0, "prompt": "why?", "text": "so", "reward": 1}\n'
    (log.folder / "step-00000001.jsonl").write_text(lines)
    assert log.read(TRAINING, 1).answers == [{"group": 0, "prompt": "why?", "text": "so", "reward": 1}]


def test_a_resumed_run_keeps_the_outcomes_up_to_its_checkpoint(tmp_path):
    log = sample_log(tmp_path, "run")
    outcomes = [Outcome("abc", "maths", 7, 8, 0.5, 1, 0.5)]
    for step in (1, 2, 3):
        log.write_outcomes(TRAINING, step, outcomes)
    log.begin(log, done=2, room=1)
    assert log.outcome_steps() == [1, 2] and log.read_outcomes(TRAINING, 2) == outcomes and not log.steps()


def test_the_further_numbers_in_a_functions_result_are_parts():
    own = checked_rewards([{"score": 1, "format": True, "said": "x", "bad": math.nan}, None], 2, allow_none=True)
    rewards = combine_parts({"mine": RewardPart(2, own, True), "model": RewardPart(1, [0.5, 0.25])}, 2)
    assert rewards == [Reward(2.5, {"mine": 1, "mine/format": 1, "model": 0.5}), Reward(0.25, {"model": 0.25})]


@pytest.mark.parametrize(("k", "passed"), list(itertools.product((1, 2, 5), (0, 1, 3, 5))))
def test_pass_at_k_is_the_mean_over_all_choices_of_k_answers(k, passed):
    choices = itertools.combinations([True] * passed + [False] * (5 - passed), k)
    assert pass_at(k, 5, passed) == pytest.approx(fmean(map(any, choices)))


def test_the_intervals_cover_the_true_rates():
    chance, covered = random.Random(0), []
    for _ in range(200):
        rates = [chance.random() for _ in range(40)]
        found = pass_rates([[chance.random() < rate for _ in range(6)] for rate in rates], 6)
        covered += [low < int(k) / (int(k) + 1) < high for k, (low, high) in found["pass_at_k_interval"].items()]
    assert list(found["pass_at_k"]) == ["1", "2", "4", "6"] and fmean(covered) > 0.95
    assert pass_rates([[True]] * 8 + [[False]] * 2, 1)["pass_at_k_interval"]["1"] == pytest.approx([0.490, 0.943], 1e-3)
