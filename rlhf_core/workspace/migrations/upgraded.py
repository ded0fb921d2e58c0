"""The workspace that every step of an upgrade is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...config.files import Settings


@dataclass(frozen=True)
class UpgradedWorkspace:
    """A workspace as it will be after its upgrade. Its files may not say so yet."""

    root: Path
    settings: Settings
    #: The commit of each hub model that the settings name.
    commits: Mapping[str, str]
