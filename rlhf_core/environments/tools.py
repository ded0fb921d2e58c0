"""Turns plain Python functions into tools: builds their schemas, and converts the model's arguments for them."""

import copy
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from .docstrings import split_docstring
from .interface import ToolSchema

#: This goes before each field's name, because pydantic reserves names that an argument may have, such as `json`.
_FIELD_PREFIX = "argument_"
_REFERENCE_PREFIX = "#/$defs/"


class BadArguments(Exception):
    """A call's arguments do not fit the tool's signature."""


class Tool:
    """A function that the policy may call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__

        parameters = {}
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                parameters[name] = parameter
        self.description, argument_descriptions = split_docstring(inspect.getdoc(function) or "", parameters)

        fields = {}
        for name, parameter in parameters.items():
            fields[_FIELD_PREFIX + name] = _pydantic_field(parameter, argument_descriptions.get(name))
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        self._arguments_model = create_model(self.name, __config__=config, **fields)

    @property
    def schema(self) -> ToolSchema:
        """The tool's schema, in the form that chat templates take."""
        model_schema = self._arguments_model.model_json_schema(schema_generator=_WithoutTitles)
        definitions = model_schema.get("$defs", {})
        parameters = {}
        for key in ("type", "properties", "required"):
            if key in model_schema:
                parameters[key] = _inline_references(model_schema[key], definitions)
        if _REFERENCE_PREFIX in str(parameters):
            parameters["$defs"] = definitions

        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def schema_in_words(self) -> ToolSchema:
        """The schema for a template that writes only types and descriptions."""
        return in_words(self.schema)

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the model's arguments to the types of the signature. Raises `BadArguments` if they do not fit."""
        # `tag: str = None` must accept its own default, though its type does not allow None.
        arguments = dict(arguments)
        for field in self._arguments_model.model_fields.values():
            if field.alias and field.default is None and arguments.get(field.alias) is None:
                arguments.pop(field.alias, None)

        try:
            validated = self._arguments_model.model_validate(arguments)
        except ValidationError as error:
            raise BadArguments(describe_problems(error.errors())) from None
        return {name.removeprefix(_FIELD_PREFIX): value for name, value in validated}


class _WithoutTitles(GenerateJsonSchema):
    """Generates a schema with no `title` for each field, which would only repeat its name."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def in_words(schema: ToolSchema) -> ToolSchema:
    """Return a schema in which each argument's description also says all else that is known of it, but for its type."""
    schema = copy.deepcopy(schema)
    for argument in schema["function"]["parameters"]["properties"].values():
        other_keys = {key: value for key, value in argument.items() if key not in ("type", "description")}
        if other_keys:
            description = argument.get("description", "")
            argument["description"] = f"{description} {json.dumps(other_keys, ensure_ascii=False)}".lstrip()
    return schema


def without_references(schema: ToolSchema) -> ToolSchema:
    """Return a schema from elsewhere with each argument as a `Tool` has it: written out in full, and with no title."""
    parameters = schema["function"]["parameters"]
    arguments = {}
    for name, argument in parameters["properties"].items():
        if not isinstance(argument, dict):  # `true` allows any value
            argument = {}
        arguments[name] = _inline_references(argument, parameters.get("$defs", {}))
        arguments[name].pop("title", None)
    return schema | {"function": schema["function"] | {"parameters": parameters | {"properties": arguments}}}


def describe_problems(errors: Iterable[Mapping[str, Any]]) -> str:
    """List pydantic's errors on one line, as in "days: Input should be a valid integer"."""
    problems = []
    for problem in errors:
        path = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{path}: {problem['msg']}")
    return "; ".join(problems)


def _pydantic_field(parameter: inspect.Parameter, docstring_description: str | None) -> Any:
    """Return an argument's definition for pydantic, with every description that its author gave."""
    annotation: Any = parameter.annotation
    if annotation is parameter.empty:
        annotation = Any
    if isinstance(parameter.default, FieldInfo):
        annotation = Annotated[annotation, parameter.default]
    elif parameter.default is not parameter.empty:
        annotation = Annotated[annotation, Field(default=parameter.default)]

    descriptions = [docstring_description]
    for metadata in getattr(annotation, "__metadata__", ()):
        if isinstance(metadata, str):
            descriptions.append(metadata)
        else:  # pydantic's `Field`, or `Doc` of typing_extensions
            descriptions.append(getattr(metadata, "description", None) or getattr(metadata, "documentation", None))
    distinct_descriptions = dict.fromkeys(text for text in descriptions if text)
    description = " ".join(distinct_descriptions)
    return Annotated[annotation, Field(alias=parameter.name, description=description or None)]


def _inline_references(schema: Any, definitions: dict[str, Any], enclosing: tuple[str, ...] = ()) -> Any:
    """Replace each `$ref` with the definition that it names, since many templates do not write `$defs`.

    `enclosing` names the definitions that are being inlined. A reference to one of those is recursive, and stays.
    """
    if isinstance(schema, list):
        return [_inline_references(item, definitions, enclosing) for item in schema]
    if not isinstance(schema, dict):
        return schema

    inlined = {key: _inline_references(value, definitions, enclosing) for key, value in schema.items()}
    name = str(schema.get("$ref")).removeprefix(_REFERENCE_PREFIX)
    if name not in definitions or name in enclosing:
        return inlined

    del inlined["$ref"]
    definition = _inline_references(definitions[name], definitions, (*enclosing, name))
    definition.pop("title", None)
    if "description" in inlined and "description" in definition:
        inlined["description"] += f" {definition['description']}"
    return definition | inlined
