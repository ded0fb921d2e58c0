"""The `rounds` folder: what each round found, and what the user chose between rounds.

Each event is one file or one entry, written at once. Who the champion is follows from replaying them.
"""

import json
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from ..errors import InputError, first_line, require_format
from ..storage.store import Store
from .gate import Check

FOLDER = "rounds"
CHOICES = f"{FOLDER}/choices.json"
LAST_RUN = ".rlhf/rounds.json"
#: The round number that stands for the SFT model.
SFT = 0
NEW_LINE = "`rlhf round --new-line` starts again from the present one; earlier rounds stay on record."

#: A folder's entry in `dvc.lock` or in a `.dvc` file, without its path.
Pointer = dict[str, Any]
Stored = TypeVar("Stored", bound=BaseModel)


def tag_of(number: int) -> str:
    return f"round-{number:04d}"


def name_of(number: int) -> str:
    return "the SFT model" if number == SFT else tag_of(number)


def parse_round(name: str | int) -> int:
    if found := re.fullmatch(r"(?:round-)?([0-9]{1,9})|sft", str(name)):
        return int(found[1] or SFT)
    raise InputError(f"{name} is not a round. Name one as round-0002 or 2, or the SFT model as sft.")


class Outcome(BaseModel, frozen=True):
    format: Literal[1] = 1
    number: int
    time: str
    promoted: bool
    #: The champion that it started from and was measured against.
    parent: int
    checks: list[Check]
    #: The stage that made the model, and the metrics of its evaluation.
    candidate: Literal["dpo", "ppo"] = "dpo"
    metrics: dict[str, Any]
    model: Pointer
    #: Digests of the SFT model's record and of the settings.
    sft: str
    settings: str
    warnings: list[str] = []
    #: By labeller: the judgements that went into the model, or into one of its ancestors.
    judgements: dict[str, int] = {}

    @property
    def verdict(self) -> str:
        if self.promoted:
            return f"promoted over {name_of(self.parent)}: {self.checks[0].text}"
        return "rejected: " + "; ".join(check.text for check in self.checks if not check.passed)


class Choice(BaseModel, frozen=True):
    """A rollback, or the start of a new line."""

    #: The last round before it.
    after: int
    champion: int
    model: Pointer
    sft: str
    new_line: bool = False


class Choices(BaseModel):
    format: Literal[1] = 1
    choices: list[Choice] = []


class LastRun(BaseModel):
    """How the last run of rounds on this machine ended. Not committed."""

    format: Literal[1] = 1
    ended: float = 0.0
    stopped: str | None = None


@dataclass(frozen=True)
class Standing:
    next_number: int = 1
    #: The first round of this line. A line is the rounds that descend from one SFT model.
    first: int = 1
    champion: int = SFT
    #: None until there has been a promotion or a choice.
    model: Pointer | None = None
    sft: str | None = None
    #: The rounds rejected since the champion last changed.
    rejected: list[Outcome] = field(default_factory=list)


def outcome_path(number: int) -> str:
    return f"{FOLDER}/{tag_of(number)}/outcome.json"


def _read(schema: type[Stored], path: Path) -> Stored:
    try:
        stored = json.loads(path.read_bytes())
        require_format(path, stored["format"], 1)
        return schema.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). `git restore` brings it back.") from None


def _write(path: Path, value: BaseModel) -> None:
    Store(str(path)).write_text(value.model_dump_json(indent=2) + "\n")


def read_outcomes(root: Path) -> list[Outcome]:
    outcomes = [_read(Outcome, path) for path in root.glob(f"{FOLDER}/round-*/outcome.json")]
    return sorted(outcomes, key=lambda outcome: outcome.number)


def write_outcome(root: Path, outcome: Outcome) -> None:
    _write(root / outcome_path(outcome.number), outcome)


def read_choices(root: Path) -> list[Choice]:
    return _read(Choices, root / CHOICES).choices if (root / CHOICES).exists() else []


def add_choice(root: Path, choice: Choice) -> None:
    _write(root / CHOICES, Choices(choices=[*read_choices(root), choice]))


def last_run(root: Path) -> LastRun:
    return _read(LastRun, root / LAST_RUN) if (root / LAST_RUN).exists() else LastRun()


def note_end_of_run(root: Path, stopped: str | None) -> None:
    _write(root / LAST_RUN, LastRun(ended=time.time(), stopped=stopped))


def standing(root: Path) -> Standing:
    events: list[Outcome | Choice] = [*read_outcomes(root), *read_choices(root)]
    now = Standing()
    # The sort is stable, so a choice follows the round that it was made after.
    for event in sorted(events, key=lambda event: event.after if isinstance(event, Choice) else event.number):
        if isinstance(event, Choice):
            first = event.after + 1 if event.new_line else now.first
            now = Standing(now.next_number, first, event.champion, event.model, event.sft)
        elif event.promoted:
            now = Standing(event.number + 1, now.first, event.number, event.model, event.sft)
        else:
            now = replace(now, next_number=event.number + 1, sft=event.sft, rejected=[*now.rejected, event])
    return now
