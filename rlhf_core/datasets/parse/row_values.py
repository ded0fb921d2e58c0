"""Reads the messages, tools and other values of one row, by the role of their column."""

from typing import Any, NamedTuple

from ..render.renderer import Message
from .columns import Column, ColumnRoles, normalised
from .messages import conversation_in_cell, is_blank, messages_of, text_of, tools_of, transcript, turns_of
from .reasoning import with_reasoning


class Answer(NamedTuple):
    turns: list[Message]
    #: Where in the row it was found.
    field: str
    #: Whether it was written as plain text, which may start with the prompt's.
    is_text: bool = False


class RowValues:
    """One row's values, by role."""

    def __init__(self, plan: ColumnRoles, values: dict[str, Any], cells: bool) -> None:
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

    def answer(self, role: str) -> Answer:
        answer = self.as_answer(self.get(role), str(self.plan.roles[role]))
        return answer._replace(turns=with_reasoning(answer.turns, self.raw(f"{role}_reasoning")))

    def as_answer(self, value: Any, field: str) -> Answer:
        if self._after_cue and isinstance(value, str):
            value = value.removeprefix(" ")
        turns = messages_of(value, field, "assistant")
        return Answer(turns, field, is_text=isinstance(value, str) and len(turns) == 1)

    def completed(self, turns: list[Message]) -> list[Message]:
        """The opening `turns`, and after them the answer column if the row has one that they lack."""
        roles = self.plan.roles
        if "answer" not in roles or ("messages" in roles and turns and turns[-1]["role"] == "assistant"):
            return turns
        answer = self.answer("answer").turns
        return turns + (answer[len(turns) :] if answer[: len(turns)] == turns else answer)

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
