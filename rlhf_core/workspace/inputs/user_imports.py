"""The modules that the user's functions import, as DVC dependencies.

Each link of `IMPORT_LINKS` is a folder of links to those files or, while there are none, the usual placeholder.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...config.reward_kinds import kind_of
from ...rewards.sources import local_files
from ...runtime.imports import local_modules
from ...stages.table import OUTPUTS

#: Each link's block of settings, and the sources in that block as `params.yaml` or `dvc.lock` spells it.
IMPORT_LINKS: dict[str, tuple[str, Callable[[Any], list[str | None]]]] = {
    "data/links/reward_imports": ("reward", lambda block: [block.get("from")]),
    "data/links/scoring_imports": ("scoring", lambda block: [extra["source"] for extra in block.get("extra", ())]),
    "data/links/judge_imports": ("evaluate", lambda block: [(block.get("judge") or {}).get("model")]),
    "data/links/ppo_imports": ("ppo", lambda block: list(map(block.get, ("loss", "advantage", "environment")))),
    "data/links/dpo_imports": ("dpo", lambda block: [block.get("loss")]),
}


def imported_files(root: Path, link: str, params: Mapping[str, Any]) -> dict[str, Path]:
    """The files that belong in a link's folder, by their names there. A function's own file has its own link."""
    if link not in IMPORT_LINKS:
        return {}
    root, (block, sources_in) = root.resolve(), IMPORT_LINKS[link]
    files = {}
    for source in filter(None, sources_in(params.get(block) or {})):
        if kind_of(source) == "function":
            own = Path(os.path.normpath(local_files(root, source) or root))
            for file in local_modules(root, source):
                if file != own and not any(file.is_relative_to(root / output) for output in OUTPUTS):
                    name = file.relative_to(root if file.is_relative_to(root) else file.anchor)
                    files["-".join(name.parts)] = file
    return files
