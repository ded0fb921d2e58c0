import json
import math
from contextlib import chdir

import pytest
import torch
from benchmark_kit import write_task
from safetensors.torch import load_file, save_file
from workspace_kit import metrics

from rlhf_core.config.params import GateSettings
from rlhf_core.harness import language_model
from rlhf_core.harness import workers as benchmark_workers
from rlhf_core.rounds.evaluations import prompt_rows, rows_by
from rlhf_core.rounds.gate import run_gate_checks

from .test_resume import resumed_after, stop_after

#: Shorter than the longer documents, which are then read in several windows.
LENGTH = 48
QUICK_DPO = {"dpo.pairs": "data/prepared/preference", "dpo.max_steps": 2, "evaluate.prompts": 12}


def samples(root):
    return [json.loads(line) for line in (root / "samples/evaluate_dpo.jsonl").read_text().splitlines()]


def harness_results(root, folder, entries):
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with chdir(root):
        loaded = TaskManager(include_path="bench", include_defaults=False).load(entries)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(1234)
    model = HFLM(str(root / folder), device="cpu", dtype="float32", max_length=LENGTH)
    return evaluate(lm=model, task_dict=loaded, bootstrap_iters=0)


def test_scores_are_those_of_the_harnesss_own_model_and_survive_a_stop(workers, root, monkeypatch):
    monkeypatch.setattr(benchmark_workers, "FIRST_PART_TOKENS", 2)
    monkeypatch.setattr(language_model, "CONTINUATIONS_PER_RANK", 16)
    entries = [write_task(root, name) for name in ("choice", "greedy", "writing", "text")]
    settings = {**QUICK_DPO, "evaluate.benchmarks": entries, "evaluate.benchmark_length": LENGTH}
    workers.run(root, "dpo", "evaluate_dpo", settings=settings)
    found = metrics(root, "evaluate_dpo")
    rows = samples(root)

    expected = harness_results(root, "models/dpo", entries)
    for name, summary in found["benchmarks"].items():
        theirs = {key.removesuffix(",none"): value for key, value in expected["results"][name].items()}
        assert summary["metrics"] == pytest.approx({key: theirs[key] for key in summary["metrics"]}, rel=1e-4)
        assert summary["id"] == found["baseline"]["benchmarks"][name]["id"] and summary["items"] == 24

    ours = {name: [row["policy"] for row in items] for name, items in rows_by(rows, "benchmark").items()}
    for name in ("choice", "greedy"):
        assert [item["score"] for item in ours[name]] == [sample["acc"] for sample in expected["samples"][name]]
    assert 0 < found["benchmarks"]["greedy"]["score"] < 1

    written = [sample for sample in expected["samples"]["writing"] if sample["filter"] == "first"]
    assert ours["writing"] == [{"score": each["exact_match"], "text": each["resps"][0][0]} for each in written]
    assert found["benchmarks"]["writing"]["metric"] == "exact_match,first"

    log_probs, words = zip(*(sample["word_perplexity"] for sample in expected["samples"]["text"]), strict=True)
    assert [item["score"] * sum(words) / 24 for item in ours["text"]] == pytest.approx(log_probs, rel=1e-4)
    text = found["benchmarks"]["text"]
    assert (text["metric"], text["higher_is_better"]) == ("log_word_perplexity", False)
    assert text["score"] == pytest.approx(math.log(text["metrics"]["word_perplexity"]))

    stop_after(workers, root, "evaluate_dpo", 3)  # inside the baseline's first benchmark
    events = workers.run(root, "evaluate_dpo")
    phases = [event for event in events if event["kind"] == "phase" and event["name"] == "choice with the baseline"]
    assert resumed_after(events) == 3 and phases[0]["done"] > 0
    assert (metrics(root, "evaluate_dpo"), samples(root)) == (found, rows)


def test_the_gate_rejects_a_model_that_was_damaged_on_a_benchmark(workers, root):
    def failed_benchmarks():
        workers.run(root, "evaluate_dpo")
        checks = run_gate_checks(samples(root), GateSettings())
        return [check.name for check in checks if not check.passed and "/" in check.name]

    entries = [write_task(root, "choice")]
    workers.run(root, "dpo", settings={**QUICK_DPO, "evaluate.benchmarks": entries, "evaluate.top_k": 3})
    assert failed_benchmarks() == []

    (file,) = (root / "models/dpo").glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.norm.weight"] = torch.zeros_like(weights["model.norm.weight"])
    file.unlink()
    save_file(weights, file, {"format": "pt"})
    assert failed_benchmarks() == ["benchmark/choice"]
    assert metrics(root, "evaluate_dpo")["benchmarks"]["choice"]["gain"]["mean"] == -1


def test_a_group_is_scored_with_no_held_out_prompts_and_no_reward(workers, root, monkeypatch):
    monkeypatch.setattr("rlhf_core.stages.evaluate.gate_prompts", lambda *arguments: [])
    write_task(root, "choice")
    write_task(root, "greedy")
    group = {"group": "both", "task": ["choice", "greedy"], "aggregate_metric_list": [{"metric": "acc"}]}
    (root / "bench/both.yaml").write_text(json.dumps(group))
    changes = {"evaluate.benchmarks": ["bench/both.yaml"], "evaluate.benchmark_items": 10, "reward.from": "none"}
    workers.run(root, "reward", "dpo", "evaluate_dpo", settings={**QUICK_DPO, **changes, "evaluate.judge": None})

    found = metrics(root, "evaluate_dpo")
    assert (found["prompts"], found["reward"], prompt_rows(samples(root))) == (0, None, [])
    both = found["benchmarks"]["both"]
    assert both["items"] == 20 and both["score"] == pytest.approx(both["metrics"]["acc"])
