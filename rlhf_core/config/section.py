"""The base of every block of settings."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from .url_keys import HOLDS_A_KEY, holds_key


class Section(BaseModel):
    """Frozen. Refuses unknown keys, and URLs with credentials, since settings go into git and into model cards."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and "bool" not in str(annotation):
            raise ValueError("true and false are not values of this setting")
        return value

    @field_validator("*")
    @classmethod
    def _urls_hold_no_key(cls, value: Any) -> Any:
        if holds_key(value):
            raise ValueError(HOLDS_A_KEY)
        return value


def fields_by_key(schema: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Every setting and block under `schema`, by dotted key."""
    fields = {}
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        fields[key] = field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                fields |= fields_by_key(kind, f"{key}.")
    return fields
