"""The base class of every block of settings, and helpers for declaring and listing settings."""

import json
import re
from collections.abc import Collection
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from .url_keys import HOLDS_A_KEY, has_command_key, has_url_key


class Section(BaseModel):
    """An immutable block of settings that refuses unknown keys.

    It also refuses URLs with credentials, because settings go into git and into model cards.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and "bool" not in str(annotation):
            raise ValueError("true and false are not values of this setting")
        return value

    @field_validator("*")
    @classmethod
    def _refuse_urls_with_keys(cls, value: Any) -> Any:
        if has_url_key(value):
            raise ValueError(HOLDS_A_KEY)
        return value


def choice(names: Collection[str] = (), or_function: bool = False, called: str = "function") -> Any:
    """Make a validator that accepts one of `names` and, with `or_function`, also `file.py:name`.

    The error message shows that form as `file.py:<called>`.
    """

    def check(value: str) -> str:
        if value in names:
            return value
        if or_function and re.fullmatch(r".+\.py:\w+", value):
            return value

        allowed = list(names)
        if or_function:
            allowed.append(f"file.py:{called}")
        raise ValueError(f"it must be {' or '.join(allowed)}")

    return AfterValidator(check)


#: The types of the settings that name a function or a class in the user's own file.
OwnFunction = Annotated[str, choice(or_function=True)]
OwnClass = Annotated[str, choice(or_function=True, called="Class")]


def _check_command(command: Any) -> Any:
    """Accept a list of words. YAML reads some words as numbers or booleans, and may change their spelling."""
    if has_command_key(command):
        raise ValueError("a command may hold no key, because settings go into git. Keep it in an environment variable")
    if isinstance(command, str) and command.strip():
        raise ValueError(f"it must be a list of words, such as {json.dumps(command.split(), ensure_ascii=False)}")
    if not isinstance(command, list | tuple) or not command or command[0] == "":
        raise ValueError("it must be a list of words that begins with a program, such as [python, agent.py]")

    for word in command:
        if not isinstance(word, str):
            raise ValueError(f"each word must be text, so put {word} in quotes")
        if "\0" in word:
            raise ValueError("a word cannot hold a null character")
    return command


#: The type of a setting that is a program with its arguments. No shell reads it.
Command = Annotated[tuple[str, ...], BeforeValidator(_check_command)]


def fields_by_key(schema: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Return every setting and block under `schema`, by dotted key."""
    fields = {}
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        fields[key] = field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                fields |= fields_by_key(kind, f"{key}.")
    return fields
