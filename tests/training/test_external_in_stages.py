"""Functions and judges in the real stages."""

import json

import numpy as np
import pytest
from reward_kit import chat_completion, judged_answer, serving, write_judge
from workspace_kit import curve, metrics

from rlhf_core.datasets.prepared import PreparedSplit, write_splits
from rlhf_core.errors import RunError
from rlhf_core.runtime.isolation import IsolatedProcess
from rlhf_core.runtime.processes import descendants

FUNCTIONS = """
def broken(completions, wanted):
    return [letter["name"] for letter in wanted]

calls = []
def counts(completions, trainer_state, **kwargs):
    assert len(completions) == 32  # true of a step, and not of a few rows
    calls.append(completions[0][0]["content"])
    return [len(calls) + trainer_state.global_step / 4] * 32
"""


def test_a_trial_stops_a_broken_function_before_any_model_loads_and_leaves_no_state(workers, root):
    (root / "mine.py").write_text(FUNCTIONS)
    workers.started = {}
    earlier = set(descendants())  # the samplers of other tests may still hold their environments
    with pytest.raises(RunError, match=r"mine\.py:broken raised TypeError.*This was a trial"):
        workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:broken"})
    assert not workers.started
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:counts", "ppo.steps": 2})
    assert curve(root, "ppo", "reward") == [1, 2.25]
    assert not [child for child in set(descendants()) - earlier if "rlhf_core.runtime.isolation" in child.cmdline()]


def test_unreadable_verdicts_are_counted_by_each_stage_and_never_taken_as_zero(workers, root):
    def respond(_, body):
        answer = judged_answer(body)
        return chat_completion("Hmm." if answer.startswith(" bb") else f"Score: {5 + answer.count('a') / 2}")

    with serving(respond) as url:
        settings = {"reward.from": write_judge(root, url, max_unreadable=0.6), "ppo.steps": 1, "evaluate.prompts": 24}
        events = workers.run(root, "reward", "ppo", "evaluate_ppo", "rollout", settings=settings)
    assert any("cannot be read" in event["text"] for event in events if event["kind"] == "warning")
    assert metrics(root, "ppo")["unscored"] > 0 and metrics(root, "ppo")["reward"] > 5
    assert metrics(root, "rollout")["unscored"] > 0 and metrics(root, "rollout")["worst"] > 5
    pairs = PreparedSplit(root / "data/rollout/pairs", "train")
    assert not [x for row in pairs.take(range(len(pairs))) for (x,) in row.answers if x["content"].startswith(" bb")]
    rows = map(json.loads, (root / "samples/evaluate_ppo.jsonl").read_text().splitlines())
    rewards, baseline = [row["baseline"]["reward"] for row in rows], metrics(root, "evaluate_ppo")["baseline"]
    assert baseline["unscored"] == rewards.count(None) > 0
    assert baseline["reward"] == pytest.approx(np.nanmean(np.array(rewards, dtype=float)))


def test_a_stage_with_nothing_to_do_starts_no_process(workers, root, monkeypatch):
    workers.run(root, "reward", settings={"reward.from": "none", "dpo.pairs": "data/prepared/preference"})
    workers.started = {}
    monkeypatch.setattr(IsolatedProcess, "__init__", lambda self: pytest.fail("The judge's process was started."))
    workers.run(root, "ppo", "evaluate_ppo", "rollout")
    assert not workers.started and metrics(root, "evaluate_ppo") == {"skipped": True}


def test_with_nothing_held_out_evaluation_is_skipped(workers, root):
    write_splits(root / "data/prepared/prompts", np.arange(700), [])
    (root / "models/dpo").symlink_to("sft")
    events = workers.run(root, "evaluate_dpo")
    assert metrics(root, "evaluate_dpo") == {"skipped": True}
    assert any("no prompts are held out" in event.get("text", "") for event in events)
