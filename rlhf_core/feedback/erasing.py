"""Retracts one end user: erases their recorded conversations, and takes back their thumbs."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .conversations import open_conversations
from .events import END_USERS, Undo
from .index import open_index
from .log import write_all


@dataclass(frozen=True)
class Erased:
    """What a retraction did."""

    replies: int
    thumbs: int
    #: The batches in which stages have read the user's conversations.
    batches: set[str]


def is_recorded_user(root: Path, user: str) -> bool:
    """Return whether the store has conversations of a user, or has retracted them."""
    with open_conversations(root) as conversations:
        return conversations.is_retracted(user) or bool(conversations.reply_ids_of(user))


def retract_user(root: Path, user: str) -> Erased:
    """Erase a user's conversations, and refuse new ones. A retraction that was interrupted is simply repeated."""
    if not is_recorded_user(root, user):
        raise InputError(f"No conversation of the user {user} is recorded. Spell the name as the requests did.")

    with open_conversations(root) as conversations:
        conversations.refuse(user)
        reply_ids = conversations.reply_ids_of(user)
        with open_index(root) as index:
            rated = index.with_thumbs(reply_ids)
        if rated:
            write_all(root, (Undo(labeller=END_USERS, id=reply_id) for reply_id in rated))
        conversations.erase(user)
        return Erased(len(reply_ids), len(rated), conversations.batches_of(user))


def record_user_again(root: Path, user: str) -> None:
    """Let a retracted user's new conversations be recorded. What was erased stays erased."""
    with open_conversations(root) as conversations:
        if not conversations.is_retracted(user):
            raise InputError(f"The user {user} is not retracted.")
    retract_user(root, user)  # it finishes a retraction that was interrupted
    with open_conversations(root) as conversations:
        conversations.accept(user)
