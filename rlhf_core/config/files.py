"""Reads, validates and writes the two settings files.

`load_settings` reads a workspace's settings, `update_settings` changes them, and `build_settings` needs no files.
"""

import copy
import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml.comments import CommentedMap

from ..errors import InputError, require_format
from .cluster import Cluster
from .documents import assign, fill_missing
from .migrations import migrate_cluster, migrate_params
from .params import FORMAT, Params
from .section import Section, fields_by_key
from .unused import unused_formula_settings
from .url_keys import has_command_key, has_url_key, redact_url_keys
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
    """The validated content of both settings files."""

    params: Params
    cluster: Cluster


def load_settings(root: Path, changes: Mapping[str, Any] | None = None) -> Settings:
    """Return a workspace's settings, as they would be with `changes`. Nothing is written."""
    return _change_and_validate(read_documents(root), changes or {})


def build_settings(*changes: Mapping[str, Any]) -> Settings:
    """Return the defaults with some dotted keys changed, as in `build_settings({"ppo.steps": 3})`.

    A later mapping overrides an earlier one.
    """
    return _change_and_validate(_empty_documents(), *changes)


def update_settings(root: Path, changes: Mapping[str, Any]) -> Settings:
    """Validate `changes`, then write each to the file that owns its key. Comments are kept.

    Settings that `params.yaml` leaves out are written with their defaults. A workspace of an earlier format is
    exempt: its upgrade writes them, and updates DVC's records to match.
    """
    originals = read_documents(root)
    documents = read_documents(root)
    settings = _change_and_validate(documents, changes)
    if not _has_older_format(documents[PARAMS_FILE]):
        fill_in_defaults(documents[PARAMS_FILE], settings.params)

    for name, document in documents.items():
        if document != originals[name]:
            write_yaml(root / name, document)
    return settings


def adopt_settings(root: Path, changes: Mapping[str, Any]) -> Settings:
    """Reuse the settings files in a folder for a new workspace: migrate them, then apply `changes`."""
    documents = read_documents(root)
    if _has_older_format(documents[PARAMS_FILE]):
        migrate_documents(documents)
        for name, document in documents.items():
            write_yaml(root / name, document)
    return update_settings(root, {**changes, "format": FORMAT})


def write_settings(root: Path, settings: Settings) -> None:
    """Write both files from scratch, with every setting and its description as a comment."""
    sections = {PARAMS_FILE: settings.params, CLUSTER_FILE: settings.cluster}
    for name, section in sections.items():
        document = _commented_document(section)
        document.yaml_set_start_comment(HEADERS[name])
        write_yaml(root / name, document)


def workspace_format(root: Path) -> int:
    """Return the format that `params.yaml` states. A hand-written file that states none has the current format."""
    stated = read_yaml(root / PARAMS_FILE).get("format", FORMAT)
    return validate(Params, {"format": stated}, PARAMS_FILE).format


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `--set` arguments, whose values are YAML: `["ppo.steps=3"]` gives `{"ppo.steps": 3}`."""
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes key=value, not {redact_url_keys(assignment)!r}.")

        try:
            changes[key.strip()] = limited_yaml("safe").load(value)
        except LimitError as error:
            raise InputError(f"--set {redact_url_keys(key)}: {error.problem}.") from None
        except PARSE_ERRORS:
            problem = f"--set {key}: {value!r} is not a YAML value. Quote it if it is text."
            raise InputError(redact_url_keys(problem)) from None
    return changes


def without_unused(changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Drop the changes of the defaults that would have no effect. Return the rest, and why each was dropped."""
    documents = _empty_documents()
    _apply_changes(documents, changes)
    unused = unused_formula_settings(validate_documents(documents).params)

    effective = {key: value for key, value in changes.items() if key not in unused}
    reasons = {key: setting.reason for key, setting in unused.items()}
    return effective, reasons


# Documents: the files' content before validation, by file name.


def read_documents(root: Path) -> dict[str, dict[str, Any]]:
    """Read both settings files without validating them."""
    return {name: read_yaml(root / name) for name in SCHEMAS}


def migrate_documents(documents: Mapping[str, dict[str, Any]]) -> None:
    """Migrate both documents from an earlier format to the current one, in place."""
    migrate_params(documents[PARAMS_FILE])
    migrate_cluster(documents[CLUSTER_FILE])


def fill_in_defaults(document: dict[str, Any], params: Params) -> None:
    """Add the settings that `params.yaml` leaves out. DVC compares whole blocks, and does not know our defaults."""
    fill_missing(document, params.model_dump(mode="json", exclude={"format"}))


def validate_documents(documents: Mapping[str, dict[str, Any]]) -> Settings:
    """Validate both documents. Those of an earlier format are read as they will be after their upgrade."""
    # This comes first, because a later release's keys would otherwise be reported as unknown.
    require_format(PARAMS_FILE, documents[PARAMS_FILE].get("format"), FORMAT)

    if _has_older_format(documents[PARAMS_FILE]):
        documents = copy.deepcopy(documents)
        migrate_documents(documents)

    params = validate(Params, documents[PARAMS_FILE], PARAMS_FILE)
    cluster = validate(Cluster, documents[CLUSTER_FILE], CLUSTER_FILE)
    return Settings(params, cluster)


def _empty_documents() -> dict[str, dict[str, Any]]:
    return {name: {} for name in SCHEMAS}


def _has_older_format(params: Mapping[str, Any]) -> bool:
    stated = params.get("format")
    return isinstance(stated, int) and stated < FORMAT


def _file_that_owns(key: str) -> str:
    block = key.partition(".")[0]
    for name, schema in SCHEMAS.items():
        if block in schema.model_fields:
            return name
    raise InputError(_describe_unknown_key(key, file=None))


def _apply_changes(documents: Mapping[str, dict[str, Any]], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        file = _file_that_owns(key)
        if is_too_deep(value, above=key.count(".") + 1):
            raise InputError(f"A value under {key.partition('.')[0]} is {TOO_DEEP}.")
        assign(documents[file], key, copy.deepcopy(value))


def _change_and_validate(documents: Mapping[str, dict[str, Any]], *changes: Mapping[str, Any]) -> Settings:
    for mapping in changes:
        _apply_changes(documents, mapping)

    settings = validate_documents(documents)
    _refuse_unused_settings(settings.params)
    return settings


def _commented_document(section: BaseModel) -> CommentedMap:
    """Turn a block of settings into a document in which each line ends with the setting's description."""
    document = CommentedMap()
    json_values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        key = field.alias or name
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            document[key] = _commented_document(value)
        else:
            document[key] = json_values[key]

        takes_several_lines = isinstance(document[key], dict | list) and bool(document[key])
        if field.description and not takes_several_lines:
            document.yaml_add_eol_comment(field.description, key, column=36)
    return document


# Validation, and the wording of its errors.


def validate(schema: type[S], document: Mapping[str, Any], file: str) -> S:
    """Validate a document against a schema. Raise an `InputError` with one line for each problem."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        problems = _describe_errors(error.errors(), schema, file)
        lines = [f"{file}: {redact_url_keys(problem)}" for problem in problems]
        raise InputError("\n".join(lines)) from None


def _schema_key(key: str) -> str:
    """Return a key without a task's name, as `fields_by_key` has it: `tasks.maths.weight` gives `tasks.weight`."""
    return re.sub(r"^tasks\.[^.]+", "tasks", key)


def _describe_errors(errors: list[ErrorDetails], schema: type[Section], file: str) -> list[str]:
    known_keys = fields_by_key(schema)
    problems = []
    reported_keys = set()
    for error in errors:
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["loc"][:1] == ("tasks",) and error["loc"][-1] == "[key]":
            key = "tasks"
        if error["type"] == "extra_forbidden":
            problems.append(_describe_unknown_key(key, file))
            continue

        reason = error["msg"].removeprefix("Value error, ")
        if key and _schema_key(key) not in known_keys:
            # A setting that may also be `auto` fails once for each alternative, under a longer name.
            enclosing_keys = [known for known in known_keys if key.startswith(f"{known}.")]
            key = max(enclosing_keys, key=len, default=key)
            if key in reported_keys:
                continue
            reported_keys.add(key)
            reason = reason.partition(", unable to ")[0] + ", or auto"
        problems.append(_describe_bad_value(key, reason, error))
    return problems


def _describe_bad_value(key: str, reason: str, error: ErrorDetails) -> str:
    value = error["input"]
    if error["type"] == "model_type":
        return f"{key} is {value!r}, but must be a block of `key: value` lines."

    has_key = has_url_key(value) or has_command_key(value)
    can_be_shown = not isinstance(value, Mapping) and not has_key
    if can_be_shown:
        return f"{key} is {value!r}: {reason[0].lower()}{reason[1:]}."
    if key:
        return f"{key}: {reason}."
    return f"{reason}."


def _describe_unknown_key(key: str, file: str | None) -> str:
    """Suggest the nearest known key, and name its file if that is not `file`."""
    file_of_key = {}
    for name, schema in SCHEMAS.items():
        for known in fields_by_key(schema):
            file_of_key[known] = name

    nearest = _nearest_key(_schema_key(key), list(file_of_key))
    suggestion = nearest
    if nearest.startswith("tasks."):
        task_name = key.split(".")[1] if key.startswith("tasks.") else "NAME"
        suggestion = nearest.replace("tasks.", f"tasks.{task_name}.", 1)
    if file and file_of_key[nearest] != file:
        suggestion += f" in {file_of_key[nearest]}"
    return f"unknown key {redact_url_keys(key)}. Did you mean {suggestion}?"


def _nearest_key(key: str, known_keys: list[str]) -> str:
    """Prefer a similar name in the same block, then the same name in a deeper block, then any similar key."""
    block, _, name = key.rpartition(".")
    siblings = []
    for known in known_keys:
        known_block, _, known_name = known.rpartition(".")
        if known_block == block:
            siblings.append(known_name)

    similar_siblings = difflib.get_close_matches(name, siblings, n=1)
    if similar_siblings:
        return f"{block}.{similar_siblings[0]}".lstrip(".")

    for known in known_keys:
        if known.endswith(f".{key}") and not known.startswith("tasks."):
            return known
    return difflib.get_close_matches(key, known_keys, n=1, cutoff=0)[0]


def _refuse_unused_settings(params: Params) -> None:
    problems = []
    for key, unused in unused_formula_settings(params).items():
        problems.append(
            f"{PARAMS_FILE}: {key} is {json.dumps(unused.value)}, but has no effect, because {unused.reason}. "
            f"Set it to {json.dumps(unused.default)}."
        )
    if problems:
        raise InputError(redact_url_keys("\n".join(problems)))
