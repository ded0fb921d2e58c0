"""Parses a command's flags into values that remember which flags they came from.

That is how `rlhf import` knows which flags were carried over: those that some setting's value came from.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..errors import InputError
from .shell_words import open_names, open_variable

FLAG = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z])(?:=(.*))?", re.DOTALL)
TRUE = ("true", "t", "yes", "y", "1")
FALSE = ("false", "f", "no", "n", "0")
NULL = ("None", "null")
TEMPLATE_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*))")
#: One item of a comma-separated list. A comma in a URL's password or query does not end the item, because half of a
#: secret would then be taken for a name.
ITEM = re.compile(r"\s*(https?://.*?(?=,\s*(?:\w+://|[^,@]*\.py(?:,|$))|$)|[^,]+)", re.DOTALL)

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(eq=False)
class Flag:
    """One flag of a command, or one key of a settings file, with the words that follow it."""

    #: The name as the script writes it, with its dashes.
    spelling: str
    values: list[str]
    #: How many of the words were read as the flag's value. None is all of them.
    taken: int | None = None

    def first_value(self, default: str = "") -> str:
        """Return the first word after the flag, or `default` if there is none."""
        if not self.values:
            return default
        return self.values[0]


@dataclass(frozen=True)
class Value(Generic[T]):
    """A value, and the flags that it came from. A default came from none.

    It is true or false as its value is. Arithmetic on two of them merges their flags.
    """

    value: T
    sources: frozenset[Flag] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.value)

    def derive(self, value: U, *others: "Value[Any]") -> "Value[U]":
        """Wrap a new value that was computed from this one and from `others`, so that it has all their flags."""
        return Value(value, self.sources | sources_of(others))

    def __add__(self: "Value[Any]", other: "Value[U]") -> "Value[U]":
        return self.derive(self.value + other.value, other)

    def __mul__(self: "Value[int]", other: "Value[int]") -> "Value[int]":
        return self.derive(self.value * other.value, other)

    def __floordiv__(self: "Value[int]", other: "Value[int]") -> "Value[int]":
        """Divide and round down, but not below 1, since every quotient here is a number of batches."""
        return self.derive(max(1, self.value // other.value), other)


def sources_of(values: Iterable[Value[Any]]) -> set[Flag]:
    """Return all flags that these values came from."""
    sources: set[Flag] = set()
    for value in values:
        sources |= value.sources
    return sources


def positive_or_none(number: Value[int]) -> Value[int | None]:
    """Turn a limit of 0 or less, which other tools write for "no limit", into None."""
    if number.value > 0:
        return number
    return number.derive(None)


def split_flags(words: Iterable[str]) -> tuple[list[str], list[Flag]]:
    """Split a command's words into those before the first flag, and each flag with the words after it."""
    leading: list[str] = []
    flags: list[Flag] = []
    for word in words:
        match = FLAG.fullmatch(word)
        if match:
            spelling, attached_value = match.groups()
            flags.append(Flag(spelling, []))
            if attached_value is not None:  # `--name=value`
                flags[-1].values.append(attached_value)
        elif flags:
            flags[-1].values.append(word)
        else:
            leading.append(word)
    return leading, flags


def flags_of_document(document: Mapping[Any, Any]) -> list[Flag]:
    """Turn the top-level keys of a YAML or JSON document into flags. Keys that are null are left out.

    A block that names a plug-in, such as `peft_config: {name: lora}`, gives dotted flags.
    """
    flags = []
    for key, value in document.items():
        is_plug_in = isinstance(value, dict) and str(key).endswith("_config") and "name" in value
        if is_plug_in:
            flags += flags_of_document({f"{key}.{name}": item for name, item in value.items()})
        elif value is not None:
            flags.append(Flag(str(key), _as_words(value)))
    return flags


def _as_words(value: Any) -> list[str]:
    """Turn a document's value or list of values into words. `$NAME` becomes an open variable; blocks are skipped."""
    if not isinstance(value, list):
        value = [value]

    words = []
    for item in value:
        if not isinstance(item, dict | list):
            words.append(TEMPLATE_VARIABLE.sub(open_variable(r"\1\2"), str(item)))
    return words


def flag_name(spelling: str) -> str:
    """Normalise a flag's spelling: `--max-len` gives `max_len`."""
    return spelling.lstrip("-").replace("-", "_")


class Flags:
    """Reads a command's flags as typed values. If a flag is repeated, its last use wins.

    Each method takes one or more names, which are alternative names of the same flag.
    """

    def __init__(self, flags: Iterable[Flag], aliases: Mapping[str, str] | None = None) -> None:
        aliases = aliases or {}
        self.by_name: dict[str, Flag] = {}
        for flag in flags:
            name = flag_name(flag.spelling)
            self.by_name[aliases.get(name, name)] = flag

    def find(self, *names: str) -> Flag | None:
        """Return the flag of the first name that the command has, or None."""
        for name in names:
            if name in self.by_name:
                return self.by_name[name]
        return None

    def has(self, *names: str) -> bool:
        """Return whether the command has a flag of any of these names."""
        return self.find(*names) is not None

    def text(self, *names: str) -> Value[str]:
        """Return a flag's first value, which may hold open variables. It is empty if the flag is absent or null."""
        flag = self.find(*names)
        if not flag:
            return Value("")
        if not flag.values:
            raise InputError(f"{flag.spelling} has no value.")

        flag.taken = 1
        text = flag.values[0]
        if text in NULL:
            text = ""
        return Value(text, frozenset([flag]))

    def items(self, *names: str) -> Value[list[str]]:
        """Return a flag's values as a list, whether commas or spaces separate them."""
        flag = self.find(*names)
        if not flag:
            return Value([])

        items = []
        for word in flag.values:
            for item in ITEM.findall(word):
                item = item.strip()
                if item and item not in NULL:
                    items.append(item)
        return Value(items, frozenset([flag]))

    def word(self, *names: str, default: str) -> Value[str]:
        """Return a flag's value, or `default` if the flag is absent or holds an open variable."""
        text = self.text(*names)
        if not text or open_names(text.value):
            return text.derive(default)
        return text

    def number(self, *names: str, default: float) -> Value[float]:
        """Read a flag as `word` does, and require a number."""
        text = self.word(*names, default=str(default))
        return text.derive(to_number(text.value, text))

    def integer(self, *names: str, default: int) -> Value[int]:
        """Read a flag as `word` does, and require a whole number."""
        number = self.number(*names, default=default)
        if number.value != int(number.value):
            raise InputError(f"{spell(number.sources)} takes a whole number.")
        return number.derive(int(number.value))

    def count(self, *names: str, default: int) -> Value[int]:
        """Read a flag as `word` does, and require a whole number of at least 1."""
        count = self.integer(*names, default=default)
        if count.value < 1:
            raise InputError(f"{spell(count.sources)} must be 1 or more.")
        return count

    def switch(self, *names: str, default: bool = False) -> Value[bool]:
        """Read a boolean flag. If it is present it is on, unless a word such as `false` follows it."""
        flag = self.find(*names)
        if not flag:
            return Value(default)

        word = flag.first_value().lower()
        if word in TRUE or word in FALSE:
            flag.taken = 1
        else:
            flag.taken = 0
        return Value(word not in FALSE, frozenset([flag]))


def to_number(text: str, origin: Value[Any]) -> float:
    """Parse a finite number. The error names the flags of `origin`, and never the text, which may be a token."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number) or abs(number) >= 1e18:
        raise InputError(f"{spell(origin.sources)} takes a number.")
    return number


def spell(flags: Iterable[Flag]) -> str:
    """List flags for a message, as in `--lora_rank, --seed`."""
    return ", ".join(sorted(flag.spelling for flag in flags))
