"""Reads the messages, tools and other values of one row, by the role of their column."""

from typing import Any, NamedTuple

from ..column_names import normalise_name
from ..rows import Message, Tools
from .column_roles import Column, ColumnRoles
from .messages import parse_cell, parse_conversation, parse_messages, parse_tools, parse_transcript
from .raw_values import is_blank, to_text
from .reasoning import with_reasoning


class WrittenAnswer(NamedTuple):
    """An answer as a row gives it. It may still repeat the prompt."""

    turns: list[Message]
    #: Where in the row it was found.
    field: str
    #: Whether it was written as plain text, and not as messages.
    is_text: bool = False


class RowValues:
    """One row's values, looked up by role. `cells` says whether the row comes from a table."""

    def __init__(self, plan: ColumnRoles, values: dict[str, Any], cells: bool) -> None:
        self.plan = plan
        self.values = values
        self.cells = cells
        #: Whether the prompt is a transcript that ends in "Assistant:". The space after that starts each answer.
        self._prompt_ends_in_cue = False

    @property
    def main_field(self) -> str:
        """The column that an error names if it is about the conversation as a whole."""
        columns = [column for role, column in self.plan.roles.items() if role not in ("system", "tools")]
        return str((self.plan.prompt + columns)[0])

    def has(self, role: str) -> bool:
        """Check whether a column is read in this role."""
        return role in self.plan.roles

    def field(self, role: str) -> str:
        """Return the name of a role's column, for error messages."""
        return str(self.plan.roles[role])

    def raw(self, role: str) -> Any:
        """Return the value of a role as the file has it, or None if no column has that role."""
        column = self.plan.roles.get(role)
        if column is None:
            return None
        return column.read(self.values)

    def system(self) -> list[Message]:
        """Return the system column as a list of one message, or of none."""
        value = self.raw("system")
        if is_blank(value):
            return []
        return [{"role": "system", "content": to_text(value, self.field("system"))}]

    def tools(self) -> Tools:
        """Return the tools, from their own column or, in OpenAI's preference format, from inside the prompt's."""
        if self.has("tools"):
            return parse_tools(self.raw("tools"), self.field("tools"))
        if self.plan.prompt:
            column = self.plan.prompt[0]
            request = column.read(self.values)
            if isinstance(request, dict):
                return parse_tools(request.get("tools"), f"{column}.tools")
        return None

    def opening(self) -> list[Message]:
        """Return the row's messages, without those of its system and answer columns."""
        history = []
        if not is_blank(self.raw("history")):
            history = parse_conversation(self.raw("history"), self.field("history"))

        if self.plan.prompt:
            return history + self._prompt()
        if self.has("messages"):
            return history + parse_conversation(self.raw("messages"), self.field("messages"))
        if self.has("text"):
            return parse_messages(self.raw("text"), self.field("text"), "user")
        return history

    def answer(self, role: str) -> WrittenAnswer:
        """Return the answer in a role such as `chosen`, with the reasoning of that role's own column for it."""
        answer = self.as_answer(self._read_parsed(self.plan.roles[role]), self.field(role))
        return answer._replace(turns=with_reasoning(answer.turns, self.raw(f"{role}_reasoning")))

    def as_answer(self, value: Any, field: str) -> WrittenAnswer:
        """Parse a value of this row as an answer to its prompt."""
        if self._prompt_ends_in_cue and isinstance(value, str):
            value = value.removeprefix(" ")
        turns = parse_messages(value, field, "assistant")
        return WrittenAnswer(turns, field, is_text=isinstance(value, str) and len(turns) == 1)

    def with_answer(self, turns: list[Message]) -> list[Message]:
        """Add the answer column to the opening `turns`, unless they are a conversation that is already answered."""
        if not self.has("answer"):
            return turns
        if self.has("messages") and turns and turns[-1]["role"] == "assistant":
            return turns

        answer = self.answer("answer").turns
        if answer[: len(turns)] == turns:  # the answer repeats the conversation
            answer = answer[len(turns) :]
        return turns + answer

    def _read_parsed(self, column: Column) -> Any:
        """Return a column's value, parsed if it is a table cell that spells a conversation."""
        value = column.read(self.values)
        if self.cells and isinstance(value, str):
            return parse_cell(value, column.key)
        return value

    def _prompt(self) -> list[Message]:
        """Return the messages that the prompt columns and the context make."""
        first_column, *more_columns = self.plan.prompt
        value = self._read_parsed(first_column)
        context = self.raw("context")
        if isinstance(value, list | dict) and not more_columns:
            return parse_messages(value, str(first_column), "user")

        texts = [to_text(value, str(first_column))]
        for column in more_columns:
            more = column.read(self.values)
            if not is_blank(more):
                texts.append(to_text(more, str(column)))
        if not is_blank(context):
            context_text = to_text(context, self.field("context"))
            # A column named `prompt` may be the finished text, with the context already in it.
            is_included = normalise_name(first_column.key) == "prompt" and context_text in texts[0]
            if not is_included:
                texts.append(context_text)

        prompt = "\n\n".join([text for text in texts if text])
        turns = parse_transcript(prompt) or [{"role": "user", "content": prompt}]
        if len(turns) > 1 and turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip():
            self._prompt_ends_in_cue = True
            turns.pop()
        return turns
