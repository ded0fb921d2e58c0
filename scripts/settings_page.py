"""Print docs/settings.md from the definitions of the settings."""

import json
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rlhf_core.config.files import HEADERS, SCHEMAS

INTRODUCTION = """# Settings

`rlhf init` writes every setting to `params.yaml` and `cluster.yaml`. Edit them, or pass `--set key=value` (a YAML
value) to `rlhf init` or `rlhf run`, which save it in the right file. `rlhf plan --set` saves nothing.

- Unknown keys and impossible values are refused before anything starts.
- If a run refuses its input or does not fit, its `--set` changes are undone, unless training has used them.
- URLs with credentials, before the host or in the query, are refused, because both files go into git.
- YAML may nest 64 levels deep, and aliases may repeat 100,000 values and characters. Plain `dvc` has no limit.

These defaults are for real models; the example's `params.yaml` has its own.
`python scripts/settings_page.py` prints this page."""

TABLE_HEAD = "| Key | Default | Meaning |\n|---|---|---|"


def nested_types(annotation: Any) -> list[Any]:
    """List an annotation and all that is inside it, including the values of a `Literal`."""
    types = [annotation]
    for argument in get_args(annotation):
        types += nested_types(argument)
    return types


def block_class(field: FieldInfo) -> type[BaseModel] | None:
    """Return the class of the block that a field holds, or None for a plain setting."""
    for kind in nested_types(field.annotation):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def default_cell(field: FieldInfo) -> str:
    """Return a setting's default as it is written in YAML."""
    if field.is_required():
        return "required"
    text = json.dumps(field.default).strip('"')
    return f"`{text}`"


def meaning_cell(field: FieldInfo) -> str:
    """Return a setting's description, with its choices unless the description names them all."""
    description = field.description or ""
    choices = [f"`{kind}`" for kind in nested_types(field.annotation) if isinstance(kind, str)]
    if len(choices) < 2 or all(choice in description for choice in choices):
        return description
    return f"{description}. Choices: {', '.join(choices)}"


def identity(name: str, field: FieldInfo) -> tuple[Any, ...]:
    """Return what has to be equal for two blocks to have the same setting."""
    return name, repr(field.default), field.description


class SettingsTable:
    """The rows for one settings file. Settings that several blocks inherit are listed in full once."""

    def __init__(self) -> None:
        self.rows: list[str] = []
        #: The key prefix under which each class of block was first listed.
        self.prefixes: dict[type[BaseModel], str] = {}

    def add_block(self, schema: type[BaseModel], prefix: str) -> None:
        """Add the rows of a block. `prefix` is its dotted key with a final dot, or empty for the whole file."""
        if schema in self.prefixes:
            self.rows.append(f"| `{prefix}*` | | As `{self.prefixes[schema]}*` |")
            return

        sibling_prefix, inherited = self._inherited(schema)
        self.prefixes[schema] = prefix
        if inherited:
            keys = ", ".join(f"`{prefix}{name}`" for name in inherited)
            self.rows.append(f"| {keys} | | Defined as in `{sibling_prefix.removesuffix('.')}` |")

        for name, field in schema.model_fields.items():
            if name not in inherited:
                self._add_field(field, prefix + (field.alias or name))

    def _add_field(self, field: FieldInfo, key: str) -> None:
        if not isinstance(field.default, BaseModel):
            self.rows.append(f"| `{key}` | {default_cell(field)} | {meaning_cell(field)} |")

        block = block_class(field)
        if block is None:
            return
        if get_origin(field.annotation) is tuple:
            key += "[]"
        if get_origin(field.annotation) is dict:
            key += ".NAME"
        self.add_block(block, f"{key}.")

    def _inherited(self, schema: type[BaseModel]) -> tuple[str, list[str]]:
        """Find the first listed block that has some of this block's settings. Return its prefix and their names."""
        base_fields = schema.__mro__[1].model_fields
        for sibling, prefix in self.prefixes.items():
            listed = {identity(name, field) for name, field in sibling.model_fields.items()}
            names = [name for name in base_fields if identity(name, schema.model_fields[name]) in listed]
            if names:
                return prefix, names
        return "", []


def settings_page() -> str:
    """Return the text of docs/settings.md."""
    parts = [INTRODUCTION]
    for file, schema in SCHEMAS.items():
        table = SettingsTable()
        table.add_block(schema, "")
        parts += [f"## {file}", HEADERS[file], "\n".join([TABLE_HEAD, *table.rows])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(settings_page(), end="")
