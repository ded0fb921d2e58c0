"""Turn marks, reasoning, parts, mapped fields, implied pairs and scored lists."""

import json

import pytest
from data_kit import Heard, assistant, prepare, show, user, write

from rlhf_core.config.data import Source
from rlhf_core.datasets.preview import preview_lines
from rlhf_core.errors import InputError

CALL = {"type": "function", "function": {"name": "clock", "arguments": {}}}


@pytest.fixture
def read(tmp_path):
    def read(rows, kind="sft", container="jsonl", **options):
        read.heard = Heard()
        return show(write(tmp_path / f"rows.{container}", rows), kind, read.heard, **options)

    return read


def chat(*messages):
    return {"messages": list(messages)}


def thinking(text, thought):
    return assistant(text) | {"reasoning_content": thought}


def compared(rows):
    return [(row["chosen"][-1]["content"], row["rejected"][-1]["content"]) for row in rows]


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"weight": "0"}, {"masked": True}], ids=str
)
def test_a_marked_turn_is_not_trained(read, mark):
    call = {"role": "tool_call", "content": '{"name": "clock", "arguments": {}}'}
    turns = [user("Spell 3."), assistant("Tree.") | mark, user("Again.") | mark, call | mark]
    (row,) = read([chat(*turns, {"role": "tool", "content": "Noon"}, assistant("Three.") | {"loss_weight": 1.0})])
    assert [turn.get("weight") for turn in row["messages"]] == [None, 0, None, 0, None, None]


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"loss_weight": 0.5}, "loss_weight`: must be 0 or 1"),
        ({"content": [{"text": "a", "train": False}, {"text": "b"}]}, "only a part of the turn"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(read, turn, cause):
    with pytest.raises(InputError, match=cause):
        read([chat(user("Q"), assistant("A") | turn)])


@pytest.mark.parametrize(
    "row",
    [
        chat(user("Odd?"), assistant("Yes.") | {"reasoning": "Halve it."}),
        chat(user("Odd?"), assistant("Yes.") | {"reasoning": "Halve it.", "reasoning_content": "Halve it."}),
        chat(
            user("Odd?"), assistant("Yes.") | {"reasoning_details": [{"type": "reasoning.text", "text": "Halve it."}]}
        ),
        chat(
            user("Odd?"), assistant([{"type": "thinking", "thinking": "Halve it."}, {"type": "text", "text": "Yes."}])
        ),
        chat(user("Odd?"), assistant([{"type": "reasoning", "value": "Halve it."}, {"type": "text", "value": "Yes."}])),
        chat(user("Odd?"), assistant([{"text": "Halve it.", "thought": True}, {"text": "Yes."}])),
        chat(user("Odd?"), assistant("Yes.")) | {"thinking": "Halve it."},
        {"Question": "Odd?", "Complex_CoT": "Halve it.", "Response": "Yes."},
    ],
)
def test_every_spelling_of_reasoning(read, row):
    assert read([row]) == [chat(user("Odd?"), thinking("Yes.", "Halve it."))]
    assert not read.heard.warnings


def test_two_different_reasonings_are_both_kept(read):
    (row,) = read([chat(user("Q"), assistant("A") | {"reasoning": "One.", "thinking": "Two."}) | {"cot": "Three."}])
    assert row["messages"][1] == thinking("A", "One.\n\nTwo.\n\nThree.")


@pytest.mark.parametrize(("answer", "column"), [("A", "on"), ("A", False), ("<think>Hm.</think>A", "Hm.")])
def test_a_column_that_adds_no_reasoning(read, answer, column):
    assert read([{"prompt": "Q", "response": answer, "reasoning": column}]) == [chat(user("Q"), assistant(answer))]


def test_reasoning_that_is_not_used_is_named_until_it_is_mapped(read):
    rows = [{"prompt": "Q", "response": "A", "teacher_reasoning": "Hm."}]
    assert read(rows) == [chat(user("Q"), assistant("A"))]
    assert "`teacher_reasoning` may hold reasoning" in read.heard.text
    assert read(rows, columns={"reasoning": "teacher_reasoning"}) == [chat(user("Q"), thinking("A", "Hm."))]
    assert not read.heard.warnings


def test_each_answer_of_a_pair_has_its_own_reasoning(read):
    pair = {"prompt": "Q", "chosen": "Q yes", "rejected": "Q no", "chosen_reasoning": "So.", "rejected_thinking": "Eh."}
    (row,) = read([pair], "preference")
    assert (row["chosen"], row["rejected"]) == ([thinking(" yes", "So.")], [thinking(" no", "Eh.")])


def test_a_turn_with_only_reasoning_is_an_empty_answer(read):
    read([chat(user("Q"), {"role": "assistant", "reasoning": "Hm."})])
    assert "1 empty answer" in read.heard.text


def test_parts_that_hold_a_value(read):
    def parts(text, kind="text"):
        return [{"type": kind, "value": text}]

    call = assistant(parts('{"name": "clock", "arguments": {}}', "tool_call"))
    results = [{"role": "tool", "content": parts("Noon")}, {"role": "tool", "content": parts(3, "degrees")}]
    (row,) = read([chat(user(parts("Time?")), call, *results, assistant(parts("Noon.")))])
    texts = ["Time?", "", "Noon", '[{"type": "degrees", "value": 3}]', "Noon."]
    assert [turn["content"] for turn in row["messages"]] == texts
    assert row["messages"][1]["tool_calls"] == [CALL]


@pytest.mark.parametrize("container", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("column", ["reward_model.ground_truth", "gold"])
def test_a_mapped_answer_reaches_reward_functions(read, container, column):
    row = {"prompt": [user("7 + 5?")], "reward_model": {"ground_truth": "12"}, "gold": "12", "answer": "other"}
    (found,) = read([row], "prompts", container, fields=True, columns={"answer": column})
    assert (found["prompt"], found["fields"]["answer"]) == ([user("7 + 5?")], "12")
    assert {"reward_model", "gold"} < found["fields"].keys()


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_a_pair_that_names_only_the_rejected_answer(read, container):
    opening = [user("Hi."), assistant("Hello."), user("Opposite of up?")]
    empty = dict.fromkeys(("messages", "query", "response") if container == "parquet" else ())
    rows = [
        empty | chat(*opening, assistant("Down.")) | {"rejected_response": "Left."},
        empty | {"query": "Opposite of wet?", "response": "Dry.", "rejected_response": "Cold."},
    ]
    found = read(rows, "preference", container)
    assert compared(found) == [("Down.", "Left."), ("Dry.", "Cold.")]
    assert [row["prompt"] for row in found] == [opening, [user("Opposite of wet?")]]


def test_a_rejected_conversation(read):
    row = chat(user("Q"), assistant("Yes.")) | {"rejected_messages": [user("Q"), assistant("No.")]}
    expected = {"prompt": [user("Q")], "chosen": [assistant("Yes.")], "rejected": [assistant("No.")]}
    assert read([row], "preference") == [expected]


METALS = ["Glass.", "Tin.", "Tin, or wood."]


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("lists", "columns"),
    [
        ({"responses": METALS, "scores": [1, 9, 4]}, {}),
        ({"responses": METALS, "ranks": [3, 1, 2]}, {}),
        ({"generations": METALS, "ratings": ["9", "10", None]}, {}),
        ({"answers": [{"answer": text, "rank": rank} for text, rank in zip(METALS, (3, 1, 1), strict=True)]}, {}),
        (
            {"tries": [{"text": text, "q": len(text) % 3 - 1} for text in METALS]},
            {"responses": "tries", "scores": "tries.q"},
        ),
    ],
)
def test_the_best_response_is_chosen_over_the_worst(read, lists, columns, container):
    rows = [{"prompt": "Name a metal.", **lists}]
    assert compared(read(rows, "preference", container, columns=columns)) == [("Tin.", "Glass.")]
    assert read(rows, "sft", container, columns=columns) == [chat(user("Name a metal."), assistant("Tin."))]
    assert read(rows, "prompts", container, columns=columns) == [{"prompt": [user("Name a metal.")]}]


def test_a_response_without_a_score_is_passed_over_and_counted(read):
    rows = read([{"prompt": "Q", "responses": METALS, "scores": [None, 9, 4]}], "preference")
    assert compared(rows) == [("Tin.", "Tin, or wood.")]
    assert "1 rows lack scores for some of their responses" in read.heard.text


def test_responses_that_all_tie_are_left_out_and_counted(tmp_path):
    rows = [{"prompt": f"Q{n}", "responses": ["a", "b"], "scores": [n % 3, 0]} for n in range(9)]
    assert prepare(tmp_path, {"preference/a.jsonl": rows}).summary["preference"]["left_out"] == {"tie": 3}


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ({"scores": [1, 2]}, "list of 3 numbers"),
        ({"scores": [1, "n/a", 2]}, "hold numbers"),
        ({}, "nothing says which"),
    ],
)
def test_scores_that_cannot_be_used(read, marks, cause):
    with pytest.raises(InputError, match=cause):
        read([{"prompt": "Q", "responses": METALS, **marks}], "preference")


def test_a_limit_keeps_the_notes_and_warnings(tmp_path):
    rows = [
        {"prompt": f"Double {n}.", "question": "?", "chosen": f"Double {n}. 4", "rejected": f"Double {n}. 2"}
        for n in range(3)
    ]
    write(tmp_path / "a.jsonl", rows)
    heard = Heard()
    lines = preview_lines(tmp_path, Source(kind="preference", path="a.jsonl"), heard, limit=2)
    assert compared(map(json.loads, lines)) == [(" 4", " 2")] * 2
    assert heard.notes[0].startswith("a.jsonl: prompt = prompt")
    assert [("not `question`" in line, "2 rows repeat" in line) for line in heard.warnings] == [
        (True, False),
        (False, True),
    ]
