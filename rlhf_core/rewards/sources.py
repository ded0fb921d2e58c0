"""Derives a short name and the local files from a reward's source, such as `rewards.py:brevity`."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from ..config.reward_kinds import reward_kind_of
from ..models.files import local_path


def short_name(source: str) -> str:
    """Return a reward's name in the metrics: that of its function, judge file, service host or model folder."""
    kind = reward_kind_of(source)
    if kind == "function":
        name = source.rpartition(":")[2]
    elif kind == "judge":
        name = Path(source).stem
    elif kind == "service":
        name = urlsplit(source).hostname or "service"
    elif source == "models/reward":
        name = "model"
    else:
        name = Path(source).name
    return re.sub(r"[^\w.-]", "_", name)


def local_files(root: Path, source: str) -> Path | None:
    """Return the file or folder on this machine whose content decides the rewards. None if there is none."""
    kind = reward_kind_of(source)
    if kind in ("model", "judge"):
        return local_path(root, source)
    if kind != "function":
        return None

    module = source.rpartition(":")[0]
    if module.endswith(".py"):
        return local_path(root, module)
    return local_path(root, module.replace(".", "/") + ".py")
