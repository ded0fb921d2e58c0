"""Replacing a folder's settings files without losing the ones that were there."""

import itertools
import shutil
from pathlib import Path

from ..config.files import SCHEMAS, Settings, write_settings
from ..errors import InputError


def replace_settings(root: Path, settings: Settings) -> list[str]:
    """Back up the settings files, write new ones, and return the backups' names, which share an unused suffix."""
    suffixes = (f".bak{number or ''}" for number in itertools.count())
    suffix = next(each for each in suffixes if not any((root / (name + each)).exists() for name in SCHEMAS))
    existing = [name for name in SCHEMAS if (root / name).exists()]
    try:
        for name in existing:
            shutil.copy2(root / name, root / (name + suffix))
        write_settings(root, settings)
    except OSError as error:
        raise InputError(f"{error.filename or root} cannot be written: {error.strerror}.") from None
    return [name + suffix for name in existing]
