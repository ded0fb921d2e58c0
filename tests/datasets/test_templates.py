"""One rule for every chat template: an answer follows the prompt that sampling gives it, and ends in a stop token."""

import json
import random
from datetime import datetime
from unittest import mock

import pytest
from data_kit import Heard, assistant, prepare, system, user, write
from template_kit import (
    PUBLISHED,
    TOOLS,
    TRAITS,
    assert_rule_holds,
    conversation,
    renderer_for,
    tokenizer_for,
    trained_turns,
)
from tokenizer_kit import EOS, TURN_END, TURN_START, tiny_tokenizer

from rlhf_core.config.data import Source
from rlhf_core.config.files import build_settings
from rlhf_core.datasets.preview import preview_lines
from rlhf_core.datasets.render.chat_template import Unrenderable
from rlhf_core.datasets.render.renderer import EARLIER_TURNS, Renderer, load_tokenizer, unread_arguments
from rlhf_core.datasets.render.sequences import REASONING_LOST
from rlhf_core.datasets.render.turn_text import split_reasoning
from rlhf_core.errors import InputError

CHATS = [
    [user("Name a fruit."), assistant("Plum.")],
    [user("Name a tree."), assistant("Ash."), user("Another."), assistant("Elm.")],
    [system("Use one word."), user("Name a bird."), assistant("Wren.")],
]
REASONING = [
    [user("Is 15 odd?"), assistant("Yes.") | {"reasoning": "Halving it leaves one."}],
    [user("Is 16 odd?"), assistant("No.") | {"reasoning_content": "Halving it leaves none."}],
    [
        *(user("Is 17 odd?"), assistant("Yes.") | {"reasoning_content": "It follows 16."}),
        *(user("And 18?"), assistant("No.") | {"reasoning_content": "It follows 17."}),
    ],
    [user("Is 19 odd?"), assistant("<think>It follows 18.</think>Yes."), user("And 20?"), assistant("No.")],
]
THINKING = [{}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}]


def shown(tmp_path, conversations, using):
    """Each trained text with the text before it, and the warnings, as `rlhf data show --tokens` gives them."""
    path, heard = write(tmp_path / "rows.jsonl", [{"messages": messages} for messages in conversations]), Heard()
    lines = preview_lines(tmp_path, Source(kind="sft", path=str(path)), heard, renderer=using)
    turns = [
        ("".join(earlier["text"] for earlier in runs[:at]), run["text"])
        for line in lines
        for runs in json.loads(line)["tokens"]
        for at, run in enumerate(runs)
        if run["trained"]
    ]
    return turns, heard.warnings


@pytest.mark.parametrize("path", [*TRAITS.values(), *PUBLISHED.values()], ids=lambda path: path.stem)
def test_the_rule_holds_over_generated_conversations(path):
    chance = random.Random(path.stem)
    argument_sets = THINKING if "thinking" in path.read_text(encoding="utf-8") else [{}]
    conversation_count = 20 if path in TRAITS.values() else 3
    for arguments in argument_sets:
        for _ in range(conversation_count):
            assert_rule_holds(path, conversation(chance), **arguments)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gemma4", "glm4moe", "gptoss", "mistral_large_4", "llama3_2"]
)
def test_the_rule_holds_for_tool_calls(name):
    chance = random.Random(name)
    for _ in range(6):
        assert_rule_holds(PUBLISHED[name], conversation(chance, tools=True), TOOLS)


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("deepseek_r1_distill", "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill_v2", "<think>\nHm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes.<turn|>"),
        ("glm4_7", "Hm.</think>Yes.<|user|>"),
        ("mistral_large_4", f"[THINK]Hm.[/THINK]Yes.{EOS}"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_the_models_own_form(name, trained):
    using = renderer_for(PUBLISHED[name])
    for message in (assistant("Yes.") | {"thinking": "Hm."}, assistant("<think>\nHm.\n</think>\n\nYes.")):
        assert using.spell(using.group([user("Odd?")], [[message]]).answers[0]) == trained


@pytest.mark.parametrize(("name", "stop"), [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>")])
def test_a_tool_call_ends_with_its_own_stop_token(name, stop):
    using = renderer_for(PUBLISHED[name])
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    (answer,) = using.group([user("Oslo?")], [[assistant("") | {"tool_calls": [call]}]], TOOLS).answers
    assert using.spell(answer[-1:]) == stop and answer[-1] in using.stop_ids


def test_a_template_that_writes_one_of_two_calls_is_refused():
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": x}}} for x in "AB"]
    with pytest.raises(Unrenderable, match="does not write out tool calls"):
        renderer_for(PUBLISHED["gptoss"]).group([user("Both?")], [[assistant("") | {"tool_calls": calls}]], TOOLS)


@pytest.mark.parametrize(
    ("name", "prompt_end", "form"),
    [
        ("opens_thought", "assistant: <think>", f"</think>{{}}{TURN_END}"),
        ("empty_thought", "assistant: <think></think>", f"{{}}{TURN_END}"),
        ("last_thought", "assistant: <think>", f"</think>{{}}{TURN_END}"),
        ("last_stop", "assistant: ", f"{{}}{TURN_END}"),
        ("no_end", "assistant: ", f"{{}}{TURN_START}"),
        ("system_moves", " A:", f" {{}}{TURN_END}"),
        ("no_system", "assistant: ", f"{{}}{TURN_END}"),
        ("dated", "assistant: ", f"{{}}{TURN_END}"),
    ],
)
def test_each_trait_keeps_every_row(tmp_path, name, prompt_end, form):
    turns, warnings = shown(tmp_path, CHATS, renderer_for(TRAITS[name]))
    assert [text for _, text in turns] == [form.format(word) for word in ("Plum.", "Ash.", "Elm.", "Wren.")]
    assert all(prompt.endswith(prompt_end) for prompt, _ in turns)
    assert "Use one word." in turns[-1][0]
    if name == "no_system":
        assert "user: Use one word.\n\nName a bird." in turns[-1][0]
    assert [warning[:27] for warning in warnings] == ["1 rows have a system prompt"] * (name == "no_system")


def test_reasoning_that_a_template_does_not_write_is_counted(tmp_path):
    turns, (warning,) = shown(tmp_path, REASONING, Renderer(tiny_tokenizer(chat=True)))
    assert warning.startswith("3 rows lose reasoning") and "rows.jsonl, line 1" in warning
    assert turns[-2][1] == f"<think>It follows 18.</think>Yes.{TURN_END}"
    _, (warning,) = shown(tmp_path, REASONING[:2], Renderer(tiny_tokenizer()))
    assert warning.startswith("2 rows lose reasoning")


def test_earlier_reasoning_is_trained_though_later_prompts_drop_it(tmp_path):
    turns, warnings = shown(tmp_path, REASONING, renderer_for(TRAITS["drops_thought"]))
    thoughts = [
        "Halving it leaves one.",
        "Halving it leaves none.",
        "It follows 16.",
        "It follows 17.",
        "It follows 18.",
    ]
    assert [text.partition("</think>")[0] for _, text in turns[:5]] == [f"<think>{thought}" for thought in thoughts]
    assert not warnings and not any("think" in prompt for prompt, _ in turns)


def test_reasoning_is_counted_as_lost_where_thinking_is_off():
    using = renderer_for(PUBLISHED["qwen3"], enable_thinking=False)
    row = using.layout([user("Odd?")], [[assistant("<think>Hm.</think>Yes.")]])
    assert row.remarks == {REASONING_LOST} and using.spell(using.encode(row.groups)[0].answers[0]) == "Yes.<|im_end|>"


def test_turns_share_a_sequence_only_if_the_next_prompt_has_the_same_tokens():
    using = renderer_for(TRAITS["no_system"])  # " S" is one token, and the prompt ends with that space
    counts = [len(using.layout([user("q")], [[assistant(a), user("q"), assistant("B")]]).groups) for a in "AS"]
    assert counts == [1, 2]


def test_a_conversations_sequences_land_in_one_split_and_are_cut_on_their_own(tmp_path):
    rows = [
        {"messages": [user(f"{n} " + "x" * 30), assistant("Ash."), user("More."), assistant("Elm.")]} for n in range(40)
    ]
    using = renderer_for(TRAITS["last_thought"])
    prepared = prepare(tmp_path, {"sft/rows.jsonl": rows}, using, max_length=70)
    assert "40 conversations became 80 sequences" in prepared.heard.text
    for split in ("train", "held_out"):
        records = prepared.records("sft", split)
        assert len(records) == 2 * len({record.prompt[0]["content"] for record in records}) > 0
    second = next(record for record in prepared.records("sft") if len(record.prompt) == 3)
    assert second.group.prompt == using.prompt_ids([user("More.")])
    assert using.spell(second.group.answers[0]) == f"</think>Elm.{TURN_END}"


def test_a_pair_of_several_turns_that_cannot_share_sequences_compares_its_last_turns():
    using, prompt = renderer_for(TRAITS["last_thought"]), [user("Tree?")]
    answers = [[assistant("Ash."), user("More."), assistant("Elm.")], [assistant("No.")]]
    row = using.layout(prompt, answers)
    turns = list(trained_turns(using.encode(row.groups)))
    assert row.remarks == {EARLIER_TURNS}
    assert [before for before, _ in turns] == [using.prompt_ids(prompt + answers[0][:2]), using.prompt_ids(prompt)]
    assert [using.spell(ids) for _, ids in turns] == [f"</think>Elm.{TURN_END}", f"</think>No.{TURN_END}"]


@pytest.mark.parametrize("path", [TRAITS["dated"], PUBLISHED["llama3_2"], PUBLISHED["gptoss"]], ids=lambda p: p.stem)
def test_tokens_are_the_same_on_any_day(path):
    prompts = []
    for day in (datetime(2031, 3, 4), datetime(2032, 5, 6)):
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda day=day: day):
            using = Renderer(tokenizer_for(path))
            prompts.append(using.spell(using.prompt_ids([user("q")])))
    assert prompts[0] == prompts[1] and ("2026-07-01" in prompts[0] or "01 Jul 2026" in prompts[0])


def test_template_arguments_are_saved_with_the_tokenizer_and_can_be_overridden(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    arguments = build_settings({"model.template_args": {"enable_thinking": True, "efort": "it's\n{{ x }}"}})
    arguments = arguments.params.model.template_args
    tokenizer = load_tokenizer(tmp_path / "base", TRAITS["empty_thought"], arguments)
    assert unread_arguments(tokenizer, arguments) == ["model.template_args: the chat template reads no `efort`."]
    tokenizer.save_pretrained(tmp_path / "tuned")
    using = Renderer(load_tokenizer(tmp_path / "tuned"))
    assert using.spell(using.prompt_ids([user("q")])) == f"{TURN_START}user: q{TURN_END}{TURN_START}assistant: "
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    assert using.tokenizer.apply_chat_template([user("q")], **options).endswith("<think></think>")


@pytest.mark.parametrize("arguments", [{"messages": []}, {"a b": 1}, "enable_thinking"])
def test_unusable_template_arguments_are_refused(arguments):
    with pytest.raises(InputError, match=r"model\.template_args"):
        build_settings({"model.template_args": arguments})


def test_the_generation_config_adds_stop_tokens(tmp_path):
    tokenizer = tiny_tokenizer(chat=True)
    tokenizer.save_pretrained(tmp_path)
    stops = tokenizer.convert_tokens_to_ids([EOS, TURN_START])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    using = Renderer(load_tokenizer(tmp_path))
    assert using.stop_ids == [tokenizer.convert_tokens_to_ids(TURN_END), *stops]
    assert using.documents(["a"])[0][-1] == tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"content": "Use a.split('</think>') here."}, ("", "Use a.split('</think>') here.")),
        ({"content": "<think>A</think>Yes.", "reasoning_content": "B"}, ("B\n\nA", "Yes.")),
        ({"content": 'It says "hi"</think>Yes.'}, ('It says "hi"', "Yes.")),
    ],
)
def test_a_thought_in_the_text_is_told_from_a_mention_of_its_tag(turn, expected):
    reasoning, plain = split_reasoning({"role": "assistant", **turn})
    assert (reasoning, plain["content"]) == expected
