"""Turns the values of a row into a prompt and its answers."""

import os
from collections import Counter
from contextlib import suppress
from typing import Any

from ...config.data import Columns
from ..render.renderer import Message
from ..rows import BadRow, ParsedRow, Row, WrongColumns, excerpt, without_padding
from . import labels, ranked_responses
from .arena import plain_battle
from .column_roles import plan_columns
from .columns import HOW_TO_MAP, ColumnRoles
from .media import refuse_media
from .messages import structure_of, text_of
from .reasoning import with_reasoning
from .row_values import Answer, RowValues

PromptAndAnswers = tuple[list[Message], list[list[Message]]]


class Shapes:
    """Parses the rows of one file into examples."""

    def __init__(self, kind: str, mapping: Columns) -> None:
        self.kind, self.mapping = kind, mapping
        #: A plan for each set of keys, as the rows of a JSON file need not agree on them.
        self.plans: dict[tuple[str, ...], ColumnRoles] = {}
        #: What was changed or assumed, for the user to be told.
        self.remarks: Counter[str] = Counter()
        self.labels: set[str] = set()

    def understand(self, row: Row) -> list[ParsedRow]:
        """Parse a row into examples: one, or one for each Self-Instruct instance. Raises `BadRow` or `LeftOut`."""
        values = row.values
        if isinstance(values, BadRow):
            raise values
        if isinstance(values, str | list):
            values = {"text" if isinstance(values, str) else "messages": values}
        if not isinstance(values, dict):
            raise BadRow(f"a row must be an object with named fields, not {excerpt(values)}")
        values = plain_battle(values, self.mapping)
        try:
            return self._examples(values, row)
        except BadRow:
            # In a Parquet file that mixes shapes, each row has the other shapes' columns as nulls.
            if row.padded and None in values.values():
                with suppress(BadRow):
                    examples = self._examples({key: value for key, value in values.items() if value is not None}, row)
                    self.remarks["have nulls in the usual columns, and were read from their other columns"] += 1
                    return examples
            raise

    def _examples(self, values: dict[str, Any], row: Row) -> list[ParsedRow]:
        keys = tuple(values)
        if keys not in self.plans:
            if len(self.plans) > 1000:
                self.plans.popitem()
            self.plans[keys] = plan_columns(keys, self.kind, self.mapping)
        plan = self.plans[keys]
        refuse_media(values, plan.media)
        if "instances" in plan.roles:
            return self._instances(plan, values)
        fields = {key: values[key] for key in plan.others}
        fields |= {name: column.of(values) for name, column in plan.renamed.items()}
        values = without_padding(values) if row.padded else values
        return [self._example(RowValues(plan, values, row.cells), fields)]

    def _instances(self, plan: ColumnRoles, values: dict[str, Any]) -> list[ParsedRow]:
        """Expand a Self-Instruct row, one instruction with a list of inputs and outputs, into an example for each."""
        column = plan.roles["instances"]
        instances = structure_of(column.of(values), column.key)
        if not (isinstance(instances, list) and instances and all(isinstance(item, dict) for item in instances)):
            raise BadRow("must be a list of objects with `input` and `output`", column.key)
        shared = {key: value for key, value in values.items() if key != column.key}
        return [example for item in instances for example in self.understand(Row("", shared | item))]

    def _example(self, row: RowValues, fields: dict[str, Any]) -> ParsedRow:
        roles = row.plan.roles
        if self.kind == "pretrain":
            return ParsedRow(text=text_of(row.raw("text"), str(roles["text"])), fields=fields)
        system = row.system()
        prompt, tools = row.opening(), row.tools()
        if roles.keys() & {"chosen", "rejected", "first", "responses"}:
            prompt, answers = self._pair(row, *self._compared(row, prompt))
            answers = answers[: {"preference": 2, "sft": 1, "prompts": 0}[self.kind]]
        elif self.kind == "prompts":
            prompt, reference = _before_last_answer(prompt, row.main_field)
            if reference and "answer" not in fields:
                fields["answer"] = reference
            answers = []
        else:
            prompt, answers = self._demonstration(row, prompt, bool(system))
        return ParsedRow(_with_system(row, prompt), answers, tools, fields)

    def in_order(self, row: RowValues) -> ParsedRow:
        """Parse a row with a first and a second answer, whatever its label says of them."""
        refuse_media(row.values, row.plan.media)
        prompt, answers = self._pair(row, row.opening(), [row.answer("first"), row.answer("second")])
        return ParsedRow(_with_system(row, prompt), answers, row.tools())

    def _demonstration(self, row: RowValues, turns: list[Message], has_system: bool) -> PromptAndAnswers:
        roles = row.plan.roles
        if "label" in roles:
            labels.check_thumb(row, self.mapping)
        if "text" in roles and len(turns) == 1:
            raise WrongColumns("plain text has no prompt and answer; it is data of the kind pretrain", row.main_field)
        # The turns of a prompt are given, not to be learnt.
        start = len(turns) if row.plan.prompt and "history" not in roles else 0
        turns = with_reasoning(row.completed(turns), row.raw("reasoning"))
        trained = [i for i in range(start, len(turns)) if turns[i]["role"] == "assistant" and "weight" not in turns[i]]
        if trained[:1] == [0] and not has_system and len(trained) > 1:
            del trained[0]  # the assistant speaks first, and nothing predicts that turn
        if not trained:
            raise BadRow("has no turn of the assistant to train on", row.main_field)
        if trained[-1] < len(turns) - 1:
            self.remarks["end with turns that are not trained on, which were removed"] += 1
        return turns[: trained[0]], [turns[trained[0] : trained[-1] + 1]]

    def _compared(self, row: RowValues, turns: list[Message]) -> tuple[list[Message], list[Answer]]:
        """The turns before the answers that the row compares, and those answers, the better one first."""
        roles, needs_order = row.plan.roles, self.kind != "prompts"
        if "responses" in roles and needs_order:
            return turns, ranked_responses.best_and_worst(row, self.remarks)
        if "responses" in roles:
            return turns, [
                ranked_responses.answer_at(row, ranked_responses.responses_of(row), index) for index in (0, 1)
            ]
        if "first" in roles:
            order = labels.better_first(row, self.mapping, self.labels) if needs_order else ["first", "second"]
            return turns, [row.answer(role) for role in order]
        if "chosen" in roles:
            return turns, [row.answer(role) for role in ("chosen", "rejected") if role in roles]
        # Only the rejected answer is named. The chosen one is all that follows the user's last turn.
        turns = row.completed(turns)
        end = max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        chosen = Answer(with_reasoning(turns[end:], row.raw("chosen_reasoning")), row.main_field)
        return turns[:end], [chosen, row.answer("rejected")]

    def _pair(self, row: RowValues, prompt: list[Message], compared: list[Answer]) -> PromptAndAnswers:
        """Split two answers, each of which may repeat the prompt, into the turns that they share and their own."""
        for turns, field, _ in compared:
            if not turns or turns[-1]["role"] != "assistant":
                raise BadRow("must end with a turn of the assistant", field)
        answers = [answer.turns for answer in compared]
        if all(answer.is_text for answer in compared):
            prompt, answers = self._without_repeated_text(row, prompt, answers)
        whole = []
        for answer in answers:
            repeats = answer[0]["role"] != "assistant" and not _continues(prompt, answer)
            system = prompt[:1] if prompt and prompt[0]["role"] == "system" != answer[0]["role"] else []
            whole.append(system + answer if repeats else prompt + answer)
        shared = min(map(len, whole)) - 1
        shared = next((i for i in range(shared) if whole[0][i] != whole[-1][i]), shared)
        if any(turns[shared]["role"] != "assistant" for turns in whole):
            problem = "the two conversations differ before the assistant answers, so they are not a pair"
            raise BadRow(problem, compared[0].field)
        return whole[0][:shared], [turns[shared:] for turns in whole]

    def _without_repeated_text(
        self, row: RowValues, prompt: list[Message], answers: list[list[Message]]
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
        return prompt, [[turn | {"content": turn["content"][len(start) :]}] for (turn,) in answers]


def _with_system(row: RowValues, prompt: list[Message]) -> list[Message]:
    if not (prompt and prompt[0]["role"] == "system"):
        prompt = row.system() + prompt
    if not prompt:
        raise BadRow("nothing comes before the assistant's first turn", row.main_field)
    return prompt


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
