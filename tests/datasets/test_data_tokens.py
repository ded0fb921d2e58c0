"""Token ids and loss masks."""

import pytest
from data_kit import assistant, renderer, system, user
from tokenizer_kit import BOS, CHATML, EOS, TURN_END, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf_core.datasets.render.chat_template import Unrenderable
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer
from rlhf_core.errors import InputError

TWO_TURNS = [assistant("Four."), user("And 3+3?"), assistant("Six.")]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's weather"}}]
TOOL_TURNS = [assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "rain"}, assistant("It rains.")]
TEXT_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def trained_text(using, group):
    mask = group.trained[0] if group.trained else [True] * len(group.answers[0])
    return using.spell([token for token, trained in zip(group.answers[0], mask, strict=True) if trained])


def template_ids(using, messages, tools=None):
    return using.tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)


def test_each_real_eos_is_trained_though_padding_is_eos():
    plain = renderer()
    assert plain.tokenizer.pad_token_id == plain.terminator
    group = plain.group([user("Q ")], [[assistant("a")], [assistant("abcde")]])
    assert [len(answer) for answer in group.answers] == [2, 6]
    assert [answer[-1] for answer in group.answers] == [plain.terminator] * 2
    assert group.trained_tokens == 8


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("template", [None, CHATML, "{{ bos_token }}" + CHATML], ids=["plain", "chat", "chat-bos"])
def test_bos_comes_once_and_the_prompt_is_the_same_in_every_stage(template, tokenizer_adds):
    using, prompt = renderer(template=template, adds_bos=tokenizer_adds), [user("Hello")]
    ids, bos = using.prompt_ids(prompt), using.tokenizer.bos_token_id
    uses_bos = tokenizer_adds or "bos_token" in (template or "")
    pair = using.group(prompt, [[assistant("a")], [assistant("b")]])
    assert (ids + pair.answers[0]).count(bos) == uses_bos
    assert (ids[0] == bos) == uses_bos
    assert pair.prompt == using.group(prompt, [[assistant(" other")]]).prompt == ids


def test_only_the_answers_and_their_terminators_are_trained():
    chat = renderer(chat=True)
    prompt = [system("Be brief."), user("2+2?")]
    group = chat.group(prompt, [TWO_TURNS])
    assert trained_text(chat, group) == f"Four.{TURN_END}Six.{TURN_END}"
    assert group.prompt + group.answers[0] == template_ids(chat, prompt + TWO_TURNS)[:-1]  # less the last newline


def test_tool_calls_are_trained_and_their_results_are_not():
    chat = renderer(chat=True)
    group = chat.group([user("Oslo?")], [TOOL_TURNS], TOOLS)
    call = '<call>{"name": "weather", "arguments": {"city": "Oslo"}}</call>'
    assert trained_text(chat, group) == f"{call}{TURN_END}It rains.{TURN_END}"
    assert group.prompt + group.answers[0] == template_ids(chat, [user("Oslo?"), *TOOL_TURNS], TOOLS)[:-1]


def test_a_turn_of_weight_zero_is_not_trained():
    chat = renderer(chat=True)
    answer = [assistant("A"), user("b"), assistant("C") | {"weight": 0}, user("d"), assistant("E")]
    assert trained_text(chat, chat.group([user("q")], [answer])) == f"A{TURN_END}E{TURN_END}"


@pytest.mark.parametrize(
    ("template", "prompt", "answer", "tools", "message"),
    [
        (TEXT_ONLY, [user("q")], TOOL_TURNS, None, "does not write out tool calls"),
        ("{{ tools }}" + TEXT_ONLY, [user("q")], TOOL_TURNS, TOOLS, "does not write out tool calls"),
        (TEXT_ONLY, [user("q")], [assistant("a")], TOOLS, "does not write out the tools"),
        (
            TEXT_ONLY.replace("in messages", "in messages if m.role != 'system'"),
            [user("q"), system("Rhyme."), user("q")],
            [assistant("a")],
            None,
            "does not write out the system prompt",
        ),
        (
            "{% if messages | length > 2 %}{{ raise_exception('One exchange only') }}{% endif %}" + TEXT_ONLY,
            [user("q")],
            TWO_TURNS,
            None,
            "One exchange only",
        ),
        (None, [user("q")], TWO_TURNS, None, "Set model.chat_template"),
        (None, [user("q")], [assistant("a")], TOOLS, "Set model.chat_template"),
    ],
)
def test_what_a_template_cannot_express_is_refused(template, prompt, answer, tools, message):
    with pytest.raises(Unrenderable, match=message):
        renderer(template=template).group(prompt, [answer], tools)


def test_the_end_of_turn_token_stops_an_answer_before_eos():
    chat, plain = renderer(chat=True), renderer()
    assert chat.tokenizer.convert_ids_to_tokens(chat.stop_ids) == [TURN_END, EOS]
    assert plain.tokenizer.convert_ids_to_tokens(plain.stop_ids) == [EOS]
    assert chat.decode(chat.group([user("q")], [[assistant(" it 's  so .")]]).answers[0]) == " it 's  so ."


def test_a_template_with_no_end_of_turn_token_ends_with_eos():
    using = renderer(
        template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    groups = using.encode(using.layout([user("2+2?")], [TWO_TURNS]).groups)
    assert [trained_text(using, group) for group in groups] == [f" Four.{EOS}", f" Six.{EOS}"]


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ([user("Not as good")], " as that .", "Not as good as that ."),
        ([user("Answer:\n")], "4", "Answer:\n4"),
        ([user("2+2?")], "4", "2+2? 4"),
        ([system("Be brief."), user("2+2?")], f" 4{EOS}", "Be brief.\n\n2+2? 4"),
    ],
)
def test_plain_text(prompt, answer, text):
    group = renderer().group(prompt, [[assistant(answer)]])
    assert renderer().spell(group.prompt + group.answers[0]) == text + EOS


def test_an_empty_prompt_has_a_token():
    assert renderer().prompt_ids([user("")]) == [renderer().tokenizer.bos_token_id]


def test_a_token_never_spans_the_end_of_the_prompt():
    using = renderer(merges=(("Ġ", "b"),))
    assert len(using.prompt_ids([user("a b")])) == 2
    group = using.group([user("a ")], [[assistant("b")]])
    assert using.tokenizer.convert_ids_to_tokens(group.prompt + group.answers[0]) == ["a", "Ġ", "b", EOS]


def test_sentencepiece_neither_adds_nor_loses_a_space():
    backend = Tokenizer(models.BPE({"▁": 0, "a": 1, "b": 2, "\n": 3, "▁b": 4}, [("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    using = Renderer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    for prompt, answer in (("a", " b"), ("a ", "b"), ("a\n", "b")):
        group = using.group([user(prompt)], [[assistant(answer)]])
        assert using.spell(group.prompt + group.answers[0]) == f"{prompt}{answer}</s>"
        assert using.decode(group.answers[0]) == answer


@pytest.mark.parametrize("chat", [False, True])
def test_text_that_spells_a_control_token_stays_text(chat):
    using, text = renderer(chat=chat, adds_bos=True), f" Write {TURN_END}, {BOS} or {EOS} here."
    group, usual = (using.group([user(t)], [[assistant(t)]]) for t in (text, "x"))
    assert using.decode(group.answers[0]) == text
    assert text in using.spell(group.prompt)
    controls = [[token for token in g.prompt + g.answers[0] if token >= 256] for g in (group, usual)]
    assert controls[0] == controls[1]


def test_the_users_template_is_saved_with_the_tokenizer(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "own.jinja").write_text("\ufeff" + CHATML)
    load_tokenizer(tmp_path / "base", tmp_path / "own.jinja").save_pretrained(tmp_path / "tuned")
    reloaded = Renderer(load_tokenizer(tmp_path / "tuned"))
    assert reloaded.prompt_ids([user("q")]) == renderer(chat=True).prompt_ids([user("q")])


@pytest.mark.parametrize("template", [None, "{% for %}", "chatml"])
def test_an_unusable_template_file_is_bad_input(tmp_path, template):
    tiny_tokenizer().save_pretrained(tmp_path)
    if template:
        (tmp_path / "own.jinja").write_text(template)
    with pytest.raises(InputError, match=r"model\.chat_template.*own\.jinja"):
        load_tokenizer(tmp_path, tmp_path / "own.jinja")


def test_a_folder_without_a_tokenizer_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
