"""Turns recorded conversations into training rows: prompts for a round, and rated answers for KTO.

Nobody has chosen these rows. So one that is too long, cannot be rendered, has been erased or asks a held-out question
is left out, and never stops a stage.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..config.data import DataSettings
from ..config.tasks import UNNAMED
from ..datasets.prepared import PreparedRow, PreparedSplit, RowTasks, write_rows, write_splits
from ..datasets.reading import RowCounts
from ..datasets.render.chat_template import Unrenderable
from ..datasets.render.renderer import Renderer
from ..datasets.render.truncation import newest_turns
from ..datasets.rows import ParsedRow
from ..datasets.tokenising import Tokeniser
from ..feedback.conversations import Conversation, Conversations, StoredReply, open_conversations
from ..feedback.events import digest
from ..feedback.thumbs import RatedReply, thumbs_among
from ..stage_inputs.context import Context
from ..stage_inputs.recorded_prompts import RecordedPrompts
from ..stage_inputs.snapshots import RATINGS, read_snapshot
from ..trajectories import Group
from .feedback_dataset import IS_GOOD, FeedbackDataset
from .held_out_judgements import held_out_hashes, prompt_hash


class RecordedRows:
    """Reads and tokenises recorded conversations, and counts those that it leaves out."""

    def __init__(self, root: Path, conversations: Conversations, renderer: Renderer, settings: DataSettings) -> None:
        self.conversations = conversations
        self.renderer = renderer
        self.settings = settings
        self.tokeniser = Tokeniser(renderer, settings, RowCounts())
        self.held_out = held_out_hashes(root)
        #: By the reason, in words.
        self.left_out: Counter[str] = Counter()

    def prompt(self, reply_id: str) -> PreparedRow | None:
        """Return the request that a reply answered, as a prompt."""
        conversation = self._usable_conversation(reply_id)
        if conversation is None:
            return None
        return self._tokenise(ParsedRow(conversation.prompt, [], conversation.tools), self.settings.prompt_limit)

    def rated_answer(self, thumb: RatedReply) -> PreparedRow | None:
        """Return a reply with its request, as a row for KTO."""
        conversation = self._usable_conversation(thumb.reply_id)
        if conversation is None:
            return None
        fields = {IS_GOOD: thumb.is_good}
        parsed = ParsedRow(conversation.prompt, [[conversation.reply]], conversation.tools, fields)
        row = self._tokenise(parsed, self.settings.max_length)
        if row is None or not conversation.was_cut:
            return row
        return replace(row, group=self._without_stop_token(row.group))

    def describe_left_out(self) -> str:
        """Return a sentence on what was left out, after a space, or nothing."""
        if not self.left_out:
            return ""
        parts = [f"{count:,} {reason}" for reason, count in sorted(self.left_out.items())]
        return f" Left out: {', '.join(parts)}."

    def _usable_conversation(self, reply_id: str) -> Conversation | None:
        conversation = self.conversations.read(reply_id)
        if conversation is None:
            reason = "erased"
        elif not conversation.prompt or conversation.prompt[-1]["role"] == "assistant":
            reason = "with nothing to answer"
        elif any(prompt_hash([message]) in self.held_out for message in conversation.prompt):
            reason = "with a held-out prompt"
        else:
            return conversation
        self.left_out[reason] += 1
        return None

    def _tokenise(self, row: ParsedRow, limit: int) -> PreparedRow | None:
        """Tokenise a row. Turns beyond `limit` leave its messages too, since rewards read those and DVC stores them."""
        cut_answers = self.tokeniser.cut["answer"]
        with suppress(Unrenderable):
            shortened = replace(row, prompt=newest_turns(row, self.renderer, limit))
            for _, record in self.tokeniser.records([(0, "a recorded conversation", shortened)]):
                if self.tokeniser.cut["answer"] == cut_answers:  # a thumb says nothing about the start of a reply
                    return record
        self.left_out["too long, or refused by the chat template"] += 1
        return None

    def _without_stop_token(self, group: Group) -> Group:
        """Take off the stop token that rendering has added to a reply which the model did not end."""
        (answer,) = group.answers
        if len(answer) < 2 or answer[-1] not in self.renderer.stop_ids:
            return group
        trained = None
        if group.trained:
            trained = [group.trained[0][:-1]]
        return Group(group.prompt, [answer[:-1]], trained)


def _write_split(folder: Path, rows: Iterable[PreparedRow], task: str = UNNAMED) -> PreparedSplit:
    count = write_rows(folder, rows)
    write_splits(folder, np.arange(count), [], RowTasks([task], np.zeros(count, dtype=int)))
    return PreparedSplit(folder, "train")


def _note_use(context: Context, conversations: Conversations, what: str, replies: list[StoredReply]) -> None:
    """Put a batch into the stage's record, and its users into the store, so that a retraction finds the model."""
    if not replies:
        return
    batch = digest([reply.id for reply in replies])
    conversations.note_use(batch, {reply.user for reply in replies if reply.user})
    context.made_with["recorded"] = {"batch": batch, what: len(replies)}


def recorded_prompt_rows(
    context: Context, renderer: Renderer, prompts: RecordedPrompts
) -> tuple[PreparedSplit, list[StoredReply]]:
    """Tokenise a round's recorded prompts. Returns their rows, and the entry of each row in the store."""
    used: list[StoredReply] = []

    def rows(reader: RecordedRows) -> Iterator[PreparedRow]:
        for reply_id in prompts.reply_ids:
            entry = reader.conversations.entry(reply_id)
            row = reader.prompt(reply_id)
            if entry and row:
                used.append(entry)
                yield row
            context.report.advance()

    context.report.phase("tokenising recorded prompts", len(prompts.reply_ids), "rows")
    with open_conversations(context.root) as conversations:
        reader = RecordedRows(context.root, conversations, renderer, context.params.data)
        split = _write_split(context.folder(".recorded/prompts"), rows(reader), prompts.task)
        _note_use(context, conversations, "prompts", used)
    return split, used


def thumbs_dataset(context: Context, renderer: Renderer) -> FeedbackDataset:
    """Tokenise the replies whose thumbs the snapshot of ratings lists. All that are usable are trained on."""
    thumbs = list(thumbs_among(read_snapshot(context.root, RATINGS)))
    folder = context.folder(".recorded/thumbs")
    if not thumbs:
        return FeedbackDataset(_write_split(folder, []), PreparedSplit(folder, "held_out"), 0)

    used: list[StoredReply] = []
    verdicts: Counter[bool] = Counter()

    def rows(reader: RecordedRows) -> Iterator[PreparedRow]:
        for thumb in thumbs:
            entry = reader.conversations.entry(thumb.reply_id)
            row = reader.rated_answer(thumb)
            if entry and row:
                used.append(entry)
                verdicts[thumb.is_good] += 1
                yield row
            context.report.advance()

    context.report.phase("tokenising thumbs", len(thumbs), "rows")
    with open_conversations(context.root) as conversations:
        reader = RecordedRows(context.root, conversations, renderer, context.params.data)
        split = _write_split(folder, rows(reader))
        _note_use(context, conversations, "thumbs", used)
    context.report.note(f"Learning from {len(used):,} thumbs.{reader.describe_left_out()}")
    return FeedbackDataset(split, PreparedSplit(folder, "held_out"), verdicts[True])
