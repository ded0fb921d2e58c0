"""Tool calls as other tools write them, and rows that come with media."""

import json

import pytest
from data_kit import assistant, show, user, write

from rlhf_core.errors import InputError

FUNCTIONS = [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]
CALLS = [{"type": "function", "function": function} for function in FUNCTIONS]
LOOK = assistant("I will look.")
RESULT = {"role": "tool", "content": "high"}
SWIFT = [{"role": "tool_call", "content": json.dumps(function)} for function in FUNCTIONS]
SPELLINGS = {
    "ms-swift": [LOOK, *SWIFT],
    "ShareGPT": [LOOK, *({"from": "function_call", "value": json.dumps(function)} for function in FUNCTIONS)],
    "one list": [LOOK, {"from": "function_call", "value": json.dumps(FUNCTIONS)}],
    "OpenAI": [LOOK | {"tool_calls": CALLS[:1]}, {"role": "assistant", "content": None, "tool_calls": CALLS[1:]}],
    "legacy OpenAI": [LOOK, *({"role": "assistant", "function_call": function} for function in FUNCTIONS)],
    "Responses": [LOOK, *({"type": "function_call", **function} for function in FUNCTIONS)],
}


def turns(tmp_path, messages):
    return show(write(tmp_path / "a.jsonl", [{"messages": [user("Tides?"), *messages]}]))[0]["messages"][1:]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_and_the_calls_after_it_are_one_turn(tmp_path, spelling):
    read = turns(tmp_path, [*SPELLINGS[spelling], RESULT, RESULT, assistant("High.")])
    assert read == [LOOK | {"tool_calls": CALLS}, RESULT, RESULT, assistant("High.")]


def test_a_result_between_calls_keeps_their_turns_apart(tmp_path):
    read = turns(tmp_path, [SWIFT[0], {"type": "function_call_output", "output": "high"}, SWIFT[1]])
    assert read == [assistant("") | {"tool_calls": CALLS[:1]}, RESULT, assistant("") | {"tool_calls": CALLS[1:]}]


def test_a_joined_turn_keeps_its_reasoning_and_its_mark(tmp_path):
    thought = {"role": "assistant", "reasoning_content": "Hm.", "loss": False}
    read = turns(tmp_path, [thought, SWIFT[0] | {"loss": False}, RESULT, assistant("High.")])
    assert read[0] == assistant("") | {"reasoning_content": "Hm.", "tool_calls": CALLS[:1], "weight": 0}
    with pytest.raises(InputError, match="marks only a part of the turn"):
        turns(tmp_path, [thought, SWIFT[0]])


@pytest.mark.parametrize("kind", ["sft", "prompts"])
@pytest.mark.parametrize(
    ("question", "extra"),
    [
        ("<image>How many jars are there?", {"image_path": "shelf/0001.png"}),
        ("How many?", {"image": "my shelf.JPG"}),
        ("How many?", {"imageUrl": "https://example.invalid/1"}),
        ("How many?", {"Video Paths": '["a.mp4", "b.mp4"]'}),
        ("How many?", {"audio": {"bytes": None, "path": "a"}}),
        ("How many?", {"img": "data:image/png;base64,AAAA"}),
        ("How many?", {"left_image": "a.webp"}),
        ("How many?", {"file_name": "0001.png"}),
        ("<image 1> How many?", {"image_1": 17}),
        ("<|image_pad|>How many?", {"asset": "shelf/1.png"}),
        ("<audio>Who speaks?", {"meta": {"clips": ["a.flac"]}}),
    ],
)
def test_a_row_with_a_medium_is_refused(tmp_path, kind, question, extra):
    with pytest.raises(InputError, match=f"field `{next(iter(extra))}`: only text is supported"):
        show(write(tmp_path / "a.jsonl", [{"problem": question, "solution": "4", **extra}]), kind)


def test_a_message_with_a_medium_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"messages\[1\].images`: only text"):
        turns(tmp_path, [user("What is it?") | {"images": ["AAAA"]}, LOOK])


@pytest.mark.parametrize("kind", ["sft", "prompts"])
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"images": [], "video": None, "audio": "", "image_path": "[]"},
        {"image_count": 2, "has_audio": False, "video_id": "abc"},
        {"image_description": "A copy of cat.png", "note": "see cat.png"},
        {"docker_image": "python:3.11", "file_name": "main.py", "source": "https://example.invalid/page"},
    ],
)
def test_text_that_only_mentions_media_is_read(tmp_path, kind, extra):
    row = {"problem": "Which file does <image> load in this SVG?", "solution": "cat.png", **extra}
    assert len(show(write(tmp_path / "a.jsonl", [row]), kind)) == 1


def test_a_containers_image_is_no_medium(tmp_path):
    assert len(show(write(tmp_path / "a.jsonl", [{"prompt": "Fix it.", "image": "org/env:1"}]), "prompts")) == 1
