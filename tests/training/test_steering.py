"""Seeing, validating and extending an RL run, in the real stage."""

import json

import pytest
import torch
from model_kit import save_model
from rig import copy_workspace
from tokenizer_kit import tiny_tokenizer
from typer.testing import CliRunner
from workspace_kit import curve, metrics, weights

import rlhf_flows
from rlhf_core.config.files import update_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.storage.lineage import read_record
from rlhf_core.workspace.cleaning import clean
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_flows.cli import build_app
from rlhf_flows.report.page import render
from rlhf_flows.results import print_results
from rlhf_flows.terminal import Screen

from .test_resume import assert_identical, result, resumed_after, stop_after

REWARDS = """
calls = 0

def drifting(completions):
    global calls
    calls += 1
    return [text.count("a") * calls for text in completions]

def best_at_step_two(completions, trainer_state):
    return [text.count("a") + 100 * (len(completions) == 7 and trainer_state.global_step == 2) for text in completions]

def best_at_first(completions, trainer_state):
    return [text.count("a") + 100 * (trainer_state.global_step == 0) for text in completions]

def far_below_zero(completions):
    return [-20 - len(text) - text.count("a") for text in completions]

def equal_or_none(completions):
    return [7.3 if number % 8 else None for number in range(len(completions))]

def only_in_step_two(completions, trainer_state):
    return [text.count("a") if trainer_state.global_step == 1 else None for text in completions]

def constant(completions):
    return [0.5] * len(completions)

def short(completions):
    return [-len(text) for text in completions]

def compute_score(data_source, solution_str, ground_truth=None, extra_info=None):
    return {"score": float("b" not in solution_str), "letters": len(solution_str)}
"""


@pytest.fixture
def rlhf(root, monkeypatch):
    monkeypatch.chdir(root)
    (root / "mine.py").write_text(REWARDS)
    return lambda *arguments: CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).output


def said(events):
    return " ".join(event.get("text", "") for event in events)


def sampled(events):
    return sum(event["kind"] == "activity" and event["name"] == "sampling" for event in events)


def test_three_steps_and_then_five_are_five_at_once(workers, root, tmp_path, rlhf):
    update_settings(root, {"ppo": {"steps": 5, "kl_target": 1, "normalise_reward": True, "ema_decay": 0.5}})
    workers.run(at_once := copy_workspace(root, tmp_path / "at once"), "ppo")
    workers.run(root, "ppo", settings={"ppo.steps": 3})
    update_settings(root, {"ppo.steps": 5})
    clean(root, on_remote=False)
    events = workers.run(root, "ppo")
    assert resumed_after(events) == 3 and sampled(events) == 2 and "differ" not in said(events)
    assert_identical(result(root, "ppo"), result(at_once, "ppo"))
    torch.testing.assert_close(weights(root / "models/ppo/ema"), weights(at_once / "models/ppo/ema"), atol=0, rtol=0)
    assert len(json.loads(rlhf("samples", "ppo", "--step", "1", "--json"))["answers"]) == 32
    assert [path.name for path in root.glob(".rlhf/store/checkpoints/ppo/*/step-*")] == ["step-00000005"]
    update_settings(root, {"keep_last_checkpoint": False})
    assert clean(root, on_remote=False).folders == 1


def test_with_a_decaying_rate_the_user_chooses(workers, root):
    workers.run(root, "ppo", settings={"ppo": {"steps": 3, "schedule": "linear", "algorithm": "grpo"}})
    events = workers.run(root, "ppo", settings={"ppo.steps": 4})
    assert sampled(events) == 4 and "set ppo.extend=continue" in said(events)
    events = workers.run(root, "ppo", settings={"ppo": {"steps": 5, "extend": "continue"}})
    assert sampled(events) == 1 and "will differ from one run of 5" in said(events)
    assert read_record(root / "models/ppo")["extended_at_other_rates"]
    assert sampled(workers.run(root, "ppo", settings={"ppo": {"steps": 6, "learning_rate": 0.001}})) == 6


def test_validation_changes_nothing_that_is_trained_even_if_the_reward_has_state(workers, root, rlhf):
    settings = {"reward.from": "mine.py:drifting", "ppo": {"steps": 3, "algorithm": "rloo"}}
    workers.run(root, "reward", "ppo", settings=settings)
    expected = weights(root / "models/ppo")
    workers.run(root, "ppo", settings={"ppo": {"validate_every": 2, "validation_prompts": 30}})
    torch.testing.assert_close(weights(root / "models/ppo"), expected, atol=0, rtol=0)
    validated = curve(root, "ppo", "validation_reward")
    assert [value is not None for value in validated] == [False, True, True] and metrics(root, "ppo")["kept_step"] == 3
    shown = json.loads(rlhf("samples", "ppo", "--validation", "--step", "2", "--json"))["answers"]
    assert len({answer["prompt"] for answer in shown}) == 30
    assert sum(answer["reward"] for answer in shown) / 30 == pytest.approx(validated[1])


def test_the_best_step_is_published_through_stops_and_extensions(workers, root, rlhf):
    ppo = {"steps": 2, "algorithm": "grpo", "lora": {"rank": 2}, "validation_prompts": 7}
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:best_at_step_two", "ppo": ppo})
    expected = weights(root / "models/ppo")
    stop_after(workers, root, "ppo", 3, {"ppo": {"steps": 4, "validate_every": 1, "keep": "best"}})
    for steps in (4, 5):
        assert resumed_after(workers.run(root, "ppo", settings={"ppo.steps": steps})) == steps - 1
        assert metrics(root, "ppo")["kept_step"] == 2 and None not in curve(root, "ppo", "validation_reward")
        torch.testing.assert_close(weights(root / "models/ppo"), expected, atol=0, rtol=0)
    assert (root / "models/ppo/adapter.lora").exists()
    assert [path.name for path in root.glob(".rlhf/store/checkpoints/ppo/*/model-*")] == ["model-2"]


def test_the_first_policy_can_be_the_best_and_is_evaluated_on_other_prompts(workers, root, rlhf):
    ppo = {"steps": 1, "algorithm": "grpo", "validate_every": 1, "keep": "best"}
    workers.run(root, "reward", "ppo", "evaluate_ppo", settings={"reward.from": "mine.py:best_at_first", "ppo": ppo})
    assert metrics(root, "ppo")["kept_step"] == 0 and "learnt nothing" in rlhf("explain")
    torch.testing.assert_close(weights(root / "models/ppo"), weights(root / "models/sft"), atol=0, rtol=0)
    validated, evaluated = (
        {answer["prompt"] for answer in json.loads(rlhf("samples", *words, "--json"))["answers"]}
        for words in (["ppo", "--validation", "--step", "0"], ["evaluate_ppo"])
    )
    assert (
        validated.isdisjoint(evaluated)
        and len(validated | evaluated) == metrics(root, "prepare")["prompts"]["held_out"]
    )


def test_rewards_are_clipped_only_on_request_and_a_run_that_learnt_nothing_says_so(workers, root, rlhf):
    ppo = {"steps": 1, "algorithm": "grpo"}
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:far_below_zero", "ppo": ppo})
    assert curve(root, "ppo", "grad_norm")[0] > 0.01 and not metrics(root, "ppo")["alarms"]
    events = workers.run(root, "ppo", settings={"ppo.reward_clip": 10})
    assert curve(root, "ppo", "equal_groups") == [1] and "This run learnt nothing" in said(events)


def test_equal_rewards_beside_an_unscored_answer_teach_nothing(workers, root, rlhf):
    ppo = {"steps": 1, "algorithm": "grpo", "samples_per_prompt": 8, "kl_coef": 0}
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:equal_or_none", "ppo": ppo})
    assert (curve(root, "ppo", "equal_groups"), curve(root, "ppo", "grad_norm")) == ([1], [0])


def test_a_step_that_no_reward_applies_to_updates_nothing_and_a_run_of_such_steps_fails(workers, root, rlhf):
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:only_in_step_two", "ppo.steps": 3})
    for name in ("reward", "grad_norm", "value_loss"):
        assert [value is not None for value in curve(root, "ppo", name)] == [False, True, False]
    assert metrics(root, "ppo")["unscored"] == 64 and "RL: reward" in render(root)
    with pytest.raises(RunError, match="None of the answers of 1 steps has a reward"):
        workers.run(root, "ppo", settings={"ppo.steps": 1})


def test_a_change_of_a_part_that_is_switched_off_is_refused(workers, root):
    events = workers.run(root, "ppo", settings={"ppo": {"steps": 1, "algorithm": "grpo"}})
    assert "ppo.critic_learning_rate has no effect" in said(events)
    with pytest.raises(InputError, match=r"because this algorithm has no critic. Set it back to 0.001"):
        workers.run(root, "ppo", settings={"ppo.critic_learning_rate": 0.5})


def test_each_part_of_the_reward_reaches_the_plots_the_samples_the_report_and_pass_at_k(workers, root, rlhf):
    settings = {"scoring.extra": [{"source": "mine.py:compute_score", "weight": 2}], "ppo.steps": 2}
    settings["evaluate"] = {"prompts": 9, "samples_per_prompt": 4, "pass_part": "compute_score"}
    workers.run(root, "ppo", "evaluate_ppo", settings=settings)
    model, function = (curve(root, "ppo", f"reward/{name}")[1] for name in ("model", "compute_score"))
    assert curve(root, "ppo", "reward")[1] == pytest.approx(model + 2 * function)
    assert all(curve(root, "ppo", name)[1] > 0 for name in ("grad_norm", "critic_grad_norm", "entropy"))

    answers = json.loads(rlhf("samples", "ppo", "--json"))["answers"]
    assert all(answer["parts"]["compute_score/letters"] == len(answer["text"]) for answer in answers)
    assert [answer["reward"] for answer in answers] == sorted((answer["reward"] for answer in answers), reverse=True)
    text, page = rlhf("samples", "ppo"), render(root)
    assert text.index(f"1 of 32: reward {answers[0]['reward']:.3g}") < text.index("32 of 32") < text.index("31 of 32")
    assert all(x in page for x in ("RL: reward/compute_score", "RL: gradient norm", "<summary>Step 2<", "pass@4"))

    answers = json.loads(rlhf("samples", "evaluate_ppo", "--json"))["answers"]
    passing = [answer["group"] for answer in answers if "b" not in answer["text"]]
    rates = metrics(root, "evaluate_ppo")["pass_at_k"]
    assert passing and (rates["1"], rates["4"]) == pytest.approx((len(passing) / 36, len(set(passing)) / 9))
    with pytest.raises(InputError, match="These steps have them: 1 to 2"):
        rlhf("samples", "ppo", "--step", "3")
    update_settings(root, {"ppo.clip": 0.3})
    assert "of an earlier run" in rlhf("samples", "ppo")
    assert "have changed since" in rlhf("samples", "evaluate_ppo")


def test_a_constant_reward_and_a_collapse_are_explained(workers, root, rlhf):
    events = workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:constant", "ppo.steps": 1})
    assert "every answer of step 1 got 0.5" in said(events) and "This run learnt nothing" in rlhf("explain")
    ppo = {"algorithm": "dr_grpo", "steps": 12, "learning_rate": 0.05}
    events = workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:short", "ppo": ppo})
    alarm = metrics(root, "ppo")["alarms"]["entropy"]
    assert 1 < alarm["began"] < 12 and said(events).count(alarm["text"]) == 1
    assert alarm["text"] in rlhf("explain") and "Entropy has collapsed" in render(root)


def test_distillation_needs_no_reward_and_resumes_exactly(workers, root, tmp_path):
    workers.run(root, "ppo", settings={"ppo": {"steps": 4, "algorithm": "grpo"}})
    (root / "models/ppo").rename(root / "teacher")
    ppo = {"algorithm": "distill", "teacher": "teacher", "steps": 5, "validate_every": 5, "entropy_coef": 0.001}
    settings = {"reward.from": "none", "dpo.pairs": "data/prepared/preference", "ppo": ppo}
    workers.run(root, "reward", "ppo", "evaluate_ppo", settings=settings)
    expected, rewards = result(root, "ppo"), curve(root, "ppo", "reward/teacher")
    assert rewards[0] / 2 < metrics(root, "ppo")["validation_reward"] and rewards[0] < -0.01
    assert metrics(root, "evaluate_ppo")["win_rate"] > 0.5
    stop_after(workers, root, "ppo", 2)
    assert resumed_after(workers.run(root, "ppo")) == 2
    assert_identical(result(root, "ppo"), expected)
    (tokenizer := tiny_tokenizer().train_new_from_iterator(["zzzz yyyy"] * 9, 270)).eos_token = "z"
    with pytest.raises(InputError, match="same tokenizer"):
        workers.run(root, "ppo", settings={"ppo.teacher": str(save_model(tmp_path / "other", tokenizer=tokenizer))})


def test_rl_starts_from_the_champion_or_after_dpo(flows, trained, line, tmp_path, capsys):
    ppo = {"algorithm": "grpo", "start": "champion", "steps": 1, "learning_rate": 0}
    results = rlhf_flows.run(line, ["evaluate_ppo"], settings={"ppo": ppo})
    assert abs(results["evaluate_ppo"]["kl"]) < 1e-4 and results["evaluate_ppo"]["win_rate"] == 0.5
    capsys.readouterr()
    print_results(Screen(), line, results)
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("Champion", "GRPO", "learnt nothing")) and "SFT" not in shown
    torch.testing.assert_close(weights(line / "models/ppo"), weights(line / "models/champion"), atol=0, rtol=0)
    assert abs(curve(line, "ppo", "kl")[0]) < 1e-4 and "models/champion" in read_record(line / "models/ppo")["parents"]
    update_settings(root := copy_workspace(trained, tmp_path / "no rounds"), {"ppo.start": "dpo"})
    assert "dpo" in stages_up_to(root, ["ppo"])["ppo"]
    with pytest.raises(InputError, match="has to promote one"):
        rlhf_flows.run(root, ["ppo"], settings={"ppo.start": "champion"})
