"""Parses a request's JSON and reads its fields. Whatever is wrong becomes an `ApiError` that names the field."""

import math
from collections.abc import Collection
from typing import Any

import pydantic_core

from ...datasets.rows import excerpt
from ..chat import ApiError

#: Chat templates walk a tool's schema recursively, so much deeper JSON would overflow the stack.
MAX_DEPTH = 64
#: The most values that one text of JSON may hold. Reading more would hold up the other clients.
MAX_VALUES = 1_000_000


def invalid(path: str, problem: str) -> ApiError:
    """Return the error for a field of the request. The empty path stands for the whole body."""
    if not path:
        return ApiError("invalid_request", f"The request's body {problem}.")
    return ApiError("invalid_request", f"`{path}` {problem}.")


def parse_json(text: bytes | bytearray | str, path: str = "") -> Any:
    """Parse JSON that can be rendered and stored: with no NaN, infinity, lone surrogate or deep nesting."""
    try:
        parsed = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise invalid(path, f"is not valid JSON: {error}") from None

    level = [parsed]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        level = _values_inside(level, path)
        if not level:
            return parsed
        count += len(level)
        if count > MAX_VALUES:
            raise invalid(path, f"holds more than {MAX_VALUES:,} values")
    raise invalid(path, f"is nested more than {MAX_DEPTH} levels deep")


def _values_inside(values: list[Any], path: str) -> list[Any]:
    """Return what the lists and objects among `values` hold. Refuses a number such as 1e999, which parses as `inf`."""
    inside: list[Any] = []
    for value in values:
        if isinstance(value, dict):
            inside += value.values()
        elif isinstance(value, list):
            inside += value
        elif isinstance(value, float) and not math.isfinite(value):
            raise invalid(path, "holds a number that is too large")
    return inside


class Fields:
    """An object in a request, whose fields are read by type. A field that is null counts as missing."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise invalid(path, f"must be an object, not {excerpt(values)}")
        self.values: dict[str, Any] = values
        self.path = path

    def path_of(self, name: str) -> str:
        """Return a field's place in the request, such as `messages[2].content`."""
        if not self.path:
            return name
        return f"{self.path}.{name}"

    def error(self, name: str, problem: str) -> ApiError:
        """Return the error for one field."""
        return invalid(self.path_of(name), problem)

    def get(self, name: str) -> Any:
        """Return a field of any type, or None."""
        return self.values.get(name)

    def text(self, name: str, default: str = "") -> str:
        """Return a string."""
        return self._typed(name, (str,), "a string", default)

    def required_text(self, name: str) -> str:
        """Return a string that has to be there, and not be empty."""
        text = self.text(name)
        if not text:
            raise self.error(name, "is required")
        return text

    def one_of(self, name: str, choices: Collection[str], default: str = "") -> str:
        """Return a string that has to be one of `choices`."""
        text = self.text(name, default)
        if text not in choices:
            raise self.error(name, f"is {excerpt(text)}, and this endpoint supports only {', '.join(choices)}")
        return text

    def flag(self, name: str, default: bool = False) -> bool:
        """Return a boolean."""
        return self._typed(name, (bool,), "true or false", default)

    def integer(self, name: str, lowest: int, highest: int = 2**31 - 1) -> int | None:
        """Return a whole number within the bounds, or None. `100.0` is one too."""
        number = self._bounded(name, lowest, highest)
        if number is None:
            return None
        if number != int(number):
            raise self.error(name, f"must be a whole number, not {number}")
        return int(number)

    def number(self, name: str, lowest: float, highest: float) -> float | None:
        """Return a number within the bounds, or None."""
        number = self._bounded(name, lowest, highest)
        if number is None:
            return None
        return float(number)

    def array(self, name: str) -> list[Any]:
        """Return a list, which is empty if the field is missing."""
        return self._typed(name, (list,), "a list", [])

    def child(self, name: str) -> "Fields":
        """Return an object, which is empty if the field is missing."""
        return Fields(self._typed(name, (dict,), "an object", {}), self.path_of(name))

    def children(self, name: str) -> list["Fields"]:
        """Return a list of objects."""
        path = self.path_of(name)
        return [Fields(item, f"{path}[{index}]") for index, item in enumerate(self.array(name))]

    def refuse_unsupported(self, neutral_values: dict[str, tuple[Any, ...]]) -> None:
        """Refuse each of these fields, unless it is missing or has one of the values with which it does nothing."""
        for name, neutral in neutral_values.items():
            value = self.get(name)
            if value is not None and value not in neutral:
                raise self.error(name, "is not supported by this endpoint. Leave it out")

    def _typed(self, name: str, types: tuple[type, ...], description: str, default: Any) -> Any:
        value = self.get(name)
        if value is None:
            return default
        if type(value) not in types:
            raise self.error(name, f"must be {description}, not {excerpt(value)}")
        return value

    def _bounded(self, name: str, lowest: float, highest: float) -> float | None:
        number = self._typed(name, (int, float), "a number", None)
        if number is not None and not lowest <= number <= highest:
            raise self.error(name, f"must be between {lowest} and {highest}, not {excerpt(number)}")
        return number
