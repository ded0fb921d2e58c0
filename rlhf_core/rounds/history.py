"""Reads and writes the `rounds` folder: each round's outcome, and the user's rollbacks between rounds.

Each event is one file or one entry, written at once. The champion is not stored: it follows from replaying the events.

A *line* is the series of rounds that descend from one SFT model.
"""

import json
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Literal, TypeVar

from pydantic import BaseModel

from ..errors import InputError, first_line, require_format
from ..storage.store import Store
from .gate import Check

FOLDER = "rounds"
CHOICES = f"{FOLDER}/choices.json"
LAST_RUN = ".rlhf/rounds.json"
#: The round number that stands for the SFT model.
SFT = 0
#: Stands in place of a stage's name for a model that `rlhf round --candidate` was given. It is in `models/candidate`.
GIVEN: Final = "candidate"
NEW_LINE_ADVICE = "`rlhf round --new-line` starts again from the present one; earlier rounds stay on record."

#: A folder's entry in `dvc.lock` or in a `.dvc` file, without its path. DVC can restore the folder from it.
Pointer = dict[str, Any]
Stored = TypeVar("Stored", bound=BaseModel)


def tag_of(number: int) -> str:
    """Return a round's git tag, such as `round-0002`. Its folder has the same name."""
    return f"round-{number:04d}"


def name_of(number: int) -> str:
    """Name a round's model for a message: by its tag, or as the SFT model."""
    if number == SFT:
        return "the SFT model"
    return tag_of(number)


def parse_round(name: str | int) -> int:
    """Return the number of the round that a user names as `round-0002`, `2` or `sft`."""
    if name == "sft":
        return SFT
    match = re.fullmatch(r"(?:round-)?([0-9]{1,9})", str(name))
    if not match:
        raise InputError(f"{name} is not a round. Name one as round-0002 or 2, or the SFT model as sft.")
    return int(match[1])


class Outcome(BaseModel, frozen=True):
    """The result of one round, as stored in its `outcome.json`."""

    format: Literal[1] = 1
    number: int
    time: str
    promoted: bool
    #: The champion that it started from and was measured against.
    parent: int
    checks: list[Check]
    #: The stage that made the model, or `GIVEN`.
    candidate: Literal["dpo", "ppo", "candidate"] = "dpo"
    #: What the user called a model that was given.
    given: str | None = None
    #: The metrics of the model's evaluation.
    metrics: dict[str, Any]
    model: Pointer
    #: The record id of the SFT model.
    sft: str
    #: A digest of the settings and judgements that the round used.
    settings: str
    warnings: list[str] = []
    #: By labeller: the judgements that went into the model, or into one of its ancestors.
    judgements: dict[str, int] = {}
    #: The batches of recorded conversations that went into it. Only their store knows whose they were.
    recorded: list[str] = []

    @property
    def verdict(self) -> str:
        """One line that says whether the round was promoted, and why."""
        if self.promoted:
            return f"promoted over {name_of(self.parent)}: {self.checks[0].text}"
        failures = [check.text for check in self.checks if not check.passed]
        return "rejected: " + "; ".join(failures)


class Choice(BaseModel, frozen=True):
    """The user's choice of a champion: a rollback, or the start of a new line."""

    #: The last round before the choice.
    after: int
    champion: int
    model: Pointer
    #: The record id of the SFT model that the champion descends from.
    sft: str
    new_line: bool = False


class Choices(BaseModel):
    """The content of `choices.json`."""

    format: Literal[1] = 1
    choices: list[Choice] = []


class LastRun(BaseModel):
    """How the last run of rounds on this machine ended. It is not committed."""

    format: Literal[1] = 1
    ended: float = 0.0
    #: Why it stopped early, if it did.
    stopped: str | None = None


@dataclass(frozen=True)
class Standing:
    """Where the rounds stand: which model is the champion, and which round comes next."""

    next_number: int = 1
    #: The first round of the present line.
    first: int = 1
    champion: int = SFT
    #: The champion's files. None until there has been a promotion or a choice.
    model: Pointer | None = None
    #: The record id of the present line's SFT model.
    sft: str | None = None
    #: The rounds that trained a candidate and were rejected, since the champion last changed.
    rejected: list[Outcome] = field(default_factory=list)


def round_folder(root: Path, number: int) -> Path:
    """Return the folder that holds a round's outcome and its lists of prompts."""
    return root / FOLDER / tag_of(number)


def outcome_path(number: int) -> str:
    """Return the path of a round's `outcome.json`, relative to the workspace."""
    return f"{FOLDER}/{tag_of(number)}/outcome.json"


def _read(schema: type[Stored], path: Path) -> Stored:
    try:
        stored = json.loads(path.read_bytes())
        require_format(path, stored["format"], 1)
        return schema.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). `git restore` brings it back.") from None


def _write(path: Path, value: BaseModel) -> None:
    """Write a file through `Store`, so that it appears whole and survives a loss of power."""
    Store(str(path)).write_text(value.model_dump_json(indent=2) + "\n")


def read_outcomes(root: Path) -> list[Outcome]:
    """Read the outcomes of all rounds, in order."""
    outcomes = [_read(Outcome, path) for path in root.glob(f"{FOLDER}/round-*/outcome.json")]
    return sorted(outcomes, key=lambda outcome: outcome.number)


def write_outcome(root: Path, outcome: Outcome) -> None:
    """Write a round's `outcome.json`."""
    _write(root / outcome_path(outcome.number), outcome)


def read_choices(root: Path) -> list[Choice]:
    """Read the user's rollbacks and new lines, in order."""
    if not (root / CHOICES).exists():
        return []
    return _read(Choices, root / CHOICES).choices


def add_choice(root: Path, choice: Choice) -> None:
    """Record a rollback or a new line."""
    _write(root / CHOICES, Choices(choices=[*read_choices(root), choice]))


def last_run(root: Path) -> LastRun:
    """Read how the last run of rounds ended."""
    if not (root / LAST_RUN).exists():
        return LastRun()
    return _read(LastRun, root / LAST_RUN)


def note_end_of_run(root: Path, stopped: str | None) -> None:
    """Record that a run of rounds has ended now, with the reason if it stopped early."""
    _write(root / LAST_RUN, LastRun(ended=time.time(), stopped=stopped))


def _after_outcome(before: Standing, outcome: Outcome) -> Standing:
    after = replace(before, next_number=outcome.number + 1, sft=outcome.sft)
    if outcome.promoted:
        return replace(after, champion=outcome.number, model=outcome.model, rejected=[])
    if outcome.given:  # it says nothing of whether training still gains
        return after
    return replace(after, rejected=[*before.rejected, outcome])


def _after_choice(before: Standing, choice: Choice) -> Standing:
    after = replace(before, champion=choice.champion, model=choice.model, sft=choice.sft, rejected=[])
    if choice.new_line:
        return replace(after, first=choice.after + 1)
    return after


def _round_number(event: Outcome | Choice) -> int:
    if isinstance(event, Choice):
        return event.after
    return event.number


def read_standing(root: Path, before: int | None = None) -> Standing:
    """Work out the champion and the next round, by replaying all outcomes and choices, or those `before` a round."""
    events: list[Outcome | Choice] = [*read_outcomes(root), *read_choices(root)]
    if before is not None:
        events = [event for event in events if _round_number(event) < before]
    events.sort(key=_round_number)  # the sort is stable, so a choice follows the round that it was made after

    current = Standing()
    for event in events:
        match event:
            case Outcome():
                current = _after_outcome(current, event)
            case Choice():
                current = _after_choice(current, event)
    return current
