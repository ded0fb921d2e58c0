"""Seeded properties over generated conversations and generated damage."""

import contextlib
import itertools

import pytest
from data_kit import CONTAINERS, Heard, assistant, renderer, show, system, user, write
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf_core.config.data import DataSettings, Source
from rlhf_core.datasets.io.locations import local_file
from rlhf_core.datasets.mixing import quotas
from rlhf_core.datasets.reading import RowCounts, read_parsed_rows
from rlhf_core.datasets.rows import ParsedRow
from rlhf_core.datasets.tokenising import Tokeniser
from rlhf_core.errors import InputError

AWKWARD = ["007", "NA", "None", "1.50", "null", " lead", "trail ", 'a,"b";c\td', "two\n\nlines", "=1+1", "[1]", "é中😀"]
letters = st.characters(exclude_categories=("Cc", "Cs", "Cn"), include_characters="\n\t")
texts = st.one_of(st.sampled_from(AWKWARD), st.text(letters, min_size=1, max_size=20).filter(str.strip))
histories = st.lists(st.tuples(texts, texts), max_size=2)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def turns(exchanges):
    return [message for question, answer in exchanges for message in (user(question), assistant(answer))]


def sharegpt(messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


def transcript(messages):
    return "".join(f"\n\n{'Human' if m['role'] == 'user' else 'Assistant'}: {m['content']}" for m in messages)


def demonstration_shapes(rule, history, question, answer):
    head, chat = [system(rule)] if rule else [], turns([*history, (question, answer)])
    parts = [m | {"content": [{"type": "text", "text": t} for t in (m["content"][:1], m["content"][1:])]} for m in chat]
    yield {"messages": head + chat}
    yield {"system": rule, "messages": parts}
    yield {"conversations": sharegpt(head + chat)}
    yield {
        "system": rule,
        "history": [list(h) for h in history],
        "instruction": question,
        "input": "",
        "output": answer,
    }
    yield {"prompt": head + chat[:-1], "completion": chat[-1:]}
    yield {"system": rule, "text": transcript(chat)}
    if not history:
        yield {"system_prompt": rule, "question": question, "response": answer}
        yield {"system": rule, "prompt": question, "completion": answer}
        yield {"system": rule, "question": question, "answer": answer}


def pair_shapes(rule, history, question, good, bad):
    head, chat = [system(rule)] if rule else [], [*turns(history), user(question)]
    prompt, chosen, rejected = head + chat, [assistant(good)], [assistant(bad)]
    yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    yield {"chosen": prompt + chosen, "rejected": prompt + rejected}
    yield {"prompt": question, "chosen": prompt + chosen, "rejected": prompt + rejected}
    yield {"input": {"messages": prompt}, "preferred_output": chosen, "non_preferred_output": rejected}
    yield {"conversations": sharegpt(prompt), "chosen": sharegpt(chosen)[0], "rejected": sharegpt(rejected)[0]}
    yield {"system": rule, "chosen": transcript(chat + chosen), "rejected": transcript(chat + rejected)}
    yield {"system": rule, "prompt": transcript(chat) + "\n\nAssistant:", "chosen": " " + good, "rejected": " " + bad}
    alpaca = {"system": rule, "history": [list(h) for h in history], "instruction": question}
    yield alpaca | {"chosen": good, "rejected": bad}
    yield alpaca | {"output_1": bad, "output_2": good, "label": 2}


def sequences(folder, kind, shapes):
    """For every shape in every container, the token sequences that it gives."""
    for (number, row), container in itertools.product(enumerate(shapes), CONTAINERS):
        file = local_file(folder, write(folder / f"{number}.{container}", [row]))
        ((_, parsed),) = read_parsed_rows(file, Source(kind=kind, path=file.name), False, RowCounts(), Heard())
        group = renderer(chat=True).group(parsed.prompt, parsed.answers, parsed.tools)
        yield (container, row), [group.prompt + answer for answer in group.answers]


def template_ids(rule, history, question, answer):
    messages = [system(rule)] * bool(rule) + turns([*history, (question, answer)])
    return renderer(chat=True).tokenizer.apply_chat_template(messages, return_dict=False)[:-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded(6)
@given(st.just("") | texts, histories, texts, texts)
def test_a_conversation_gives_the_same_tokens_in_every_shape_and_container(folder, rule, history, question, answer):
    wanted = [template_ids(rule, history, question, answer)]
    for written, ids in sequences(folder, "sft", demonstration_shapes(rule, history, question, answer)):
        assert ids == wanted, written


@seeded(6)
@given(st.just("") | texts, histories, texts, texts, texts)
def test_a_pair_gives_the_same_tokens_in_every_shape_and_container(folder, rule, history, question, good, bad):
    good = "Yes" + good  # answers that both start with the prompt are read as repeating it
    wanted = [template_ids(rule, history, question, answer) for answer in (good, bad)]
    for written, ids in sequences(folder, "preference", pair_shapes(rule, history, question, good, bad)):
        assert ids == wanted, written


@seeded(40)
@given(histories, texts, texts, st.integers(8, 250))
def test_a_cut_row_fits_and_trains_on_the_start_of_its_answers(history, question, answer, max_length):
    chat, messages = renderer(chat=True), turns([*history, (question, answer)])
    counts = RowCounts()
    batch = [(0, "a", ParsedRow(messages[:1], [messages[1:]]))]
    records = [record for _, record in Tokeniser(chat, DataSettings(max_length=max_length), counts).records(batch)]
    whole = chat.group(messages[:1], [messages[1:]])
    if not records:
        assert counts.dropped == {"too_long": 1} and whole.tokens > max_length
        return
    group = records[0].group
    assert len(group.prompt) >= 1 and group.tokens <= max_length and group.trained_tokens >= 1
    assert group.answers[0] == whole.answers[0][: len(group.answers[0])]
    assert group.prompt == whole.prompt
    assert group.trained is None or (
        group.trained[0][-1] and group.trained[0] == whole.trained[0][: len(group.answers[0])]
    )


@seeded(100)
@given(
    st.lists(st.tuples(st.integers(0, 500), st.floats(0.01, 10)), min_size=1, max_size=4),
    st.none() | st.integers(1, 900),
)
def test_quotas_drop_rows_only_for_the_cap_and_share_it_by_weight(sources, cap):
    sizes, weights = zip(*sources, strict=True)
    counts = quotas(sizes, weights, cap)
    assert sum(counts) == min(cap or sum(sizes), sum(sizes))
    for count, size, weight in zip(counts, sizes, weights, strict=True):
        assert count <= size
        if count < size:  # then no other source has more for its weight, rounding aside
            assert all(
                (other - 1.01) / share <= (count + 1.01) / weight for other, share in zip(counts, weights, strict=True)
            )


KEYS = ["prompt", "input", "output", "chosen", "rejected", "messages", "history", "tools", "label", "system", "text"]
KEYS += ["instances", "output_1", "output_2", "role", "content", "tool_calls", "function", "name", "weight"]
leaves = st.sampled_from([None, True, 0, 1.5, "", "user", "assistant", "a b", "[", "Human: a\n\nAssistant:", [], {}])
values = st.recursive(
    leaves | st.sampled_from([system("s"), user("q"), assistant("a"), [user("q"), assistant("a")]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)
STARTS = [
    {},
    {"prompt": "q", "output": "a"},
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"messages": [user("q")]},
]


@seeded(300)
@given(st.sampled_from(STARTS), st.dictionaries(st.sampled_from(KEYS[:14]), values, max_size=3))
def test_any_row_is_understood_or_refused(folder, start, changes):
    path = write(folder / "any.jsonl", [start | changes])
    for kind in ("sft", "preference", "prompts"):
        with contextlib.suppress(InputError):
            for row in show(path, kind):
                messages = [m for key in row.keys() - {"tools"} for m in row[key]]
                assert messages and all(isinstance(message["content"], str) for message in messages)


@seeded(200)
@given(st.sampled_from(CONTAINERS), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 40))
def test_a_damaged_file_is_read_or_refused(folder, container, where, inserted, removed):
    path = write(folder / f"damaged.{container}", [{"prompt": "Café?", "response": 'a "b"\nc'}] * 2)
    content, at = path.read_bytes(), int(where * path.stat().st_size)
    with contextlib.suppress(InputError):
        assert show(write(path, content[:at] + inserted + content[at + removed :]))
