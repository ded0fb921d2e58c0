"""The `data` block of `params.yaml`."""

import codecs
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .section import Section

Kind = Literal["sft", "preference", "prompts", "pretrain"]


def _as_strings(value: Any) -> tuple[Any, ...]:
    """Turn one value or several into a tuple of strings. YAML reads the label `1` as a number, `true` as a boolean."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        value = [value]

    strings = []
    for item in value:
        if isinstance(item, int | float):
            item = str(item)
        strings.append(item)
    return tuple(strings)


class Columns(Section):
    """Says which column holds what, for data with unusual column names. `a.b` and `a.0` reach into nested values."""

    prompt: tuple[str, ...] = Field((), description="Text or messages; an empty line joins several columns")
    system: str | None = Field(None, description="The system prompt")
    history: str | None = Field(None, description="Earlier turns, as messages or [question, answer] pairs")
    answer: str | None = Field(None, description="The answer to train on")
    messages: str | None = Field(None, description="A whole conversation")
    tools: str | None = Field(None, description="The tools that the assistant may call")
    chosen: str | None = Field(None, description="The better answer")
    rejected: str | None = Field(None, description="The worse answer")
    text: str | None = Field(None, description="Plain text, for `pretrain`")
    first: str | None = Field(None, description="The first of two compared answers")
    second: str | None = Field(None, description="The second of two compared answers")
    label: str | None = Field(None, description="Whether `first` or `second` won")
    responses: str | None = Field(None, description="Several answers; the best and worst form a pair")
    scores: str | None = Field(None, description="One number per response; highest is best")
    ranks: str | None = Field(None, description="One number per response; lowest is best")
    reasoning: str | None = Field(None, description="The reasoning behind `answer`")
    chosen_reasoning: str | None = Field(None, description="The reasoning behind `chosen`")
    rejected_reasoning: str | None = Field(None, description="The reasoning behind `rejected`")
    first_wins: tuple[str, ...] = Field((), description="`label` values that prefer `first`")
    second_wins: tuple[str, ...] = Field((), description="`label` values that prefer `second`")
    tie: tuple[str, ...] = Field((), description="`label` values of ties, which are left out")

    _accept_one_or_several = field_validator("prompt", "first_wins", "second_wins", "tie", mode="before")(_as_strings)

    @model_validator(mode="after")
    def _check_comparison_columns(self) -> Self:
        if bool(self.first_wins) != bool(self.second_wins):
            raise ValueError("first_wins and second_wins go together")
        if bool(self.first) != bool(self.second):
            raise ValueError("first and second go together")
        if self.scores and self.ranks:
            raise ValueError("name scores or ranks, not both")

        labels = [label.strip().casefold() for label in (*self.first_wins, *self.second_wins, *self.tie)]
        if len(set(labels)) < len(labels):
            raise ValueError("a value is named twice in first_wins, second_wins and tie")
        return self


class ReadingOptions(Section):
    """How to read the files of a source, or the prompts of a task."""

    max_samples: int | None = Field(None, ge=1, description="Maximum rows from this source")
    split: str | None = Field(None, description="The split to read; null is `train`")
    held_out_split: str | None = Field(None, description="The split to hold out, instead of `data.held_out`")
    subset: str | None = Field(None, description="The configuration of a hub dataset")
    revision: str | None = Field(None, description="A hub dataset's branch, tag or commit; null is `main`")
    columns: Columns = Columns()
    header: tuple[str, ...] = Field((), description="Column names, if the table has none")
    encoding: str | None = Field(None, description="Text encoding, such as `cp1251`; null detects it")
    delimiter: str | None = Field(None, min_length=1, max_length=1, description="CSV delimiter; null detects it")
    sheet: str | None = Field(None, description="The workbook sheet, if several hold data")

    @field_validator("encoding")
    @classmethod
    def _normalise_encoding(cls, name: str | None) -> str | None:
        if not name:
            return name
        try:
            "".encode(name)  # unlike the look-up, this refuses codecs that are not for text, such as base64
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("not a known text encoding") from None


class Source(ReadingOptions):
    """One entry of `data.sources`: data from outside `data/raw`, or how to read files inside it."""

    kind: Kind = Field(description="What the rows are for")
    path: str = Field(min_length=1, description="A file, folder, glob, `s3://bucket/key` or `hf://datasets/org/name`")
    weight: float | None = Field(None, gt=0, description="Its share among sources of this kind; small ones repeat")


class DataSettings(Section):
    """The `data` block: where rows come from, and which of them are kept."""

    max_length: int = Field(2048, ge=8, description="Maximum tokens in prompt plus answer; questions are never cut")
    max_prompt_length: int | None = Field(
        None, ge=1, description="Maximum tokens in a prompt to answer; null is half of `max_length`"
    )
    held_out: float = Field(0.1, ge=0, lt=1, description="Share of prompts that training never sees")
    max_samples: int | None = Field(None, ge=1, description="Maximum distinct rows per kind, held-out ones included")
    deduplicate: bool = Field(True, description="Keep only the first of identical rows")
    bad_rows: Literal["error", "drop"] = Field(
        "error", description="On a malformed row, `error` stops; `drop` skips and counts it"
    )
    max_dropped: float = Field(0.2, ge=0, le=1, description="Share of a kind's rows that may be unusable or too long")
    sources: tuple[Source, ...] = Field((), description="More data, and column mappings: `{kind: ..., path: ...}`")

    @property
    def prompt_limit(self) -> int:
        """Return the maximum number of tokens in a prompt that the model has to answer."""
        return self.max_prompt_length or self.max_length // 2

    @model_validator(mode="after")
    def _check_room_for_answers(self) -> Self:
        if self.prompt_limit >= self.max_length:
            raise ValueError("max_prompt_length must be below max_length, to leave room for an answer")
        return self
