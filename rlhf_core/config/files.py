"""AnswerOutput, checking and writing the settings files."""

import copy
import difflib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap

from ..errors import InputError
from .cluster import Cluster
from .params import Params
from .section import Section

PARAMS_FILE = "params.yaml"
CLUSTER_FILE = "cluster.yaml"
SCHEMAS: dict[str, type[Section]] = {PARAMS_FILE: Params, CLUSTER_FILE: Cluster}
HEADERS = {
    PARAMS_FILE: "What is computed. DVC tracks these settings: a change reruns the stages that use it.",
    CLUSTER_FILE: "How it is computed. DVC does not track these settings: a change reruns nothing.",
}

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Settings:
    params: Params
    cluster: Cluster


def _yaml() -> YAML:
    """The parser that DVC uses, so that both read `5e-7` as a number. It keeps comments."""
    yaml = YAML()
    yaml.width = 4096
    yaml.representer.add_representer(type(None), lambda out, _: out.represent_scalar("tag:yaml.org,2002:null", "null"))
    return yaml


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        document = _yaml().load(path.read_bytes().decode("utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} is missing. `rlhf init DIR` makes a workspace.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8, the only encoding that DVC reads. Save it as UTF-8.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path.name}{place}: not valid YAML: {getattr(error, 'problem', error)}") from None
    if document is None:
        return CommentedMap()
    if not isinstance(document, dict):
        raise InputError(f"{path.name} must hold `key: value` lines.")
    return document


def write_yaml(path: Path, document: Mapping[str, Any]) -> None:
    text = io.StringIO()
    _yaml().dump(document, text)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text.getvalue(), encoding="utf-8")
    partial.replace(path)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """`key=value` arguments, with YAML values, by dotted key."""
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes key=value, not {assignment!r}.")
        try:
            changes[key.strip()] = YAML(typ="safe").load(value)
        except YAMLError:
            raise InputError(f"--set {key}: {value!r} is not a YAML value. Quote it if it is text.") from None
    return changes


def _block_of(annotation: Any) -> type[BaseModel] | None:
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def known_keys(schema: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + (field.alias or name))
        if block := _block_of(field.annotation):
            keys += known_keys(block, keys[-1] + ".")
    return keys


def _unknown(key: str, file: str | None) -> str:
    owners = {known: name for name, schema in SCHEMAS.items() for known in known_keys(schema)}
    block, _, leaf = key.rpartition(".")
    siblings = [known.rpartition(".")[2] for known in owners if known.rpartition(".")[0] == block]
    near = [f"{block}.{name}".lstrip(".") for name in difflib.get_close_matches(leaf, siblings, n=1)]
    nearest = (near or difflib.get_close_matches(key, owners, n=1, cutoff=0))[0]
    elsewhere = f" in {owners[nearest]}" if file and owners[nearest] != file else ""
    return f"unknown key {key}. Did you mean {nearest}{elsewhere}?"


def validate(schema: type[S], document: Mapping[str, Any], file: str) -> S:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        problems, keys, reported = [], known_keys(schema), set()
        for item in error.errors():
            key = ".".join(str(part) for part in item["loc"] if isinstance(part, str))
            reason = item["msg"].removeprefix("Value error, ")
            if item["type"] != "extra_forbidden" and key and key not in keys:
                # A setting that may also be `auto` fails once for each alternative, under a longer name.
                key = key.rpartition(".")[0]
                if key in reported:
                    continue
                reported.add(key)
                reason += ", or auto"
            if item["type"] == "extra_forbidden":
                problems.append(_unknown(key, file))
            elif item["type"] == "model_type":
                problems.append(f"{key} is {item['input']!r}, but must be a block of `key: value` lines.")
            elif key == "format" and isinstance(item["input"], int):
                problems.append(f"format {item['input']!r} is not one that this release reads. Upgrade rlhf-flows.")
            elif isinstance(item["input"], Mapping):
                problems.append(f"{key}: {reason}." if key else f"{reason}.")
            else:
                shown = re.sub(r"://[^/]*@", "://...@", repr(item["input"]))
                problems.append(f"{key} is {shown}: {reason[0].lower()}{reason[1:]}.")
        raise InputError("\n".join(f"{file}: {problem}" for problem in problems)) from None


def _assign(document: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping is merged into the block, so that the block's other keys stay written out."""
    head, _, rest = key.partition(".")
    if rest:
        if not isinstance(document.get(head), dict):
            document[head] = CommentedMap()
        _assign(document[head], rest, value)
    elif isinstance(value, Mapping) and value and isinstance(document.get(head), dict):
        for name, item in value.items():
            _assign(document[head], str(name), item)
    else:
        document[head] = value


def _apply(documents: dict[str, dict[str, Any]], *changes: Mapping[str, Any]) -> Settings:
    for key, value in (item for mapping in changes for item in mapping.items()):
        owner = next((name for name, schema in SCHEMAS.items() if key.split(".")[0] in schema.model_fields), None)
        if owner is None:
            raise InputError(_unknown(key, None))
        _assign(documents[owner], key, copy.deepcopy(value))
    return Settings(
        validate(Params, documents[PARAMS_FILE], PARAMS_FILE), validate(Cluster, documents[CLUSTER_FILE], CLUSTER_FILE)
    )


def build_settings(*changes: Mapping[str, Any]) -> Settings:
    """The defaults with these dotted keys changed. A later mapping wins."""
    return _apply({name: {} for name in SCHEMAS}, *changes)


def load_settings(root: Path, changes: Mapping[str, Any] | None = None) -> Settings:
    """A workspace's settings, as they would be with `changes`. Writes nothing."""
    return _apply({name: read_yaml(root / name) for name in SCHEMAS}, changes or {})


def _fill(document: dict[str, Any], complete: Mapping[str, Any]) -> None:
    for key, value in complete.items():
        if key not in document:
            document[key] = value
        elif isinstance(value, dict) and isinstance(document[key], dict):
            _fill(document[key], value)


def update_settings(root: Path, changes: Mapping[str, Any]) -> Settings:
    """Write `changes` to the files that own them, once all is valid. Comments stay.

    Settings that `params.yaml` leaves out are written with their defaults, because DVC sees only what is written.
    """
    before = {name: read_yaml(root / name) for name in SCHEMAS}
    documents = {name: read_yaml(root / name) for name in SCHEMAS}
    settings = _apply(documents, changes)
    _fill(documents[PARAMS_FILE], settings.params.model_dump(mode="json"))
    for name, document in documents.items():
        if document != before[name]:
            write_yaml(root / name, document)
    return settings


def _commented(section: BaseModel) -> CommentedMap:
    document = CommentedMap()
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        key, value = field.alias or name, getattr(section, name)
        document[key] = _commented(value) if isinstance(value, BaseModel) else values[key]
        if field.description and not (isinstance(document[key], dict | list) and document[key]):
            document.yaml_add_eol_comment(field.description, key, column=36)
    return document


def write_settings(root: Path, settings: Settings) -> None:
    """Write both files anew, with every setting and what it means."""
    for name, section in ((PARAMS_FILE, settings.params), (CLUSTER_FILE, settings.cluster)):
        document = _commented(section)
        document.yaml_set_start_comment(HEADERS[name])
        write_yaml(root / name, document)
