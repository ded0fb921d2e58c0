"""Finds the user's own modules that a function imports. It reads their code, and runs none of it."""

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path


def _parse(file: Path) -> list[ast.AST]:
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
        folders = [file.parent, root]
        to_visit = [file]
    else:
        folders = [root]
        to_visit = list(_files_of(module, folders))

    visited = set()
    while to_visit:
        file = to_visit.pop()
        if file in visited:
            continue
        visited.add(file)

        nodes = _parse(file)
        for folder in _sys_path_folders(root, file, nodes):
            if folder not in folders:
                folders.append(folder)
        to_visit += _imported_by(file, nodes, folders)
    return sorted(visited)
