from dataclasses import replace

import numpy as np
import pytest

from rlhf_core.config.params import EvaluateSettings, GateSettings
from rlhf_core.config.tasks import Task
from rlhf_core.datasets.prepared import PreparedRow
from rlhf_core.rounds.evaluations import gain_over_baseline, with_gains, with_gains_and_ids
from rlhf_core.rounds.gate import run_gate_checks
from rlhf_core.rounds.prompts import prompt_id_of
from rlhf_core.stages.evaluation_results import model_metrics, sample_rows
from rlhf_core.stages.evaluator import Evaluation
from rlhf_core.trajectories import Group

ANSWER = {"reward": 0.0, "kl": 0.0, "length": 20, "judge": None, "repetition": 0.0, "finished": True}
MATHS = Task("maths", 3, "a.py:f", None, 1, 8)
FORM = Task("form", 1, "b.py:f", "game.py:Game", 2, 8)


def task(name, gain, count=40, weight=1.0, noise=0.1, **candidate):
    """The noise is as often up as down, so it leaves the mean gain as it is."""
    answers = [{**ANSWER, "reward": gain + noise * (-1) ** number, **candidate} for number in range(count)]
    return [{"task": name, "weight": weight, "baseline": ANSWER, "policy": answer} for answer in answers]


def benchmark(name, gains):
    return [{"benchmark": name, "baseline": {"score": 0.0}, "policy": {"score": gain}} for gain in gains]


GOOD = task("good", 1.0, count=200, weight=9)


@pytest.mark.parametrize(
    ("rows", "gate", "failed"),
    [
        (task("other", 0.0), {}, []),
        (task("other", -0.2), {}, ["task/other"]),
        (task("other", -0.2, weight=0), {}, ["task/other"]),
        (task("other", -0.2), {"max_task_loss": 0.25}, []),
        (task("other", -0.2), {"max_task_loss": None}, []),
        (task("other", -0.2, noise=1.0), {}, []),
        (task("other", -0.2, count=4), {}, []),
        (task("other", 0.0, reward=None), {}, ["task/other"]),
        (task("other", 0.0, length=60), {}, ["length/other"]),
        (task("other", 0.0, length=5), {}, ["length/other"]),
        (task("other", 0.0, count=4) + task("other", 0.0, count=1, length=200), {}, []),
        (task("other", 0.0, kl=50), {}, ["kl/other"]),
        (task("other", 0.0, repetition=0.5), {}, ["repetition/other"]),
        (task("other", 0.0, problem=None) + task("other", 0.0, problem="It hung."), {}, ["failures", "failures/other"]),
        (benchmark("mmlu", [-1] * 20 + [0] * 80), {}, ["benchmark/mmlu"]),
        (benchmark("mmlu", [-1] * 20 + [0] * 80), {"max_benchmark_loss": 0.2}, []),
        (benchmark("mmlu", [-1] * 20 + [0] * 80), {"max_benchmark_loss": None}, []),
        (benchmark("mmlu", [-1] * 20 + [1] * 16 + [0] * 64), {}, []),
    ],
)
def test_one_task_or_benchmark_rejects_by_itself_and_is_named(rows, gate, failed):
    checks = [check for check in run_gate_checks(GOOD + rows, GateSettings(**gate)) if not check.passed]
    assert [check.name for check in checks] == failed
    assert all(check.name.partition("/")[2] in check.finding for check in checks)


def test_ten_equal_tasks_reject_no_more_often_than_one():
    gate = GateSettings(max_kl=None, max_length_ratio=None, max_repetition_rise=None)
    rejections = 0
    for gains in np.random.default_rng(0).normal(0, 1, (120, 10, 10)):
        rows = [row for number in range(10) for gain in gains[number] for row in task(f"t{number}", gain, 1, noise=0)]
        rejections += not all(check.passed for check in run_gate_checks(rows, gate)[1:])
    assert rejections <= 7  # 3 are expected, and 27 if each task were tested by itself


def test_the_overall_gain_follows_the_weights_and_not_the_numbers_of_prompts():
    rows = task("a", 1.0, 20, weight=3, noise=0.2) + task("b", 0.0, 200, noise=1.0) + task("c", -9.0, weight=0)
    gain = gain_over_baseline(rows + benchmark("mmlu", [1] * 9))
    half = 1.96 * (0.75**2 * 0.2**2 / 19 + 0.25**2 / 199) ** 0.5
    assert (gain.low, gain.mean, gain.high) == pytest.approx((0.75 - half, 0.75, 0.75 + half), abs=0.006)
    assert gain_over_baseline(task("a", 1.0, 2, weight=9) + task("b", 1.0, 200)).low is None


def test_metrics_and_rows_are_given_by_task():
    names = ["maths", "form", "form", "form"]
    records = [
        PreparedRow(Group([1], []), [{"role": "user", "content": str(number)}], [], None, {}, name)
        for number, name in enumerate(names)
    ]
    better = [{**ANSWER, "reward": reward, "length": 10 * reward + 10} for reward in (1, 1, 0, 0, 0, 0, 0, 1)]
    answers = {"baseline": [ANSWER] * 8, "policy": better}
    settings = EvaluateSettings(samples_per_prompt=2)
    evaluation = Evaluation(settings, [FORM, MATHS], records, ["reward"], answers, {"baseline": {}, "policy": {}})

    rows = sample_rows(evaluation)
    assert [(row["task"], row["id"]) for row in rows[::2]] == [(each.task, prompt_id_of(each)) for each in records]
    found = with_gains(model_metrics(evaluation, "policy"), rows, "policy")
    form = found["tasks"]["form"]
    assert (form["prompts"], form["reward"], form["gain"]["mean"]) == pytest.approx((3, 1 / 6, 1 / 6))
    assert form["pass_at_k"] == pytest.approx({"1": 1 / 6, "2": 1 / 3})
    overall = 0.75 + 0.25 / 6
    assert (found["reward"], found["gain"]["mean"], found["pass_at_k"]["1"]) == pytest.approx((overall,) * 3)
    assert found["length"] == pytest.approx(10 * overall + 10)


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"reward": "c.py:f"}, False),
        ({"environment": "other.py:Game"}, False),
        ({"environment": None, "agent": ("python", "game.py")}, False),
        ({"max_turns": 3}, False),
        ({"max_turn_tokens": 3}, False),
        ({"weight": 2}, False),
        ({}, True),
    ],
)
def test_the_id_of_the_reward_covers_the_tasks(change, is_same):
    before, after = (with_gains_and_ids({}, [], {}, tasks=[MATHS, form]) for form in (FORM, replace(FORM, **change)))
    assert (before["reward_id"] == after["reward_id"]) == is_same
