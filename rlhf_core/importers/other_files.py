"""Refuses a file that is neither a launch script nor a tool's settings, and says what it is instead."""

import ast
import re
import warnings
from pathlib import Path

from ..errors import InputError
from .other_jobs import READ_TOOLS

WHAT_IS_READ = f"`rlhf import` reads the shell command or the YAML file that starts a job of {READ_TOOLS}"
_BY_HAND = "For any other job, run `rlhf init` and copy its settings into params.yaml"
_SCRIPT_ADVICE = f"{WHAT_IS_READ}, so give it that command. {_BY_HAND}"
_PYTHON_ADVICE = (
    f"Its settings are known only once it runs, and nothing is run. {_SCRIPT_ADVICE}. Its reward functions can be "
    "used from there, as `FILE.py:FUNCTION`"
)
_DATA_ADVICE = "Put it in data/raw/KIND/ of a workspace, and check it with `rlhf data show`"
_MODEL_ADVICE = "To train a model, set model.name in params.yaml to its folder"
#: Each kind of file, its suffixes, and the advice for it.
_KINDS = (
    ("a Python script", ".py .pyw .pyc", _PYTHON_ADVICE),
    ("a notebook", ".ipynb", _PYTHON_ADVICE),
    ("a data file", ".jsonl .ndjson .csv .tsv .parquet .arrow .xlsx", _DATA_ADVICE),
    ("a model's weights", ".safetensors .gguf .pt .pth .ckpt .bin", _MODEL_ADVICE),
    ("a settings file of another program", ".toml .ini .gin .jsonnet", _SCRIPT_ADVICE),
    ("a program in another language", ".js .ts .r .jl .lua .rb .go .rs .c .cpp .java", _SCRIPT_ADVICE),
    ("an archive", ".zip .tar .gz .tgz .xz .bz2", f"Unpack it. {WHAT_IS_READ}"),
)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_PYTHON_SHEBANG = re.compile(r"#!.*\bpython")
_NOTEBOOK = re.compile(r'\s*\{.*"nbformat"\s*:', re.DOTALL)
_JSON_ROWS = re.compile(r'\s*(\[\s*\{\s*"|\{\s*".*\}[ \t\r]*\n\s*\{\s*")')
_ONLY_IN_PYTHON = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def refuse_by_name(path: Path) -> None:
    """Raise `InputError` if a path's name shows that it is not to be imported."""
    if _URL.match(path.as_posix()) and not path.exists():
        raise InputError("The script is a URL, and `rlhf import` fetches nothing. Download it, and import the file.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. {WHAT_IS_READ}, so name that file.")
    for kind, suffixes, advice in _KINDS:
        if path.suffix.lower() in suffixes.split():
            raise InputError(f"{path} is {kind}, not a launch script. {advice}.")


def refuse_by_content(text: str, name: str) -> None:
    """Raise `InputError` if a text is Python, a notebook or rows of data, whatever its file is called."""
    if _NOTEBOOK.match(text):
        raise InputError(f"{name} is a notebook, not a launch script. {_PYTHON_ADVICE}.")
    if _JSON_ROWS.match(text):
        raise InputError(f"{name} is a data file, not a launch script. {_DATA_ADVICE}.")
    if _is_python(text):
        raise InputError(f"{name} is a Python script, not a launch script. {_PYTHON_ADVICE}.")


def _is_python(text: str) -> bool:
    """Return whether a text is Python. A shell command, YAML or JSON may parse too, but imports and calls nothing."""
    if _PYTHON_SHEBANG.match(text):
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False

    for node in ast.walk(tree):
        if isinstance(node, _ONLY_IN_PYTHON):
            return True
        if isinstance(node, ast.Expr | ast.Assign) and isinstance(node.value, ast.Call):
            return True
    return False
