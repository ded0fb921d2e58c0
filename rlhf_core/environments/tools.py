"""Plain Python functions as tools: their schemas, and running them on the model's arguments."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

#: An argument's line in a docstring, in Google's style or Sphinx's.
_ARGUMENT = re.compile(r"^\s*(?::param )?(\w+)(?: \(.*?\))?: +(.+)$", re.MULTILINE)
_END_OF_DESCRIPTION = re.compile(r"^\s*(?:Args:|Arguments:|Returns:|Raises:|:param |:returns?:)", re.MULTILINE)


class BadArguments(Exception):
    """A call's arguments do not fit the tool's signature."""


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        documentation = inspect.getdoc(function) or ""
        self.description = " ".join(_END_OF_DESCRIPTION.split(documentation)[0].split())
        described = dict(_ARGUMENT.findall(documentation))
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        # An alias lets an argument have a name that pydantic uses itself, such as `json` or `schema`.
        fields: dict[str, Any] = {
            f"argument_{each.name}": (
                Any if each.annotation is each.empty else each.annotation,
                Field(
                    ... if each.default is each.empty else each.default,
                    alias=each.name,
                    description=described.get(each.name),
                ),
            )
            for each in parameters
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        strictness = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        self._arguments = create_model(self.name, __config__=strictness, **fields)

    @property
    def schema(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        whole = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        parameters = {key: whole[key] for key in ("type", "properties", "required", "$defs") if key in whole}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert the model's arguments to the signature's types. Raises `BadArguments`."""
        try:
            values = self._arguments.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BadArguments("; ".join(faults)) from None
        return {name.removeprefix("argument_"): value for name, value in values}
