"""Print docs/settings.md from the settings' own definitions."""

import json
from collections.abc import Iterator
from typing import get_args, get_origin

from pydantic import BaseModel

from rlhf_core.config.files import HEADERS, SCHEMAS

INTRODUCTION = """# Settings

`rlhf init` writes both files with every setting. Change one by hand, or with `--set key=value` (a YAML value) on
`rlhf init` and `rlhf run`, which write it to the file that owns the key. `rlhf plan --set` writes nothing.
An unknown key or an impossible value is refused before anything starts.

- If a run refuses its input or does not fit, its `--set` changes are taken back, unless training has used them.
- A URL that holds a key, before its host or in its query, is refused, because these files go into git.
- YAML may nest 64 levels deep, and its aliases may repeat 100,000 values and characters. Plain `dvc` has no limit.

The defaults below are for real models. The example sets its own, in this repository's `params.yaml`.
`python scripts/settings_page.py` prints this page."""


def rows(schema: type[BaseModel], prefix: str, seen: dict[type, str]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        key, kinds = prefix + (field.alias or name), [field.annotation]
        for kind in kinds:
            kinds += get_args(kind)
        block = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        if not isinstance(field.default, BaseModel):
            default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
            choices = ", ".join(f"`{kind}`" for kind in kinds if isinstance(kind, str))
            meaning = ". ".join(filter(None, (field.description, choices if "," in choices else "")))
            yield f"| `{key}` | {default} | {meaning} |"
        if block in seen:
            yield f"| `{key}.*` | | As `{seen[block]}.*` |"
        elif block:
            seen[block] = key + "[]" * any(get_origin(kind) is tuple for kind in kinds)
            yield from rows(block, f"{seen[block]}.", seen)


print(INTRODUCTION)
for file, schema in SCHEMAS.items():
    print(f"\n## {file}\n\n{HEADERS[file]}\n\n| Key | Default | Meaning |\n|---|---|---|")
    print("\n".join(rows(schema, "", {})))
