"""A stage's inputs go through DVC once, and again only when one of them has been touched."""

import os
from unittest import mock

import pytest

from rlhf_core.config.files import update_settings
from rlhf_core.workspace.dvc import input_hashes

ROWS = "data/raw/sft/rows.jsonl"


@pytest.fixture
def hashes(root):
    (root / ROWS).write_text("first\n")
    return input_hashes.InputHashes(root, "prepare")


def test_untouched_inputs_are_not_hashed_again(root, hashes):
    before = hashes.current()
    (root / "cluster.yaml").touch()
    with mock.patch.object(input_hashes, "open_repository") as open_repository:
        assert hashes.current() == before
    assert not open_repository.called and "data/raw/sft" in before


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda root: (root / ROWS).write_text("other\n"), {"data/raw/sft"}),
        (lambda root: (root / ROWS).unlink(), {"data/raw/sft"}),
        (lambda root: (root / ROWS).rename(root / "data/raw/prompts/rows.jsonl"), {"data/raw/sft", "data/raw/prompts"}),
        (lambda root: update_settings(root, {"data.max_length": 99}), {"params.yaml"}),
        (lambda root: update_settings(root, {"dpo.beta": 0.3}), set()),
        (lambda root: os.utime(root / ROWS), set()),
    ],
    ids=["same size", "deleted", "moved", "its setting", "another stage's setting", "only touched"],
)
def test_an_edit_is_noticed(root, hashes, edit, changed):
    before = hashes.current()
    edit(root)
    assert {path for path, value in hashes.current().items() if value != before[path]} == changed
