"""Labellers' names. Names that differ only in capitals or spaces belong to the same person."""

import unicodedata
from collections.abc import Iterable

from ..errors import InputError

ANONYMOUS = "anonymous"
LONGEST_NAME = 100


def labeller_name(typed: str) -> str:
    """Return a typed name with its spaces and Unicode normalised. Raises `InputError` if it cannot be a name."""
    name = " ".join(unicodedata.normalize("NFC", typed).split())
    has_control_characters = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if not name or len(name) > LONGEST_NAME or has_control_characters:
        raise InputError(f"A labeller's name must have 1 to {LONGEST_NAME} printable characters.")
    return name


def person_key(name: str) -> str:
    """Return a key that is the same for all spellings of a name."""
    return labeller_name(name).casefold()


class LabellerNames:
    """The names under which judgements are stored, so that a name keeps the spelling that it first had."""

    def __init__(self, stored: Iterable[str]) -> None:
        self.stored = set(stored)
        self._spellings = {name.casefold(): name for name in sorted(self.stored)}

    def resolve(self, typed: str) -> str:
        """Return the stored spelling of a name, such as `Model-One` for `model-one`. A new name is remembered."""
        name = labeller_name(typed)
        # Merged copies of the log may hold two spellings, and it must be possible to retract each.
        if name in self.stored:
            return name
        return self._spellings.setdefault(name.casefold(), name)
