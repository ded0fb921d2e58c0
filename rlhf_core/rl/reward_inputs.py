"""Turning prepared rows into what functions, services and judges score: sampled answers, or those of a trial."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.params import Params
from ..datasets.prepared import PreparedSplit, Record
from ..datasets.render.renderer import Message, Renderer
from ..rewards.interface import RewardInput
from ..trajectories import Group, Trajectory
from .prompt_fields import prompt_fields

#: A trial chooses its rows among this many, which are spread evenly over the prompts.
SCANNED_ROWS = 1000
MOST_TRIAL_ROWS = 16
#: A field with no more values than this sorts the rows into kinds, as `data_source` does.
MOST_KINDS = 8
#: The ways in which reward functions look for the right answer.
STYLES = ("{}", "<think>\nLet me see.\n</think>\n<answer>{}</answer>", "So it is \\boxed{{{0}}}.\n#### {0}", "No idea.")


def prompt_text(record: Record) -> str:
    """The last thing that the user said."""
    return next((message["content"] for message in reversed(record.prompt) if message["role"] == "user"), "")


def _episode(record: Record, text: str, **details: Any) -> RewardInput:
    messages = [*record.prompt, {"role": "assistant", "content": text}]
    return RewardInput(prompt_text(record), text, messages, record.fields, **details)


@dataclass(frozen=True)
class Scorable:
    """Answers as rewards read them. For an episode, that is its last turn with all before it as the prompt."""

    #: What the user asked in the prompt's row.
    asked: str
    record: Record
    group: Group
    #: The group's answers, decoded.
    texts: list[str]
    #: The record for a reward model's own template, which may know no tools.
    for_models: Record


def with_calls(message: Message) -> str:
    """A message's text, and a line for each of its tool calls."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    lines = [message["content"], *(f"{x['name']}({json.dumps(x['arguments'], ensure_ascii=False)})" for x in calls)]
    return "\n".join(filter(None, lines))


def _alternating(messages: list[Message]) -> list[Message]:
    """Write a conversation as plain turns of the user and the assistant, after any system prompt."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    runs = itertools.groupby(messages[len(system) :], lambda x: "assistant" if x["role"] == "assistant" else "user")
    return system + [{"role": role, "content": "\n\n".join(map(with_calls, run))} for role, run in runs]


def _last_turn(record: Record, played: Trajectory) -> Scorable:
    assert played.transcript and played.prompt
    start = played.last_turn_start
    before = replace(record, prompt=played.transcript.messages[:-1], tools=played.transcript.tools)
    group = Group(played.prompt + played.tokens[:start].tolist(), [played.tokens[start:]])
    for_models = replace(before, prompt=_alternating(before.prompt), tools=None)
    return Scorable(prompt_text(record), before, group, [played.text], for_models)


def scorables(records: Sequence[Record], samples: Sequence[Sequence[Trajectory]]) -> list[Scorable]:
    """Lay the answers out for rewards, in their order. Failed episodes are left out."""
    found = []
    for record, drawn in zip(records, samples, strict=True):
        if drawn[0].transcript:
            found += [_last_turn(record, each) for each in drawn if not each.has_failed]
        else:
            group = Group(record.group.prompt, [each.tokens for each in drawn])
            found.append(Scorable(prompt_text(record), record, group, [each.text for each in drawn], record))
    return found


def episodes_of(answers: Sequence[Scorable], renderer: Renderer, progress: tuple[int, int]) -> list[RewardInput]:
    episodes = []
    for each in answers:
        shared = {"rendered_prompt": renderer.spell(each.group.prompt), "progress": progress}
        for ids, text in zip(each.group.answers, each.texts, strict=True):
            last = int(ids[-1])
            ending = renderer.spell([last]) if last in renderer.stop_ids else ""
            episode = _episode(each.record, text, completion_ids=ids, ending=ending, **shared)
            episodes.append(replace(episode, prompt=each.asked))
    return episodes


def _spread(root: Path, kind: str, count: int) -> list[Record]:
    rows = PreparedSplit(root / "data/prepared" / kind, "train")
    return rows.take(range(0, len(rows), max(1, len(rows) // count))[:count])


def varied_prompts(root: Path) -> list[Record]:
    """Choose a few training prompts, with one of each kind. They depend on nothing but the data."""
    records = _spread(root, "prompts", SCANNED_ROWS)
    chosen = list(range(min(2, len(records))))
    for name in dict.fromkeys(name for record in records for name in record.fields):
        values = [json.dumps(record.fields.get(name)) for record in records]
        kinds = list(dict.fromkeys(values))
        chosen += map(values.index, kinds if len(kinds) <= MOST_KINDS else {"null"}.intersection(kinds))
    return [records[index] for index in list(dict.fromkeys(chosen))[:MOST_TRIAL_ROWS]]


class TrialAnswers:
    """Answers to real prompts, from before there is a model to write any."""

    def __init__(self, root: Path, tokenizer: Any) -> None:
        self.root = root
        self.tokenizer = tokenizer
        self.records = varied_prompts(root)
        self.known_fields = prompt_fields(root)

    def _answered(self, record: Record, texts: Sequence[str]) -> list[RewardInput]:
        prompt = self.tokenizer.decode(record.group.prompt)
        encoded = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        pairs = zip(texts, encoded, strict=True)
        shared = {"rendered_prompt": prompt, "known_fields": self.known_fields}
        return [_episode(record, text, completion_ids=ids, **shared) for text, ids in pairs]

    @staticmethod
    def _styled(record: Record) -> list[str]:
        reference = str(next(iter(_episode(record, "").references), 1))
        return [style.format(reference) for style in STYLES]

    def made_up(self) -> list[RewardInput]:
        """Answer each prompt rightly in several styles, and once wrongly."""
        return [episode for record in self.records for episode in self._answered(record, self._styled(record))]

    def batches(self, params: Params) -> list[list[RewardInput]]:
        """Make batches for a trial. A function that works in training should cope with at least one of them."""
        # The SFT data is the best guess at what the policy will write.
        taught = [row.answers[0][-1]["content"] for row in _spread(self.root, "sft", 16) if row.answers]
        likely = itertools.cycle([text for text in taught if text] or self._styled(self.records[0]))
        digits = itertools.cycle("123456789")
        size = params.ppo.samples
        step = list(itertools.islice(itertools.cycle(self.records), params.ppo.rollout_batch_size // size))
        return [
            self._batch(self.records, likely, max(2, size)),
            self.made_up(),
            self._batch(self.records, digits, params.rollout.samples_per_prompt),
            self._batch(self.records, likely, params.rollout.samples_per_prompt),
            self._batch(step, likely, size),
        ]

    def _batch(self, records: Sequence[Record], texts: Iterator[str], each: int) -> list[RewardInput]:
        return [answer for record in records for answer in self._answered(record, list(itertools.islice(texts, each)))]
