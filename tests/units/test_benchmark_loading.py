import math
from pathlib import Path

import numpy as np
import pytest
from benchmark_kit import write_task

from rlhf_core.config.params import EvaluateSettings
from rlhf_core.errors import InputError
from rlhf_core.harness import benchmarks
from rlhf_core.harness.benchmarks import check_benchmarks, load_benchmarks
from rlhf_core.harness.scores import ScoredTask, jackknife_values, score_benchmark
from rlhf_core.runtime.events import Reporter
from rlhf_core.workspace.inputs.user_imports import imported_files


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A workspace whose own tasks stand in for the harness's, which take many seconds to index."""
    from lm_eval.tasks import TaskManager

    root = tmp_path / "workspace"
    root.mkdir()
    write_task(root, "choice", tag="letters")
    write_task(root, "greedy", tag="letters")
    manager = TaskManager(include_path=root / "bench", include_defaults=False)
    monkeypatch.setattr("rlhf_core.harness.loading._built_in_tasks", lambda: manager)
    monkeypatch.delenv("HF_ALLOW_CODE_EVAL", raising=False)
    return root


def load(root, *entries, **settings):
    return load_benchmarks(root, EvaluateSettings(benchmarks=entries, **settings), Reporter())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"doc_to_text": "{{ missing }}"}, "cannot load bench/mine.yaml.*'missing' is undefined"),
        ({"doc_to_text": "{{ 1 // (number - 20) }}x"}, "ZeroDivisionError"),
        ({"output_type": "essay"}, "invalid output_type 'essay'"),
        ({"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}}, "gone.jsonl"),
        ({"metric_list": [{"metric": "bleu"}]}, "computes no metric"),
        ({"metric_list": [{"metric": "acurracy"}]}, "no metric named acurracy"),
        ({"unsafe_code": True}, "set HF_ALLOW_CODE_EVAL=1"),
        ({"kind": "writing", "generation_kwargs": {"max_gen_toks": 5000}}, "Raise evaluate.benchmark_length"),
        ({"include": "gone.yaml"}, "gone.yaml"),
    ],
)
def test_a_broken_task_is_refused(root, changes, message):
    with pytest.raises(InputError, match=message):
        load(root, write_task(root, "mine", **{"kind": "choice", **changes}))


@pytest.mark.parametrize(
    ("entries", "text", "message"),
    [
        (["choise"], "", "no task or group named choise. Did you mean choice?"),
        (["gone.yaml"], "", "cannot read .*gone.yaml"),
        (["mine.yaml"], "task: [", "cannot read .*mine.yaml"),
        (["mine.yaml"], "- a list", "is not a task file"),
        (["mine.yaml"], "{group: all, task: [nowhere]}", "no task or group named nowhere"),
        (["mine.yaml"], "{group: all, task: [choice], aggregate_metric_list: [{metric: f1}]}", "averages f1"),
        (["choice", "bench/choice.yaml"], "", "two benchmarks named choice"),
    ],
)
def test_an_entry_that_names_no_task_is_refused(root, entries, text, message):
    (root / "mine.yaml").write_text(text)
    folder = Path.cwd()
    with pytest.raises(InputError, match=message):
        load(root, *entries)
    assert Path.cwd() == folder


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "find_spec", lambda name: None)
    assert load(tmp_path) == []
    with pytest.raises(InputError, match="`benchmarks` extra"):
        check_benchmarks(tmp_path, EvaluateSettings(benchmarks=["mmlu"]), Reporter())


def test_a_tag_and_a_group_with_no_score_of_its_own_stand_for_their_tasks(root):
    (root / "bench/all.yaml").write_text("{group: all, task: [choice, greedy]}")
    for entry in ("letters", "bench/all.yaml"):
        assert [benchmark.name for benchmark in load(root, entry)] == ["choice", "greedy"]


def test_the_check_is_repeated_only_after_an_edit(root, monkeypatch):
    loads = []
    monkeypatch.setattr(benchmarks, "load_benchmarks", lambda *arguments: loads.append(1))
    settings = EvaluateSettings(benchmarks=["bench/choice.yaml"])
    for expected in (1, 1):
        check_benchmarks(root, settings, Reporter())
        assert len(loads) == expected
    (root / "bench/items.jsonl").write_text("{}")
    check_benchmarks(root, settings, Reporter())
    assert len(loads) == 2


def test_an_evaluation_depends_on_a_groups_files_their_code_and_their_data(tmp_path):
    files = {
        "bench/all.yaml": "{group: all, task: [mine, {task: hellaswag, num_fewshot: 2}]}",
        "bench/sub/mine.yaml": "{task: mine, include: ../_shared, process_docs: !function utils.clean}",
        "bench/_shared": "{dataset_path: json, dataset_kwargs: {data_files: {test: [items/*.jsonl]}}}",
        "bench/sub/utils.py": "import helper",
        "bench/sub/helper.py": "",
        "items/a.jsonl": "",
    }
    for name, text in {**files, "bench/other.yaml": "task: other", "items/notes.txt": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    values = {"evaluate": {"benchmarks": ["mmlu", "bench/all.yaml", "gone.yaml"]}}
    linked = imported_files(tmp_path, "data/links/judge_imports", values)
    assert linked == {name.replace("/", "-"): tmp_path / name for name in files}


def test_a_corpus_metric_is_split_into_values_with_its_mean_and_its_error():
    values = np.random.default_rng(0).normal(3, 2, 80)
    assert jackknife_values(list(values), np.mean) == pytest.approx(values)

    values = np.random.default_rng(0).normal(3, 2, 2000)
    blocks = jackknife_values(list(values), np.std)
    assert len(blocks) == 100 and blocks.mean() == pytest.approx(values.std())
    assert blocks.std() / 10 == pytest.approx(2 / math.sqrt(2 * 2000), rel=0.25)


def test_a_group_follows_its_tasks_weights_and_lower_may_be_better():
    def task(name, values):
        same = {"filter": "none", "resps": [[0]], "arguments": [], "target_hash": ""}
        return ScoredTask(name, [{"doc_id": i, "error": x, **same} for i, x in enumerate(values)], np.mean, weight=1)

    reported = {"error,none": 4.0, "error_stderr,none": "N/A", "other,none": math.nan, "sample_len": 5}
    result = score_benchmark([task("small", [7]), task("large", [0, 2, 0, 2])], "error", False, reported, 10)
    assert result["summary"]["score"] == pytest.approx(4) and result["summary"]["items"] == 5
    assert result["summary"]["metrics"] == {"error": 4.0, "other": None}
    assert np.mean([item["score"] for item in result["items"].values()]) == pytest.approx(-4)
