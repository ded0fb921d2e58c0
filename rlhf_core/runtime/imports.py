"""Finds the user's own modules that a function imports. It reads their code, and runs none of it."""

import ast
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

#: More folders with the user's modules, as in `PYTHONPATH`. The Python API passes its `sys.path` on in this variable.
MODULE_PATH = "RLHF_MODULE_PATH"
#: Our own source is no dependency of a stage.
_OWN_PACKAGES = ("rlhf_core", "rlhf_flows")


def module_folders() -> list[str]:
    """List the folders of `MODULE_PATH`."""
    return [folder for folder in os.environ.get(MODULE_PATH, "").split(os.pathsep) if folder]


def is_installed(path: Path) -> bool:
    """Return whether a path lies among the installed packages."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def syntax_nodes(file: Path) -> list[ast.AST]:
    """Return all syntax nodes of a file. A broken file has none: loading the function will say what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):
        return []


def _files_of(module: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that importing a dotted name from these folders would run, including its packages'."""
    parts = [part for part in module.split(".") if part.isidentifier()]
    for folder in folders:
        stem = folder
        for part in parts:
            stem = stem / part
            for candidate in (stem.with_suffix(".py"), stem / "__init__.py"):
                if candidate.is_file():
                    yield candidate


def _string_literals(nodes: Sequence[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _sys_path_folders(root: Path, file: Path, nodes: Sequence[ast.AST]) -> list[Path]:
    """Return the workspace's folders that a file may put on `sys.path`: those above it, and those that it names."""
    uses_sys_path = any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes)
    if not uses_sys_path:
        return []

    names = ["", *_string_literals(nodes)]
    folders = []
    for parent in file.parents:
        for name in names:
            candidate = os.path.normpath(parent / name)
            # `Path.is_dir` would raise for a string that is too long to be a path.
            if os.path.isdir(candidate) and Path(candidate).is_relative_to(root):  # noqa: PTH112
                folders.append(Path(candidate))
    return folders


def _imported_by(file: Path, nodes: Sequence[ast.AST], folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the files in `folders` that a file imports directly."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, folders)

        elif isinstance(node, ast.ImportFrom):
            bases = folders
            if node.level:  # a relative import; the slice is empty if it reaches above the top folder
                bases = file.parents[node.level - 1 : node.level]
            for alias in node.names:  # each may be a module itself
                yield from _files_of(f"{node.module or ''}.{alias.name}", bases)

        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            for name in _string_literals(node.args[:1]):
                yield from _files_of(name, folders)


def local_modules(root: Path, source: str) -> list[Path]:
    """List the file of `file.py:function` or `module:function`, and all that it imports, directly or not.

    Only modules in the workspace or beside that file count.
    """
    module = source.rpartition(":")[0]
    if module.endswith(".py"):
        file = Path(os.path.normpath(root / Path(module).expanduser()))
        if not file.is_file():
            return []
        return script_files(root, file)
    return module_files(root, module)


def script_files(root: Path, file: Path) -> list[Path]:
    """List a Python file, and all that it imports from beside it or from the workspace."""
    return _with_imports(root, [file], [file.parent, root])


def module_files(root: Path, module: str) -> list[Path]:
    """List the workspace's files that importing a dotted name runs."""
    return _with_imports(root, list(_files_of(module, [root])), [root])


def _top_level_path(name: str) -> Path | None:
    """Return the file or folder of a top-level module, without importing it."""
    spec = None
    with suppress(ValueError):  # a module that is loaded, and has no spec
        spec = importlib.util.find_spec(name)
    spec = spec or PathFinder.find_spec(name, module_folders())
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    if spec.origin and spec.has_location:
        return Path(spec.origin)
    return None


def importable_modules(root: Path, source: str) -> dict[str, Path]:
    """Return the files of a `module:function` from outside the workspace, by their paths in the folder of `sys.path`.

    They are the module and all that it imports from that folder. Of the installed packages, only its own counts.
    """
    module = source.rpartition(":")[0]
    top_name = module.partition(".")[0]
    if module.endswith(".py") or not top_name or top_name in (*_OWN_PACKAGES, *sys.stdlib_module_names):
        return {}
    top = _top_level_path(top_name)
    if top is None or any(_files_of(module, [root])):
        return {}

    folder = top.parent
    within = top if is_installed(top) else None
    files = _with_imports(folder, list(_files_of(module, [folder])), [folder], within)
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_relative_to(folder)}


def _with_imports(root: Path, to_visit: list[Path], folders: list[Path], within: Path | None = None) -> list[Path]:
    """List these files and all that they import from `folders`. With `within`, files elsewhere are not followed."""
    visited = set()
    while to_visit:
        file = to_visit.pop()
        if file in visited or (within and not file.is_relative_to(within)):
            continue
        visited.add(file)

        nodes = syntax_nodes(file)
        for folder in _sys_path_folders(root, file, nodes):
            if folder not in folders:
                folders.append(folder)
        to_visit += _imported_by(file, nodes, folders)
    return sorted(visited)
