"""Rows that are too long: a question is never cut, and neither is an answer that was judged."""

import re

import pytest
from data_kit import assistant, demonstrations, pairs, prepare, renderer, system, user
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf_core.config.data import DataSettings
from rlhf_core.datasets.reading import RowCounts
from rlhf_core.datasets.rows import ParsedRow
from rlhf_core.datasets.tokenising import Tokeniser
from rlhf_core.errors import InputError

LONG = {"prompt": "Start " + "x" * 100 + " end:", "chosen": " yes", "rejected": " no"}
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}


def fitted(example, **data):
    tokeniser = Tokeniser(renderer(chat=True), DataSettings(**data), RowCounts())
    return [record.group for _, record in tokeniser.records([(0, "a row", example)])]


@pytest.mark.parametrize(
    ("kind", "reason"), [("sft", "too_long"), ("preference", "too_long"), ("prompts", "prompt_too_long")]
)
def test_a_long_question_is_dropped_and_counted(tmp_path, kind, reason):
    prepared = prepare(tmp_path, {f"{kind}/a.jsonl": [*pairs(9), LONG]}, max_length=32)
    assert prepared.summary[kind]["dropped"] == {reason: 1}
    assert prepared.prompts(kind) == {f"Question {n}" for n in range(9)}
    assert prepared.summary[kind]["prompt_length"]["max"] == len(LONG["prompt"])


@pytest.mark.parametrize(
    ("kind", "setting"), [("sft", "max_length"), ("preference", "max_length"), ("prompts", "max_prompt_length")]
)
def test_the_error_names_the_least_limit_that_keeps_every_row(tmp_path, kind, setting):
    rows = [{"prompt": "x" * length, "chosen": " y" * 40, "rejected": " no"} for length in (50, 60, 70)]
    with pytest.raises(InputError, match=f"100% of the {kind} data") as error:
        prepare(tmp_path, {f"{kind}/a.jsonl": rows}, max_length=80)
    advice = re.search(rf"Raise data.{setting} from \d+ to (\d+) to keep them all, or to (\d+)", str(error.value))
    needed, half = map(int, advice.groups())
    for limit, kept in ((needed, 3), (needed - 1, 2), (half, 2)):
        prepared = prepare(tmp_path, **{"max_length": 80, "max_dropped": 0.5, setting: limit})
        assert len(prepared.records(kind)) == kept


def test_a_pair_whose_answers_differ_only_past_the_limit_is_dropped(tmp_path):
    late = {"prompt": "Q", "chosen": "a" * 50 + "good", "rejected": "a" * 50 + "bad"}
    prepared = prepare(tmp_path, {"preference/a.jsonl": [*pairs(9), late]}, max_length=32)
    assert prepared.summary["preference"]["dropped"] == {"too_long": 1}
    with pytest.raises(InputError, match="None of the 1 rows of preference data is left"):
        prepare(tmp_path, {"preference/a.jsonl": [late]}, max_length=32, max_dropped=1)


def test_long_prompts_that_only_stand_in_do_not_stop_supervised_training(tmp_path):
    rows = [{"prompt": f"{n} " + "x" * 20, "completion": " y"} for n in range(10)]
    summary = prepare(tmp_path, {"sft/a.jsonl": rows}, max_length=32).summary
    assert not summary["sft"]["dropped"] and summary["prompts"]["dropped"] == {"prompt_too_long": 10}


def test_a_cut_demonstration_is_warned_of(tmp_path):
    rows = [*demonstrations(3), {"prompt": "Q ", "completion": "y" * 100}]
    prepared = prepare(tmp_path, {"sft/a.jsonl": rows}, max_length=32)
    assert "sft: 1 rows are longer than data.max_length (32)" in prepared.heard.warnings[0]


@pytest.mark.parametrize(
    "prompt",
    [
        [user("A text: " + "x" * 200), user("Sum it up.")],
        [system("S"), system("x" * 200), user("a"), assistant("b"), user("c")],
        [user("x" * 200), assistant("") | {"tool_calls": [CALL]}, user("The tool's result")],
    ],
)
def test_what_belongs_to_the_question_is_no_earlier_turn(prompt):
    assert fitted(ParsedRow(prompt), max_length=300) == []


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=4), st.lists(st.integers(1, 90), max_size=2), st.integers(8, 300)
)
def test_a_kept_prompt_is_whole_turns_up_to_the_last_question(questions, answers, max_length):
    turns = [turn for length in questions for turn in (user("q" * length), assistant("a"))][:-1]
    compared = [[assistant(letter * length)] for letter, length in zip("yn", answers, strict=False)]
    allowed = [renderer(chat=True).prompt_ids([system("S"), *turns[start:]]) for start in range(0, len(turns), 2)]
    groups = fitted(ParsedRow([system("S"), *turns], compared), max_length=max_length)
    for group in groups:
        assert group.prompt in allowed
        assert len(group.prompt) + max(map(len, group.answers), default=0) <= max_length
    needed = len(allowed[-1]) + max(answers) + 1 if answers else 2 * len(allowed[-1])
    assert groups or needed > max_length
