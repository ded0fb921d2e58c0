"""Reads the user's own task files, without the harness and without running their code, to find what they depend on."""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from ..errors import InputError, first_line
from ..runtime.imports import local_modules

TaskConfig = dict[str, Any]


class _FunctionName(str):
    """The value of a `!function` tag, such as `utils.process_docs`."""


class _TaskConstructor(SafeConstructor):
    """Reads `!function` as a name."""


_TaskConstructor.add_constructor("!function", lambda reader, node: _FunctionName(reader.construct_scalar(node)))


def is_task_file(benchmark: str) -> bool:
    """Return whether an entry of `evaluate.benchmarks` is a file, and not the name of a task that the harness has."""
    return benchmark.lower().endswith((".yaml", ".yml"))


def task_path(root: Path, benchmark: str) -> Path:
    """Return the absolute path of a task file that `evaluate.benchmarks` names."""
    return Path(os.path.normpath(root / os.path.expanduser(benchmark)))  # noqa: PTH111 (`Path` raises for an unknown ~user)


def read_task_file(path: Path) -> TaskConfig:
    """Read one task file, without those that it includes."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _TaskConstructor
    reader.allow_duplicate_keys = True
    try:
        config = reader.load(path.read_bytes())
    except (OSError, YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = " ".join(str(error).split()) or first_line(error)
        raise InputError(f"evaluate.benchmarks: cannot read {path}: {reason}") from None
    if not isinstance(config, dict):
        raise InputError(f"evaluate.benchmarks: {path} is not a task file. It should have keys such as `task`.")
    return config


def _values_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield a value and all that it holds. YAML's aliases may repeat a list or a mapping, which is entered once."""
    yield value
    if not isinstance(value, dict | list) or id(value) in seen:
        return
    seen.add(id(value))

    children = value
    if isinstance(value, dict):
        children = list(value.values())
    for child in children:
        yield from _values_in(child, seen)


def _texts_in(value: Any) -> list[str]:
    return [inner for inner in _values_in(value, set()) if isinstance(inner, str)]


def _mappings_in(value: Any) -> list[Mapping[str, Any]]:
    """List the mappings at every depth, since a group may define or change its tasks in place."""
    return [inner for inner in _values_in(value, set()) if isinstance(inner, dict)]


def member_names(config: TaskConfig) -> list[str]:
    """List the names of the tasks, groups and tags that a group is made of. A single task has none."""
    if "group" not in config:
        return []
    names = []
    for mapping in _mappings_in(config):
        members = mapping.get("task")
        if not isinstance(members, list):
            continue
        for member in members:
            if isinstance(member, dict) and "dataset_path" not in member:
                member = member.get("task")
            if isinstance(member, str):
                names.append(member)
    return names


def metric_names(config: TaskConfig) -> list[str]:
    """List the metrics that a file names, except those that are its own functions."""
    names = [mapping.get("metric") for mapping in _mappings_in(config.get("metric_list"))]
    return [name for name in names if isinstance(name, str) and not isinstance(name, _FunctionName)]


def tasks_beside(path: Path) -> dict[str, list[Path]]:
    """Return the task files in the folder of a group's file and below it, by their names and by their tags."""
    files: dict[str, list[Path]] = {}
    for name in sorted(glob.glob("**/*.yaml", root_dir=path.parent, recursive=True)):  # noqa: PTH207 (skips hidden)
        with suppress(InputError):
            config = read_task_file(path.parent / name)
            for key in _texts_in([config.get("group") or config.get("task"), config.get("tag")]):
                files.setdefault(key, []).append(path.parent / name)
    return files


def _other_task_files(path: Path, config: TaskConfig) -> list[Path]:
    """List the files that a task file includes and, for a group, those of its members."""
    files = [path.parent / name for name in _texts_in(config.get("include"))]
    members = member_names(config)
    if members:
        beside = tasks_beside(path)
        for member in members:
            files += beside.get(member, [])
    return [Path(os.path.normpath(file)) for file in files]


def _code_files(root: Path, path: Path, config: TaskConfig) -> list[Path]:
    files = []
    for name in _texts_in(config):
        if not isinstance(name, _FunctionName):
            continue
        module, _, function = name.rpartition(".")
        file = path.parent / f"{module.replace('.', '/')}.py"
        if os.path.isfile(file):  # noqa: PTH113 (`Path` raises for a name that is too long)
            files += [file, *local_modules(root, f"{file}:{function}")]
    return files


def _data_files(root: Path, config: TaskConfig) -> list[Path]:
    """List a task's local data. As in the harness, its paths are relative to the working folder, the workspace."""
    patterns = []
    for mapping in _mappings_in(config):
        folders = _texts_in([mapping.get("dataset_path"), mapping.get("data_dir")])
        patterns += [f"{glob.escape(folder)}/**" for folder in folders if folder not in ("", ".")]
        patterns += _texts_in(mapping.get("data_files"))

    files = []
    for pattern in patterns:
        with suppress(ValueError):  # a path with a null character
            files += [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    return [file for file in files if file.is_file()]


def task_configs(path: Path) -> dict[Path, TaskConfig]:
    """Read a task file and all others that it leads to. One that cannot be read is empty here."""
    configs: dict[Path, TaskConfig] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file in configs or not os.path.isfile(file):  # noqa: PTH113
            continue
        configs[file] = {}
        with suppress(InputError):
            configs[file] = read_task_file(file)
        waiting += _other_task_files(file, configs[file])
    return configs


def benchmark_files(root: Path, benchmark: str) -> list[Path]:
    """List the local files that a benchmark's scores depend on: its task files, their code and their data."""
    if not is_task_file(benchmark):
        return []
    files = set()
    for path, config in task_configs(task_path(root, benchmark)).items():
        files.update([path, *_code_files(root, path, config), *_data_files(root, config)])
    return sorted(Path(os.path.normpath(file)) for file in files)
