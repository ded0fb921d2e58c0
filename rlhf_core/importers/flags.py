"""A command's flags, read as values that remember which flags they came from."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..errors import InputError
from .shell_words import open_names, open_variable

FLAG = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z])(?:=(.*))?", re.DOTALL)
TRUE, FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
NULL = ("None", "null")
TEMPLATE_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*))")
# A comma in a URL's password or query separates nothing: half of a secret would then pass for a name.
ITEM = re.compile(r"\s*(https?://.*?(?=,\s*(?:\w+://|[^,@]*\.py(?:,|$))|$)|[^,]+)", re.DOTALL)

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(eq=False)
class Flag:
    spelling: str
    values: list[str]
    taken: int | None = None
    """How many of the values are the flag's own; None is all."""


@dataclass(frozen=True)
class Value(Generic[T]):
    """A value and the flags it came from (none for a default). Storing it marks those flags as carried over."""

    value: T
    sources: frozenset[Flag] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.value)

    def gives(self, value: U, *others: "Value[Any]") -> "Value[U]":
        """A new `value` that comes from this one's flags and those of `others`."""
        return Value(value, self.sources.union(*(other.sources for other in others)))

    def __add__(self: "Value[Any]", other: "Value[U]") -> "Value[U]":
        return self.gives(self.value + other.value, other)

    def __mul__(self: "Value[int]", other: "Value[int]") -> "Value[int]":
        return self.gives(self.value * other.value, other)

    def __floordiv__(self: "Value[int]", other: "Value[int]") -> "Value[int]":
        """Floor division, but at least 1, since every quotient here is a number of batches."""
        return self.gives(max(1, self.value // other.value), other)


def split_flags(words: Iterable[str]) -> tuple[list[str], list[Flag]]:
    """The words before the first flag, and each flag with the words after it."""
    leading: list[str] = []
    flags: list[Flag] = []
    for word in words:
        if found := FLAG.fullmatch(word):
            flags.append(Flag(found[1], [] if found[2] is None else [found[2]]))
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
        if isinstance(value, dict) and str(key).endswith("_config") and "name" in value:
            flags += flags_of_document({f"{key}.{name}": item for name, item in value.items()})
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            texts = [str(item) for item in items if not isinstance(item, dict | list)]
            flags.append(Flag(str(key), [TEMPLATE_VARIABLE.sub(open_variable(r"\1\2"), text) for text in texts]))
    return flags


class Flags:
    """Typed access to a command's flags. Several names are spellings of one flag, and a flag's last use wins."""

    def __init__(self, flags: Iterable[Flag], aliases: Mapping[str, str] | None = None) -> None:
        self.by_name: dict[str, Flag] = {}
        for flag in flags:
            name = flag.spelling.lstrip("-").replace("-", "_")
            self.by_name[(aliases or {}).get(name, name)] = flag

    def find(self, *names: str) -> Flag | None:
        return next((self.by_name[name] for name in names if name in self.by_name), None)

    def has(self, *names: str) -> bool:
        return self.find(*names) is not None

    def text(self, *names: str) -> Value[str]:
        """A flag's first value, which may hold open variables. Empty if the flag is absent."""
        if not (flag := self.find(*names)):
            return Value("")
        if not flag.values:
            raise InputError(f"{flag.spelling} has no value.")
        flag.taken = 1
        return Value("" if flag.values[0] in NULL else flag.values[0], frozenset([flag]))

    def items(self, *names: str) -> Value[list[str]]:
        """A flag's values as a list, whether commas or spaces separate them."""
        if not (flag := self.find(*names)):
            return Value([])
        items = [item.strip() for value in flag.values for item in ITEM.findall(value)]
        return Value([item for item in items if item and item not in NULL], frozenset([flag]))

    def word(self, *names: str, default: str) -> Value[str]:
        """A flag's value, or `default` if it is absent or holds an open variable. The numeric readers do the same."""
        text = self.text(*names)
        return text if text and not open_names(text.value) else text.gives(default)

    def number(self, *names: str, default: float) -> Value[float]:
        text = self.word(*names, default=str(default))
        return text.gives(to_number(text.value, text))

    def integer(self, *names: str, default: int) -> Value[int]:
        number = self.number(*names, default=default)
        if number.value != int(number.value):
            raise InputError(f"{spell(number.sources)} takes a whole number.")
        return number.gives(int(number.value))

    def count(self, *names: str, default: int) -> Value[int]:
        count = self.integer(*names, default=default)
        if count.value < 1:
            raise InputError(f"{spell(count.sources)} must be 1 or more.")
        return count

    def switch(self, *names: str, default: bool = False) -> Value[bool]:
        if not (flag := self.find(*names)):
            return Value(default)
        word = flag.values[0].lower() if flag.values else ""
        flag.taken = int(word in TRUE + FALSE)
        return Value(word not in FALSE, frozenset([flag]))


def to_number(text: str, origin: Value[Any]) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) < 1e18:
        raise InputError(f"{spell(origin.sources)} takes a number.")
    return number


def spell(flags: Iterable[Flag]) -> str:
    return ", ".join(sorted(flag.spelling for flag in flags))
