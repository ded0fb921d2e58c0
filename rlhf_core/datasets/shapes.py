"""Turns the values of a row into a prompt and its answers."""

import os
import re
from collections import Counter
from typing import Any

from ..config.data import Columns
from .chat import Message
from .columns import HOW_TO_MAP, Column, Plan, candidate_suffix, normalised, plan_columns
from .messages import conversation_in_cell, is_blank, messages_of, structure_of, text_of, tools_of, transcript, turns_of
from .rows import BadRow, Example, LeftOut, Row, WrongColumns, excerpt

PromptAndAnswers = tuple[list[Message], list[list[Message]]]
_TIES = ("tie", "tie_(bothbad)", "equal", "draw", "same", "both", "neither")
_NAMED_WINNER = re.compile(r"(?:(?:model|output|response|answer|completion)_?)?\(?([012ab])\)?")


class UnclearLabel(WrongColumns):
    """A preference label names neither answer. Never dropped as a bad row, as it casts doubt on the other labels."""


class Shapes:
    """Parses the rows of one file into examples."""

    def __init__(self, kind: str, mapping: Columns) -> None:
        self.kind, self.mapping = kind, mapping
        #: A plan for each set of keys, as the rows of a JSON file need not agree on them.
        self.plans: dict[tuple[str, ...], Plan] = {}
        #: What was changed or assumed, for the user to be told.
        self.remarks: Counter[str] = Counter()
        self.labels: set[str] = set()

    def understand(self, row: Row) -> list[Example]:
        """Parse a row into examples: one, or one for each Self-Instruct instance. Raises `BadRow` or `LeftOut`."""
        values = row.values
        if isinstance(values, BadRow):
            raise values
        if isinstance(values, str | list):
            values = {"text" if isinstance(values, str) else "messages": values}
        if not isinstance(values, dict):
            raise BadRow(f"a row must be an object with named fields, not {excerpt(values)}")
        keys = tuple(values)
        if keys not in self.plans:
            if len(self.plans) > 1000:
                self.plans.popitem()
            self.plans[keys] = plan_columns(keys, self.kind, self.mapping)
        plan = self.plans[keys]
        for key in plan.media:
            if isinstance(values[key], list | dict) and values[key]:
                raise BadRow("only text is supported, and the row would lose its meaning without this", key)
        if "instances" in plan.roles:
            return self._instances(plan, values)
        return [self._example(plan, _Values(plan, values, row.cells))]

    def _instances(self, plan: Plan, values: dict[str, Any]) -> list[Example]:
        """Expand a Self-Instruct row, one instruction with a list of inputs and outputs, into an example for each."""
        column = plan.roles["instances"]
        instances = structure_of(column.of(values), column.key)
        if not (isinstance(instances, list) and instances and all(isinstance(item, dict) for item in instances)):
            raise BadRow("must be a list of objects with `input` and `output`", column.key)
        shared = {key: value for key, value in values.items() if key != column.key}
        return [example for item in instances for example in self.understand(Row("", shared | item))]

    def _example(self, plan: Plan, row: "_Values") -> Example:
        roles = plan.roles
        fields = {key: row.values[key] for key in plan.others}
        if self.kind == "pretrain":
            return Example(text=text_of(row.raw("text"), str(roles["text"])), fields=fields)
        system = row.system()
        prompt, tools = row.opening(), row.tools()
        if "chosen" in roles or "first" in roles:
            prompt, answers = self._pair(row, prompt)
            answers = answers[: {"preference": 2, "sft": 1, "prompts": 0}[self.kind]]
        elif self.kind == "prompts":
            prompt, reference = _before_last_answer(prompt, row.main_field)
            if reference and "answer" not in fields:
                fields["answer"] = reference
            answers = []
        else:
            prompt, answers = self._demonstration(row, prompt, bool(system))
        if system and not (prompt and prompt[0]["role"] == "system"):
            prompt = system + prompt
        if not prompt:
            raise BadRow("nothing comes before the assistant's first turn", row.main_field)
        return Example(prompt, answers, tools, fields)

    def _demonstration(self, row: "_Values", turns: list[Message], has_system: bool) -> PromptAndAnswers:
        roles = row.plan.roles
        if "label" in roles:
            self._check_thumb(_label(str(row.raw("label"))))
        if "text" in roles and len(turns) == 1:
            raise WrongColumns("plain text has no prompt and answer; it is data of the kind pretrain", row.main_field)
        start = 0
        if "answer" in roles and not ("messages" in roles and turns and turns[-1]["role"] == "assistant"):
            if row.plan.prompt and "history" not in roles:
                start = len(turns)  # the turns of a prompt are given, not to be learnt
            answer = row.answer("answer")
            turns = turns + (answer[len(turns) :] if answer[: len(turns)] == turns else answer)
        trained = [i for i in range(start, len(turns)) if turns[i]["role"] == "assistant" and "weight" not in turns[i]]
        if trained[:1] == [0] and not has_system and len(trained) > 1:
            del trained[0]  # the assistant speaks first, and nothing predicts that turn
        if not trained:
            raise BadRow("has no turn of the assistant to train on", row.main_field)
        if trained[-1] < len(turns) - 1:
            self.remarks["end with turns that are not trained on, which were removed"] += 1
        return turns[: trained[0]], [turns[trained[0] : trained[-1] + 1]]

    def _check_thumb(self, label: str) -> None:
        if label in map(_label, self.mapping.second_wins or ["false"]):
            raise LeftOut("thumbs_down")
        if label in ("0", "-1") and not self.mapping.second_wins:
            self.remarks[f"have the label {label} and are trained on; `second_wins` names the labels to leave out"] += 1

    def _pair(self, row: "_Values", prompt: list[Message]) -> PromptAndAnswers:
        names = [role for role in ("chosen", "rejected") if role in row.plan.roles] or self._ranked(row)
        field = str(row.plan.roles[names[0]])
        answers = [row.answer(name) for name in names]
        for name, answer in zip(names, answers, strict=True):
            if not answer or answer[-1]["role"] != "assistant":
                raise BadRow("must end with a turn of the assistant", str(row.plan.roles[name]))
        if all(isinstance(row.get(name), str) and len(a) == 1 for name, a in zip(names, answers, strict=True)):
            prompt, answers = self._without_repeated_text(row, prompt, answers)
        whole = []
        for answer in answers:
            repeats = answer[0]["role"] != "assistant" and not _continues(prompt, answer)
            system = prompt[:1] if prompt and prompt[0]["role"] == "system" != answer[0]["role"] else []
            whole.append(system + answer if repeats else prompt + answer)
        shared = min(map(len, whole)) - 1
        shared = next((i for i in range(shared) if whole[0][i] != whole[-1][i]), shared)
        if any(turns[shared]["role"] != "assistant" for turns in whole):
            raise BadRow("the two conversations differ before the assistant answers, so they are not a pair", field)
        return whole[0][:shared], [turns[shared:] for turns in whole]

    def _without_repeated_text(
        self, row: "_Values", prompt: list[Message], answers: list[list[Message]]
    ) -> PromptAndAnswers:
        texts = [answer[0]["content"] for answer in answers]
        if prompt:
            start = prompt[-1]["content"]
            rests = [text.removeprefix(start) for text in texts]
            mid_word = start[-1:].isalnum() and start[-1:].isascii() and any(rest[:1].isalnum() for rest in rests)
            repeated = start and all(text.startswith(start) for text in texts) and all(map(str.strip, rests))
            if len(texts) < 2 or not repeated or mid_word:
                return prompt, answers
            self.remarks["repeat the prompt at the start of both answers, where it was removed"] += 1
        else:
            common = os.path.commonprefix(texts) if len(texts) > 1 else ""  # noqa: RUF071 (of texts)
            start = common[: max(common.rfind(" "), common.rfind("\n"), 0)].rstrip()
            if not start or any(plan.prompt for plan in self.plans.values()):
                keys = ", ".join(map(repr, row.values))
                problem = f"there is no prompt. The columns found are: {keys}"
                raise WrongColumns(f"{problem}. Name the prompt's {HOW_TO_MAP} prompt=NAME")
            prompt = [{"role": "user", "content": start}]
            self.remarks["have no prompt column, so the words that start both answers are the prompt"] += 1
        return prompt, [[{"role": "assistant", "content": text[len(start) :]}] for text in texts]

    def _ranked(self, row: "_Values") -> list[str]:
        """The roles `first` and `second`, the better one first."""
        mapping, roles = self.mapping, row.plan.roles
        if self.kind == "prompts":
            return ["first", "second"]
        if is_blank(row.raw("label")):
            raise BadRow("has no value", str(roles["label"]))
        written = text_of(row.raw("label"), str(roles["label"]))
        label = _label(written)
        if label in map(_label, mapping.tie):
            raise LeftOut("tie")
        if mapping.first_wins:
            wins = [label in map(_label, values) for values in (mapping.first_wins, mapping.second_wins)]
        else:
            wins = [self._label_names(label, roles[role], roles) for role in ("first", "second")]
            self.labels.add(label)
        if any(wins):
            return ["first", "second"] if wins[0] else ["second", "first"]
        if label in _TIES:
            raise LeftOut("tie")
        raise UnclearLabel(
            f"which of `{roles['first']}` and `{roles['second']}` the label {excerpt(written)} prefers would be a "
            f"guess. List the values of first_wins, second_wins and tie {HOW_TO_MAP} first_wins=VALUE",
            str(roles["label"]),
        )

    @staticmethod
    def _label_names(label: str, column: Column, roles: dict[str, Column]) -> bool:
        """Whether the label names this column. With 0 and 1, a plain `label` could as well mean "the first won"."""
        if label == normalised(str(column)):
            return True
        counts_from_zero = candidate_suffix(roles["first"]) == "0"
        if counts_from_zero and normalised(roles["label"].key) in ("label", "preference"):
            return False
        named = _NAMED_WINNER.fullmatch(label)
        return bool(named and named[1] == candidate_suffix(column))


def _label(text: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", "_".join(text.casefold().split()))


def _continues(prompt: list[Message], answer: list[Message]) -> bool:
    """Whether an answer that starts with the user's turn follows the prompt, and does not repeat it."""
    first_question = next((message for message in prompt if message["role"] == "user"), None)
    return bool(prompt) and prompt[-1]["role"] == "assistant" and first_question not in answer


def _before_last_answer(turns: list[Message], field: str) -> tuple[list[Message], str | None]:
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    if not turns:
        raise BadRow("has no messages", field)
    return turns[:end], turns[-1]["content"] if end < len(turns) else None


class _Values:
    """One row's values, by role."""

    def __init__(self, plan: Plan, values: dict[str, Any], cells: bool) -> None:
        self.plan, self.values, self.cells = plan, values, cells
        self._after_cue = False

    @property
    def main_field(self) -> str:
        roles = self.plan.roles
        return str(next(iter([*self.plan.prompt, *(roles[r] for r in roles if r not in ("system", "tools"))])))

    def raw(self, role: str) -> Any:
        return self.plan.roles[role].of(self.values) if role in self.plan.roles else None

    def get(self, role: str) -> Any:
        return self._parsed(self.plan.roles[role])

    def _parsed(self, column: Column) -> Any:
        value = column.of(self.values)
        return conversation_in_cell(value, column.key) if self.cells and isinstance(value, str) else value

    def system(self) -> list[Message]:
        if is_blank(value := self.raw("system")):
            return []
        return [{"role": "system", "content": text_of(value, str(self.plan.roles["system"]))}]

    def tools(self) -> Any:
        if "tools" in self.plan.roles:
            return tools_of(self.raw("tools"), str(self.plan.roles["tools"]))
        request = self.plan.prompt[0].of(self.values) if self.plan.prompt else None  # OpenAI's preference format
        return tools_of(request.get("tools"), f"{self.plan.prompt[0]}.tools") if isinstance(request, dict) else None

    def answer(self, role: str) -> list[Message]:
        value = self.get(role)
        if self._after_cue and isinstance(value, str):
            value = value.removeprefix(" ")
        return messages_of(value, str(self.plan.roles[role]), "assistant")

    def opening(self) -> list[Message]:
        """The row's messages, without those of its system and answer columns."""
        roles, history = self.plan.roles, self.raw("history")
        turns = [] if is_blank(history) else turns_of(history, str(roles["history"]))
        if self.plan.prompt:
            return turns + self._prompt()
        if "messages" in roles:
            return turns + turns_of(self.raw("messages"), str(roles["messages"]))
        if "text" in roles:
            return messages_of(self.raw("text"), str(roles["text"]), "user")
        return turns

    def _prompt(self) -> list[Message]:
        first, *more = self.plan.prompt
        value, context = self._parsed(first), self.raw("context")
        if isinstance(value, list | dict) and not more:
            return messages_of(value, str(first), "user")
        parts = [text_of(value, str(first))]
        for column in more:
            if not is_blank(extra := column.of(self.values)):
                parts.append(text_of(extra, str(column)))
        if not is_blank(context):
            text = text_of(context, str(self.plan.roles["context"]))
            if not (normalised(first.key) == "prompt" and text in parts[0]):  # a `prompt` may be the finished text
                parts.append(text)
        text = "\n\n".join(filter(None, parts))
        turns = transcript(text) or [{"role": "user", "content": text}]
        if len(turns) > 1 and turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip():
            self._after_cue = True
            turns.pop()
        return turns
