"""Reads a script, and the configuration files that it names."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config.yaml_files import PARSE_ERRORS
from ..config.yaml_limits import LimitError, limited_yaml
from ..datasets.io.text_files import detect_encoding
from ..errors import InputError
from .other_files import WHAT_IS_READ

MAX_BYTES = 1 << 20

#: A function that returns the text of a file that the script names, or None if there is no such file.
Read = Callable[[str], str | None]


def decode(raw: bytes, name: str) -> str:
    """Decode a script in whichever encoding it was saved in. Refuse one that is too large or is not text."""
    if len(raw) > MAX_BYTES:
        raise InputError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which no launch script is.")

    text = raw.decode(detect_encoding(raw)[0], errors="replace")
    if "\0" in text:
        raise InputError(f"{name} is not a text file. {WHAT_IS_READ}.")
    return text


def read_text(path: Path) -> str:
    """Read and decode a script or a configuration file."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1), path.name)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def reader_near(script: Path) -> Read:
    """Make a `Read` that looks in the current folder, then in the script's folder, then in that folder's parents.

    The parents count because a tool's example scripts are run from the root of its repository.
    """
    folders = [Path.cwd(), *script.absolute().parents]

    def read(name: str) -> str | None:
        for folder in folders:
            path = folder / name
            try:
                is_file = path.is_file()
            except (OSError, ValueError):  # the name cannot be a path
                return None
            if is_file:
                return read_text(path)
        return None

    return read


def load_mapping(text: str, name: str) -> dict[Any, Any]:
    """Parse a YAML or JSON mapping. The parser's messages are withheld, as the text they quote may hold a token."""
    yaml = limited_yaml("safe")
    yaml.allow_duplicate_keys = True
    try:
        with warnings.catch_warnings(action="ignore"):
            document = yaml.load(text.replace("\t", "  "))
    except LimitError as error:
        raise InputError(f"{name} is refused: {error.problem}.") from None
    except PARSE_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"{name} is not valid YAML or JSON{place}.") from None

    if not isinstance(document, dict):
        raise InputError(f"{name} must hold `key: value` lines.")
    return document
