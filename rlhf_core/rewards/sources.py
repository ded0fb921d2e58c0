"""What a setting that names a reward means."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from ..config.reward_kinds import kind_of
from ..models.files import local_path


def short_name(source: str) -> str:
    """What metrics call a reward: its function, its judge's file, its service's host or its model's folder."""
    names = {
        "function": lambda: source.rpartition(":")[2],
        "judge": lambda: Path(source).stem,
        "service": lambda: urlsplit(source).hostname or "service",
        "model": lambda: "model" if source == "models/reward" else Path(source).name,
    }
    return re.sub(r"[^\w.-]", "_", names[kind_of(source)]())


def local_files(root: Path, source: str) -> Path | None:
    """The file or folder on this machine whose content decides the rewards."""
    if kind_of(source) in ("model", "judge"):
        return local_path(root, source)
    module = source.rpartition(":")[0]
    if kind_of(source) == "function":
        return local_path(root, module if module.endswith(".py") else module.replace(".", "/") + ".py")
    return None
