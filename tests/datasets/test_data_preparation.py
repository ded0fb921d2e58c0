"""Selection, the held-out split, and the stored format."""

import json

import pytest
from data_kit import assistant, demonstrations, pairs, prepare, renderer, system, user, write
from tokenizer_kit import BOS, EOS, TURN_END

from rlhf_core.config.files import build_settings
from rlhf_core.datasets.io.sources import KINDS
from rlhf_core.datasets.prepared import BATCH_ROWS, PreparedRow, PreparedSplit, write_prepared
from rlhf_core.errors import InputError
from rlhf_core.trajectories import Group


def test_no_data_gives_empty_splits(tmp_path):
    prepared = prepare(tmp_path, {"sft/.gitkeep": "", "sft/README.md": "Notes"})
    assert [(prepared.summary[kind]["train"], prepared.records(kind)) for kind in KINDS] == [(0, [])] * 4


def test_pairs_stand_in_for_missing_kinds(tmp_path):
    prepared = prepare(tmp_path, {"preference/a.jsonl": pairs(30)})
    assert {record.answers[0][0]["content"][:4] for record in prepared.records("sft")} == {" yes"}
    assert prepared.prompts("prompts") == prepared.prompts("preference")
    assert "no sft data, so it is taken from the preference data" in prepared.heard.text


def test_demonstrations_stand_in_for_prompts_and_pass_on_their_answers(tmp_path):
    prepared = prepare(tmp_path, {"sft/a.jsonl": [{"question": "2+2?", "answer": "#### 4"}]})
    group = Group(renderer().prompt_ids([user("2+2?")]), [])
    assert prepared.records("prompts") == [PreparedRow(group, [user("2+2?")], [], None, {"answer": "#### 4"})]


def test_no_prompt_is_in_both_splits_of_any_kinds(tmp_path):
    chats = [
        {"messages": [system("Hi"), user(f"Question {n}"), assistant("a"), user("?"), assistant("b")]}
        for n in range(300)
    ]
    twice = pairs(200, start=50) + [pair | {"chosen": "other"} for pair in pairs(200, start=50)]
    files = {"sft/a.jsonl": chats, "preference/a.csv": twice, "prompts/a.json": demonstrations(400)}
    prepared = prepare(tmp_path, files, renderer(chat=True))
    train, held_out = (set().union(*(prepared.prompts(k, split) for k in KINDS[:3])) for split in ("train", "held_out"))
    assert not train & held_out
    assert len(train | held_out) == 400 and 20 < len(held_out) < 60


def test_added_rows_move_no_old_ones(tmp_path):
    before = prepare(tmp_path, {"preference/b.jsonl": pairs(200)}, out="before")
    after = prepare(tmp_path, {"preference/a.jsonl": pairs(300, start=200)})
    for split in ("train", "held_out"):
        assert before.prompts("preference", split) < after.prompts("preference", split)


def test_too_few_prompts_are_split_by_row(tmp_path):
    prepared = prepare(tmp_path, {"preference/a.jsonl": [pair | {"prompt": "Review:"} for pair in pairs(200)]})
    assert 8 < prepared.summary["preference"]["held_out"] < 35
    assert "preference: only 1 distinct prompt(s), so the data is split by row" in prepared.heard.text
    assert {r.answers[0][0]["content"] for r in prepared.records("sft", "held_out")} == {
        r.answers[0][0]["content"] for r in prepared.records("preference", "held_out")
    }


@pytest.mark.parametrize("share", [0.001, 0.1, 0.999])
@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_tiny_data_fills_both_splits(tmp_path, count, share):
    prepared = prepare(tmp_path, {"preference/a.jsonl": pairs(count)}, held_out=share)
    for kind in KINDS[:3]:
        assert prepared.summary[kind]["train"] >= 1
        assert prepared.summary[kind]["held_out"] >= (count > 1)
    assert not prepared.heard.warnings


@pytest.mark.parametrize(("of_source", "of_kind", "trained"), [(None, None, 45), (10, None, 10), (None, 7, 7)])
def test_a_named_split_is_the_whole_held_out_set(tmp_path, of_source, of_kind, trained):
    write(tmp_path / "set/train.jsonl", [*demonstrations(50), {"prompt": "Question 60", "completion": " again"}])
    write(tmp_path / "set/test.jsonl", demonstrations(20, start=45))
    source = {"kind": "sft", "path": "set", "held_out_split": "test", "max_samples": of_source}
    prepared = prepare(tmp_path, sources=[source], max_samples=of_kind)
    for kind in ("sft", "prompts"):
        assert prepared.prompts(kind, "held_out") == {f"Question {n}" for n in range(45, 65)}
        assert prepared.prompts(kind, "train") <= {f"Question {n}" for n in range(45)}
        assert (prepared.summary[kind]["train"], prepared.summary[kind]["held_out"]) == (trained, 20)
    left_out = prepared.summary["sft"]["left_out"]
    assert (left_out["duplicate"], left_out["in_held_out_split"]) == (5, 1)


def test_a_named_split_that_shares_all_prompts_leaves_rows_to_train_on(tmp_path):
    reviews = [row | {"prompt": "Review:"} for row in demonstrations(30)]
    write(tmp_path / "set/train.jsonl", reviews[:25])
    write(tmp_path / "set/test.jsonl", reviews[20:])
    prepared = prepare(tmp_path, sources=[{"kind": "sft", "path": "set", "held_out_split": "test"}], deduplicate=False)
    assert (prepared.summary["sft"]["train"], prepared.summary["sft"]["held_out"]) == (20, 10)
    assert "1 held-out prompt(s) of the sft data are trained on in the sft data" in prepared.heard.text


@pytest.mark.parametrize("count", [2, 200])
def test_a_share_of_zero_holds_out_nothing(tmp_path, count):
    summary = prepare(tmp_path, {"preference/a.jsonl": pairs(count)}, held_out=0).summary
    assert [(summary[kind]["train"], summary[kind]["held_out"]) for kind in KINDS[:3]] == [(count, 0)] * 3


def test_a_folder_changes_only_with_its_own_rows(tmp_path):
    files = {"sft/a.jsonl": demonstrations(40), "preference/a.jsonl": pairs(40), "prompts/a.jsonl": pairs(40)}
    first = prepare(tmp_path / "one", files)
    del files["sft/a.jsonl"]
    second = prepare(tmp_path / "two", files | {"sft/other.csv": demonstrations(40), "prompts/b.jsonl": pairs(9, 40)})
    assert [first.files(kind) == second.files(kind) for kind in KINDS] == [True, True, False, True]


def test_every_row_is_accounted_for(tmp_path):
    rows = [*pairs(20), *pairs(3), pairs(1)[0] | {"chosen": " "}, pairs(1)[0] | {"chosen": " no 0"}, {"prompt": None}]
    prepared = prepare(tmp_path, {"preference/a.jsonl": rows}, bad_rows="drop", max_samples=15)
    summary = prepared.summary["preference"]
    assert (summary["read"], summary["train"] + summary["held_out"]) == (26, 15)
    assert summary["dropped"] == {"empty_answer": 1, "identical_answers": 1, "malformed": 1}
    assert summary["left_out"] == {"duplicate": 3, "not_sampled": 5}
    assert summary["prompt_length"]["max"] == len("Question 10")
    assert "dropped 1 empty answer (first: data/raw/preference/a.jsonl, line 24)" in prepared.heard.text
    assert json.loads(json.dumps(prepared.summary)) == prepared.summary


def test_duplicates_can_be_kept(tmp_path):
    summary = prepare(tmp_path, {"sft/a.jsonl": demonstrations(1) * 5}, deduplicate=False).summary["sft"]
    assert (summary["train"], summary["held_out"]) == (4, 1)


def test_dropping_too_much_is_an_error(tmp_path):
    files = {"sft/a.jsonl": [*demonstrations(7), *[{"prompt": "Q", "completion": ""}] * 3]}
    with pytest.raises(InputError, match=r"30% of the sft data cannot be used.*\n  3 empty answer.*line 8"):
        prepare(tmp_path, files)
    assert prepare(tmp_path, files, max_dropped=0.3).summary["sft"]["dropped"] == {"empty_answer": 3}


def test_a_base_model_says_what_to_set_for_chats(tmp_path):
    chat = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: the model has no chat template.*model\.chat_template"):
        prepare(tmp_path, {"sft/a.jsonl": [chat]})


def test_an_unclear_label_is_never_dropped_as_a_bad_row(tmp_path):
    rows = [{"prompt": f"{n}", "output_1": "a", "output_2": "b", "label": int(n > 0)} for n in range(20)]
    with pytest.raises(InputError, match="would be a guess"):
        prepare(tmp_path, {"preference/a.jsonl": rows}, bad_rows="drop")


@pytest.mark.parametrize(
    ("first", "second", "cap", "counts"),
    [
        ({}, {}, None, [100, 30]),
        ({"weight": 2}, {"weight": 1}, None, [100, 30]),
        ({"weight": 0.75}, {"weight": 0.25}, 40, [30, 10]),
        ({"max_samples": 10}, {}, None, [10, 30]),
    ],
)
def test_sources_are_mixed_by_weight(tmp_path, first, second, cap, counts):
    write(tmp_path / "elsewhere.csv", [{"q": f"B {n}", "a": "b"} for n in range(30)])
    sources = [
        {"kind": "sft", "path": "data/raw/sft/a*", **first},
        {"kind": "sft", "path": "elsewhere.csv", "columns": {"prompt": "q", "answer": "a"}, **second},
    ]
    prepared = prepare(tmp_path, {"sft/a.jsonl": demonstrations(100, topic="A")}, sources=sources, max_samples=cap)
    assert [sum(prompt[0] == letter for prompt in prepared.prompts("sft")) for letter in "AB"] == counts
    assert list(prepared.summary["sft"]["sources"].values()) == counts


def test_a_cut_answer_does_not_teach_stopping(tmp_path):
    prepared = prepare(tmp_path, {"sft/a.jsonl": [{"prompt": "Q ", "completion": "y" * 100}]}, max_length=32)
    assert renderer().spell(prepared.records("sft")[0].group.answers[0]) == "y" * 30


def test_chats_are_cut_by_whole_turns(tmp_path):
    chat = renderer(chat=True)
    messages = [system("S"), user("first " * 3), assistant("one"), user("second"), assistant("two " * 30)]
    prepared = prepare(tmp_path, {"sft/a.jsonl": [{"messages": messages}]}, chat, max_length=100)
    assert chat.spell(prepared.records("sft")[0].group.answers[0]) == f"one{TURN_END}"
    assert prepared.records("prompts")[0].group.prompt == chat.prompt_ids([system("S"), user("second")])


@pytest.mark.parametrize("adds_bos", [False, True])
def test_plain_text_is_split_into_pieces_that_lose_nothing(tmp_path, adds_bos):
    using, text = renderer(adds_bos=adds_bos), "The quick brown fox jumps over the lazy dog."
    groups = [r.group for r in prepare(tmp_path, {"pretrain/a.txt": text}, using, max_length=16).records("pretrain")]
    assert all(len(group.prompt) == 1 and group.tokens <= 16 for group in groups)
    ids = groups[0].prompt + [token for group in groups for token in group.answers[0]]
    assert using.spell(ids) == BOS * adds_bos + text + EOS


def test_records_come_back_as_written(tmp_path):
    records = [
        PreparedRow(
            Group([n], [[1, 2], [3]], [[False, True], [True]] if n % 2 else None), [user("é")], [], None, {"n": n}
        )
        for n in range(BATCH_ROWS + 10)
    ]
    write_prepared(tmp_path, iter(records[:-3]), iter(records[-3:]))
    train = PreparedSplit(tmp_path, "train")
    assert len(train) == BATCH_ROWS + 7
    assert train.take([BATCH_ROWS + 1, 0, 1]) == [records[BATCH_ROWS + 1], records[0], records[1]]
    assert PreparedSplit(tmp_path, "held_out").take(range(3)) == records[-3:]


@pytest.mark.parametrize(
    ("name", "content", "message"), [("manifest.json", '{"format": 3}', "format 3"), ("rows.arrow", "", "damaged")]
)
def test_unreadable_prepared_data_is_bad_input(tmp_path, name, content, message):
    with pytest.raises(InputError, match="holds no prepared data"):
        PreparedSplit(tmp_path, "train")
    write_prepared(tmp_path, [])
    write(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        PreparedSplit(tmp_path, "train")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"encoding": "utf-9"}, "not a known text encoding"),
        ({"colums": {}}, "Did you mean data.sources.columns"),
        ({"columns": {"first_wins": 1}}, "go together"),
        ({"columns": {"first_wins": True, "second_wins": "true"}}, "named twice"),
    ],
)
def test_impossible_source_settings(source, message):
    with pytest.raises(InputError, match=message):
        build_settings({"data.sources": [{"kind": "sft", "path": "a.csv", **source}]})
