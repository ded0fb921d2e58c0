"""Source weights use every row, and repeat the sources that are too small for their share."""

from collections import Counter

import pytest
from data_kit import demonstrations, pairs, prepare

from rlhf_core.datasets.prepared import PreparedRow, PreparedSplit, write_rows, write_splits
from rlhf_core.errors import InputError
from rlhf_core.trajectories import Group
from rlhf_core.workspace.migrations.tokens import describe_faults


def prepare_sources(root, sizes, weights, **options):
    """Prepare SFT sources whose prompts begin with A, B and so on."""
    files = {}
    sources = []
    for letter, size, weight in zip("ABC", sizes, weights, strict=False):
        files[f"sft/{letter}.jsonl"] = demonstrations(size, topic=letter)
        sources.append({"kind": "sft", "path": f"data/raw/sft/{letter}.jsonl", "weight": weight})
    return prepare(root, files, sources=sources, **options)


def uses(prepared, kind, split):
    return Counter(row.prompt[-1]["content"] for row in prepared.records(kind, split))


def test_every_row_is_used_and_the_shares_match(tmp_path):
    prepared = prepare_sources(tmp_path, [40, 300, 60], [5, 3, 2])
    train = uses(prepared, "sft", "train")
    held_out = uses(prepared, "sft", "held_out")
    assert len(train) + len(held_out) == 400 and set(held_out.values()) == {1}

    counts = [[count for text, count in train.items() if text[0] == letter] for letter in "ABC"]
    assert [sum(source) / train.total() for source in counts] == pytest.approx([0.5, 0.3, 0.2], abs=0.002)
    assert set(counts[1]) == {1}
    assert all(max(source) - min(source) <= 1 for source in counts)

    summary = prepared.summary["sft"]
    assert (summary["train"], summary["left_out"]) == (len(train), {})
    assert summary["epoch"]["rows"] == train.total()
    assert list(summary["epoch"]["sources"].values()) == [sum(source) for source in counts]
    assert any("A.jsonl" in warning and "by heart" in warning for warning in prepared.heard.warnings)


def test_pairs_repeat_too(tmp_path):
    files = {"preference/a.jsonl": pairs(30), "preference/b.jsonl": pairs(10, start=30)}
    sources = [{"kind": "preference", "path": "data/raw/preference/b.jsonl", "weight": 1}]
    train = uses(prepare(tmp_path, files, sources=sources, held_out=0), "preference", "train")
    assert train == {f"Question {number}": 1 + 2 * (number >= 30) for number in range(40)}


def test_weights_that_the_sizes_already_have_change_no_byte(tmp_path):
    weighted = prepare_sources(tmp_path, [90, 30], [3, 1])
    assert weighted.files("sft") == prepare_sources(tmp_path, [90, 30], [None, None], out="plain").files("sft")
    assert "epoch" not in weighted.summary["sft"]


def test_max_samples_counts_distinct_rows(tmp_path):
    prepared = prepare_sources(tmp_path, [100, 10], [1, 1], max_samples=60, held_out=0)
    assert prepared.summary["sft"]["sources"] == {"1": 50, "2": 10}
    assert prepared.summary["sft"]["epoch"] == {"rows": 100, "sources": {"1": 50, "2": 50}}


def test_an_absurd_ratio_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"B\.jsonl would be used 2,000 times in an epoch, and the limit is 1,000"):
        prepare_sources(tmp_path, [40, 2], [1, 100], held_out=0)


def test_an_upgrade_names_the_weights_as_the_fault(tmp_path):
    summary = prepare_sources(tmp_path, [40, 10], [1, 1]).summary
    assert describe_faults(["sft", "pretrain"], summary) == (
        "source weights dropped rows of the sft data, and this release uses every row; "
        "this release corrects the tokens or the split of the pretrain data"
    )


def test_the_copies_of_a_repeated_row_lead_back_to_the_first(tmp_path):
    write_rows(tmp_path, [PreparedRow(Group([number], []), [], [], None, {}) for number in range(3)])
    write_splits(tmp_path, [2, 0, 2, 1, 0], [])
    assert PreparedSplit(tmp_path, "train").first_copies().tolist() == [0, 1, 0, 3, 1]
