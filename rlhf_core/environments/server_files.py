"""Finds the workspace's files that an environment's MCP servers run. It reads the code, and runs none of it."""

import ast
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..runtime.command_files import command_files
from ..runtime.imports import local_modules, syntax_nodes


def files_with_servers(root: Path, source: str) -> list[Path]:
    """List the local modules of `file.py:Class`, and the files that the commands of their `McpServer`s name."""
    modules = local_modules(root, source)
    files = set(modules)
    for module in modules:
        for command in _commands(syntax_nodes(module)):
            files.update(command_files(root, command))
            # As in `Path(__file__).parent / "server.py"`.
            neighbours = [os.path.join(module.parent, word) for word in command]  # noqa: PTH118 (most are no paths)
            files.update(command_files(root, [word for word in neighbours if os.path.isfile(word)]))  # noqa: PTH113
    return sorted(files)


def _commands(nodes: Sequence[ast.AST]) -> Iterator[list[str]]:
    """Yield the words of each `McpServer(command=...)`, as far as they are written out in this module."""
    variables = {}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(name)], value=value) | ast.AnnAssign(target=ast.Name(name), value=value):
                if value:
                    variables[name] = value

    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("McpServer"):
            for keyword in node.keywords:
                if keyword.arg == "command":
                    yield list(_words(keyword.value, variables))


def _words(node: ast.AST, variables: dict[str, ast.expr]) -> Iterator[str]:
    """Yield the strings of an expression from left to right, with those of the variables that it uses."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.Name) and node.id in variables:
        others = {name: value for name, value in variables.items() if name != node.id}
        yield from _words(variables[node.id], others)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        parts = [*_words(node.left, variables), *_words(node.right, variables)]
        yield "/".join(parts)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _words(child, variables)
