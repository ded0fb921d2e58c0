"""Lets the Python API take a function where the settings take its name, as in `{"reward.from": rewards.brevity}`.

Each function runs in a process of its own, which imports it by that name.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf_core.errors import InputError
from rlhf_core.runtime.imports import MODULE_PATH, is_installed

_CURE = "Define it with `def` at the top level of a module, such as rewards.py, and import it from there."


def name_of(function: Callable[..., Any], root: Path) -> str:
    """Return the name under which the settings of the workspace `root` find a function or a class.

    A module that is a file of its own is named by its path, so that commands find it too, whatever their `sys.path`.
    """
    name = getattr(function, "__qualname__", None)
    if name is None:
        raise InputError(f"A {type(function).__name__} object has no name that another process could import. {_CURE}")
    if name.endswith("<lambda>"):
        raise InputError(f"A lambda has no name that another process could import. {_CURE}")

    module = sys.modules.get(function.__module__)
    file = getattr(module, "__file__", None)
    if function.__module__ in ("__main__", "__mp_main__") or file is None:
        raise InputError(f"{name} is defined in the running script or notebook, which cannot be imported. {_CURE}")
    if getattr(module, name, None) is not function:
        raise InputError(f"{name} is a method, or was made inside a function, so it cannot be imported. {_CURE}")

    path = Path(file).resolve()
    if getattr(module, "__package__", None) or path.suffix != ".py" or is_installed(path):
        return f"{function.__module__}:{name}"
    if path.is_relative_to(root.resolve()):
        path = path.relative_to(root.resolve())
    return f"{path}:{name}"


def plain_value(value: Any, root: Path) -> Any:
    """Copy a setting's value with a name for each function, and a text for each path, at any depth."""
    if isinstance(value, Mapping):
        return {key: plain_value(item, root) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item, root) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return name_of(value, root)
    return value


@contextmanager
def sharing_module_path() -> Iterator[None]:
    """Let the processes that start inside the block find the user's modules wherever this process does."""
    before = os.environ.get(MODULE_PATH)
    folders = [str(Path(folder).resolve()) for folder in sys.path]
    os.environ[MODULE_PATH] = os.pathsep.join(filter(None, [*folders, before]))
    try:
        yield
    finally:
        del os.environ[MODULE_PATH]
        if before is not None:
            os.environ[MODULE_PATH] = before
