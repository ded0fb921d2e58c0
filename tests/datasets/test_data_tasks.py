"""The prompts of a mix of tasks: each keeps all its rows, and has a held-out split of its own."""

import json

import numpy as np
import pytest
from data_kit import demonstrations, prepare, write
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rlhf_core.config.params import Params
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.datasets.selection import KindSplits, split_by_hash
from rlhf_core.datasets.task_splits import agree_on_splits
from rlhf_core.errors import InputError
from rlhf_core.stages.prepare import require_training_prompts
from rlhf_flows.commands.data import app


def prompts(numbers, topic="Question"):
    return [{"prompt": f"{topic} {number}"} for number in numbers]


def prepare_tasks(root, rows_by_task, tasks=None, **options):
    """Write a file for each task, and prepare them. `tasks` has more tasks, or other settings for these."""
    for name, rows in rows_by_task.items():
        write(root / f"{name}.jsonl", rows)
    plain = {name: {"prompts": f"{name}.jsonl"} for name in rows_by_task}
    return prepare(root, tasks=plain | (tasks or {}), **options)


def texts(prepared, task, *splits):
    return [row.prompt[-1]["content"] for row in prepared.records("prompts", *splits) if row.task == task]


def test_every_row_is_kept_with_its_task_whatever_the_weights(tmp_path):
    rows = {"big": prompts(range(200), "A"), "small": prompts(range(3), "B")}
    prepared = prepare_tasks(tmp_path, rows)
    for name, size in (("big", 200), ("small", 3)):
        assert sorted(texts(prepared, name)) == sorted(row["prompt"] for row in rows[name])
        counts = prepared.summary["prompts"]["tasks"][name]
        assert counts["read"] == counts["train"] + counts["held_out"] == size
        assert counts["held_out"] == len(texts(prepared, name, "held_out")) > 0
    assert prepared.summary["prompts"]["read"] == 203

    weighted = {"small": {"prompts": "small.jsonl", "weight": 9}, "big": {"prompts": "big.jsonl", "weight": 0}}
    assert prepare(tmp_path, tasks=weighted, out="again").files("prompts") == prepared.files("prompts")


def test_other_prompts_are_not_used_and_the_user_is_told(tmp_path):
    files = {"prompts/used.jsonl": prompts(range(20)), "prompts/old.jsonl": prompts(range(5), "Old")}
    sources = [{"kind": "prompts", "path": "gone.jsonl"}]
    prepared = prepare(tmp_path, files, tasks={"a": {"prompts": "data/raw/prompts/used.jsonl"}}, sources=sources)
    assert len(prepared.records("prompts")) == 20
    assert "not used: gone.jsonl of data.sources, data/raw/prompts/old.jsonl." in " ".join(prepared.heard.notes)


def test_a_named_split_decides_for_its_prompts_and_other_tasks_keep_theirs(tmp_path):
    write(tmp_path / "named/train.jsonl", prompts(range(50)))
    write(tmp_path / "named/test.jsonl", prompts(range(50, 55)))
    named = {"named": {"prompts": "named", "held_out_split": "test"}}
    rows = {"overlapping": prompts(range(150)), "apart": prompts(range(40), "Other")}
    prepared = prepare_tasks(tmp_path, rows, named)

    test_set = {f"Question {number}" for number in range(50, 55)}
    assert set(texts(prepared, "named", "held_out")) == test_set
    assert set(texts(prepared, "overlapping", "held_out")) > test_set
    assert len(texts(prepared, "overlapping")) == 150 and len(texts(prepared, "named")) == 55
    assert texts(prepared, "apart", "held_out")
    assert not prepared.prompts("prompts", "train") & prepared.prompts("prompts", "held_out")


@pytest.mark.parametrize("sft_has_named_split", [False, True])
def test_sft_does_not_train_on_what_a_task_holds_out(tmp_path, sft_has_named_split):
    write(tmp_path / "named/train.jsonl", prompts(range(50)))
    write(tmp_path / "named/test.jsonl", prompts(range(50, 60)))
    named = {"named": {"prompts": "named", "held_out_split": "test"}}
    files = {"sft/train.jsonl": demonstrations(200)}
    if sft_has_named_split:
        files["sft/test.jsonl"] = demonstrations(210)[200:]
    prepared = prepare_tasks(tmp_path, {"hashed": prompts(range(100, 200))}, named, files=files)
    assert not prepared.prompts("sft", "train") & prepared.prompts("prompts", "held_out")
    assert not prepared.prompts("sft", "held_out") & prepared.prompts("prompts", "train")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sets(st.integers(0, 11), min_size=4), min_size=2, max_size=3), st.sampled_from([0.01, 0.3, 0.99]))
def test_tiny_tasks_that_overlap_agree_and_each_has_both_sides(prompt_sets, share):
    alone = []
    for numbers in prompt_sets:
        hashes = np.array([(2 * number + 1) * (2**64 // 24) for number in numbers], dtype=np.uint64)
        held_out = split_by_hash(hashes, hashes, share).held_out
        alone.append(KindSplits(hashes, ~held_out, held_out))

    agreed = agree_on_splits(alone, share)
    for task in agreed:
        assert task.train.any() and task.held_out.any() and (task.train != task.held_out).all()
        for other in agreed:
            assert not np.intersect1d(task.prompts[task.train], other.prompts[other.held_out]).size


def test_max_samples_is_shared_equally_and_cannot_wipe_out_a_task(tmp_path):
    rows = {"a": prompts(range(300), "A"), "b": prompts(range(100), "B"), "c": prompts(range(4), "C")}
    prepared = prepare_tasks(tmp_path, rows, max_samples=44)
    assert [len(texts(prepared, name)) for name in rows] == [20, 20, 4]
    with pytest.raises(InputError, match="Raise it to at least 6"):
        prepare_tasks(tmp_path, rows, max_samples=5)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "tasks.small.prompts: small.jsonl holds no prompts"),
        (prompts([1], "x" * 200) + prompts([2]), {}, "50% of the task small data cannot be used"),
        (prompts([1], "x" * 200), {"max_dropped": 1}, "None of the 1 rows of task small data is left"),
        ([{"question_text": 1, "other": 2}], {}, "tasks.small.prompts: small.jsonl, line 1"),
        (prompts([1]), {"tasks": {"small": {"prompts": "no.jsonl"}}}, "tasks.small.prompts: no.jsonl does not exist"),
    ],
)
def test_a_task_without_usable_prompts_is_refused_by_name(tmp_path, rows, options, message):
    with pytest.raises(InputError, match=message):
        prepare_tasks(tmp_path, {"big": prompts(range(100)), "small": rows}, max_length=128, **options)


def test_a_task_that_is_all_held_out_can_only_be_evaluated(tmp_path):
    write(tmp_path / "named/train.jsonl", prompts(range(5)))
    write(tmp_path / "named/test.jsonl", prompts(range(5, 10)))
    tasks = {"named": {"prompts": "named", "held_out_split": "test"}, "check": {"prompts": "named/test.jsonl"}}
    summary = prepare(tmp_path, tasks=tasks).summary
    with pytest.raises(InputError, match=r"tasks\.check: every one of its prompts is held out"):
        require_training_prompts(Params(tasks=tasks), summary)
    tasks["check"]["weight"] = 0
    require_training_prompts(Params(tasks=tasks), summary)


def test_an_edit_of_a_tasks_file_changes_what_dvc_watches(tmp_path):
    params = Params(tasks={"maths": {"prompts": "data/maths.jsonl"}})
    with pytest.raises(InputError, match=r"tasks\.maths\.prompts: data/maths\.jsonl does not exist"):
        refresh_fingerprints(tmp_path, params)

    write(tmp_path / "data/maths.jsonl", prompts(range(2)))
    refresh_fingerprints(tmp_path, params)
    watched = tmp_path / "data/raw/prompts/.sources.json"
    before = watched.read_bytes()
    write(tmp_path / "data/maths.jsonl", prompts(range(3)))
    assert refresh_fingerprints(tmp_path, params) == ["data/maths.jsonl has changed (prompts data)."]
    assert watched.read_bytes() != before


def test_data_show_reads_a_file_as_its_task_does(tmp_path, monkeypatch):
    write(tmp_path / "sums.csv", [{"one": "1 + 1", "two": "2"}])
    (tmp_path / "params.yaml").write_text("format: 3\ntasks: {sums: {prompts: sums.csv, columns: {prompt: one}}}\n")
    (tmp_path / "cluster.yaml").write_text("ray_address: local\n")
    monkeypatch.chdir(tmp_path)
    shown = CliRunner().invoke(app, ["show", "sums.csv", "--kind", "prompts"], catch_exceptions=False)
    assert json.loads(shown.stdout)["prompt"] == [{"role": "user", "content": "1 + 1"}]
