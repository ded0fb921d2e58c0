import numpy as np
import pytest

from rlhf_core.config.params import GateSettings
from rlhf_core.errors import InputError
from rlhf_core.rl.metrics import repetition
from rlhf_core.rounds import history
from rlhf_core.rounds.evaluations import gain_over_baseline, with_gains_and_ids
from rlhf_core.rounds.gate import Check, run_gate_checks
from rlhf_core.rounds.intervals import confidence_interval

ANSWER = {"reward": 0.0, "kl": 0.0, "length": 20, "judge": 0.5, "repetition": 0.02}


def rows(count=100, champion=None, noise=0.1, **candidate):
    """The noise is as often up as down, so it leaves the mean gain as it is."""
    better = {**ANSWER, "reward": 1.0, "kl": 5.0, **candidate}
    others = {"baseline": ANSWER, **({"champion": {**ANSWER, **champion}} if champion else {})}
    return [{**others, "policy": {**better, "reward": better["reward"] + noise * (-1) ** i}} for i in range(count)]


@pytest.mark.parametrize(
    ("samples", "gate", "failed"),
    [
        (rows(), {}, []),
        (rows(judge=None), {}, []),
        (rows(judge=None, unscored=["judge"]), {}, ["judge"]),
        (rows(2, judge=None, unscored=["judge"]) + rows(judge=0.4), {}, ["judge"]),
        (rows(90, champion={"reward": None}) + rows(10), {}, []),
        (rows(96, champion={"reward": None}) + rows(4), {}, ["reward"]),
        (rows(reward=-1.0), {}, ["reward"]),
        (rows(reward=0.0, noise=0), {}, ["reward"]),
        (rows(reward=0.1, noise=1.0), {}, ["reward"]),
        (rows(1000, reward=0.1, noise=1.0), {}, []),
        (rows(4), {}, ["reward"]),
        (rows(), {"min_gain": 1.0}, ["reward"]),
        (rows(champion={"reward": 1.5}), {}, ["reward"]),
        (rows(kl=21.0), {}, ["kl"]),
        (rows(kl=21.0), {"max_kl": None}, []),
        (rows(length=41), {}, ["length"]),
        (rows(length=9), {}, ["length"]),
        (rows(repetition=0.13, champion={"repetition": 0.1}), {}, ["repetition"]),
        (rows(judge=0.6, champion={"judge": 0.65}), {}, ["judge"]),
        (rows(judge=0.6, champion={"judge": 0.65}), {"max_judge_loss": 0.1}, []),
    ],
)
def test_each_limit_rejects_by_itself(samples, gate, failed):
    assert [check.name for check in run_gate_checks(samples, GateSettings(**gate)) if not check.passed] == failed


def test_the_interval_agrees_with_the_normal_one():
    differences = np.random.default_rng(0).normal(0.3, 2.0, 400)
    half = 1.96 * differences.std() / 20
    expected = (differences.mean() - half, differences.mean() + half)
    assert confidence_interval(differences, 0.95) == pytest.approx(expected, abs=0.015)


def test_repetition_is_the_share_of_trigrams_seen_before():
    assert [repetition(np.array(ids)) for ids in ([1], [1, 2, 3, 4], [1, 2, 1, 2, 1, 2])] == [0, 0, 0.5]


def test_the_champion_follows_from_rounds_and_choices(tmp_path):
    def play(number, promoted):
        same = {"time": "", "parent": 0, "checks": [], "metrics": {}, "sft": "a", "settings": ""}
        history.write_outcome(
            tmp_path, history.Outcome(number=number, promoted=promoted, model={"md5": number}, **same)
        )

    def now():
        standing = history.read_standing(tmp_path)
        return standing.next_number, standing.first, standing.champion, standing.sft, len(standing.rejected)

    assert now() == (1, 1, 0, None, 0)
    for number, promoted in enumerate([False, True, True, False], start=1):
        play(number, promoted)
    assert now() == (5, 1, 3, "a", 1)
    history.add_choice(tmp_path, history.Choice(after=4, champion=2, model={}, sft="a"))
    play(5, False)
    assert now() == (6, 1, 2, "a", 1)
    history.add_choice(tmp_path, history.Choice(after=5, champion=0, model={}, sft="b", new_line=True))
    assert now() == (6, 6, 0, "b", 0)
    for text, message in (('{"format": 2}', "has format 2.*Upgrade rlhf-flows"), ("<<<<<<<", "is damaged")):
        (tmp_path / history.outcome_path(5)).write_text(text)
        with pytest.raises(InputError, match=message):
            now()


def test_a_candidate_that_breaks_its_environment_more_often_is_rejected():
    sound = {"reward": 0, "kl": 0, "length": 5, "repetition": 0, "judge": None, "problem": None}
    failed = sound | {"reward": None, "length": 1, "problem": "It hung."}
    rows = [{"baseline": sound, "policy": failed if number < 10 else sound | {"reward": 1}} for number in range(50)]
    checks = {check.name: check for check in run_gate_checks(rows, GateSettings())}
    assert [name for name, check in checks.items() if not check.passed] == ["failures"] and checks["length"].value == 1


def test_every_check_names_its_limit_whether_it_passes_or_not():
    for samples in (rows(), rows(reward=-1.0, kl=30.0, judge=0.1), rows(3)):
        limits = {check.name: check.limit for check in run_gate_checks(samples, GateSettings(min_gain=0.25, max_kl=7))}
        assert limits == {
            "reward": "the interval must lie above 0.25",
            "kl": "must be at most 7",
            "length": "must be at least 0.5 and at most 2",
            "repetition": "must be at most 0.1",
            "judge": "must be at least 0",
        }


@pytest.mark.parametrize(
    ("stored", "finding", "limit"),
    [
        ("reward +0.138, 95% interval", "gain in reward +0.138 over the champion, 95% interval", ""),
        ("KL to the SFT model 39.3 (must be at most 20)", "KL to the SFT model 39.3", "must be at most 20"),
        ("judge +0.1 over the champion (must be 0)", "gain by the judge +0.1 over the champion", "must be 0"),
        ("the stage mine exited with 3: rude (twice)", "the stage mine exited with 3: rude (twice)", ""),
    ],
)
def test_a_check_that_was_stored_as_one_sentence_is_read(stored, finding, limit):
    check = Check.model_validate({"name": "any", "passed": True, "value": 0, "finding": stored})
    assert (check.finding, check.limit) == (finding, limit)
    assert Check.model_validate_json(check.model_dump_json()) == check


def test_a_gain_is_paired_by_prompt_and_leaves_out_what_is_unscored():
    levels = np.random.default_rng(0).normal(0, 10, 50)
    samples = [
        {"group": group, "baseline": {"reward": level}, "policy": {"reward": level + 0.2 + 0.01 * (-1) ** group}}
        for group, level in enumerate(levels)
        for _ in range(4)
    ]
    samples.append({"group": 50, "baseline": {"reward": 1000.0}, "policy": {"reward": None}})
    gain = gain_over_baseline(samples)
    half = 1.96 * 0.01 / 50**0.5
    assert (gain.low, gain.mean, gain.high) == pytest.approx((0.2 - half, 0.2, 0.2 + half), abs=3e-4)
    assert gain_over_baseline(samples[:20]).low is None


def test_without_a_reward_the_gain_is_the_judges():
    samples = [{"baseline": {"reward": None, "judge": 0.25}, "policy": {"reward": None, "judge": 1.0}}] * 9
    assert gain_over_baseline(samples).model_dump(include={"by", "mean"}) == {"by": "judge", "mean": 0.75}


@pytest.mark.parametrize(
    ("inputs", "changed"),
    [
        ({"models/reward": "other"}, {"reward_id"}),
        ({"data/links/scoring_imports": "other"}, {"reward_id"}),
        ({"params.yaml": {"scoring": {"weight": 2}}}, {"reward_id"}),
        ({"data/links/targets.yaml": {"judge": "other"}}, {"judge_id"}),
        ({"params.yaml": {"evaluate": {"judge": {"label": "other"}}}}, {"judge_id"}),
        ({"models/dpo": "other"}, set()),
    ],
)
def test_an_evaluations_ids_follow_its_scorers(inputs, changed):
    samples = [row | {"prompt": "p"} for row in rows(3)]
    before, after = (with_gains_and_ids({}, samples, each) for each in ({}, inputs))
    assert {key for key in before if before[key] != after[key]} == changed
