"""Plain Python functions as tools: their schemas, and running them on the model's arguments."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from .docstrings import split_docstring

#: Fields have this before an argument's name, which may be one that pydantic uses itself, such as `json` or `schema`.
_PREFIX = "argument_"


class BadArguments(Exception):
    """A call's arguments do not fit the tool's signature."""


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _field(parameter: inspect.Parameter, documented: str | None) -> Any:
    """Return an argument's definition for pydantic, with every description that its author gave."""
    annotation: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    if isinstance(parameter.default, FieldInfo):
        annotation = Annotated[annotation, parameter.default]
    elif parameter.default is not parameter.empty:
        annotation = Annotated[annotation, Field(default=parameter.default)]
    descriptions = [documented]
    for note in getattr(annotation, "__metadata__", ()):
        if isinstance(note, str):
            descriptions.append(note)
        else:  # pydantic's `Field`, or `Doc` of typing_extensions
            descriptions.append(getattr(note, "description", None) or getattr(note, "documentation", None))
    description = " ".join(dict.fromkeys(filter(None, descriptions)))
    return Annotated[annotation, Field(alias=parameter.name, description=description or None)]


def _inlined(schema: Any, definitions: dict[str, Any], within: tuple[str, ...] = ()) -> Any:
    """Put each definition in the place of its references, since many templates do not write `$defs`.

    A definition's reference to itself stays.
    """
    if isinstance(schema, list):
        return [_inlined(each, definitions, within) for each in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: _inlined(value, definitions, within) for key, value in schema.items()}
    name = str(schema.get("$ref")).removeprefix("#/$defs/")
    if name not in definitions or name in within:
        return own
    defined = _inlined(definitions[name], definitions, (*within, name))
    del own["$ref"]
    if "description" in own and "description" in defined:
        own["description"] += f" {defined['description']}"
    return {key: value for key, value in defined.items() if key != "title"} | own


class Tool:
    """A function that the policy may call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__
        self._parameters = {
            name: each
            for name, each in inspect.signature(function, eval_str=True).parameters.items()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        self.description, described = split_docstring(inspect.getdoc(function) or "", self._parameters)
        fields = {_PREFIX + name: _field(each, described.get(name)) for name, each in self._parameters.items()}
        strictness = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        self._arguments = create_model(self.name, __config__=strictness, **fields)

    @property
    def schema(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        whole = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        definitions = whole.get("$defs", {})
        parameters = {
            key: _inlined(whole[key], definitions) for key in ("type", "properties", "required") if key in whole
        }
        if "#/$defs/" in str(parameters):
            parameters["$defs"] = definitions
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def schema_in_words(self) -> dict[str, Any]:
        """The tool for a template that writes only types and descriptions. Each description also has the rest."""
        schema = self.schema
        for argument in schema["function"]["parameters"]["properties"].values():
            rest = {key: value for key, value in argument.items() if key not in ("type", "description")}
            if rest:
                spelled = json.dumps(rest, ensure_ascii=False)
                argument["description"] = f"{argument.get('description', '')} {spelled}".lstrip()
        return schema

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the model's arguments to the signature's types. Raises `BadArguments`."""
        # `tag: str = None` takes its own default, though its type does not say so.
        optional = [field.alias for field in self._arguments.model_fields.values() if field.default is None]
        given = {name: value for name, value in arguments.items() if not (value is None and name in optional)}
        try:
            values = self._arguments.model_validate(given)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BadArguments("; ".join(faults)) from None
        return {name.removeprefix(_PREFIX): value for name, value in values}
