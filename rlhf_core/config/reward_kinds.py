"""Tells what kind of reward a setting names, from its spelling alone."""

import re
from typing import Literal

_FUNCTION = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>\w+)")


def reward_kind_of(source: str) -> Literal["service", "judge", "function", "model"]:
    """Return the kind of a reward: a URL is a service, a YAML file a judge, `a.py:f` a function, the rest a model."""
    if source.startswith(("http://", "https://")):
        return "service"
    if source.lower().endswith((".yaml", ".yml")):
        return "judge"
    if _FUNCTION.fullmatch(source):
        return "function"
    return "model"
