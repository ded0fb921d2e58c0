"""A mix of tasks in the labelling, and in what is shown of a run."""

import io
import json
from collections import Counter

import pytest
from feedback_kit import ask, bare_workspace, counts, label, question, rlhf, stored
from rich.console import Console

from rlhf_core.config.params import FeedbackSettings, GateSettings
from rlhf_core.datasets.prepared import PreparedRow
from rlhf_core.feedback.pair_selection import choose_pairs, share_out
from rlhf_core.feedback.questions import gate_questions
from rlhf_core.rounds.human_review import WaitingForReview, people_check
from rlhf_core.runtime.events import Reporter
from rlhf_core.storage.journal import Journal, start_details
from rlhf_flows import artifacts
from rlhf_flows.display import Display
from rlhf_flows.labelling.exporting import judged_rows
from rlhf_flows.results import read_samples
from rlhf_flows.tracking import _flatten_numbers


def test_pairs_are_shared_by_weight_and_a_small_task_leaves_its_share_to_the_others():
    weights = {"a": 5, "b": 3, "c": 2, "d": 0}
    assert share_out(20, weights, dict.fromkeys(weights, 100)) == {"a": 10, "b": 6, "c": 4}
    assert share_out(20, weights, {"a": 5, "b": 100, "c": 100, "d": 100}) == {"a": 5, "b": 9, "c": 6}
    assert share_out(20, weights, {"a": 1, "d": 100}) == {"a": 1}


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_the_scale_of_one_tasks_reward_does_not_change_which_pairs_are_chosen(scale):
    tasks = ["plain"] * 10 + ["scaled"] * 10
    rewards = [[0, 10 - n] for n in range(10)] + [[0, scale * (10 - n)] for n in range(10)]
    settings = FeedbackSettings(pairs=8, random_share=0.25)
    chosen = choose_pairs([["x", "y"]] * 20, rewards, settings, [0], tasks, {"plain": 3, "scaled": 1})
    assert sorted(pair.prompt for pair in chosen if pair.purpose == "random") == [0, 1, 10]
    assert sorted(pair.prompt for pair in chosen if pair.purpose == "unsure") == [6, 7, 8, 9, 19]


def test_judgements_keep_their_task_and_are_counted_by_it(tmp_path):
    root = bare_workspace(tmp_path)
    maths = [question(f"Sum {n}?", "good", "bad", task="maths", wanted=2) for n in range(3)]
    form = [question("Rhyme?", "good", "bad", task="form", rewards=(0.0, 1.0))]
    ask(root, [*maths, *form, question("Of no task?", "good", "bad")])
    assert [label(root, name, len) for name in ("model-one", "model-two")] == [5, 3]

    assert Counter(judgement.task for judgement in stored(root)) == {"maths": 6, "form": 1, None: 1}
    assert Counter(row.get("task") for row in judged_rows(root)) == {"maths": 6, "form": 1, None: 1}
    assert {judgement.format for judgement in stored(root)} == {1}

    found = counts(root)
    summary = {
        task: (figures["pairs"], figures["reward_agreement"]["share"], figures["agreement"]["of"])
        for task, figures in found["tasks"].items()
    }
    assert (found["pairs"], summary) == (8, {"form": (1, 0, 0), "maths": (6, 1, 3)})


def test_people_at_the_gate_see_every_task_and_the_finding_gives_each(tmp_path):
    root = bare_workspace(tmp_path)
    prompts = []
    rows = []
    for task, candidate in (("form", "x"), ("maths", "the longer")):
        for n in range(10):
            prompts.append(PreparedRow(None, [{"role": "user", "content": f"{task} {n}"}], [], None, {}, task=task))
            answers = {"policy": candidate, "baseline": "short"}
            rows.append({key: {"text": text, "finished": True, "reward": 0} for key, text in answers.items()})

    arguments = (root, rows, prompts, "candidate", GateSettings(people=4))
    with pytest.raises(WaitingForReview):
        people_check(*arguments)
    assert [asked.task for asked in gate_questions(root)] == ["form", "maths"] * 4
    label(root, "model-one", len, count=4)
    assert people_check(*arguments).finding.endswith("; by task: form 0% of 2, maths 100% of 2")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_gives_each_tasks_latest_reward_and_the_reason_for_a_wait(is_terminal):
    screen = io.StringIO()
    with Display("ppo", Console(file=screen, force_terminal=is_terminal, width=150, _environ={})) as display:
        report = Reporter(display)
        report.emit("waiting", text="sft of /[bold]one holds 8 GPUs.")
        report.phase("training", 2, "steps")
        report.emit("step", values={"task/maths/reward": 0.0, "task/form/reward": 1.0})
        report.emit("step", values={"task/maths/reward": 0.25, "task/maths/length": 7})
        report.advance(2, {"reward": 0.5, "kl": 0.1})
        display.bar.refresh()
    assert "reward 0.5 (form 1.00, maths 0.25)  kl 0.1" in screen.getvalue()
    assert "ppo: waiting. sft of /[bold]one holds 8 GPUs." in screen.getvalue()


def test_status_says_what_a_stage_waits_for_and_then_how_each_task_does(root):
    journal = Journal(root, "ppo")
    journal.begin()
    report = Reporter(journal.append)
    report.emit("start", **start_details())
    report.phase("waiting for its turn", 1, "steps")
    report.emit("waiting", text="It needs 8 GPUs.")
    assert "ppo is waiting. It needs 8 GPUs." in rlhf("status")

    report.phase("training", 2, "steps")
    report.emit("step", values={"step": 1, "task/maths/reward": 0.25})
    entry = json.loads(rlhf("status", "--json"))["stages"]["ppo"]
    assert (entry["waiting_for"], entry["tasks"]) == (None, {"maths": {"reward": 0.25}})


def test_status_lists_a_side_job_while_it_runs(root):
    journal = Journal(root / ".rlhf/jobs/generate-1", "generate")
    journal.begin()
    report = Reporter(journal.append)
    report.emit("start", **start_details())
    report.emit("waiting", text="It needs 1 GPU.")
    assert json.loads(rlhf("status", "--json"))["jobs"]["generate-1"]["waiting_for"] == "It needs 1 GPU."
    report.emit("end", outcome="failed")
    assert json.loads(rlhf("status", "--json"))["jobs"] == {}


def test_the_samples_that_are_shown_cover_the_tasks(tmp_path):
    tasks = ["form"] * 5 + ["maths"] * 5 + ["tool"]
    rows = [{"group": group, "task": task} for group, task in enumerate(tasks) for _ in range(2)]
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/evaluate_ppo.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"benchmark": "b"}])))
    assert [row["group"] for row in read_samples(tmp_path, "evaluate_ppo", 5)] == [0, 5, 10, 1, 6]


def test_results_reach_prefect_and_the_trackers_by_task_and_benchmark(monkeypatch):
    gain = {"mean": 0.25, "low": 0.1, "high": 0.4}
    results = {
        "tasks": {"maths": {"reward": 0.5, "gain": gain}, "form": {"reward": None}},
        "benchmarks": {"sums": {"metric": "acc", "score": 0.75}},
    }
    sent = {}
    monkeypatch.setattr(artifacts, "create_markdown_artifact", lambda text, key: sent.update({key: text}))
    monkeypatch.setattr(artifacts, "FLUSH_SECONDS", 300)
    with artifacts.Artifacts("evaluate_ppo") as published:
        published.metrics(results)
    assert sent["tasks-evaluate-ppo"].splitlines() == [
        "    task   reward  gain",
        "    maths  0.5     +0.25 (+0.1 to +0.4)",
        "    form   -       -",
    ]
    assert sent["benchmarks-evaluate-ppo"].split() == ["benchmark", "metric", "score", "sums", "acc", "0.75"]

    numbers = _flatten_numbers(results, "result/")
    assert (numbers["result/tasks/maths/gain/low"], numbers["result/benchmarks/sums/score"]) == (0.1, 0.75)
