"""The shapes of rows, and what is said about wrong ones."""

import json
import re

import pytest
from data_kit import Heard, assistant, show, system, user, write

from rlhf_core.errors import InputError

Q, A, B = user("Why?"), assistant("Because."), assistant("No.")
PAIR = {"prompt": [Q], "chosen": [A], "rejected": [B]}


@pytest.fixture
def read(tmp_path):
    return lambda kind, *rows, **options: show(write(tmp_path / "rows.jsonl", list(rows)), kind, **options)


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"query": "Why?", "response": "Because."}, [Q, A]),
        ({" Question ": "Why?", "ANSWER": "Because."}, [Q, A]),
        ({"input": "Why?", "output": "Because."}, [Q, A]),
        ({"id": 1, "system_prompt": "", "question": "Why?", "response": "Because."}, [Q, A]),
        ({"instruction": "Add", "input": "1, 2", "output": 3}, [user("Add\n\n1, 2"), assistant("3")]),
        ({"instruction": "Why?", "context": "Rain", "response": "Because."}, [user("Why?\n\nRain"), A]),
        ({"prompt": "Add 1, 2", "input": "1, 2", "output": "3"}, [user("Add 1, 2"), assistant("3")]),
        ({"instruction": "Why?", "instances": [{"input": "", "output": "Because."}]}, [Q, A]),
        ({"prompt": [Q], "completion": [A]}, [Q, A]),
        ({"prompt": "Why?", "messages": [Q, A]}, [Q, A]),
        ({"messages": [Q, A, user("Thanks")]}, [Q, A]),
        ({"messages": [{"role": "developer", "content": "Hi"}, A]}, [system("Hi"), A]),
        ({"text": "\n\nHuman: Why?\n\nAssistant: Because."}, [Q, A]),
        ({"prompt": json.dumps([Q]), "completion": "Because."}, [user(json.dumps([Q])), A]),
        ([Q, A], [Q, A]),
        (PAIR, [Q, A]),
    ],
)
def test_demonstrations(read, row, messages):
    assert read("sft", row) == [{"messages": messages}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "Why?Because.", "rejected": "Why?No."},
        {"prompt": "Why?", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"question": "Why?", "response_a": "No.", "response_b": "Because.", "winner": "model_b"},
        {"prompt": "Why?", "response_0": "Because.", "response_1": "No.", "better_response_id": 0},
        {"input": "Why?", "output_1": "No.", "output_2": "Because.", "label": 2.0},
        {"conversation_a": [Q, A], "conversation_b": [Q, B], "winner": "model_a"},
        {"prompt": "\n\nHuman: Why?\n\nAssistant:", "chosen": " Because.", "rejected": " No."},
    ],
)
def test_pairs(read, row):
    assert read("preference", row) == [PAIR]
    assert read("prompts", row) == [{"prompt": [Q]}]


def test_a_prompt_is_removed_only_if_both_answers_repeat_it(read):
    rows = [
        {"prompt": "Say no", "chosen": "Say no more", "rejected": "Never"},
        {"prompt": "A", "chosen": "Apple", "rejected": "Ant"},
    ]
    assert [row["chosen"] for row in read("preference", *rows)] == [[assistant("Say no more")], [assistant("Apple")]]


def test_a_prompt_that_is_only_implied(read):
    assert read("preference", {"chosen": "The sky is blue.", "rejected": "The sky is black."}) == [
        {"prompt": [user("The sky is")], "chosen": [assistant(" blue.")], "rejected": [assistant(" black.")]}
    ]


def test_tool_calls_read_the_same_from_openai_and_sharegpt(read):
    function, arguments = {"name": "add", "parameters": {"type": "object"}}, {"a": 1}
    call = {"type": "function", "function": {"name": "add", "arguments": json.dumps(arguments)}}
    openai = {
        "messages": [
            Q,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "1"},
            A,
        ],
        "tools": [{"type": "function", "function": function}],
    }
    turns = {"human": "Why?", "function_call": json.dumps({"name": "add", "arguments": arguments}), "observation": "1"}
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in {**turns, "gpt": "Because."}.items()],
        "tools": json.dumps([function]),
    }
    first, second = read("sft", openai, sharegpt)
    assert first == second
    assert first["messages"][1]["tool_calls"][0]["function"] == {"name": "add", "arguments": arguments}
    assert first["tools"] == openai["tools"]


def test_other_fields_reach_reward_functions(read):
    rows = read("prompts", {"question": "Why?", "answer": "#### 7", "level": 2}, {"messages": [Q, A]}, fields=True)
    assert rows == [
        {"prompt": [Q], "fields": {"answer": "#### 7", "level": 2}},
        {"prompt": [Q], "fields": {"answer": "Because."}},
    ]


def test_a_mapping_reaches_into_nested_values_and_overrides_names(read):
    row = {"task": {"text": "Why?"}, "prompt": "not this", "answers": ["No.", "Because."]}
    columns = {"prompt": "task.text", "chosen": "answers.1", "rejected": "answers.0"}
    assert read("preference", row, columns=columns) == [PAIR]


def test_a_label_of_zero_or_one_needs_a_mapping(read):
    rows = [{"prompt": "Why?", "response_0": "No.", "response_1": "Because.", "label": label} for label in (1, -1)]
    with pytest.raises(InputError, match=r"line 1, field `label`.*would be a guess.*first_wins"):
        read("preference", *rows)
    heard = Heard()
    assert read("preference", *rows, heard=heard, columns={"first_wins": 0, "second_wins": 1, "tie": -1}) == [PAIR]
    assert "1 tie" in heard.text


def test_thumbs_are_not_pairs_and_only_good_answers_are_imitated(read):
    rows = [{"messages": [Q, A], "label": True}, {"messages": [Q, B], "label": False}]
    with pytest.raises(InputError, match="thumbs-up or thumbs-down data, not pairs"):
        read("preference", *rows)
    heard = Heard()
    assert read("sft", *rows, heard=heard) == [{"messages": [Q, A]}]
    assert "1 thumbs down" in heard.text


def test_a_thumb_written_as_a_number_needs_a_mapping(read):
    rows = [{"messages": [Q, A], "label": 1}, {"messages": [Q, B], "label": 0}]
    with pytest.raises(InputError, match="whether the label 0 marks a bad answer would be a guess"):
        read("sft", *rows)
    assert len(read("sft", *rows, columns={"messages": "messages"})) == 2
    for bad in ({"kto_tag": 0}, {"label": "Thumbs down"}):
        assert read("sft", rows[0], {"messages": [Q, B], **bad}) == [{"messages": [Q, A]}]
    assert read("sft", *rows, columns={"first_wins": 1, "second_wins": 0}) == [{"messages": [Q, A]}]


def test_a_choice_between_two_likely_columns_is_announced(read):
    heard = Heard()
    read("sft", {"problem": "Why?", "solution": "Because.", "answer": "7"}, heard=heard)
    assert "using `solution` and not `answer`" in heard.warnings[0]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("sft", {"q": "Why?", "a": "Because."}, "The columns found are: 'q', 'a'"),
        ("sft", {"prompt": "Why?", "completion": None}, "field `completion`: has no value"),
        ("sft", {"prompt": "Why?", "Prompt": "How?", "completion": "x"}, "have one name"),
        ("sft", {"messages": [Q]}, "field `messages`: has no turn of the assistant"),
        ("sft", {"messages": [A]}, "field `messages`: nothing comes before"),
        (
            "sft",
            {"messages": [Q, {"role": "narrator", "content": "x"}]},
            "field `messages[1]`: has the role 'narrator'",
        ),
        ("sft", {"messages": [user([{"type": "image_url"}]), A]}, "field `messages[0].content`: has a part of type"),
        ("sft", {"messages": [Q, A], "images": ["cat.png"]}, "field `images`: only text"),
        ("sft", {"messages": [Q, A], "tools": "[{"}, "field `tools`: not valid JSON"),
        ("sft", 7, "a row must be an object"),
        ("preference", {"prompt": "Why?", "chosen": "x"}, "needs `rejected`"),
        ("preference", {"chosen": [Q, A], "rejected": [user("How?"), B]}, "they are not a pair"),
        ("preference", {"chosen": [Q, A], "rejected": [Q]}, "field `rejected`: must end with a turn of the assistant"),
        ("preference", {"ask": "Why?", "chosen": "It is.", "rejected": "It was."}, "there is no prompt"),
        ("pretrain", {"text": ["a"]}, "field `text`: must be text"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(read, kind, row, message):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2\b.*" + re.escape(message)):
        read(kind, PAIR | {"text": "Fine."}, row)
