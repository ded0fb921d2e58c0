"""The `data` block of `params.yaml`."""

import codecs
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .section import Section

Kind = Literal["sft", "preference", "prompts", "pretrain"]


def _texts(value: Any) -> Any:
    """Turn one value or several into a tuple of strings. YAML reads the label `1` as a number, `true` as a boolean."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(str(item) if isinstance(item, int | float) else item for item in values)


class Columns(Section):
    """Which column holds what, where the names do not say. `a.b` and `a.0` reach into nested values."""

    prompt: tuple[str, ...] = Field((), description="Text or messages; several columns are joined by an empty line")
    system: str | None = Field(None, description="The system prompt")
    history: str | None = Field(None, description="Earlier turns, as messages or as [question, answer] pairs")
    answer: str | None = Field(None, description="The answer to train on")
    messages: str | None = Field(None, description="A whole conversation")
    tools: str | None = Field(None, description="Descriptions of the tools that the assistant may call")
    chosen: str | None = Field(None, description="The better answer")
    rejected: str | None = Field(None, description="The worse answer")
    text: str | None = Field(None, description="Plain text, for the kind `pretrain`")
    first: str | None = Field(None, description="The first of two answers that `label` compares")
    second: str | None = Field(None, description="The second of two answers that `label` compares")
    label: str | None = Field(None, description="The verdict on `first` and `second`")
    responses: str | None = Field(None, description="A list of answers, of which the best and the worst are a pair")
    scores: str | None = Field(None, description="A number for each of `responses`; the highest is best")
    ranks: str | None = Field(None, description="A number for each of `responses`; the lowest is best")
    reasoning: str | None = Field(None, description="The reasoning that leads to `answer`")
    chosen_reasoning: str | None = Field(None, description="The reasoning that leads to `chosen`")
    rejected_reasoning: str | None = Field(None, description="The reasoning that leads to `rejected`")
    first_wins: tuple[str, ...] = Field((), description="Values of `label` that prefer `first`")
    second_wins: tuple[str, ...] = Field((), description="Values of `label` that prefer `second`")
    tie: tuple[str, ...] = Field((), description="Values of `label` that prefer neither; such rows are left out")

    _one_or_several = field_validator("prompt", "first_wins", "second_wins", "tie", mode="before")(_texts)

    @model_validator(mode="after")
    def _labels_have_one_meaning(self) -> Self:
        if bool(self.first_wins) != bool(self.second_wins):
            raise ValueError("first_wins and second_wins go together")
        if bool(self.first) != bool(self.second):
            raise ValueError("first and second go together")
        if self.scores and self.ranks:
            raise ValueError("name scores or ranks, not both")
        values = [value.strip().casefold() for value in (*self.first_wins, *self.second_wins, *self.tie)]
        if len(set(values)) < len(values):
            raise ValueError("a value is named twice in first_wins, second_wins and tie")
        return self


class Source(Section):
    """Data outside `data/raw`, or how to read files inside it."""

    kind: Kind = Field(description="What the rows are for")
    path: str = Field(min_length=1, description="A file, folder or glob; `s3://bucket/key`; `hf://datasets/org/name`")
    weight: float | None = Field(None, gt=0, description="Share of the kind's rows, relative to its other sources")
    max_samples: int | None = Field(None, ge=1, description="Most rows taken from this source")
    split: str | None = Field(None, description="The split of a dataset that is read; null is `train`")
    held_out_split: str | None = Field(None, description="A split that is held out, in place of `data.held_out`")
    subset: str | None = Field(None, description="The configuration of a hub dataset that has several")
    revision: str | None = Field(None, description="Branch, tag or commit of a hub dataset; null is `main`")
    columns: Columns = Columns()
    header: tuple[str, ...] = Field((), description="Column names for a table that has no header row")
    encoding: str | None = Field(None, description="Such as `cp1251`; null detects it")
    delimiter: str | None = Field(None, min_length=1, max_length=1, description="Of a CSV file; null detects it")
    sheet: str | None = Field(None, description="The sheet of a workbook in which several hold data")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and "".encode(name).decode(name) + codecs.lookup(name).name
        except LookupError:
            raise ValueError("not a known text encoding") from None


class DataSettings(Section):
    max_length: int = Field(2048, ge=8, description="Tokens in a prompt and one answer. A question is never cut to fit")
    max_prompt_length: int | None = Field(
        None, ge=1, description="Tokens in a prompt that is to be answered; null is half of `max_length`"
    )
    held_out: float = Field(0.1, ge=0, lt=1, description="Share of the prompts that training never sees")
    max_samples: int | None = Field(None, ge=1, description="Most rows of each kind, held-out ones included")
    deduplicate: bool = Field(True, description="Keep only the first of identical rows")
    bad_rows: Literal["error", "drop"] = Field("error", description="What a malformed row does; `drop` counts it")
    max_dropped: float = Field(0.2, ge=0, le=1, description="Share of a kind's rows that may be unusable or too long")
    sources: tuple[Source, ...] = Field((), description="More data, and column mappings: `{kind: ..., path: ...}`")

    @property
    def prompt_limit(self) -> int:
        return self.max_prompt_length or self.max_length // 2

    @model_validator(mode="after")
    def _answers_have_room(self) -> Self:
        if self.prompt_limit >= self.max_length:
            raise ValueError("max_prompt_length must be below max_length, to leave room for an answer")
        return self
