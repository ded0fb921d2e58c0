"""The base of every block of settings."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic.fields import FieldInfo


class Section(BaseModel):
    """Frozen, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and "bool" not in str(annotation):
            raise ValueError("true and false are not values of this setting")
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
