"""An endpoint's prompts and replies, under the templates of published models."""

import functools

import pytest
from agent_kit import ScriptedTurns
from template_kit import TOOLS, renderer_for
from test_tool_calls import TEMPLATES, WITH_CALLS

from rlhf_core.datasets.render.chat_template import PROBE_ANSWER, PROBE_QUESTION
from rlhf_core.endpoint.chat import ApiError, ChatRequest
from rlhf_core.endpoint.prompts import given_text, prompt_tokens
from rlhf_core.endpoint.reply_writer import ReplyWriter
from rlhf_core.environments.dialogue import Dialogue
from rlhf_core.trajectories import TurnRequest

THOUGHT = "Is it 2 < 3?\nYes."
ANSWER = "Sunny in Zürich, 25 °C 🌞.\n\nTake [no] coat."
CALL = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


@functools.cache
def dialogue_for(name):
    return Dialogue(renderer_for(TEMPLATES[name]))


def as_written(dialogue, message, tools=None):
    text = dialogue.chat.opening([PROBE_QUESTION], tools, set()).text_of({**PROBE_ANSWER, **message})
    return dialogue.chat.stops.cut(text, "tool_calls" in message)[0]


def answer(dialogue, text, limit=1000, later=(), **options):
    """Has the model write `text`. Returns the reply, what was streamed of each kind, and the turn."""
    request = ChatRequest([PROBE_QUESTION, *later], stream=True, **options)
    writer = ReplyWriter(ScriptedTurns(dialogue.renderer, lambda prompt: text), dialogue)
    writer.add(TurnRequest(0, prompt_tokens(dialogue, request), limit, seed=0), request)
    events = []
    while writer.is_busy:
        events += [event for _, event in writer.step()]
    *deltas, written = events
    streamed = {kind: [delta.text for delta in deltas if delta.kind == kind] for kind in ("reasoning", "content")}
    assert written.reply.reasoning.startswith("".join(streamed["reasoning"]))
    assert written.reply.content.startswith("".join(streamed["content"]))
    return written.reply, streamed, written.turn


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_is_read_back_without_the_templates_marks(name):
    dialogue = dialogue_for(name)
    for thought in ("", THOUGHT):
        text = as_written(dialogue, {"content": ANSWER, "reasoning": thought})
        reply, streamed, _ = answer(dialogue, text)
        assert (reply.content.strip(), reply.finish) == (ANSWER, "stop")
        assert reply.reasoning == (thought if thought in text else "")
        assert "".join(streamed["content"]).strip() == ANSWER and len(streamed["content"]) > 20
        assert "".join(streamed["reasoning"]) == reply.reasoning


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_is_never_streamed_as_text(name):
    dialogue = dialogue_for(name)
    for thought, content in (("", ""), (THOUGHT, ""), ("", "Well.")):
        text = as_written(dialogue, {"content": content, "reasoning": thought, "tool_calls": [CALL]}, TOOLS)
        reply, _, _ = answer(dialogue, text, tools=TOOLS)
        assert [call["function"] for call in reply.tool_calls] == [CALL["function"]] and reply.finish == "tool_calls"
        # One template writes the text before a call as a thought, and some write it after the call, where it is lost.
        before_call = "".join(each for each in (thought, content) if each in text.partition("Oslo")[0])
        assert (reply.reasoning + reply.content).strip() == before_call
        assert thought not in text or reply.reasoning.startswith(thought)


@pytest.mark.parametrize("name", WITH_CALLS)
@pytest.mark.parametrize("tool", [None, "weather"])
def test_a_required_call_is_begun_for_the_model(name, tool):
    dialogue = dialogue_for(name)
    options = {"tools": TOOLS, "tool_choice": "required", "required_tool": tool}
    whole = as_written(dialogue, {"content": "", "tool_calls": [CALL]}, TOOLS)
    given = given_text(dialogue, ChatRequest([PROBE_QUESTION], **options))
    assert whole.startswith(given) and ("weather" in given) == bool(tool)
    assert dialogue.renderer.spell(prompt_tokens(dialogue, ChatRequest([PROBE_QUESTION], **options))).endswith(given)
    reply, _, _ = answer(dialogue, whole.removeprefix(given), **options)
    assert [call["function"] for call in reply.tool_calls] == [CALL["function"]] and reply.content == ""


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1"])
def test_a_prefill_is_continued_and_not_repeated(name):
    dialogue = dialogue_for(name)
    request = ChatRequest([PROBE_QUESTION], prefill="The answer is")
    assert dialogue.renderer.spell(prompt_tokens(dialogue, request)).endswith("The answer is")
    reply, _, _ = answer(dialogue, " 42.", prefill="The answer is")
    assert (reply.content, reply.reasoning) == (" 42.", "")


def test_a_stop_string_ends_the_content_and_not_a_thought():
    text = "<think>\nSTOP here?\n</think>\n\nOne STOOP two STOP three END"
    reply, _, turn = answer(dialogue := dialogue_for("qwen3"), text, stop=("END", "STOP"))
    assert (reply.reasoning, reply.content) == ("STOP here?", "One STOOP two ")
    assert (reply.finish, reply.stop_string) == ("stop_string", "STOP")
    assert dialogue.renderer.spell(turn.tokens.tolist()).endswith("two STOP")


def test_a_turn_that_is_cut_off_or_broken_calls_nothing():
    dialogue = dialogue_for("qwen3")
    text = as_written(dialogue, {"content": "Well.", "tool_calls": [CALL, CALL]}, TOOLS)
    assert len({call["id"] for call in answer(dialogue, text, tools=TOOLS)[0].tool_calls}) == 2
    assert len(answer(dialogue, text, tools=TOOLS, parallel_tool_calls=False)[0].tool_calls) == 1

    cut, _, turn = answer(dialogue, text, limit=len(dialogue.renderer.encoder.plain([text])[0]), tools=TOOLS)
    assert (cut.finish, cut.tool_calls, cut.completion_tokens) == ("length", [], len(turn.tokens))
    broken, _, _ = answer(dialogue, '<tool_call>\n{"name": "weather", "argu', tools=TOOLS)
    assert (broken.finish, broken.content) == ("stop", '<tool_call>\n{"name": "weather", "argu')


def test_the_turns_of_a_conversation_with_one_seed_give_their_calls_different_ids():
    dialogue = dialogue_for("qwen3")
    text = as_written(dialogue, {"content": "", "tool_calls": [CALL]}, TOOLS)
    first, _, _ = answer(dialogue, text, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "Rain"}
    second, _, _ = answer(dialogue, text, later=[first.message, result], tools=TOOLS)
    assert first.tool_calls[0]["id"] != second.tool_calls[0]["id"]


def test_tools_that_the_template_cannot_write_are_refused_unless_they_are_off():
    dialogue = dialogue_for("gemma")
    with pytest.raises(ApiError, match="does not write out the tools"):
        prompt_tokens(dialogue, ChatRequest([PROBE_QUESTION], TOOLS))
    plain = prompt_tokens(dialogue, ChatRequest([PROBE_QUESTION]))
    assert prompt_tokens(dialogue, ChatRequest([PROBE_QUESTION], TOOLS, "none")) == plain
