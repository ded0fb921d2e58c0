"""Reading, checking and writing the settings files."""

import copy
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml.comments import CommentedMap

from ..errors import InputError, require_format
from .cluster import Cluster
from .documents import assign, fill
from .migrations import migrate_cluster, migrate_params
from .params import FORMAT, Params
from .section import Section, fields_by_key
from .unused import unused_formula_settings
from .url_keys import holds_key, without_keys
from .yaml_files import PARSE_ERRORS, read_yaml, write_yaml
from .yaml_limits import TOO_DEEP, LimitError, is_too_deep, limited_yaml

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


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` arguments, whose values are YAML, into a mapping by dotted key."""
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes key=value, not {without_keys(assignment)!r}.")
        try:
            changes[key.strip()] = limited_yaml("safe").load(value)
        except LimitError as error:
            raise InputError(f"--set {without_keys(key)}: {error.problem}.") from None
        except PARSE_ERRORS:
            problem = f"--set {key}: {value!r} is not a YAML value. Quote it if it is text."
            raise InputError(without_keys(problem)) from None
    return changes


def _unknown(key: str, file: str | None) -> str:
    owners = {known: name for name, schema in SCHEMAS.items() for known in fields_by_key(schema)}
    block, _, leaf = key.rpartition(".")
    siblings = [known.rpartition(".")[2] for known in owners if known.rpartition(".")[0] == block]
    near = [f"{block}.{name}".lstrip(".") for name in difflib.get_close_matches(leaf, siblings, n=1)]
    near = near or [known for known in owners if known.endswith(f".{key}")]
    nearest = (near or difflib.get_close_matches(key, owners, n=1, cutoff=0))[0]
    elsewhere = f" in {owners[nearest]}" if file and owners[nearest] != file else ""
    return f"unknown key {without_keys(key)}. Did you mean {nearest}{elsewhere}?"


def validate(schema: type[S], document: Mapping[str, Any], file: str) -> S:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        keys = fields_by_key(schema)
        problems, reported = [], set()
        for item in error.errors():
            key = ".".join(str(part) for part in item["loc"] if isinstance(part, str))
            reason = item["msg"].removeprefix("Value error, ")
            if item["type"] != "extra_forbidden" and key and key not in keys:
                # A setting that may also be `auto` fails once for each alternative, under a longer name.
                key = max((known for known in keys if key.startswith(f"{known}.")), key=len, default=key)
                if key in reported:
                    continue
                reported.add(key)
                reason = reason.partition(", unable to ")[0] + ", or auto"
            if item["type"] == "extra_forbidden":
                problems.append(_unknown(key, file))
            elif item["type"] == "model_type":
                problems.append(f"{key} is {item['input']!r}, but must be a block of `key: value` lines.")
            elif isinstance(item["input"], Mapping) or holds_key(item["input"]):
                problems.append(f"{key}: {reason}." if key else f"{reason}.")
            else:
                problems.append(f"{key} is {item['input']!r}: {reason[0].lower()}{reason[1:]}.")
        raise InputError("\n".join(f"{file}: {without_keys(problem)}" for problem in problems)) from None


def _require_effect(params: Params) -> None:
    problems = [
        f"{PARAMS_FILE}: {key} is {json.dumps(unused.value)}, but has no effect, because {unused.reason}. "
        f"Set it to {json.dumps(unused.default)}."
        for key, unused in unused_formula_settings(params).items()
    ]
    if problems:
        raise InputError(without_keys("\n".join(problems)))


def _is_older(params: Mapping[str, Any]) -> bool:
    stated = params.get("format")
    return isinstance(stated, int) and stated < FORMAT


def migrate_documents(documents: Mapping[str, dict[str, Any]]) -> None:
    """Bring both settings files of an earlier format to this one, in memory."""
    migrate_params(documents[PARAMS_FILE])
    migrate_cluster(documents[CLUSTER_FILE])


def settings_of(documents: Mapping[str, dict[str, Any]]) -> Settings:
    """Check both settings files. Those of an earlier format are read as they will be after their upgrade."""
    # Before all else, since a later release's keys would only be unknown.
    require_format(PARAMS_FILE, documents[PARAMS_FILE].get("format"), FORMAT)
    if _is_older(documents[PARAMS_FILE]):
        documents = copy.deepcopy(documents)
        migrate_documents(documents)
    params = validate(Params, documents[PARAMS_FILE], PARAMS_FILE)
    return Settings(params, validate(Cluster, documents[CLUSTER_FILE], CLUSTER_FILE))


def _change(documents: Mapping[str, dict[str, Any]], *changes: Mapping[str, Any]) -> None:
    for key, value in (item for mapping in changes for item in mapping.items()):
        owner = next((name for name, schema in SCHEMAS.items() if key.split(".")[0] in schema.model_fields), None)
        if owner is None:
            raise InputError(_unknown(key, None))
        if is_too_deep(value, above=key.count(".") + 1):
            raise InputError(f"A value under {key.partition('.')[0]} is {TOO_DEEP}.")
        assign(documents[owner], key, copy.deepcopy(value))


def _apply(documents: Mapping[str, dict[str, Any]], *changes: Mapping[str, Any]) -> Settings:
    _change(documents, *changes)
    settings = settings_of(documents)
    _require_effect(settings.params)
    return settings


def read_documents(root: Path) -> dict[str, dict[str, Any]]:
    """Read both settings files as they are, by name."""
    return {name: read_yaml(root / name) for name in SCHEMAS}


def fill_in_defaults(document: dict[str, Any], params: Params) -> None:
    """Write out the settings that `params.yaml` leaves out. DVC compares whole blocks, and knows no defaults."""
    fill(document, params.model_dump(mode="json", exclude={"format"}))


def without_unused(changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Split changes of the defaults into those that take effect, and the reason for each of the others."""
    documents: dict[str, dict[str, Any]] = {name: {} for name in SCHEMAS}
    _change(documents, changes)
    unused = unused_formula_settings(settings_of(documents).params)
    kept = {key: value for key, value in changes.items() if key not in unused}
    return kept, {key: each.reason for key, each in unused.items()}


def build_settings(*changes: Mapping[str, Any]) -> Settings:
    """The defaults with these dotted keys changed. A later mapping wins."""
    return _apply({name: {} for name in SCHEMAS}, *changes)


def load_settings(root: Path, changes: Mapping[str, Any] | None = None) -> Settings:
    """A workspace's settings, as they would be with `changes`. Writes nothing."""
    return _apply(read_documents(root), changes or {})


def update_settings(root: Path, changes: Mapping[str, Any]) -> Settings:
    """Write `changes` to the files that own them, once all is valid. Comments stay.

    The settings that `params.yaml` leaves out are written with their defaults. For an earlier format, its upgrade does
    that, and DVC's records follow.
    """
    before = read_documents(root)
    documents = read_documents(root)
    settings = _apply(documents, changes)
    if not _is_older(documents[PARAMS_FILE]):
        fill_in_defaults(documents[PARAMS_FILE], settings.params)
    for name, document in documents.items():
        if document != before[name]:
            write_yaml(root / name, document)
    return settings


def adopt_settings(root: Path, changes: Mapping[str, Any]) -> Settings:
    """Make the settings files that a folder holds those of a new workspace, with these changes."""
    documents = read_documents(root)
    if _is_older(documents[PARAMS_FILE]):
        migrate_documents(documents)
        for name, document in documents.items():
            write_yaml(root / name, document)
    return update_settings(root, {**changes, "format": FORMAT})


def _commented(section: BaseModel) -> CommentedMap:
    document = CommentedMap()
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        key, value = field.alias or name, getattr(section, name)
        document[key] = _commented(value) if isinstance(value, BaseModel) else values[key]
        if field.description and not (isinstance(document[key], dict | list) and document[key]):
            document.yaml_add_eol_comment(field.description, key, column=36)
    return document


def workspace_format(root: Path) -> int:
    """The format that `params.yaml` states. One that states none, as people write it, has the present one."""
    return validate(Params, {"format": read_yaml(root / PARAMS_FILE).get("format", FORMAT)}, PARAMS_FILE).format


def write_settings(root: Path, settings: Settings) -> None:
    """Write both files anew, with every setting and what it means."""
    for name, section in ((PARAMS_FILE, settings.params), (CLUSTER_FILE, settings.cluster)):
        document = _commented(section)
        document.yaml_set_start_comment(HEADERS[name])
        write_yaml(root / name, document)
