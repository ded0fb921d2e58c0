"""What a setting that names a reward means."""

import re
from pathlib import Path
from typing import Literal

from ..models.files import local_path

_FUNCTION = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>\w+)")


def kind_of(source: str) -> Literal["service", "judge", "function", "model"]:
    if source.startswith(("http://", "https://")):
        return "service"
    if source.lower().endswith((".yaml", ".yml")):
        return "judge"
    return "function" if _FUNCTION.fullmatch(source) else "model"


def local_files(root: Path, source: str) -> Path | None:
    """The file or folder on this machine whose content decides the rewards."""
    if kind_of(source) in ("model", "judge"):
        return local_path(root, source)
    module = source.rpartition(":")[0]
    if kind_of(source) == "function":
        return local_path(root, module if module.endswith(".py") else module.replace(".", "/") + ".py")
    return None
