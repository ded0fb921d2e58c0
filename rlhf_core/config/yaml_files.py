"""Reads and writes YAML files as DVC does, keeping the user's comments and indentation."""

import copyreg
import functools
import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.timestamp import TimeStamp

from ..errors import InputError
from .url_keys import redact_url_keys
from .yaml_limits import LimitError, limited_yaml

#: What the parser raises. The last four come from values such as the date `2024-13-01`, or `!!int x`.
PARSE_ERRORS = (YAMLError, ValueError, TypeError, LookupError, AssertionError)


def _reduce_timestamp(stamp: TimeStamp) -> Any:
    """Pickle a timestamp with its attributes, where ruamel notes how the file spelled it. `datetime` drops them."""
    return (*stamp.__reduce__(), vars(stamp))


copyreg.pickle(TimeStamp, _reduce_timestamp)


def _represent_null(representer: Any, _: None) -> Any:
    return representer.represent_scalar("tag:yaml.org,2002:null", "null")


def _round_trip_yaml() -> YAML:
    """Make a parser that keeps comments. It is the one that DVC uses, so that both read `5e-7` as a number."""
    yaml = limited_yaml("rt")
    yaml.width = 4096
    yaml.preserve_quotes = True
    yaml.representer.add_representer(type(None), _represent_null)
    return yaml


@functools.lru_cache(maxsize=64)
def _parse_to_pickle(text: str) -> bytes:
    """Parse a text once, because a stage reads the same few files many times.

    Callers change their documents, so each needs its own copy. Unpickling one is far faster than parsing. It is also
    faster than `copy.deepcopy`, which would write out the mappings that `<<` merges.
    """
    return pickle.dumps(_round_trip_yaml().load(text))


def _describe_parse_error(path: Path, error: Exception) -> str:
    place = path.name
    mark = getattr(error, "problem_mark", None)
    if mark:
        place += f", line {mark.line + 1}"

    if isinstance(error, LimitError):
        return f"{place}: {error.problem}"
    return f"{place}: not valid YAML: {getattr(error, 'problem', error)}"


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file that holds a mapping. The caller may change the result, and `write_yaml` keeps its comments."""
    try:
        pickled = _parse_to_pickle(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} is missing. `rlhf init DIR` makes a workspace.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8, the only encoding that DVC reads. Save it as UTF-8.") from None
    except PARSE_ERRORS as error:
        raise InputError(redact_url_keys(_describe_parse_error(path, error))) from None

    document = pickle.loads(pickled)
    if document is None:
        return CommentedMap()
    if not isinstance(document, dict):
        raise InputError(f"{path.name} must hold `key: value` lines.")
    return document


def _indentation(document: Mapping[str, Any], block_type: Any, default: int) -> int:
    """Return how far the file that `document` was read from indents its top-level mappings or lists."""
    for block in document.values():
        if not isinstance(block, block_type) or block.fa.flow_style():
            continue
        if block.anchor.value:  # the position of such a block is that of its anchor
            continue
        if block.lc.col is not None:
            return block.lc.col
    return default


def write_yaml(path: Path, document: Mapping[str, Any], indent_lists: bool = False) -> None:
    """Write a document atomically, with the indentation that it was read with.

    `indent_lists` applies only if the document has no top-level list whose indentation could be followed.
    """
    mapping_indent = _indentation(document, CommentedMap, default=2)
    dash_indent = _indentation(document, CommentedSeq, default=2 if indent_lists else 0)
    yaml = _round_trip_yaml()
    yaml.indent(mapping=mapping_indent, sequence=dash_indent + 2, offset=dash_indent)

    text = io.StringIO()
    yaml.dump(document, text)
    write_atomically(path, text.getvalue())


def write_atomically(path: Path, text: str) -> None:
    """Write a file atomically. The temporary name is fixed, so the next write clears what a killed one left."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
