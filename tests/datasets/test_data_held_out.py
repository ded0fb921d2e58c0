"""What is set aside for testing is trained on in no kind of data."""

import pytest
from data_kit import demonstrations, pairs, prepare, write

from rlhf_core.datasets.io.split_names import named_as_held_out
from rlhf_core.errors import InputError

KINDS = ("sft", "preference", "prompts")


def questions(numbers):
    return {f"Question {n}" for n in numbers}


@pytest.mark.parametrize("named", KINDS)
def test_no_kind_trains_on_what_another_holds_out(tmp_path, named):
    write(tmp_path / "set/train.jsonl", pairs(150))
    write(tmp_path / "set/test.jsonl", pairs(50, start=150))
    files = {f"{kind}/a.jsonl": pairs(200) for kind in KINDS if kind != named}
    prepared = prepare(tmp_path, files, sources=[{"kind": named, "path": "set", "held_out_split": "test"}])
    assert prepared.prompts(named, "held_out") == questions(range(150, 200))
    held_out = set().union(*(prepared.prompts(kind, "held_out") for kind in KINDS))
    for kind in KINDS:
        summary = prepared.summary[kind]
        assert prepared.prompts(kind, "train") == questions(range(200)) - held_out
        assert summary["train"] + summary["held_out"] + summary["left_out"]["in_held_out_split"] == 200
    assert not prepared.heard.warnings


def test_a_kind_that_has_only_held_out_prompts_is_an_error(tmp_path):
    files = {
        "sft/train.csv": demonstrations(20),
        "sft/test.csv": demonstrations(20, 20),
        "prompts/a.csv": pairs(20, 20),
    }
    with pytest.raises(InputError, match="No prompts data is left to train on"):
        prepare(tmp_path, files)


@pytest.mark.parametrize(
    ("train", "test"), [("train.jsonl", "test.jsonl"), ("train/a.csv", "test/a.csv"), ("chats.csv", "chats_val.csv")]
)
def test_test_files_in_raw_are_held_out(tmp_path, train, test):
    prepared = prepare(tmp_path, {f"sft/{train}": demonstrations(30), f"sft/{test}": demonstrations(10, 25)})
    for kind in ("sft", "prompts"):
        assert prepared.prompts(kind, "train") == questions(range(25))
        assert prepared.prompts(kind, "held_out") == questions(range(25, 35))


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["gsm_train.jsonl", "more.csv"], ["gsm_test.jsonl", "dev.csv", "valid-00000-of-00002.parquet"]),
        (["chats.csv"], ["test.csv", "Chats-Eval.csv", "test-00000-of-00001.parquet", "validation/a.csv"]),
        (["chats.csv", "unit_test_questions.csv", "dev_ops.csv", "latest.csv", "turing_test.csv"], []),
        (["dev_data/train.csv", "train.csv"], []),
        (["test.csv"], []),
    ],
)
def test_which_names_set_a_file_aside(trained, held_out):
    assert named_as_held_out(trained + held_out) == set(held_out)
