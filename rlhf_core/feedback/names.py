"""Labellers' names. One that is typed with other capitals or spaces is the same person's."""

import unicodedata
from collections.abc import Iterable

from ..errors import InputError

ANONYMOUS = "anonymous"
LONGEST_NAME = 100


def labeller_name(typed: str) -> str:
    """Tidy a name, or refuse it."""
    name = " ".join(unicodedata.normalize("NFC", typed).split())
    if not name or len(name) > LONGEST_NAME or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise InputError(f"A labeller's name must have 1 to {LONGEST_NAME} printable characters.")
    return name


def person_of(name: str) -> str:
    """Return what all spellings of one name have in common."""
    return labeller_name(name).casefold()


class Names:
    """Spells each name as it was first spelt."""

    def __init__(self, stored: Iterable[str]) -> None:
        self.stored = set(stored)
        self._spellings = {name.casefold(): name for name in sorted(self.stored)}

    def spelt(self, typed: str) -> str:
        name = labeller_name(typed)
        # Merged copies of the folder may hold two spellings, and each must be there to retract.
        return name if name in self.stored else self._spellings.setdefault(name.casefold(), name)
