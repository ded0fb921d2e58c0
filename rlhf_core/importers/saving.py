"""Replaces a folder's settings files, and keeps the old ones as backups."""

import shutil
from pathlib import Path

from ..config.files import SCHEMAS, Settings, write_settings
from ..errors import InputError


def _unused_backup_suffix(root: Path) -> str:
    """Return the first of `.bak`, `.bak1`, `.bak2` and so on that neither settings file has a backup under."""
    suffix = ".bak"
    number = 0
    while any((root / (name + suffix)).exists() for name in SCHEMAS):
        number += 1
        suffix = f".bak{number}"
    return suffix


def replace_settings(root: Path, settings: Settings) -> list[str]:
    """Back up the settings files, write new ones, and return the backups' names."""
    suffix = _unused_backup_suffix(root)
    existing = [name for name in SCHEMAS if (root / name).exists()]
    try:
        for name in existing:
            shutil.copy2(root / name, root / (name + suffix))
        write_settings(root, settings)
    except OSError as error:
        raise InputError(f"{error.filename or root} cannot be written: {error.strerror}.") from None
    return [name + suffix for name in existing]
