"""Tells what kind of reward a setting names, from its spelling alone."""

import re
from typing import Literal

_FUNCTION = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>\w+)")


def kind_of(source: str) -> Literal["service", "judge", "function", "model"]:
    if source.startswith(("http://", "https://")):
        return "service"
    if source.lower().endswith((".yaml", ".yml")):
        return "judge"
    return "function" if _FUNCTION.fullmatch(source) else "model"
