"""Judgements from a user's file: pairs in any shape that preference data has, and single ratings."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.data import Source
from ..datasets.column_names import CANDIDATE, NAMES, normalised
from ..datasets.io.file_formats import file_rows
from ..datasets.parse.arena import plain_battle
from ..datasets.parse.column_roles import Column, ColumnRoles, found, plan_columns
from ..datasets.parse.labels import TIES, better_first, label_text
from ..datasets.parse.raw_values import is_blank, text_of
from ..datasets.parse.row_shapes import Shapes
from ..datasets.parse.row_values import RowValues
from ..datasets.reading import flaw
from ..datasets.rows import BadRow, LeftOut, Notices, ParsedRow, Row, WrongColumns, excerpt
from ..errors import InputError
from . import exports
from .events import Choice, Judgement, digest, key_of, subject_of
from .names import ANONYMOUS, Names
from .questions import Question
from .verdicts import BOTH_BAD, COLUMNS, SIDES, THUMBS, YES_OR_NO, Annotation, Stars, Vote

_LABELLERS = ("labeller", "labeler", "annotator", "annotator_id", "rater", "reviewer", "worker_id", "user_id")


def _column(values: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of these columns that has a value, or else the first that is there."""
    there = [key for name in names for key in values if normalised(key) == normalised(name)]
    return next((key for key in there if not is_blank(values[key])), next(iter(there), None))


def _comment(values: Mapping[str, Any]) -> str | None:
    column = _column(values, ("comment",))
    return None if column is None or is_blank(values[column]) else str(values[column])


class Reader:
    """Reads one file. `labeller` is for rows that name nobody, and `asked` finds this workspace's own pairs."""

    def __init__(
        self, source: Source, labeller: str | None, asked: Callable[[str], list[Question]], names: Names
    ) -> None:
        self.names = names
        self.source, self.mapping, self.labeller, self.asked = source, source.columns, labeller, asked
        self.pairs = Shapes("preference", self.mapping)
        self.singles = Shapes("sft", self.mapping.model_copy(update={"label": None}))
        self.left_out: Counter[str] = Counter()
        self._plans: dict[tuple[str, ...], ColumnRoles | WrongColumns] = {}

    def _pair_plan(self, keys: tuple[str, ...]) -> ColumnRoles | WrongColumns:
        if keys not in self._plans:
            try:
                self._plans[keys] = plan_columns(keys, "preference", self.mapping)
            except WrongColumns as problem:
                self._plans[keys] = problem
        return self._plans[keys]

    def _compared(self, row: Row, plan: ColumnRoles) -> tuple[ParsedRow, Choice]:
        """Read two answers and a label. The answers stay in the file's order, in which they were shown."""
        cells, roles = RowValues(plan, row.values, row.cells), plan.roles
        if is_blank(cells.raw("label")):
            raise LeftOut("not_judged")
        label = label_text(text_of(cells.raw("label"), str(roles["label"])))
        choice: Choice
        if label == "skip":
            raise LeftOut("not_judged")
        if label in (*TIES, *BOTH_BAD, *map(label_text, self.mapping.tie)):
            choice = "both_bad" if label in BOTH_BAD else "tie"
        elif label in SIDES and not self.mapping.first_wins:
            choice = SIDES[label]
        elif isinstance(cells.raw("label"), Stars) and not self.mapping.first_wins:
            raise BadRow(
                f"which answer the rating {label} prefers would be a guess. List the values with --column "
                "first_wins=VALUE, second_wins=VALUE and tie=VALUE",
                str(roles["label"]),
            )
        else:
            choice = "first" if better_first(cells, self.mapping, self.pairs.labels)[0] == "first" else "second"
        return self.pairs.in_order(cells), choice

    def _thumb(self, value: Any, column: str) -> Choice:
        if is_blank(value):
            raise LeftOut("not_judged")
        mapped: dict[Choice, tuple[str, ...]] = {"good": self.mapping.first_wins, "bad": self.mapping.second_wins}
        label = label_text(str(value))
        if label in map(label_text, self.mapping.tie):
            raise LeftOut("neutral")
        depends_on_question = isinstance(value, Stars) or (isinstance(value, Vote) and label in YES_OR_NO)
        needs_mapping = self.mapping.first_wins or depends_on_question
        for choice, words in (mapped if needs_mapping else THUMBS).items():
            if label in map(label_text, words):
                return choice
        raise BadRow(
            f"whether {excerpt(value)} means good or bad would be a guess. List the values with --column "
            "first_wins=VALUE for good, second_wins=VALUE for bad and tie=VALUE for neither",
            column,
        )

    def _rated(self, row: Row, column: str) -> tuple[ParsedRow, Choice]:
        """Read one answer and its rating. In a conversation, the answer is what follows the user's last turn."""
        choice = self._thumb(row.values[column], column)
        rest = {key: x for key, x in row.values.items() if key != column and not is_blank(x)}
        example = self.singles.understand(row._replace(values=rest))[0]
        turns = example.prompt + example.answers[0]
        start = max([len(example.prompt), *(at + 1 for at, turn in enumerate(turns) if turn["role"] == "user")])
        return replace(example, prompt=turns[:start], answers=[turns[start:]]), choice

    def _plan_for_vote(self, plan: ColumnRoles, column: str, value: Any) -> ColumnRoles | None:
        """Plan a row that says which answer is better, and also has a vote on that. None if `value` is no vote."""
        label = label_text(str(value))
        sides = {"first": "chosen", "second": "rejected"}
        if plan.roles.keys() >= {"chosen", "rejected"}:
            names = [normalised(str(plan.roles[role])) for role in sides.values()]
            if label in (*names, *TIES, *BOTH_BAD, "skip"):
                roles = plan.roles | {side: plan.roles[role] for side, role in sides.items()}
                for side, role in sides.items():
                    if f"{role}_reasoning" in roles:
                        roles[f"{side}_reasoning"] = roles[f"{role}_reasoning"]
                return replace(plan, roles=roles | {"label": Column(column)})
        if isinstance(value, Vote) or (label in SIDES and not self.mapping.chosen):
            raise BadRow(
                f"which answer the vote {excerpt(value)} is for would be a guess. Name the answers in the order in "
                "which they were shown, such as with --column first=chosen --column second=rejected",
                column,
            )
        return None

    def _understood(self, row: Row) -> tuple[ParsedRow, Choice, bool]:
        """Returns what was judged, the choice, and whether the answers are in the order shown."""
        values = row.values
        filled = tuple(key for key in values if not is_blank(values[key]))
        # A table that mixes shapes has the other shapes' columns, left empty.
        if isinstance(self._pair_plan(filled), ColumnRoles):
            row = row._replace(values={key: values[key] for key in filled})
        plan = self._pair_plan(tuple(row.values))
        rating = _column(values, (self.mapping.label,) if self.mapping.label else COLUMNS)
        halves = (*NAMES["chosen"], *NAMES["rejected"], *NAMES["responses"])
        is_pair = self.mapping.first or any(
            normalised(k) in halves or CANDIDATE.fullmatch(normalised(k)) for k in filled
        )
        if rating and not is_pair:
            return *self._rated(row, rating), False
        if isinstance(plan, WrongColumns):
            wanted = "`chosen` and `rejected`, two answers and a `label`, or one answer and a `label`"
            raise plan if is_pair else WrongColumns(f"a judgement needs {wanted}. {found(list(values))}")
        if "first" in plan.roles:
            return *self._compared(row, plan), True
        if rating and (voted := self._plan_for_vote(plan, rating, values[rating])):
            return *self._compared(row, voted), False
        return self.pairs.understand(row)[0], "first", False

    def _labeller_of(self, values: Mapping[str, Any]) -> str:
        column = _column(values, _LABELLERS)
        if column is None or is_blank(values[column]):
            return self.names.spelt(self.labeller or ANONYMOUS)
        try:
            return self.names.spelt(text_of(values[column], column))
        except InputError as error:
            raise BadRow(str(error).rstrip("."), column) from None

    def _judgement(self, row: Row) -> Judgement:
        example, choice, as_shown = self._understood(row)
        labeller, keys = self._labeller_of(row.values), [key_of(answer) for answer in example.answers]
        subject = subject_of(example.prompt, example.answers)
        verdict = {"first": keys[0], "second": keys[-1]}.get(choice, choice)
        id_ = digest(labeller, subject, verdict)
        comment = _comment(row.values)
        if question := next(iter(self.asked(subject)), None):
            order = (0, 1) if key_of(question.turns()[0]) == keys[0] else (1, 0)
            return question.judgement(id_, labeller, order, choice, comment).model_copy(update={"as_shown": as_shown})
        if reason := flaw(example):
            raise LeftOut(reason)
        return Judgement(
            kind="pair" if len(keys) == 2 else "rating",
            id=id_,
            labeller=labeller,
            prompt=example.prompt,
            tools=example.tools,
            answers=example.answers,
            choice=choice,
            as_shown=as_shown,
            comment=comment,
        )

    @contextmanager
    def _reading(self, place: str) -> Iterator[None]:
        """Count a row that is left out, and name the place of one that is bad."""
        try:
            yield
        except LeftOut as reason:
            self.left_out[str(reason)] += 1
        except BadRow as problem:
            raise InputError(f"{problem.at(place)}. Nothing was added.") from None

    def _of_annotations(self, annotated: list[tuple[Row, Annotation]], notices: Notices) -> Iterator[Judgement]:
        """Read a labelling tool's annotations. Only all of them together show which question holds the verdicts."""
        with self._reading(self.source.path):
            question = exports.question_of([annotation for _, annotation in annotated], self.mapping, notices)
        for row, annotation in annotated:
            with self._reading(f"{self.source.path}, {row.place}"):
                yield self._judgement(row._replace(values=exports.plain_values(annotation, question, self.mapping)))

    def read(self, path: Path, notices: Notices) -> Iterator[Judgement]:
        """Yield the file's judgements, and count in `left_out` the rows that give none."""
        annotated: list[tuple[Row, Annotation]] = []
        for row in file_rows(path, self.source.path, self.source, notices):
            with self._reading(f"{self.source.path}, {row.place}"):
                if isinstance(row.values, BadRow):
                    raise row.values
                if not isinstance(row.values, dict):
                    raise BadRow(f"a row must be an object with named fields, not {excerpt(row.values)}")
                if annotations := exports.annotations_in(row, self.mapping):
                    annotated += [(row._replace(values=None), each) for each in annotations]
                else:
                    yield self._judgement(row._replace(values=plain_battle(row.values, self.mapping)))
        if annotated:
            yield from self._of_annotations(annotated, notices)
        for remark, count in (self.pairs.remarks + self.singles.remarks).items():
            notices.warn(f"{count:,} rows {remark}.")
        if self.pairs.labels == {"1"}:
            notices.warn("Every label is 1, which is read as naming the answer whose column ends in 1.")
