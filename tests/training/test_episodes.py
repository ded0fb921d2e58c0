"""Episodes of several turns, and sampling ahead of learning, in the real stages."""

import itertools
import json
import shutil

import pytest
from environment_kit import assert_exact_tokens, make_game
from rig import copy_workspace
from side_job_kit import side_jobs_on
from workspace_kit import curve, metrics, write_rows

import rlhf_flows
from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.model_scoring import score_models
from rlhf_flows.samples import format_scores, outdated_notice, read_rl_answers

from .test_resume import assert_identical, result, resumed_after, stop_after
from .test_steering import said

READS_ALL = """
def turns(prompts, completions, messages):
    assert [(all_of[0]["content"], all_of[-1]["content"]) for all_of in messages] == list(zip(prompts, completions))
    return [sum(each["role"] == "assistant" for each in all_of) for all_of in messages]
"""
TWO_CONTEXTS = """
import json, os, sys, urllib.request

headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
for messages in (json.load(sys.stdin)["messages"], [{"role": "user", "content": "77:"}]):
    body = json.dumps({"model": "any", "messages": messages}).encode()
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
print(json.dumps({"reward": 1}))
"""


@pytest.fixture(scope="module")
def taught(in_process, tmp_path_factory):
    root = make_game(tmp_path_factory.mktemp("game") / "workspace")
    in_process.run(root, "prepare", "sft", "reward")
    return root


@pytest.fixture
def game(taught, tmp_path):
    return copy_workspace(taught, tmp_path / "game")


@pytest.fixture
def side_jobs(in_process):
    with side_jobs_on(in_process):
        yield


@pytest.mark.actors
def test_the_trainer_reads_exactly_what_was_sampled(workers, taught):
    assert_exact_tokens(workers, taught)


def test_episodes_are_learnt_from_validated_evaluated_and_gated(workers, flows, game):
    ppo = {"ppo.steps": 6, "ppo.validate_every": 6, "ppo.validation_prompts": 8}
    gate = dict.fromkeys(("max_repetition_rise", "max_kl", "max_length_ratio"))
    (outcome,) = rlhf_flows.run_rounds(game, 1, settings={**ppo, "rounds": {"candidate": "ppo", "gate": gate}})[
        "rounds"
    ]
    found = metrics(game, "evaluate_ppo")
    assert outcome["promoted"] and found["reward"] > found["baseline"]["reward"] + 0.05
    assert found["turns"] > 2.5 and found["parts"] == {"environment": found["reward"]}
    assert curve(game, "ppo", "validation_turns")[-1] > 2.5 and max(curve(game, "ppo", "sampler_gap")) < 1e-4
    best = read_rl_answers(game, 1, False).answers[0]
    assert best["text"].count("assistant: ") == 3 and "turns 3, bad calls 0, done" in format_scores(best)
    assert best["length"] < 30  # the observations alone have more
    assert outdated_notice(game, "evaluate_ppo") is None
    (game / "games.py").write_text((game / "games.py").read_text() + "# edited\n")
    assert outdated_notice(game, "evaluate_ppo")
    assert freshness(game)["ppo"] != "done" and freshness(game)["sft"] == "done"


@pytest.mark.parametrize("algorithm", ["ppo", "dapo", "distill"])
def test_stale_episodes_repeat_and_resume_bit_for_bit(workers, game, tmp_path, algorithm):
    shutil.copytree(game / "models/sft", game / "teacher")
    settings = {"algorithm": algorithm, "max_staleness": 2, "rollout_batch_size": 16}
    settings |= {"teacher": "teacher"} if algorithm == "distill" else {}
    update_settings(game, {f"ppo.{key}": value for key, value in settings.items()})
    workers.run(whole := copy_workspace(game, tmp_path / "whole"), "ppo")
    stop_after(workers, game, "ppo", 2)
    assert resumed_after(workers.run(game, "ppo")) == 2
    assert_identical(result(game, "ppo"), result(whole, "ppo"))
    assert algorithm == "dapo" or curve(game, "ppo", "staleness") == [0, 1, 2, 2]


def test_turns_that_are_cut_at_their_limit_are_trained_as_they_were_sampled(workers, game):
    workers.run(game, "ppo", settings={"ppo.steps": 2, "ppo.max_turn_tokens": 5})  # the model's turns have 7
    answers = read_rl_answers(game, 1, False).answers
    assert all(answer["turns"] == 3 and answer["length"] <= 15 for answer in answers)
    assert curve(game, "ppo", "truncated")[0] > 0.5 and max(curve(game, "ppo", "sampler_gap")) < 1e-4


def test_an_agent_is_trained_evaluated_compared_and_asked_to_answer_a_file(workers, side_jobs, game):
    (game / "agent.py").write_text(TWO_CONTEXTS)
    ppo = {"environment": None, "agent": ["python", "-S", "agent.py"], "steps": 1, "max_new_tokens": 600}
    small = {"ppo.rollout_batch_size": 8, "ppo.samples_per_prompt": 4, "ppo.minibatches": 1, "evaluate.prompts": 2}
    told = said(workers.run(game, "ppo", "evaluate_ppo", settings={"ppo": ppo, "ppo.max_turn_tokens": 16, **small}))
    assert "positions" not in told and curve(game, "ppo", "branches") == [2]
    assert metrics(game, "evaluate_ppo")["branches"] == 2
    best = read_rl_answers(game, 1, False).answers[0]
    assert best["messages"][0]["content"] == "77:" and len(best["other_conversations"]) == 1

    def compared():
        (scored,) = score_models(game, ["ppo"], load_settings(game), False, print)
        return scored.metrics["reward"]

    assert compared() == 1
    (game / "agent.py").write_text(TWO_CONTEXTS.replace('"reward": 1', '"reward": 2'))
    assert compared() == 2  # and not the stored score

    write_rows(game / "asked.jsonl", [{"prompt": "1:"}])
    rlhf_flows.generate("ppo", game / "asked.jsonl", game / "answered.jsonl", workspace=game)
    row = json.loads((game / "answered.jsonl").read_text())
    assert row["scores"] == [2] and row["responses"][0][0]["content"] == "77:"


def test_the_environments_reward_adds_to_a_function_and_a_model(workers, game):
    (game / "mine.py").write_text(READS_ALL)
    extra = [{"source": "mine.py:turns", "weight": 0.5}]
    workers.run(game, "reward", "ppo", settings={"reward.from": None, "scoring.extra": extra, "ppo.steps": 1})
    for answer in read_rl_answers(game, 1, False).answers:
        parts = answer["parts"]
        assert parts["turns"] == answer["turns"]
        assert answer["reward"] == pytest.approx(parts["environment"] + parts["model"] + parts["turns"] / 2)


def test_failed_episodes_are_unscored_and_too_many_stop_the_run(workers, game):
    settings = {"ppo.environment": "games.py:Flaky", "ppo.steps": 1, "max_failed_episodes": 0.9}
    told = said(workers.run(game, "ppo", settings=settings | {"ppo.max_new_tokens": 500}))
    assert "raised KeyError: 'no such move' (games.py, line" in told and "the model's 512 positions" in told
    failed = [answer for answer in read_rl_answers(game, 1, False).answers if answer["problem"]]
    assert len(failed) == metrics(game, "ppo")["failed_episodes"] > 0
    assert all(answer["reward"] is None and answer["ending"] == "crashed" for answer in failed)
    with pytest.raises(RunError, match=r"of the last 32 episodes failed.*no such move"):
        workers.run(game, "ppo", settings={"max_failed_episodes": 0.0, "ppo.max_new_tokens": 96})


def test_an_environment_that_cannot_work_is_refused_before_any_model_loads(workers, game):
    (game / "bad.py").write_text("class Bad:\n    def reset(self, fields):\n        return fields['task']\n")
    with pytest.raises(InputError, match=r"KeyError: 'task' \(bad.py, line 3"):
        workers.run(game, "ppo", settings={"ppo.environment": "bad.py:Bad"})
    with pytest.raises(InputError, match="Did you mean Letters"):
        workers.run(game, "ppo", settings={"ppo.environment": "games.py:Leters"})
    with pytest.raises(InputError, match="nothing can rank"):
        workers.run(game, "rollout")


@pytest.mark.actors
def test_a_stale_run_is_extended_exactly_and_survives_damaged_batches(workers, root, tmp_path):
    update_settings(root, {"ppo": {"max_staleness": 2, "steps": 5, "minibatches": 1, "validate_every": 3}})
    workers.run(whole := copy_workspace(root, tmp_path / "whole"), "ppo")
    workers.run(root, "ppo", settings={"ppo.steps": 3})
    damaged = copy_workspace(root, tmp_path / "damaged")
    assert resumed_after(workers.run(root, "ppo", settings={"ppo.steps": 5})) == 3
    assert_identical(result(root, "ppo"), result(whole, "ppo"))
    next(damaged.rglob("batches.npz")).write_bytes(b"")
    assert "is damaged" in said(workers.run(damaged, "ppo", settings={"ppo.steps": 5}))
    assert_identical(result(damaged, "ppo"), result(whole, "ppo"))
    assert metrics(root, "ppo")["learner_waited"] > 0


@pytest.mark.actors
def test_scoring_runs_ahead_of_learning(workers, root):
    """Step 1's reward comes only once the scoring of step 3 has begun."""
    (root / "meet.py").write_text(
        "import pathlib, time\n"
        "def meet(completions, trainer_state):\n"
        "    here = pathlib.Path(__file__).parent\n"
        "    (here / f'step-{trainer_state.global_step}').touch()\n"
        "    while not (here / 'step-2').exists():\n"
        "        time.sleep(0.01)\n"
        "    return [text.count('a') for text in completions]\n"
    )
    settings = {"reward.from": "meet.py:meet", "reward_trial": False, "ppo": {"steps": 3, "max_staleness": 2}}
    workers.run(root, "reward", "ppo", settings=settings | {"reward_timeout_seconds": 20})
    assert curve(root, "ppo", "staleness") == [0, 1, 2]


def test_batches_that_failed_in_an_outage_do_not_stop_every_resume(workers, game):
    ppo = {"environment": "games.py:Down", "max_staleness": 1, "steps": 3, "rollout_batch_size": 16}

    syncs = itertools.count()

    def outage_from_step_two(event):
        if event.get("name") == "syncing weights" and next(syncs):
            (game / "outage").touch()

    with pytest.raises(RunError, match="episodes failed"):
        workers.run(game, "ppo", settings={"ppo": ppo, "checkpoint_every_steps": 1}, listener=outage_from_step_two)
    (game / "outage").unlink()
    assert "is sampled again" in said(workers.run(game, "ppo")) and metrics(game, "ppo")["steps"] == 3
