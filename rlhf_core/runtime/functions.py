"""Loads and calls the user's functions, which a setting names as `file.py:function` or `module:function`.

The caller offers many keyword arguments, and the function gets only those that its signature names.
"""

import difflib
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InputError, RunError, first_line
from .imports import module_folders


@functools.cache
def _run_file(path: Path, code: bytes) -> ModuleType:
    """Run a file's code as a new module, once for each path and content."""
    module = ModuleType(f"rlhf_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    exec(compile(code, path, "exec"), vars(module))
    return module


def forget_files() -> None:
    """Forget the loaded files, so that each runs again on its next use and its functions lose their state."""
    _run_file.cache_clear()


@dataclass(frozen=True)
class NamedFunction:
    """A function or class of the user's. It carries its file's code, so it also runs on a worker without the file."""

    #: What messages call it, such as `reward function`.
    kind: str
    #: The setting's value, such as `rewards.py:score`.
    source: str
    #: None for a function in an importable module.
    path: Path | None = None
    code: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        return f"{self.kind} {self.source}"

    def load(self) -> Callable[..., Any]:
        """Import the function and return it. Raise an `InputError` if that fails."""
        module_name, _, name = self.source.rpartition(":")
        module = self._import(module_name)
        function = getattr(module, name, None)
        if callable(function):
            return function

        message = f"Cannot load the {self} (its file has no function or class {name})."
        callable_names = [key for key, value in vars(module).items() if callable(value)]
        similar_names = difflib.get_close_matches(name, callable_names, n=1)
        if similar_names:
            message += f" Did you mean {similar_names[0]}?"
        raise InputError(message)

    def _import(self, module_name: str) -> ModuleType:
        try:
            if self.path:
                return _run_file(self.path, self.code)
            return importlib.import_module(module_name)
        except (Exception, SystemExit) as error:  # importing runs the user's code
            raise InputError(f"Cannot load the {self} ({first_line(error)}).") from None

    def takes(self, *names: str) -> bool:
        """Return whether the function's signature names any of these arguments."""
        parameters = inspect.signature(self.load()).parameters
        return any(name in parameters for name in names)

    def may_read(self, name: str) -> bool:
        """Return whether the function would be given this argument, because it names it or takes `**kwargs`."""
        parameters = inspect.signature(self.load()).parameters.values()
        return any(parameter.name == name or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def arguments(self, offered: Mapping[str, Any], method: Callable[..., Any] | None = None) -> dict[str, Any]:
        """Return the offered arguments that the function names, or all of them if it takes `**kwargs`.

        For a class, `method` is the one of its methods whose signature counts.
        """
        names = set()
        takes_all = False
        for parameter in inspect.signature(method or self.load()).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_all = True
            elif parameter.kind is parameter.VAR_POSITIONAL:
                continue
            elif parameter.name in offered:
                names.add(parameter.name)
            elif parameter.default is parameter.empty:
                available = ", ".join(sorted(offered))
                raise InputError(f"The {self} asks for `{parameter.name}`, but it can be given only: {available}.")

        return {name: value for name, value in offered.items() if takes_all or name in names}

    def __call__(self, /, **offered: Any) -> Any:
        """Call the function with the arguments that it names. Its exception becomes a `RunError`."""
        arguments = self.arguments(offered)
        try:
            return self.load()(**arguments)
        except (Exception, SystemExit) as error:
            if "out of memory" in str(error):  # the stage diagnoses that, and tries a smaller layout
                raise
            raise RunError(self.blame(error)) from None

    def blame(self, error: BaseException) -> str:
        """Return a message that says what the function raised, and on which line of its file."""
        frames = traceback.extract_tb(error.__traceback__)
        frames_in_file = [frame for frame in frames if frame.filename == str(self.path)]
        innermost = (frames_in_file or frames)[-1]
        return f"The {self} raised {first_line(error)} ({Path(innermost.filename).name}, line {innermost.lineno})."


def find_function(root: Path, kind: str, source: str) -> NamedFunction:
    """Find the function that `source` names, relative to the workspace, and check that it loads."""
    file = source.rpartition(":")[0]
    if file.endswith(".py"):
        path = root / Path(file).expanduser()
        if not path.is_file():
            raise InputError(f"Cannot load the {kind} {source} (there is no file {file}).")
        function = NamedFunction(kind, source, path, path.read_bytes())
        folders = [path.parent, root]
    else:
        function = NamedFunction(kind, source)
        folders = [root, *map(Path, module_folders())]

    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    function.load()
    return function
