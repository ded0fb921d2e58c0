"""Tool calls and observations under the templates of published models."""

import json
import random
import time
from contextlib import suppress
from enum import Enum
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from template_kit import PUBLISHED, TOOLS, TRAITS, renderer_for

from rlhf_core.datasets.render.chat_template import PROBE_ANSWER, PROBE_QUESTION, Unrenderable
from rlhf_core.environments.call_syntaxes import TAG
from rlhf_core.environments.dialogue import Dialogue
from rlhf_core.environments.tool_calls import MalformedCall, infer_format
from rlhf_core.environments.tools import Tool

ARGUMENTS = {"city": "12", "days": 3, "hours": ["noon, or: {later}", True]}
#: These write a tool's schema, but none of its calls.
WITHOUT_CALLS = ("lfm2", "lfm2_v3")
ONE_CALL_AT_A_TIME = ("llama3_1", "llama3_2", "gptoss")
#: These read tools only from a key of the system message.
TOOLS_IN_SYSTEM_MESSAGE = ("phi4_mini", "phi4_mini_reasoning")
TEMPLATES = PUBLISHED | TRAITS
# What is expected of a template follows from its source, and never from running it: a template whose tools are lost
# on the way must fail its tests, and not move to the other list.
WITHOUT_TOOLS = [
    name
    for name, path in TEMPLATES.items()
    if "tools" not in path.read_text(encoding="utf-8") or name in TOOLS_IN_SYSTEM_MESSAGE
]
WITH_CALLS = [name for name in TEMPLATES if name not in WITHOUT_TOOLS and name not in WITHOUT_CALLS]


def dialogue_for(name):
    return Dialogue(renderer_for(TEMPLATES[name]))


def written(dialogue, *arguments):
    """A turn with these calls, as the model would write it, and its stop token."""
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    message = {**PROBE_ANSWER, "content": "", "tool_calls": calls}
    text = dialogue.chat.opening([PROBE_QUESTION], TOOLS, set()).text_of(message)
    text = text.replace("< |", "<|")  # one template breaks up the tags in a value, which a model need not do
    return message, *dialogue.chat.stops.cut(text, True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_of_the_user_is_what_the_template_writes(name):
    dialogue = dialogue_for(name)
    renderer = dialogue.renderer
    reply = {"role": "user", "content": "Sunny <|im_end|></think>"}
    ids = dialogue.observation([PROBE_QUESTION], None, PROBE_ANSWER, renderer.terminator, [reply])
    text = renderer.spell(ids)
    before, _, cue = text.partition(reply["content"])
    assert cue and "Probe" not in text
    assert renderer.spell(renderer.prompt_ids([PROBE_QUESTION, PROBE_ANSWER, reply])).endswith(cue)
    assert renderer.tokenizer.convert_tokens_to_ids("<") in ids
    assert not before.startswith(renderer.spell([renderer.terminator]))


@pytest.mark.parametrize("name", [*WITHOUT_TOOLS, *WITHOUT_CALLS])
def test_a_template_that_cannot_write_tools_or_calls_is_refused(name):
    problem = "tool calls" if name in WITHOUT_CALLS else "write out the tools"
    with pytest.raises(Unrenderable, match=problem):
        dialogue_for(name).first_prompt([PROBE_QUESTION], TOOLS)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_tools_are_shown_calls_are_read_back_and_a_result_is_what_the_template_writes(name):
    dialogue = dialogue_for(name)
    renderer = dialogue.renderer
    assert "Today" in renderer.spell(dialogue.first_prompt([PROBE_QUESTION], TOOLS))
    message, text, stop = written(dialogue, ARGUMENTS)
    assert dialogue.message(text, TOOLS, 0)["tool_calls"] == message["tool_calls"]
    assert dialogue.message("It is {sunny}.", TOOLS, 0) == {"role": "assistant", "content": "It is {sunny}."}
    thinking = dialogue.chat.opening([PROBE_QUESTION], TOOLS, set()).text_of(PROBE_ANSWER | {"reasoning": "Hmm"})
    if "Hmm" in thinking and name != "inkling":  # its calls hold the tag that ends a thought
        assert "tool_calls" not in dialogue.message(thinking.replace("Hmm", text.rpartition("</think>")[2]), TOOLS, 0)
    with pytest.raises(MalformedCall):
        dialogue.message(text[: text.index("days") + 5], TOOLS, 0)
    result = {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": '{"sky": "clear"}'}
    observed = renderer.spell(dialogue.observation([PROBE_QUESTION], TOOLS, message, stop, [result]))
    whole = renderer.spell(renderer.prompt_ids([PROBE_QUESTION, message, result], TOOLS))
    # OLMo ends its last turn with another token than the earlier ones.
    assert whole.endswith(text[-8:] + ("" if "olmo" in name else renderer.spell([stop])) + observed)
    if name not in ONE_CALL_AT_A_TIME:
        message, text, _ = written(dialogue, ARGUMENTS, {"city": "Rome"})
        assert dialogue.message(text, TOOLS, 0)["tool_calls"] == message["tool_calls"]


class Release(Enum):
    old = "3.9"
    new = "3.10"


class Place(BaseModel):
    city: str = Field(description="Its name in English")


def weather(
    text: str,
    tag: str | None = None,
    release: Release = Release.old,
    days: Annotated[int, Field(le=777, description="How far ahead")] = 1,
    places: list[Place] = Field(default_factory=list),  # noqa: B008
    exact: bool = False,
):
    """Get the forecast."""


WEATHER = [Tool(weather).schema]
WORDS = [
    "tea",
    "3.10",
    "12_000",
    "true",
    "[1]",
    "{",
    "}",
    "a: b,",
    "é你😀",
    "<b>",
    "x=f(1)",
    "<think>",
    "</think>",
    " ",
]
#: Some templates write these into Python's strings as they are, which no reader can undo.
NEED_ESCAPES = ["'", '"', "\\", "\n", '{"name": "weather", "parameters": {}}']
PROSE = [
    "Then I will give \\boxed{the total}.",
    'I will not send {"name": "weather", "arguments": {"text": "gin"}, "parameters": {}} today.',
    'The record is {"name": "Basil", "height": 30}',
    "Nor weather(text='gin'), [1, 2] or a < b.",
]


def calls_in(dialogue, text):
    calls = dialogue.message(text, WEATHER, 0).get("tool_calls", [])
    return [call["function"]["arguments"] for call in calls]


def test_the_templates_of_the_known_families_are_all_read():
    families = ["qwen2_5", "qwen3_coder", "llama3_1", "glm4_7", "gptoss", "gemma4", "mistral_large_4", "olmo3_instruct"]
    assert set(families) <= set(WITH_CALLS)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_random_calls_among_prose_are_read_back_exactly(name):
    dialogue, chance = dialogue_for(name), random.Random(name)
    tags = TAG.findall(written(dialogue, {"text": "a"})[1])
    # A value cannot hold the token that stands for its quotation marks, or that ends the turn.
    tags = [tag for tag in tags if tag != '<|"|>' and tag not in dialogue.chat.stops.spelled]
    words = WORDS + ([] if name.startswith("lfm2") else NEED_ESCAPES)

    def text():
        parts = chance.choices(words, k=chance.randint(0, 4))
        if tags and chance.random() < 0.5:
            parts.insert(chance.randint(0, len(parts)), f"a {chance.choice(tags)} b")
        return "".join(parts)

    def arguments():
        others = {"tag": chance.choice([None, "7", "x" + text()]), "release": "3.10", "days": chance.randrange(99)}
        others |= {"places": [{"city": text()}], "exact": chance.random() < 0.5}
        return {"text": text()} | {key: value for key, value in others.items() if chance.random() < 0.4}

    for _ in range(15):
        made = [arguments() for _ in range(1 if name in ONE_CALL_AT_A_TIME else chance.randint(1, 3))]
        turn = written(dialogue, *made)[1]
        before, after = chance.choices(["", *PROSE], k=2)
        if not turn.startswith(" to="):  # that is a header, which no text precedes
            thought, closing, rest = (
                turn.partition("</think>") if turn.lstrip().startswith("</think>") else ("", "", turn)
            )
            turn = f"{thought}{closing}{before}\n{rest}"
        try:
            assert calls_in(dialogue, f"{turn}\n{after}") == made, turn
        except MalformedCall:
            # A value that opens one of the tool's own arguments looks like one whose closing tag is missing.
            assert any(
                tag in json.dumps(made, ensure_ascii=False).replace('\\"', '"') for tag in tags if "text" in tag
            ), turn
    assert all(calls_in(dialogue, prose) == [] for prose in PROSE)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_damaged_call_never_gives_a_stump_or_silence(name):
    dialogue = dialogue_for(name)
    call = written(dialogue, {"text": "tea"})[1].rpartition("</think>")[2]
    opening = next(iter(dialogue.call_format.tags.opening), "")
    turns = {call.replace(opening, "", 1): "tea"}
    for value in (call, f"a{call.partition('tea')[2]} b"):
        turns[written(dialogue, {"text": value})[1]] = value
    for turn, value in turns.items():
        with suppress(MalformedCall):
            assert calls_in(dialogue, turn) == [{"text": value}], turn


@pytest.mark.parametrize("name", WITH_CALLS)
def test_every_template_shows_descriptions_and_constraints(name):
    dialogue, tool = dialogue_for(name), Tool(weather)
    schema = tool.schema if dialogue.writes_whole_schemas else tool.schema_in_words
    prompt = dialogue.renderer.spell(dialogue.first_prompt([PROBE_QUESTION], [schema]))
    assert [words for words in ("How far ahead", "777", "3.10", "Its name in English") if words not in prompt] == []


HERMES = '<tool_call>\n{"name": "weather", "arguments": {"text": "tea"}}\n</tool_call>'
LLAMA = '{"name": "weather", "parameters": {"text": "tea"}}'
XML = "<function=weather>\n<parameter=text>\ntea\n</parameter>\n</function>"
HARMONY = "<|channel|>analysis<|message|>Fine.<|end|><|start|>assistant<|channel|>"
#: A template, a turn, and how many calls with the text "tea" it makes. None is an error.
TURNS = [
    ("qwen2_5", f"I use `<tool_call>` tags.\n{HERMES}\nEach ends in </tool_call> or </think>.", 1),
    ("qwen2_5", "Calls stand between <tool_call> and </tool_call>.", 0),
    ("qwen2_5", f"It goes within <tool_call></tool_call> tags.\n{HERMES}", 1),
    ("qwen2_5", f"{HERMES}\n</tool_call>", 1),
    ("qwen2_5", f"{HERMES}\n<tool_call>\nweather for tea\n</tool_call>", None),
    ("qwen2_5", HERMES.removeprefix("<tool_call>"), None),
    ("qwen2_5", HERMES + HERMES.removeprefix("<tool_call>"), None),
    ("qwen2_5", HERMES.splitlines()[1], None),
    ("qwen2_5", HERMES.removesuffix("</tool_call>"), 1),
    ("qwen2_5", '<tool_call>{"name": "weather", "text": "tea"}</tool_call>', None),
    ("qwen2_5", f"<think>{HERMES.replace('tea', '</think>')}{HERMES} <tool_call>{{</think>{HERMES}", 1),
    ("qwen3", f"Drop the <think> tag.\n{HERMES}", 1),
    ("qwen3", f"<think>{HERMES}", 0),
    ("qwen3_6", f"Maybe <function=weather><parameter=text> or so</think><tool_call>{XML}</tool_call>", 1),
    ("qwen3_6", f"<tool_call>{XML}</tool_call>", 1),
    ("llama3_1", '{"type":"function","parameters":{"text":"tea"},"name":"weather"}', 1),
    ("llama3_1", "<|python_tag|>" + json.dumps(json.loads(LLAMA), indent=2), 1),
    ("llama3_1", f"Let me look. {LLAMA}; {LLAMA}", 2),
    ("llama3_1", f"[{LLAMA}, {LLAMA}]", 2),
    ("llama3_1", f"{LLAMA}\nI will not send {LLAMA}", 1),
    ("llama3_1", f'{{"name": "Basil", "example": {LLAMA}}}', 0),
    ("llama3_1", '{"name": "Basil"}', 0),
    ("llama3_1", '{"name": "Basil", "height": ...}', 0),
    ("llama3_1", f"It would be:\n```json\n{LLAMA}\n```", 0),
    ("llama3_1", LLAMA[:-1], None),
    ("llama3_1", f'It begins: {{"x}} or so.\n{LLAMA}\n{LLAMA} Done.', 2),
    ("glm4_7", "</think>Calls stand between <tool_call> and </tool_call>.", 0),
    ("glm4_7", "</think><tool_call> weather<arg_key>text</arg_key><arg_value>tea</arg_value></tool_call>", 1),
    ("gemma4", '<|tool_call>call:weather{ text: <|"|>tea<|"|> }<tool_call|>', 1),
    ("qwen3_coder", f"I will look.\n\n{XML}\n</tool_call>", 1),
    ("qwen3_coder", f"I could write `{XML}`, but will not.", 0),
    ("qwen3_coder", "<tool_call><function=weather><parameter=text>a<parameter=tag>b</parameter></function>", None),
    ("glm4_7", "</think>weather<arg_key>text</arg_key><arg_value>tea</arg_value></tool_call>", None),
    ("gptoss", HARMONY + 'final<|message|>Send it to=functions.weather as {"text": "tea"}.', 0),
    ("gptoss", HARMONY + 'commentary to=functions.weather <|constrain|>json<|message|>{"text": "tea"}', 1),
    ("gptoss", HARMONY + 'analysis to=functions.weather code<|message|>{"text": "tea"}', 1),
    ("olmo3_instruct", "<function_calls>weather(text=tea)</function_calls>", 1),
]


@pytest.mark.parametrize(("name", "turn", "count"), TURNS)
def test_exactly_the_calls_that_were_made_are_read(name, turn, count):
    if count is None:
        with pytest.raises(MalformedCall, match=r"^Error:"):
            calls_in(dialogue_for(name), turn)
    else:
        assert calls_in(dialogue_for(name), turn) == [{"text": "tea"}] * count


@pytest.mark.parametrize(
    "probe",
    [
        '[TOOL_CALLS] [{"name": "probe_tool", "arguments": {"probe_key": "ProbeValue"}, "id": "call00000"}]',
        '<|act|>[\n{"tool_name": "probe_tool", "parameters": {"probe_key": "ProbeValue"}}\n]<|done|>',
        'functools[{"name": "probe_tool", "arguments": {"probe_key": "ProbeValue"}}]',
        'Action: probe_tool\nAction Input: {"probe_key": "ProbeValue"}',
        '[TOOL_CALLS]probe_tool[CALL_ID]call00000[ARGS]{"probe_key": "ProbeValue"}',
        '<calls><call>function<sep>probe_tool\n```json\n{"probe_key": "ProbeValue"}\n```</call></calls>',
        '<calls><call>functions.probe_tool:0<args>{"probe_key": "ProbeValue"}</call></calls>',
    ],
)
def test_formats_of_other_templates_are_found_from_their_probe(probe):
    call = probe.replace("probe_tool", "weather").replace("probe_key", "text").replace("ProbeValue", "a </call> }")
    found = infer_format("", probe, "An answer").read(f"{PROSE[0]}\n{call}\n{PROSE[1]}", WEATHER)
    assert found[1] == [("weather", {"text": "a </call> }"})]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "qwen3_6", "glm4_7", "gptoss", "gemma4", "lfm2_2_5"])
def test_a_long_turn_that_repeats_itself_is_read_quickly(name):
    dialogue = dialogue_for(name)
    call = written(dialogue, {"text": "tea"})[1].rpartition("</think>")[2]
    start, _, end = call.partition("tea")
    pieces = [call, start, end, start + "</think>", '{"a":', 'x {"a" ', "<think>", " ", "a", "\\'", *TAG.findall(call)]
    for opening in ("", "<think>", start, HARMONY + "final<|message|>"):
        for piece in pieces:
            began = time.process_time()
            with suppress(MalformedCall):
                dialogue.message(opening + piece * (130_000 // len(piece)), WEATHER, 0)
            assert time.process_time() - began < 2, (opening, piece)
