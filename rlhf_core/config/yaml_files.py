"""Reading and writing YAML as DVC reads it, with the user's comments kept."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from ..errors import InputError
from .url_keys import without_keys
from .yaml_limits import LimitError, limited_yaml

#: What the parser raises. The last four come from values such as the date `2024-13-01`, or `!!int x`.
PARSE_ERRORS = (YAMLError, ValueError, TypeError, LookupError, AssertionError)


def _yaml() -> YAML:
    """Make a parser that keeps comments. It is the one that DVC uses, so that both read `5e-7` as a number."""
    yaml = limited_yaml("rt")
    yaml.width = 4096
    yaml.preserve_quotes = True
    yaml.representer.add_representer(type(None), lambda out, _: out.represent_scalar("tag:yaml.org,2002:null", "null"))
    return yaml


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        document = _yaml().load(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} is missing. `rlhf init DIR` makes a workspace.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8, the only encoding that DVC reads. Save it as UTF-8.") from None
    except PARSE_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = (
            error.problem if isinstance(error, LimitError) else f"not valid YAML: {getattr(error, 'problem', error)}"
        )
        raise InputError(without_keys(f"{path.name}{place}: {problem}")) from None
    if document is None:
        return CommentedMap()
    if not isinstance(document, dict):
        raise InputError(f"{path.name} must hold `key: value` lines.")
    return document


def _column(document: Mapping[str, Any], kind: Any, usual: int) -> int:
    """How far the file that `document` was read from indents its top-level blocks or lists."""
    blocks = (value for value in document.values() if isinstance(value, kind) and not value.fa.flow_style())
    blocks = (block for block in blocks if not block.anchor.value)  # such a block starts at its anchor
    return next((block.lc.col for block in blocks if block.lc.col is not None), usual)


def write_yaml(path: Path, document: Mapping[str, Any], indent_lists: bool = False) -> None:
    yaml, text = _yaml(), io.StringIO()
    step, offset = _column(document, CommentedMap, 2), _column(document, CommentedSeq, 2 if indent_lists else 0)
    yaml.indent(mapping=step, sequence=offset + 2, offset=offset)
    yaml.dump(document, text)
    write_whole(path, text.getvalue())


def write_whole(path: Path, text: str) -> None:
    """Write a file that appears whole or not at all. What a killed write leaves behind, the next one takes away."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
