"""Lets another folder run a workspace's pipeline on the workspace's own cache."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from .repository import load_stages, open_repository


def share_cache(root: Path, folder: Path) -> None:
    """Make `folder` a DVC repository with the workspace's settings, its cache and its run cache.

    Its outputs are read-only hard links into that cache, so nobody may edit them.
    """
    with open_repository(root) as repository:
        cache = repository.cache.local_cache_dir

    (folder / ".dvc").mkdir()
    for name in ("config", "config.local", ".gitignore"):
        if (root / ".dvc" / name).exists():
            shutil.copy(root / ".dvc" / name, folder / ".dvc" / name)
    with open_repository(folder) as repository, repository.config.edit("local") as config:
        config["cache"].update(dir=cache, type="hardlink,copy")
        config["core"].update(autostage=False)


def output_paths(root: Path) -> list[str]:
    """List all that the stages write, including the user's own stages."""
    with open_repository(root) as repository:
        stages = load_stages(repository).values()
        return [os.path.relpath(output.fs_path, root) for stage in stages for output in stage.outs]


def source_paths(root: Path, names: Collection[str]) -> list[str]:
    """List the files and folders that these stages depend on, and that no stage makes."""
    with open_repository(root) as repository:
        stages = load_stages(repository)
        outputs = [Path(output.fs_path) for stage in stages.values() for output in stage.outs]
        paths = set()
        for name in names:
            for dependency in stages[name].deps:
                is_made = any(Path(dependency.fs_path).is_relative_to(output) for output in outputs)
                if dependency.protocol == "local" and not is_made:
                    paths.add(os.path.relpath(dependency.fs_path, root))
        return sorted(paths)
