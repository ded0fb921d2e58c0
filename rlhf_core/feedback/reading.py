"""Reads judgements from a user's file: pairs in any shape that preference data has, and ratings of single answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.data import Source
from ..datasets.column_names import CANDIDATE_COLUMN, NAMES_BY_ROLE, normalise_name
from ..datasets.io.file_formats import read_raw_rows
from ..datasets.parse.arena import rewrite_battle
from ..datasets.parse.column_roles import Column, ColumnRoles, assign_roles, describe_columns
from ..datasets.parse.labels import TIES, normalise_label, order_by_label
from ..datasets.parse.raw_values import is_blank, to_text
from ..datasets.parse.row_shapes import RowParser
from ..datasets.parse.row_values import RowValues
from ..datasets.reading import drop_reason
from ..datasets.rows import BadRow, LeftOut, Notices, ParsedRow, RawRow, WrongColumns, excerpt
from ..errors import InputError
from . import tool_exports
from .events import Choice, Judgement, digest, key_of, subject_of
from .names import ANONYMOUS, LabellerNames
from .questions import Question
from .verdicts import BOTH_BAD, COLUMNS, SIDES, THUMBS, YES_OR_NO, Annotation, Stars, Vote

_LABELLER_COLUMNS = ("labeller", "labeler", "annotator", "annotator_id", "rater", "reviewer", "worker_id", "user_id")
#: The columns that only a pair has.
_PAIR_COLUMNS = (*NAMES_BY_ROLE["chosen"], *NAMES_BY_ROLE["rejected"], *NAMES_BY_ROLE["responses"])


@dataclass(frozen=True)
class _JudgedRow:
    """A row's prompt and answers, and the choice that was made on them."""

    content: ParsedRow
    choice: Choice
    #: Whether the answers are in the order in which the labeller saw them.
    as_shown: bool = False


def _find_column(values: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """Return the first of these columns that has a value, or else the first that exists, or else None."""
    first_existing = None
    for name in names:
        wanted = normalise_name(name)
        for column in values:
            if normalise_name(column) != wanted:
                continue
            if not is_blank(values[column]):
                return column
            if first_existing is None:
                first_existing = column
    return first_existing


def _comment_in(values: Mapping[str, Any]) -> str | None:
    column = _find_column(values, ("comment",))
    if column is None or is_blank(values[column]):
        return None
    return str(values[column])


def _is_one_of(label: str, values: tuple[str, ...]) -> bool:
    """Return whether a label matches one of these values, once they are normalised as labels are."""
    return any(label == normalise_label(value) for value in values)


def _is_pair_column(column: str) -> bool:
    name = normalise_name(column)
    return name in _PAIR_COLUMNS or bool(CANDIDATE_COLUMN.fullmatch(name))


class JudgementReader:
    """Reads the judgements in one file.

    `default_labeller` is used for rows that name nobody. `find_questions` takes a subject and returns the questions
    that this workspace has asked about it, so that an exported pair gets its hidden details back.
    """

    def __init__(
        self,
        source: Source,
        default_labeller: str | None,
        find_questions: Callable[[str], list[Question]],
        names: LabellerNames,
    ) -> None:
        self.source = source
        self.mapping = source.columns
        self.default_labeller = default_labeller
        self.find_questions = find_questions
        self.names = names
        self.pair_shapes = RowParser("preference", self.mapping)
        self.rating_shapes = RowParser("sft", self.mapping.model_copy(update={"label": None}))
        #: How many rows gave no judgement, by the reason.
        self.left_out: Counter[str] = Counter()
        self._roles_by_columns: dict[tuple[str, ...], ColumnRoles | WrongColumns] = {}

    def read(self, path: Path, notices: Notices) -> Iterator[Judgement]:
        """Yield the file's judgements, and count in `left_out` the rows that give none."""
        annotated: list[tuple[RawRow, Annotation]] = []
        for row in read_raw_rows(path, self.source.path, self.source, notices):
            with self._handling_errors(f"{self.source.path}, {row.place}"):
                if isinstance(row.values, BadRow):
                    raise row.values
                if not isinstance(row.values, dict):
                    raise BadRow(f"a row must be an object with named fields, not {excerpt(row.values)}")

                annotations = tool_exports.annotations_in(row, self.mapping)
                if annotations:
                    emptied_row = row._replace(values=None)
                    annotated += [(emptied_row, annotation) for annotation in annotations]
                else:
                    values = rewrite_battle(row.values, self.mapping)
                    yield self._build_judgement(row._replace(values=values))

        if annotated:
            yield from self._read_annotations(annotated, notices)

        for remark, count in (self.pair_shapes.remarks + self.rating_shapes.remarks).items():
            notices.warn(f"{count:,} rows {remark}.")
        if self.pair_shapes.labels == {"1"}:
            notices.warn("Every label is 1, which is read as naming the answer whose column ends in 1.")

    def _read_annotations(self, annotated: list[tuple[RawRow, Annotation]], notices: Notices) -> Iterator[Judgement]:
        """Read a labelling tool's annotations. Only all of them together show which question holds the verdicts."""
        annotations = [annotation for _, annotation in annotated]
        with self._handling_errors(self.source.path):
            question = tool_exports.find_verdict_question(annotations, self.mapping, notices)

        for row, annotation in annotated:
            with self._handling_errors(f"{self.source.path}, {row.place}"):
                values = tool_exports.as_row_values(annotation, question, self.mapping)
                yield self._build_judgement(row._replace(values=values))

    @contextmanager
    def _handling_errors(self, place: str) -> Iterator[None]:
        """Count a row that is left out, and turn a bad row into an `InputError` that names its place."""
        try:
            yield
        except LeftOut as reason:
            self.left_out[str(reason)] += 1
        except BadRow as problem:
            raise InputError(f"{problem.at(place)}. Nothing was added.") from None

    def _build_judgement(self, row: RawRow) -> Judgement:
        judged = self._parse_row(row)
        content = judged.content
        labeller = self._labeller_in(row.values)
        comment = _comment_in(row.values)

        answer_keys = [key_of(answer) for answer in content.answers]
        subject = subject_of(content.prompt, content.answers)
        verdict = {"first": answer_keys[0], "second": answer_keys[-1]}.get(judged.choice, judged.choice)
        id_ = digest(labeller, subject, verdict)

        questions = self.find_questions(subject)
        if questions:
            question = questions[0]
            is_in_asked_order = key_of(question.turns()[0]) == answer_keys[0]
            order = (0, 1) if is_in_asked_order else (1, 0)
            judgement = question.judgement(id_, labeller, order, judged.choice, comment)
            return judgement.model_copy(update={"as_shown": judged.as_shown})

        reason = drop_reason(content)
        if reason:
            raise LeftOut(reason)
        return Judgement(
            kind="pair" if len(content.answers) == 2 else "rating",
            id=id_,
            labeller=labeller,
            prompt=content.prompt,
            tools=content.tools,
            answers=content.answers,
            choice=judged.choice,
            as_shown=judged.as_shown,
            comment=comment,
        )

    def _labeller_in(self, values: Mapping[str, Any]) -> str:
        column = _find_column(values, _LABELLER_COLUMNS)
        if column is None or is_blank(values[column]):
            return self.names.resolve(self.default_labeller or ANONYMOUS)
        try:
            return self.names.resolve(to_text(values[column], column))
        except InputError as error:
            raise BadRow(str(error).rstrip("."), column) from None

    def _pair_roles(self, columns: tuple[str, ...]) -> ColumnRoles | WrongColumns:
        """Return the roles of these columns in a pair, or the error that says why they are not a pair's."""
        if columns not in self._roles_by_columns:
            try:
                self._roles_by_columns[columns] = assign_roles(columns, "preference", self.mapping)
            except WrongColumns as problem:
                self._roles_by_columns[columns] = problem
        return self._roles_by_columns[columns]

    def _parse_row(self, row: RawRow) -> _JudgedRow:
        """Parse a row as a rating, as two answers with a label, or as a chosen and a rejected answer."""
        values = row.values
        filled_columns = tuple(column for column in values if not is_blank(values[column]))
        # In a table that mixes shapes, a row has the other shapes' columns too, left empty.
        if isinstance(self._pair_roles(filled_columns), ColumnRoles):
            row = row._replace(values={column: values[column] for column in filled_columns})
        columns = self._pair_roles(tuple(row.values))

        label_names = (self.mapping.label,) if self.mapping.label else COLUMNS
        label_column = _find_column(values, label_names)
        is_pair = bool(self.mapping.first) or any(_is_pair_column(column) for column in filled_columns)
        if label_column and not is_pair:
            return self._parse_rating(row, label_column)

        if isinstance(columns, WrongColumns):
            if is_pair:
                raise columns
            wanted = "`chosen` and `rejected`, two answers and a `label`, or one answer and a `label`"
            raise WrongColumns(f"a judgement needs {wanted}. {describe_columns(list(values))}")

        if "first" in columns.roles:
            return self._parse_labelled_pair(row, columns, as_shown=True)
        if label_column:
            columns_with_vote = self._roles_with_vote(columns, label_column, values[label_column])
            if columns_with_vote:
                return self._parse_labelled_pair(row, columns_with_vote, as_shown=False)
        return _JudgedRow(self.pair_shapes.parse(row)[0], "first")

    def _parse_labelled_pair(self, row: RawRow, columns: ColumnRoles, as_shown: bool) -> _JudgedRow:
        """Parse two answers and a label. The answers keep the order that they have in the file."""
        cells = RowValues(columns, row.values, row.cells)
        choice = self._pair_choice(cells, str(columns.roles["label"]))
        return _JudgedRow(self.pair_shapes.in_order(cells), choice, as_shown)

    def _pair_choice(self, cells: RowValues, label_column: str) -> Choice:
        """Return the choice that a pair's label stands for."""
        value = cells.raw("label")
        if is_blank(value):
            raise LeftOut("not_judged")

        label = normalise_label(to_text(value, label_column))
        if label == "skip":
            raise LeftOut("not_judged")
        if label in BOTH_BAD:
            return "both_bad"
        if label in TIES or _is_one_of(label, self.mapping.tie):
            return "tie"

        if not self.mapping.first_wins:
            if label in SIDES:
                return SIDES[label]
            if isinstance(value, Stars):
                raise BadRow(
                    f"which answer the rating {label} prefers would be a guess. List the values with --column "
                    "first_wins=VALUE, second_wins=VALUE and tie=VALUE",
                    label_column,
                )

        better_role = order_by_label(cells, self.mapping, self.pair_shapes.labels)[0]
        return "first" if better_role == "first" else "second"

    def _roles_with_vote(self, columns: ColumnRoles, vote_column: str, value: Any) -> ColumnRoles | None:
        """Return the roles for a row that has a chosen and a rejected answer, and also a vote between them.

        The vote then decides. Returns None if `value` is not a vote.
        """
        label = normalise_label(str(value))
        if "chosen" in columns.roles and "rejected" in columns.roles:
            answer_names = [normalise_name(str(columns.roles[role])) for role in ("chosen", "rejected")]
            if label in (*answer_names, *TIES, *BOTH_BAD, "skip"):
                roles = dict(columns.roles)
                roles["first"] = roles["chosen"]
                roles["second"] = roles["rejected"]
                if "chosen_reasoning" in roles:
                    roles["first_reasoning"] = roles["chosen_reasoning"]
                if "rejected_reasoning" in roles:
                    roles["second_reasoning"] = roles["rejected_reasoning"]
                roles["label"] = Column(vote_column)
                return replace(columns, roles=roles)

        if isinstance(value, Vote) or (label in SIDES and not self.mapping.chosen):
            raise BadRow(
                f"which answer the vote {excerpt(value)} is for would be a guess. Name the answers in the order in "
                "which they were shown, such as with --column first=chosen --column second=rejected",
                vote_column,
            )
        return None

    def _parse_rating(self, row: RawRow, label_column: str) -> _JudgedRow:
        """Parse one answer and its rating. In a conversation, the answer is what follows the user's last turn."""
        choice = self._rating_choice(row.values[label_column], label_column)
        values = {name: value for name, value in row.values.items() if name != label_column and not is_blank(value)}
        content = self.rating_shapes.parse(row._replace(values=values))[0]

        turns = content.prompt + content.answers[0]
        answer_start = len(content.prompt)
        for position in range(len(content.prompt), len(turns)):
            if turns[position]["role"] == "user":
                answer_start = position + 1
        content = replace(content, prompt=turns[:answer_start], answers=[turns[answer_start:]])
        return _JudgedRow(content, choice)

    def _rating_choice(self, value: Any, column: str) -> Choice:
        """Return whether a rating means `good` or `bad`."""
        if is_blank(value):
            raise LeftOut("not_judged")
        label = normalise_label(str(value))
        if _is_one_of(label, self.mapping.tie):
            raise LeftOut("neutral")

        depends_on_question = isinstance(value, Stars) or (isinstance(value, Vote) and label in YES_OR_NO)
        labels_by_choice = THUMBS
        if self.mapping.first_wins or depends_on_question:
            labels_by_choice = {"good": self.mapping.first_wins, "bad": self.mapping.second_wins}

        for choice, labels in labels_by_choice.items():
            if _is_one_of(label, labels):
                return choice
        raise BadRow(
            f"whether {excerpt(value)} means good or bad would be a guess. List the values with --column "
            "first_wins=VALUE for good, second_wins=VALUE for bad and tie=VALUE for neither",
            column,
        )
