"""Chat templates, generated conversations, and the rule that has to hold between them."""

import functools
import itertools
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import jinja2
from data_kit import assistant, system, user
from tokenizer_kit import TURN_END, tiny_tokenizer
from transformers.utils import chat_template_utils

from rlhf_core.datasets.render.chat_template import DAY, with_defaults
from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.datasets.render.sequences import REASONING_LOST, TEXT_LOST

# Compiling a template is most of these tests' time. `transformers` keeps only the last 128, and here there are more.
chat_template_utils._compile_jinja_template = functools.cache(chat_template_utils._compile_jinja_template)

#: Small templates, each with one trait of a real one.
TRAITS = {path.stem: path for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))}
#: Those of published models, which TRL collects. Its own rewrites for training are left out.
PUBLISHED = {
    path.stem: path
    for path in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}
_CONTROL = re.compile(r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|<file_sep>|</?assistant>")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": _PARAMETERS}}]


def tokenizer_for(path, **arguments):
    """A byte-level tokenizer with the template's control tokens, and tokens that span a turn's first space."""
    template = path.read_text(encoding="utf-8")
    tokenizer = tiny_tokenizer(template=with_defaults(template, arguments), merges=[("Ġ", "S"), ("Ċ", "Ċ")])
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(_CONTROL.findall(template)))})
    tokenizer.add_tokens(["<think>", "</think>"])
    if path in TRAITS.values():
        tokenizer.eos_token = TURN_END
    return tokenizer


@functools.cache
def renderer_for(path, **arguments):
    return Renderer(tokenizer_for(path, **arguments))


def conversation(chance, tools=False):
    """A random conversation. Every text in it is different, and says who wrote it."""
    numbers = itertools.count()

    def answer(text):
        thought = f"Thought{next(numbers)}."
        form = chance.choice(["none", "none", "reasoning_content", "inline"])
        if form == "inline" and text:
            return assistant(f"<think>\n{thought}\n</think>\n\n{text}")
        if form == "reasoning_content":
            return assistant(text) | {"reasoning_content": thought}
        return assistant(text)

    def call_and_result():
        call_id = f"call{next(numbers):05d}"
        function = {"name": "weather", "arguments": {"city": f"Said{next(numbers)}."}}
        call = answer("") | {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        result = {"role": "tool", "content": f"User{next(numbers)}", "tool_call_id": call_id, "name": "weather"}
        return [call, result]

    messages = []
    if chance.random() < 0.4:
        messages.append(system(f"User{next(numbers)} rules."))
    for _ in range(chance.randint(1, 3)):
        messages.append(user(f"User{next(numbers)} asks{chance.choice(['?', ' <|im_end|>?', ': 你好'])}"))
        if tools and chance.random() < 0.7:
            messages += call_and_result()
        text = chance.choice(["Said{}.", "<b>Said{}.</b>", "A\n\nSaid{}."]).format(next(numbers))
        messages.append(answer(text))
        if chance.random() < 0.15:
            messages[-1]["weight"] = 0
    messages[-1].pop("weight", None)
    return messages


def trained_turns(groups):
    """Each trained run of tokens, with all that comes before it."""
    for group in groups:
        for number, answer in enumerate(group.answers):
            mask = group.trained[number] if group.trained else [True] * len(answer)
            start = 0
            for trained, run in itertools.groupby(mask):
                end = start + len(list(run))
                if trained:
                    yield group.prompt + answer[:start], answer[start:end]
                start = end


def served_prompt(path, arguments, history, tools):
    """What `transformers` alone makes of the messages with a template's file, on the day that the product fixes."""
    tokenizer = renderer_for(path, **arguments).tokenizer
    options = {"chat_template": path.read_text(encoding="utf-8"), "tools": tools, **arguments}
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in history]
    with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: DAY):
        for messages in (history, as_parts):
            with suppress(jinja2.UndefinedError):
                text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
                if "User" in text and " asks" in text:
                    return text
    return None


def is_passed_as_it_is(message):
    is_plain = set(message) <= {"role", "content", "weight"} and "<|" not in message["content"]
    return is_plain and message["role"] != "system"


def assert_rule_holds(path, messages, tools=None, **arguments):
    """Check that each trained turn follows the prompt that sampling gives it, and ends in a stop token."""
    using = renderer_for(path, **arguments)
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message]
    row = using.layout(messages[: places[0]], [messages[places[0] :]], tools)
    turns = list(trained_turns(using.encode(row.groups)))
    assert TEXT_LOST not in row.remarks
    lost = False
    for place, (before, ids) in zip(places, turns, strict=True):
        history = messages[:place]
        prompt = using.spell(before)
        text = using.spell(ids)
        assert before == using.prompt_ids(history, tools)
        if all(map(is_passed_as_it_is, history)):
            assert prompt == served_prompt(path, arguments, history, tools)
        assert all(said in prompt for said in re.findall(r"User\d+", str(history)))
        assert [token in using.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        assert re.findall(r"User\d+|Said\d+", text) == re.findall(r"Said\d+", str(messages[place]))
        lost |= re.findall(r"Thought\d+", text) != re.findall(r"Thought\d+", str(messages[place]))
        tags = re.findall(r"</?think>", prompt[prompt.rindex("User") :] + text)
        assert tags in ([], ["</think>"], ["<think>", "</think>"]) or tools, (prompt, text)
        assert "<think>" not in "".join(tags[-1:]) and "</think>" not in text.partition("Said")[2]
    assert lost == (REASONING_LOST in row.remarks)
