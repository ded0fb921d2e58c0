"""Parses a raw row of any shape into a prompt and its answers."""

import os
from collections import Counter
from contextlib import suppress
from typing import Any

from ...config.data import Columns
from ..rows import BadRow, Message, ParsedRow, RawRow, WrongColumns, excerpt, without_padding
from . import labels, ranked_responses
from .arena import rewrite_battle
from .column_roles import HOW_TO_MAP, ColumnRoles, assign_roles
from .media import refuse_media
from .raw_values import parse_structure, to_text
from .reasoning import with_reasoning
from .row_values import RowValues, WrittenAnswer

PromptAndAnswers = tuple[list[Message], list[list[Message]]]

#: A row with any of these roles compares answers.
_COMPARING_ROLES = {"chosen", "rejected", "first", "responses"}
#: How many of the compared answers each kind of data keeps, starting with the better one.
_ANSWERS_KEPT = {"preference": 2, "sft": 1, "prompts": 0}
_MAX_CACHED_PLANS = 1000


class RowParser:
    """Parses the rows of one file as one kind of data."""

    def __init__(self, kind: str, mapping: Columns) -> None:
        self.kind = kind
        self.mapping = mapping
        #: A plan for each set of columns, as the rows of a JSON file need not agree on them.
        self.plans: dict[tuple[str, ...], ColumnRoles] = {}
        #: What was changed or assumed, for the user to be told.
        self.remarks: Counter[str] = Counter()
        #: The labels that were read without a mapping.
        self.labels: set[str] = set()

    def parse(self, row: RawRow) -> list[ParsedRow]:
        """Parse a row. It gives one parsed row, or one for each Self-Instruct instance. Raises `BadRow`, `LeftOut`."""
        values = rewrite_battle(_named_values(row), self.mapping)
        try:
            return self._parse_values(values, row)
        except BadRow:
            # In a Parquet file that mixes shapes, each row has the other shapes' columns as nulls.
            if row.padded and None in values.values():
                without_nulls = {key: value for key, value in values.items() if value is not None}
                with suppress(BadRow):
                    parsed_rows = self._parse_values(without_nulls, row)
                    self.remarks["have nulls in the usual columns, and were read from their other columns"] += 1
                    return parsed_rows
            raise

    def in_order(self, row: RowValues) -> ParsedRow:
        """Parse a row with a first and a second answer, and keep that order whatever its label says."""
        refuse_media(row.values, row.plan.media)
        prompt, answers = self._split_pair(row, row.opening(), [row.answer("first"), row.answer("second")])
        return ParsedRow(_with_system(row, prompt), answers, row.tools())

    def _plan_for(self, keys: tuple[str, ...]) -> ColumnRoles:
        if keys not in self.plans:
            if len(self.plans) > _MAX_CACHED_PLANS:
                self.plans.popitem()
            self.plans[keys] = assign_roles(keys, self.kind, self.mapping)
        return self.plans[keys]

    def _parse_values(self, values: dict[str, Any], row: RawRow) -> list[ParsedRow]:
        plan = self._plan_for(tuple(values))
        refuse_media(values, plan.media)
        if "instances" in plan.roles:
            return self._parse_instances(plan, values)

        fields = {key: values[key] for key in plan.others}
        fields |= {role: column.read(values) for role, column in plan.renamed.items()}
        if row.padded:
            values = without_padding(values)
        return [self._parse_by_roles(RowValues(plan, values, row.cells), fields)]

    def _parse_instances(self, plan: ColumnRoles, values: dict[str, Any]) -> list[ParsedRow]:
        """Expand a Self-Instruct row, one instruction with a list of inputs and outputs, into a row for each."""
        column = plan.roles["instances"]
        instances = parse_structure(column.read(values), column.key)
        if not (isinstance(instances, list) and instances and all(isinstance(item, dict) for item in instances)):
            raise BadRow("must be a list of objects with `input` and `output`", column.key)

        shared = {key: value for key, value in values.items() if key != column.key}
        parsed_rows = []
        for instance in instances:
            parsed_rows += self.parse(RawRow("", shared | instance))
        return parsed_rows

    def _parse_by_roles(self, row: RowValues, fields: dict[str, Any]) -> ParsedRow:
        if self.kind == "pretrain":
            return ParsedRow(text=to_text(row.raw("text"), row.field("text")), fields=fields)

        has_system = bool(row.system())
        turns = row.opening()
        tools = row.tools()
        if row.plan.roles.keys() & _COMPARING_ROLES:
            turns, compared = self._compared_answers(row, turns)
            prompt, answers = self._split_pair(row, turns, compared)
            answers = answers[: _ANSWERS_KEPT[self.kind]]
        elif self.kind == "prompts":
            prompt, reference_answer = _split_off_last_answer(turns, row.main_field)
            if reference_answer:
                fields.setdefault("answer", reference_answer)
            answers = []
        else:
            prompt, answers = self._split_demonstration(row, turns, has_system)
        return ParsedRow(_with_system(row, prompt), answers, tools, fields)

    def _split_demonstration(self, row: RowValues, turns: list[Message], has_system: bool) -> PromptAndAnswers:
        """Split a conversation for SFT. Its answer runs from the first trained turn to the last."""
        if row.has("label"):
            labels.check_thumb(row, self.mapping)
        if row.has("text") and len(turns) == 1:
            raise WrongColumns("plain text has no prompt and answer; it is data of the kind pretrain", row.main_field)

        first_trainable = 0
        if row.plan.prompt and not row.has("history"):  # the turns of a prompt are given, and not to be learnt
            first_trainable = len(turns)
        turns = with_reasoning(row.with_answer(turns), row.raw("reasoning"))
        trained = [index for index in range(first_trainable, len(turns)) if _is_trained_turn(turns[index])]
        if len(trained) > 1 and trained[0] == 0 and not has_system:
            del trained[0]  # the assistant speaks first, and nothing predicts that turn
        if not trained:
            raise BadRow("has no turn of the assistant to train on", row.main_field)

        start = trained[0]
        end = trained[-1] + 1
        if end < len(turns):
            self.remarks["end with turns that are not trained on, which were removed"] += 1
        return turns[:start], [turns[start:end]]

    def _compared_answers(self, row: RowValues, turns: list[Message]) -> tuple[list[Message], list[WrittenAnswer]]:
        """Return the turns before the answers that the row compares, and those answers, the better one first."""
        order_matters = self.kind != "prompts"
        if row.has("responses"):
            responses = self._chosen_responses(row)
            # Other answers to the same question do not follow the conversation's own answer. A follow-up question does.
            if turns and all(_starts_with_assistant(response.turns) for response in responses):
                turns, _ = _split_off_last_answer(turns, row.main_field)
            return turns, responses
        if row.has("first"):
            roles = ["first", "second"]
            if order_matters:
                roles = labels.order_by_label(row, self.mapping, self.labels)
            return turns, [row.answer(role) for role in roles]
        if row.has("chosen"):
            return turns, [row.answer(role) for role in ("chosen", "rejected") if row.has(role)]

        # Only the rejected answer has a column. The chosen one is all that follows the user's last turn.
        turns = row.with_answer(turns)
        user_turn_ends = [index + 1 for index, turn in enumerate(turns) if turn["role"] == "user"]
        prompt_end = max(user_turn_ends, default=0)
        chosen_turns = with_reasoning(turns[prompt_end:], row.raw("chosen_reasoning"))
        return turns[:prompt_end], [WrittenAnswer(chosen_turns, row.main_field), row.answer("rejected")]

    def _chosen_responses(self, row: RowValues) -> list[WrittenAnswer]:
        """Return those of a list of responses that this kind of data needs, the better one first."""
        if self.kind == "prompts":
            return ranked_responses.first_responses(row, 2)
        if self.kind == "sft" and ranked_responses.has_only_one(row):
            return ranked_responses.first_responses(row, 1)
        return ranked_responses.best_and_worst(row, self.remarks)

    def _split_pair(self, row: RowValues, prompt: list[Message], compared: list[WrittenAnswer]) -> PromptAndAnswers:
        """Split compared answers, each of which may repeat the prompt, into the turns that they share and their own."""
        for answer in compared:
            if not answer.turns or answer.turns[-1]["role"] != "assistant":
                raise BadRow("must end with a turn of the assistant", answer.field)

        answers = [answer.turns for answer in compared]
        if all(answer.is_text for answer in compared):
            prompt, answers = self._separate_prompt_text(row, prompt, answers)

        conversations = [_whole_conversation(prompt, answer) for answer in answers]
        shared = _count_shared_turns(conversations)
        if any(turns[shared]["role"] != "assistant" for turns in conversations):
            problem = "the two conversations differ before the assistant answers, so they are not a pair"
            raise BadRow(problem, compared[0].field)
        return conversations[0][:shared], [turns[shared:] for turns in conversations]

    def _separate_prompt_text(
        self, row: RowValues, prompt: list[Message], answers: list[list[Message]]
    ) -> PromptAndAnswers:
        """Take the prompt's text off the start of answers that are plain text. If there is no prompt, find it there."""
        texts = [turn["content"] for (turn,) in answers]
        if prompt:
            prompt_text = prompt[-1]["content"]
            if not _both_repeat(prompt_text, texts):
                return prompt, answers
            self.remarks["repeat the prompt at the start of both answers, where it was removed"] += 1
        else:
            prompt_text = _shared_first_words(texts)
            other_rows_have_prompts = any(plan.prompt for plan in self.plans.values())
            if not prompt_text or other_rows_have_prompts:
                keys = ", ".join(map(repr, row.values))
                problem = f"there is no prompt. The columns found are: {keys}"
                raise WrongColumns(f"{problem}. Name the prompt's {HOW_TO_MAP} prompt=NAME")
            prompt = [{"role": "user", "content": prompt_text}]
            self.remarks["have no prompt column, so the words that start both answers are the prompt"] += 1
        return prompt, [[turn | {"content": turn["content"].removeprefix(prompt_text)}] for (turn,) in answers]


def _named_values(row: RawRow) -> dict[str, Any]:
    """Return a row's values by column. A row that is only a text, or only a list of messages, gets a column for it."""
    values = row.values
    if isinstance(values, BadRow):
        raise values
    if isinstance(values, str):
        return {"text": values}
    if isinstance(values, list):
        return {"messages": values}
    if not isinstance(values, dict):
        raise BadRow(f"a row must be an object with named fields, not {excerpt(values)}")
    return values


def _is_trained_turn(turn: Message) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn


def _starts_with_assistant(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] == "assistant"


def _starts_with_system(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] == "system"


def _with_system(row: RowValues, prompt: list[Message]) -> list[Message]:
    """Put the system column before a prompt that has no system message. Raises `BadRow` if the prompt stays empty."""
    if not _starts_with_system(prompt):
        prompt = row.system() + prompt
    if not prompt:
        raise BadRow("nothing comes before the assistant's first turn", row.main_field)
    return prompt


def _split_off_last_answer(turns: list[Message], field: str) -> tuple[list[Message], str | None]:
    """Return a conversation without the assistant's turns at its end, and the text of the last of those."""
    if not turns:
        raise BadRow("has no messages", field)
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    if end == len(turns):
        return turns, None
    return turns[:end], turns[-1]["content"]


def _whole_conversation(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Join a prompt and an answer. An answer that is a whole conversation takes only the prompt's system message."""
    if answer[0]["role"] == "assistant" or _is_follow_up(prompt, answer):
        return prompt + answer
    if _starts_with_system(prompt) and not _starts_with_system(answer):
        return prompt[:1] + answer
    return answer


def _is_follow_up(prompt: list[Message], answer: list[Message]) -> bool:
    """Whether an answer that starts with the user's turn goes on from the prompt, and does not repeat it."""
    if not prompt or prompt[-1]["role"] != "assistant":
        return False
    first_question = next((message for message in prompt if message["role"] == "user"), None)
    return first_question not in answer


def _count_shared_turns(conversations: list[list[Message]]) -> int:
    """Count the turns that one or two conversations start with alike. Each keeps at least one turn of its own."""
    first = conversations[0]
    last = conversations[-1]
    limit = min(len(first), len(last)) - 1
    shared = 0
    while shared < limit and first[shared] == last[shared]:
        shared += 1
    return shared


def _both_repeat(prompt_text: str, texts: list[str]) -> bool:
    """Whether there are two answers, and each is the prompt's text followed by more."""
    if len(texts) < 2 or not prompt_text or not all(text.startswith(prompt_text) for text in texts):
        return False
    rests = [text.removeprefix(prompt_text) for text in texts]
    if not all(rest.strip() for rest in rests):
        return False
    # "Cats purr" does not repeat the prompt "Cat". Scripts without spaces give no such sign.
    ends_in_word = prompt_text[-1].isalnum() and prompt_text[-1].isascii()
    splits_a_word = ends_in_word and any(rest[0].isalnum() for rest in rests)
    return not splits_a_word


def _shared_first_words(texts: list[str]) -> str:
    """Return the whole words that two texts start with alike, or "" if there is only one text."""
    if len(texts) < 2:
        return ""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (of texts)
    last_space = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return shared[:last_space].rstrip()
