"""Which prompts RL steps, rounds, validation and the gate get, in a mix of tasks and under a curriculum."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from rlhf_core.config.files import build_settings
from rlhf_core.config.round import Round
from rlhf_core.config.tasks import Task
from rlhf_core.datasets.prepared import PreparedRow, PreparedSplit, write_prepared
from rlhf_core.diagnostics.collapse import CollapseWatch
from rlhf_core.errors import InputError
from rlhf_core.rewards.totals import Reward
from rlhf_core.rl.curriculum import FILE, DifficultyCurriculum
from rlhf_core.rl.outcomes import outcomes_of
from rlhf_core.rl.prompt_source import PromptSource
from rlhf_core.rl.state import TrainerState
from rlhf_core.rl.validation import validation_metrics
from rlhf_core.rounds import prompts
from rlhf_core.rounds.task_shares import TaskOrder, even_counts
from rlhf_core.storage.chunks import DamagedError
from rlhf_core.storage.samples import Outcome
from rlhf_core.storage.store import Store
from rlhf_core.training.data_order import endless_slice
from rlhf_core.trajectories import Group


def rows(**counts):
    return [
        PreparedRow(Group([1], []), [{"role": "user", "content": f"{task} {number}"}], [], None, {}, task)
        for task, count in counts.items()
        for number in range(count)
    ]


def tasks_of(records):
    return Counter(record.task for record in records)


@pytest.mark.parametrize("weights", [(5, 3, 2), (0.1, 0.1, 0.1), (1000, 1, 1), (1, 2**0.5, 0), (1e-9, 1, 7)])
def test_each_task_keeps_to_its_share_from_any_position(weights):
    order = TaskOrder(dict(zip("abc", weights, strict=True)))
    names = order.names(0, 300)
    for length in range(300):
        assert order.names(length, 1) == [names[length]]
        for name, weight in zip("abc", weights, strict=True):
            assert abs(names[:length].count(name) - length * weight / sum(weights)) < 1
    assert order.counts(10**12).total() == 10**12


@pytest.mark.parametrize("name", ["", "maths"])
def test_one_task_is_drawn_as_the_plain_stream_of_its_rows(name):
    source = PromptSource({name: np.arange(10)}, {name: 3}, size=4, most_batches=3, seed=[7, 2])
    drawn = [draw.row for step in range(3) for number in range(3) for draw in source.batch(step, number, [name])]
    assert drawn == endless_slice(10, 0, 36, 7, 2)


@pytest.mark.parametrize("size", [1, 2, 10])
def test_all_rows_are_drawn_by_weight_and_a_small_task_repeats_in_new_orders(size):
    rows_by_task = {"big": np.arange(50), "small": np.arange(50, 55), "mid": np.arange(55, 75), "off": np.arange(0)}
    source = PromptSource(rows_by_task, {"big": 5, "small": 3, "mid": 2, "off": 0}, size, 1, [0])
    draws = [draw for step in range(100 // size) for draw in source.first_batch(step)]
    assert Counter(draw.row for draw in draws) == Counter([*range(75), *[*range(50, 55)] * 5])
    small = [draw.row for draw in draws if draw.task == "small"]
    assert len({tuple(small[start : start + 5]) for start in range(0, 30, 5)}) > 3


def test_a_task_with_a_weight_and_no_training_rows_is_refused():
    with pytest.raises(InputError, match="task b has no prompts to train on"):
        PromptSource({"a": np.arange(3), "b": np.arange(0)}, {"a": 1, "b": 1}, 4, 1, [0])


def test_even_counts_give_a_small_tasks_rest_to_the_others_and_leave_out_none():
    assert even_counts({"a": 100, "b": 2, "c": 100, "d": 0}, 21) == {"a": 9, "b": 2, "c": 10, "d": 0}
    assert even_counts({"a": 5, "b": 5, "c": 5}, 2) == {"a": 1, "b": 1, "c": 1}


def test_validation_and_the_gate_cover_every_task_with_different_prompts(tmp_path):
    write_prepared(tmp_path / prompts.PREPARED_PROMPTS, [], rows(a=100, b=6, c=40))
    settings = {"ppo.validate_every": 1, "ppo.validation_prompts": 23, "evaluate.prompts": 43}
    params = build_settings(settings).params
    validated = prompts.validation_prompts(tmp_path, params.ppo)
    gated = prompts.gate_prompts(tmp_path, Round(), params)
    assert tasks_of(validated) == {"a": 10, "b": 3, "c": 10} and tasks_of(gated) == {"a": 20, "b": 3, "c": 20}
    assert len({prompts.prompt_id_of(record) for record in validated + gated}) == 66


def test_a_round_draws_fresh_prompts_by_weight_and_repeats_a_task_that_is_used_up(tmp_path):
    write_prepared(tmp_path, rows(a=20, b=4, c=5))
    split = PreparedSplit(tmp_path, "train")
    tasks = [Task(name, weight, None, None, 1, 1) for name, weight in {"a": 2, "b": 1, "c": 0}.items()]
    used = set()
    for expected, fresh in [({"a": 8, "b": 4}, 12), ({"a": 8, "b": 4}, 8), ({"a": 3, "b": 1}, 3)]:
        records = split.take(prompts.round_rows(split, used, 0, tasks, 12))
        ids = {prompts.prompt_id_of(record) for record in records}
        assert tasks_of(records) == expected and len(ids - used) == fresh
        used |= ids
    assert sorted(prompts.round_rows(split, set(), 0, tasks[:1], 50)) == list(range(20))


def test_the_validation_reward_follows_the_weights_and_not_the_numbers_of_prompts():
    rewards = [("a", 1.0), ("a", 1.0), ("a", None), ("b", 0.0), ("off", 100.0)]
    answers = [{"task": task, "reward": reward, "parts": {}, "length": 2} for task, reward in rewards]
    metrics = validation_metrics(answers, {"a": 1, "b": 3, "off": 0})
    assert metrics["validation_reward"] == 0.25 and metrics["task/off/validation_reward"] == 100


def alarms(steps):
    common = {"sameness": 0, "length": 20, "reward": 50, "reward_std": 50, "task/a/answers": 64, "task/b/answers": 64}
    history = [common | step | {"step": number} for number, step in enumerate(steps, start=1)]
    ppo = build_settings({"ppo.rollout_batch_size": 128}).params.ppo
    return [alarm.sign for alarm in CollapseWatch(ppo, 1).alarms(history)]


def test_a_task_with_large_rewards_hides_neither_anothers_progress_nor_constant_rewards():
    first = {"entropy": 1, "task/a/reward": 0.1, "task/a/reward_std": 0.3, "task/b/reward": 100, "task/b/reward_std": 0}
    later = first | {"entropy": 0.1}
    assert alarms([first, later, later, later]) == ["entropy"]
    assert alarms([first, *[later | {"task/a/reward": 0.9}] * 3]) == []
    assert alarms([first | {"task/a/reward_std": 0}]) == ["constant reward"]


def test_a_checkpoint_with_one_list_of_moments_opens():
    assert TrainerState.from_checkpoint({"kl_coef": 0, "moments": [4, 1.0, 2.0]}).moments == {"": [4, 1.0, 2.0]}


def test_an_outcome_leaves_out_unscored_answers_and_gives_a_tie_no_spread():
    rewards = [Reward(total, {}) for total in (0.1, 0.1, 0.1, 0, 1, None, None, None, None)]
    found = outcomes_of([5, 6, 7], rows(a=3), rewards)
    assert [(each.scored, each.best, each.spread) for each in found] == [(3, 0.1, 0), (2, 1, 0.5), (0, None, 0)]


def take_steps(curriculum, steps, spread_of, ahead=0):
    """Draw as the trainer does, and return each step's draws."""
    drawn = []
    for step in steps:
        draws, *_ = [curriculum.first_batch(later) for later in range(step, step + ahead + 1)]
        outcome = Outcome("", "", 0, 8, 0.5, 1, 0)
        outcomes = [replace(outcome, task=draw.task, row=draw.row, spread=spread_of(draw.row)) for draw in draws]
        curriculum.observe(step, outcomes)
        drawn += draws
    return drawn


def two_tasks():
    return DifficultyCurriculum({"a": np.arange(200), "b": np.arange(200, 400)}, {"a": 1, "b": 1}, 20, 1, [0])


def one_in_ten_is_mixed(row):
    """Task b's rewards are a thousand times those of a."""
    return (row % 10 == 0) * (0.5 if row < 200 else 500)


def test_the_curriculum_draws_most_what_is_sometimes_solved_and_still_comes_back_to_all_else():
    draws = take_steps(two_tasks(), range(200), one_in_ten_is_mixed)
    assert tasks_of(draws) == {"a": 2000, "b": 2000}
    assert all(1000 < count < 1100 for count in tasks_of(draw for draw in draws if draw.row % 10 == 0).values())
    visits = Counter(draw.row for draw in draws)
    assert len(visits) == 400 and min(visits.values()) == 5


def test_a_lone_promising_prompt_is_not_drawn_in_every_step():
    draws = take_steps(two_tasks(), range(220), lambda row: float(row == 0))
    assert 35 < sum(draw.is_revisit for draw in draws) < 70


def test_prompts_that_have_been_mastered_are_revisited_no_more():
    curriculum = two_tasks()
    take_steps(curriculum, range(50), one_in_ten_is_mixed)
    take_steps(curriculum, range(50, 130), lambda row: 0)
    assert not any(draw.is_revisit for draw in curriculum.first_batch(130))


def test_where_all_prompts_teach_about_alike_most_draws_are_new_ones():
    draws = take_steps(two_tasks(), range(20), lambda row: 1 + row % 7 / 20)
    assert 0 < sum(draw.is_revisit for draw in draws) < len(draws) / 5


def test_the_curriculum_resumes_from_its_last_finished_step_and_refuses_a_damaged_file(tmp_path):
    whole = take_steps(two_tasks(), range(12), one_in_ten_is_mixed, ahead=2)
    stopped = two_tasks()
    before = take_steps(stopped, range(6), one_in_ten_is_mixed, ahead=2)
    stopped.first_batch(8)  # the next step had begun
    saved = stopped.start_save(Store(str(tmp_path)), in_background=False)

    resumed = two_tasks()
    resumed.restore(Store(str(tmp_path)), saved)
    assert before + take_steps(resumed, range(6, 12), one_in_ten_is_mixed, ahead=2) == whole
    for damaged in ((tmp_path / FILE).read_bytes()[:-50], b""):
        (tmp_path / FILE).write_bytes(damaged)
        with pytest.raises(DamagedError):
            resumed.restore(Store(str(tmp_path)), saved)
