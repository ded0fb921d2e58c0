"""What a workspace will be like after its upgrade."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...config.files import Settings


@dataclass(frozen=True)
class Upgraded:
    root: Path
    settings: Settings
    #: The commit of each hub model that the settings name.
    commits: Mapping[str, str]
