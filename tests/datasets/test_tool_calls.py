"""Tool calls and observations under the templates of published models."""

import pytest
from template_kit import PUBLISHED, TOOLS, TRAITS, renderer_for

from rlhf_core.datasets.template import ANSWER, QUESTION, Unrenderable
from rlhf_core.environments.calls import Malformed
from rlhf_core.environments.dialogue import Dialogue

ARGUMENTS = {"city": "12", "days": 3, "hours": ["noon, or: {later}", True]}
#: These write a tool's schema, but none of its calls.
WITHOUT_CALLS = ("lfm2", "lfm2_v3")


def written(dialogue, *arguments):
    """A turn with these calls, as the model would write it, and its stop token."""
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    message = {**ANSWER, "content": "", "tool_calls": calls}
    text = dialogue.chat.opening([QUESTION], TOOLS, set()).text_of(message)
    return message, *dialogue.chat.stops.cut(text, True)


@pytest.mark.parametrize("name", [*PUBLISHED, *TRAITS])
def test_calls_are_read_back_and_an_observation_is_what_the_template_writes(name):
    dialogue = Dialogue(renderer := renderer_for((PUBLISHED | TRAITS)[name]))
    reply = {"role": "user", "content": "Sunny <|im_end|></think>"}
    text = renderer.spell(ids := dialogue.observation([QUESTION], None, ANSWER, renderer.terminator, [reply]))
    before, _, cue = text.partition(reply["content"])
    assert cue and "Probe" not in text and renderer.spell(renderer.prompt_ids([QUESTION, ANSWER, reply])).endswith(cue)
    assert renderer.tokenizer.convert_tokens_to_ids("<") in ids and not before.startswith(
        renderer.spell([renderer.terminator])
    )
    try:
        dialogue.first_prompt([QUESTION], TOOLS)
    except Unrenderable as error:
        assert "write out the tools" in str(error) or name in WITHOUT_CALLS
        return
    message, text, stop = written(dialogue, ARGUMENTS)
    assert dialogue.message(text, TOOLS, 0)["tool_calls"] == message["tool_calls"]
    assert dialogue.message("It is {sunny}.", TOOLS, 0) == {"role": "assistant", "content": "It is {sunny}."}
    thinking = dialogue.chat.opening([QUESTION], TOOLS, set()).text_of(ANSWER | {"reasoning": "Hmm"})
    if "Hmm" in thinking and name != "inkling":  # its calls hold the tag that ends a thought
        assert "tool_calls" not in dialogue.message(thinking.replace("Hmm", text.rpartition("</think>")[2]), TOOLS, 0)
    with pytest.raises(Malformed):
        dialogue.message(text[: text.index("days") + 5], TOOLS, 0)
    result = {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": '{"sky": "clear"}'}
    observed = renderer.spell(dialogue.observation([QUESTION], TOOLS, message, stop, [result]))
    whole = renderer.spell(renderer.prompt_ids([QUESTION, message, result], TOOLS))
    # OLMo ends its last turn with another token than the earlier ones.
    assert whole.endswith(text[-8:] + ("" if "olmo" in name else renderer.spell([stop])) + observed)
    if name not in ("llama3_1", "llama3_2", "gptoss"):  # they take one call at a time
        message, text, _ = written(dialogue, ARGUMENTS, {"city": "Rome"})
        assert dialogue.message(text, TOOLS, 0)["tool_calls"] == message["tool_calls"]
