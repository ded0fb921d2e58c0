"""Finding the user's own modules that a function imports, by reading their code and running none of it."""

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path


def _parse(file: Path) -> list[ast.AST]:
    """All nodes of a file. A broken one has none: loading the function will say what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):
        return []


def _files_of(module: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The files that importing a dotted name from these folders would run, those of its packages included."""
    parts = [part for part in module.split(".") if part.isidentifier()]
    for folder in folders:
        for length in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:length])
            yield from filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"])


def _texts(nodes: Sequence[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _added_folders(root: Path, file: Path, nodes: Sequence[ast.AST]) -> list[Path]:
    """The workspace's folders that a file may put on `sys.path`: those above it, and those that it spells out."""
    if not any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes):
        return []
    named = [os.path.normpath(folder / text) for folder in file.parents for text in ["", *_texts(nodes)]]
    return [Path(folder) for folder in filter(os.path.isdir, named) if Path(folder).is_relative_to(root)]


def _imported_by(file: Path, nodes: Sequence[ast.AST], folders: Sequence[Path]) -> Iterator[Path]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1 : node.level] if node.level else folders
            for alias in node.names:  # each may be a module itself
                yield from _files_of(f"{node.module or ''}.{alias.name}", start)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            for name in _texts(node.args[:1]):
                yield from _files_of(name, folders)


def local_modules(root: Path, source: str) -> list[Path]:
    """List the file of `file.py:function` or `module:function`, and all that it imports, directly or not.

    Only modules in the workspace or beside that file count.
    """
    module = source.rpartition(":")[0]
    if module.endswith(".py"):
        file = Path(os.path.normpath(root / Path(module).expanduser()))
        folders, waiting = [file.parent, root], [file] if file.is_file() else []
    else:
        folders, waiting = [root], list(_files_of(module, [root]))
    found = set()
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            nodes = _parse(file)
            folders = list(dict.fromkeys([*folders, *_added_folders(root, file, nodes)]))
            waiting += _imported_by(file, nodes, folders)
    return sorted(found)
