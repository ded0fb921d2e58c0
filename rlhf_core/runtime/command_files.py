"""Finds the user's code that a command runs, such as an agent's. It reads the files, and runs none of them.

A word may also name a log, an interpreter or a data set. Those are left out: a file that the command writes would
make its stage stale with every run, and the files that are found are sent to every sampler.
"""

import hashlib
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
    return [file for file in command_files_anywhere(root, command) if file.is_relative_to(root)]


def command_files_anywhere(root: Path, command: Sequence[str]) -> list[Path]:
    """List what `command_files` does, and also such files outside the workspace, as in `../agents/main.py`."""
    found: set[Path] = set()
    to_visit = _named_files(root, command, [root])
    while to_visit:
        file = to_visit.pop()
        if file in found:
            continue
        found.add(file)
        if _is_shell_script(file):
            lines = file.read_text(encoding="utf-8", errors="replace").splitlines()
            to_visit += _named_files(root, lines, [root, file.parent])

    for file in list(found):
        if file.suffix == ".py" or b"python" in _shebang(file):
            found.update(script_files(root, file))
    return sorted(file for file in found if _is_users_file(root, file))


def command_hash(root: Path, command: Sequence[str]) -> str:
    """Return a hash of the content of a command's files, which changes with an edit of any."""
    digest = hashlib.sha256()
    for file in command_files_anywhere(root, command):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _named_files(root: Path, texts: Sequence[str], folders: list[Path]) -> list[Path]:
    """List the files that some words or lines of shell name, and do not write. A name may start at any of `folders`."""
    named = []
    written = set()
    for option, word in pairwise(["", *_words(root, texts)]):
        paths = [_path(folder, word) for folder in folders]
        if option == "cd":
            folders = list(dict.fromkeys([*folders, _path(root, word), paths[-1]]))
        elif option == "-m":
            for folder in folders:
                named += module_files(folder, f"{word}.__main__")
        elif _OUTPUT_OPTION.fullmatch(option):
            written.update(paths)
        else:
            named += [path for path in paths if _is_users_file(root, path) and _is_code(root, path, option)]
    return [file for file in named if file not in written]


def _words(root: Path, texts: Sequence[str]) -> Iterator[str]:
    """Yield the words of a command, with `--option=value` split in two and a line of shell split into its own."""
    for text in texts:
        # A file's name may have spaces.
        option, _, value = text.partition("=")
        if _is_users_file(root, _path(root, text)):
            yield text
        elif " " not in option and _is_users_file(root, _path(root, value)):
            yield from (option, value)
        else:
            for word in _shell_words(text):
                yield from word.split("=", 1)


def _shell_words(line: str) -> list[str]:
    try:
        words = shlex.split(line, comments=True)
    except ValueError:  # an open quote, as in a prompt
        words = line.split()
    # A script often names its neighbour as "$HERE/agent.py".
    return [re.sub(r"^\$[^/]*/", "", word).rstrip(";") for word in words]


def _path(folder: Path, word: str) -> Path:
    return Path(os.path.normpath(folder / word))


def _is_users_file(root: Path, path: Path) -> bool:
    """Return whether a path is a readable file, and no part of an installed package or a virtual environment."""
    # `Path.is_file` would raise for a word that is too long to be a path.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113
        return False
    for folder in path.parents:
        if root.is_relative_to(folder):
            break
        if is_installed(Path(folder.name)) or folder.name == "node_modules" or (folder / "pyvenv.cfg").is_file():
            return False
    return True


def _is_code(root: Path, file: Path, option: str) -> bool:
    """Return whether the command runs a file, or is set up by it. `option` is the word before its name."""
    if file.stat().st_size > MAX_FILE_BYTES:
        return False
    if file.suffix in _TEXT_SUFFIXES:
        return bool(_INPUT_OPTION.fullmatch(option))
    if file.suffix in _CODE_SUFFIXES or file.suffix in _CONFIG_SUFFIXES:
        return True
    # Outside the workspace, a script with no suffix is an installed program.
    return file.is_relative_to(root) and bool(_shebang(file))


def _is_shell_script(file: Path) -> bool:
    return file.suffix in _SHELL_SUFFIXES or bool(re.search(rb"\b(ba|z|da)?sh\b", _shebang(file)))


def _shebang(file: Path) -> bytes:
    """Return a script's first line if it names an interpreter, and else nothing."""
    with file.open("rb") as stream:
        line = stream.readline(256)
    if line.startswith(b"#!"):
        return line
    return b""
