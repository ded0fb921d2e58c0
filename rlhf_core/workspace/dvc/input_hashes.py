"""Hashes a stage's inputs through DVC, once, and notices cheaply whether they may have changed since."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE
from ...config.round import ROUND_FILE
from ...errors import InputError
from .repository import load_stages, open_repository

#: These say which paths a stage depends on, and hold its settings.
DEFINING_FILES = ("dvc.yaml", PARAMS_FILE, ROUND_FILE)


def _files_under(path: str) -> Iterator[str]:
    yield path
    for folder, _, names in os.walk(path):
        for name in names:
            yield os.path.join(folder, name)  # noqa: PTH118 (a dataset may have a million files)


def _file_states(paths: Iterable[str]) -> dict[str, tuple[int, ...] | None]:
    """Return the identity, size and times of each file at or under these paths. Any edit changes them."""
    states: dict[str, tuple[int, ...] | None] = {}
    for path in paths:
        for file in _files_under(path):
            try:
                status = os.stat(file)  # noqa: PTH116
                states[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            except OSError:
                states[file] = None
    return states


class InputHashes:
    """The inputs of one stage. `current` goes back to DVC only if a file among them has been touched."""

    def __init__(self, root: Path, stage: str) -> None:
        self.root = root
        self.stage = stage
        self._hash_with_dvc()

    def current(self) -> dict[str, Any]:
        """Return DVC's hash of each dependency as it is now, by path. A settings file has its values instead."""
        if self._has_remote_input or _file_states(self._paths) != self._states:
            self._hash_with_dvc()
        return self._hashes

    def _hash_with_dvc(self) -> None:
        # Each state is read before its file is, so an edit in between leads to hashing again.
        defining_paths = [str(self.root / name) for name in DEFINING_FILES]
        states = _file_states(defining_paths)
        with open_repository(self.root) as repository:
            stage = load_stages(repository)[self.stage]
            local_paths = [dependency.fs_path for dependency in stage.deps if dependency.protocol == "local"]
            states = _file_states(local_paths) | states

            hashes = {}
            for dependency in stage.deps:
                path = dependency.def_path
                if not dependency.exists:
                    raise InputError(f"{self.stage} needs {path}, which is missing. `rlhf run {self.stage}` makes it.")
                hashes[path] = json.loads(json.dumps(dependency.get_hash().value, sort_keys=True))

        #: The paths of the stage's outputs.
        self.outputs = [output.def_path for output in stage.outs]
        self._has_remote_input = len(local_paths) < len(stage.deps)
        self._paths = [*local_paths, *defining_paths]
        self._states = states
        self._hashes = hashes


def input_hashes(root: Path, stage: str) -> dict[str, Any]:
    """Return DVC's hash of each of a stage's dependencies, by path. A settings file has its values instead."""
    return InputHashes(root, stage).current()
