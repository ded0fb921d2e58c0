"""Finds the workspace's code that a command runs, such as an agent's. It reads the files, and runs none of them.

A word may also name a log, an interpreter or a data set. Those are left out: a file that the command writes would
make its stage stale with every run, and the files that are found are sent to every sampler.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from .imports import is_installed, module_files, script_files

#: A larger file is data, whatever its name says.
MAX_FILE_BYTES = 2**20

_SHELL_SUFFIXES = {".sh", ".bash", ".zsh"}
_CODE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".lua", ".go", ".java", *_SHELL_SUFFIXES}
_CONFIG_SUFFIXES = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".jinja", ".j2"}
#: These are logs and results as often as not, so they count only after an option that says otherwise.
_TEXT_SUFFIXES = {".json", ".txt", ".md"}

_INPUT_OPTION = re.compile(r"--?([\w-]+[-_])?(config|settings|prompt|system|template|instructions|tools)([-_]\w+)?")
_OUTPUT_OPTION = re.compile(r"\d?>+|tee|-o|--?(out|output|log|save|trace|result|results)([-_]?(file|path|to))?")


def command_files(root: Path, command: Sequence[str]) -> list[Path]:
    """List the workspace's code and config files that a command names, and the local modules that they import.

    A file may be named as in `agent.py`, `./run.sh`, `-m package.module` or `--config=agent.yaml`. What a shell script
    or `sh -c` names counts too.
    """
    found: set[Path] = set()
    to_visit = list(_named_files(root, command))
    while to_visit:
        file = to_visit.pop()
        if file in found:
            continue
        found.add(file)
        if _is_shell_script(file):
            to_visit += _named_files(root, file.read_text(errors="replace").splitlines())

    for file in list(found):
        if file.suffix == ".py" or b"python" in _shebang(file):
            found.update(script_files(root, file))
    return sorted(file for file in found if _is_own(root, file))


def _named_files(root: Path, command: Sequence[str]) -> Iterator[Path]:
    """Yield the files that the words name themselves."""
    for option, word in pairwise(["", *_words(root, command)]):
        if option == "-m":
            yield from module_files(root, f"{word}.__main__")
            continue

        file = _path(root, word)
        if _is_own(root, file) and file.stat().st_size <= MAX_FILE_BYTES and _is_code(file, option):
            yield file


def _words(root: Path, command: Sequence[str]) -> Iterator[str]:
    """Yield a command's words, with a line of shell split into its own, and `--option=value` into two."""
    for text in command:
        if _is_own(root, _path(root, text)):  # its name may have spaces
            yield text
            continue
        for word in _split_line(root, text):
            yield from word.split("=", 1)


def _split_line(root: Path, line: str) -> list[str]:
    if _is_own(root, _path(root, line.partition("=")[2])) and " " not in line.partition("=")[0]:
        return [line]
    try:
        words = shlex.split(line, comments=True)
    except ValueError:  # an open quote, as in a prompt
        words = line.split()
    # A script often finds its neighbour as `"$HERE/agent.py"`.
    return [re.sub(r"^\$[^/]*/", "", word).rstrip(";") for word in words]


def _path(root: Path, word: str) -> Path:
    return Path(os.path.normpath(root / word))


def _is_own(root: Path, file: Path) -> bool:
    """Return whether this is a file of the workspace, and no part of an installed package or a virtual environment."""
    # `Path.is_file` would raise for a word that is too long to be a path.
    if not os.path.isfile(file) or not file.is_relative_to(root):  # noqa: PTH113
        return False
    relative = file.relative_to(root)
    if is_installed(relative) or "node_modules" in relative.parts:
        return False
    return not any((root / folder / "pyvenv.cfg").is_file() for folder in relative.parents[:-1])


def _is_code(file: Path, option: str) -> bool:
    """Return whether a file is one that the command runs or is set up by. `option` is the word before its name."""
    if _OUTPUT_OPTION.fullmatch(option):
        return False
    if file.suffix in _TEXT_SUFFIXES:
        return bool(_INPUT_OPTION.fullmatch(option))
    return file.suffix in _CODE_SUFFIXES or file.suffix in _CONFIG_SUFFIXES or bool(_shebang(file))


def _is_shell_script(file: Path) -> bool:
    return file.suffix in _SHELL_SUFFIXES or bool(re.search(rb"\b(ba|z|da)?sh\b", _shebang(file)))


def _shebang(file: Path) -> bytes:
    """Return a script's first line if it names an interpreter, and else nothing."""
    with file.open("rb") as stream:
        line = stream.readline(256)
    if line.startswith(b"#!"):
        return line
    return b""
