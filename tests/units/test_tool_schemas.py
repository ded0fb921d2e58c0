"""What the policy is shown of a Python function, and what the function is then given."""

from enum import Enum
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from rlhf_core.environments.argument_types import parse_argument
from rlhf_core.environments.tools import BadArguments, Tool

DOCSTRINGS = {
    "google": "Args:\n    text: What to keep,\n        tag: and all.\n    tag (Optional[str]):\n        One word.",
    "unindented": "Args:\n    text: What to keep,\n        tag: and\n    all.\n    tag: One word.",
    "bullets": "Parameters:\n- text: What to keep,\n  tag: and all.\n- `tag` - One word.",
    "sphinx": ":param str text: What to keep,\n    tag: and all.\n:type tag: str\n:param tag:\n    One word.",
    "numpy": "Parameters\n----------\ntext : str\n    What to keep,\n    tag: and all.\ntag\n    One word.",
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_every_sentence_of_a_docstring_is_shown(style):
    def note(text: str, tag=None): ...

    note.__doc__ = (
        f"Keep a note.\n\nIt lasts.\n\n{DOCSTRINGS[style]}\n\nReturns:\n    text: A copy.\n\nNote:\n    Slow."
    )
    function = Tool(note).schema["function"]
    described = {name: each["description"] for name, each in function["parameters"]["properties"].items()}
    assert described == {"text": "What to keep, tag: and all.", "tag": "One word."}
    assert function["description"] == "Keep a note. It lasts. Returns: text: A copy. Note: Slow."


def find(
    words: Annotated[str, Field(description="What to look for.", min_length=2)],
    where: Annotated[str, "A folder."] = Field(alias="folder"),
    most: int = Field(3, description="Most hits.", ge=1),
    skip: list[str] = Field(default_factory=list),  # noqa: B008
    tag: str = None,  # noqa: RUF013
):
    """Find notes.

    Args:
        words: In any order.
    """


def test_fields_give_descriptions_constraints_and_defaults():
    tool = Tool(find)
    parameters = tool.schema["function"]["parameters"]
    assert parameters["required"] == ["words", "where"]
    assert parameters["properties"] == {
        "words": {"type": "string", "minLength": 2, "description": "In any order. What to look for."},
        "where": {"type": "string", "description": "A folder."},
        "most": {"type": "integer", "minimum": 1, "default": 3, "description": "Most hits."},
        "skip": {"type": "array", "items": {"type": "string"}},
        "tag": {"type": "string", "default": None},
    }
    given = {"words": "tea", "where": "a", "tag": None}
    assert tool.checked(given) == given | {"most": 3, "skip": []}
    assert tool.checked(given)["skip"] is not tool.checked(given)["skip"]
    with pytest.raises(BadArguments, match="most: Input should be greater"):
        tool.checked(given | {"most": 0})


class Release(Enum):
    old = "3.9"
    new = "3.10"


class Tree(BaseModel):
    branches: list["Tree"]


def test_definitions_stand_where_they_are_used_unless_they_hold_themselves():
    def install(release: Release): ...

    def plant(tree: Tree): ...

    parameters = Tool(install).schema["function"]["parameters"]
    assert parameters["properties"] == {"release": {"enum": ["3.9", "3.10"], "type": "string"}}
    assert "$defs" not in parameters and "Tree" in Tool(plant).schema["function"]["parameters"]["$defs"]


OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (OPTIONAL, "None", None),
        (OPTIONAL, "null", None),
        (OPTIONAL, "12", "12"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"$ref": "#/$defs/Release"}, "3.10", "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/Release"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "1", "1"),
        ({"enum": ["None", "1", 2, None]}, "None", "None"),
        ({"enum": ["None", "1", 2, None]}, "2", 2),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "array"]}, "['a', None]", ["a", None]),
        ({"type": "boolean"}, "True", True),
        ({}, "1, 2", "1, 2"),
        ({}, "NaN", "NaN"),
        ({}, "1.5", 1.5),
    ],
)
def test_a_bare_value_gets_the_type_that_its_schema_declares(schema, text, value):
    definitions = {"Release": {"enum": ["3.10"]}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}}
    found = parse_argument(text, {"properties": {"key": schema}, "$defs": definitions}, "key")
    assert (found, type(found)) == (value, type(value))
