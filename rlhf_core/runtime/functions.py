"""Functions that a setting names, as `file.py:function` or `module:function`. Each gets the arguments that it names."""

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


@functools.cache
def _run_file(path: Path, code: bytes) -> ModuleType:
    module = ModuleType(f"rlhf_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    exec(compile(code, path, "exec"), vars(module))
    return module


def forget_files() -> None:
    """Have each file run anew when it is next used, so that the state that its functions kept is gone."""
    _run_file.cache_clear()


@dataclass(frozen=True)
class NamedFunction:
    """A function by name. It carries its file's content, so it also runs on a worker that lacks the file."""

    #: What messages call it, such as `reward function`.
    kind: str
    source: str
    path: Path | None = None
    code: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        return f"{self.kind} {self.source}"

    def load(self) -> Callable[..., Any]:
        module, _, name = self.source.rpartition(":")
        try:
            loaded = _run_file(self.path, self.code) if self.path else importlib.import_module(module)
        except (Exception, SystemExit) as error:  # importing runs the user's code
            raise InputError(f"Cannot load the {self} ({first_line(error)}).") from None
        if not callable(function := getattr(loaded, name, None)):
            near = difflib.get_close_matches(name, [key for key, value in vars(loaded).items() if callable(value)], n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InputError(f"Cannot load the {self} (its file has no function or class {name}).{hint}")
        return function

    def takes(self, *names: str) -> bool:
        """Whether the function names any of these arguments."""
        return not inspect.signature(self.load()).parameters.keys().isdisjoint(names)

    def may_read(self, name: str) -> bool:
        """Whether the function would be given this argument: it names it, or takes `**kwargs`."""
        parameters = inspect.signature(self.load()).parameters.values()
        return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)

    def arguments(self, offered: Mapping[str, Any], method: Callable[..., Any] | None = None) -> dict[str, Any]:
        """Choose from `offered` what the function, or this method of a class, names. `**kwargs` takes all of it."""
        parameters = inspect.signature(method or self.load()).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if missing := [name for name, p in named.items() if p.default is p.empty and name not in offered]:
            raise InputError(
                f"The {self} asks for `{missing[0]}`, but it can be given only: {', '.join(sorted(offered))}."
            )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return {name: value for name, value in offered.items() if takes_all or name in named}

    def __call__(self, /, **offered: Any) -> Any:
        arguments = self.arguments(offered)
        try:
            return self.load()(**arguments)
        except (Exception, SystemExit) as error:
            if "out of memory" in str(error):  # the stage diagnoses that, and tries a smaller layout
                raise
            raise RunError(self.blame(error)) from None

    def blame(self, error: BaseException) -> str:
        """Say what the function raised, and on which line of its file."""
        frames = traceback.extract_tb(error.__traceback__)
        place = next((frame for frame in reversed(frames) if frame.filename == str(self.path)), frames[-1])
        return f"The {self} raised {first_line(error)} ({Path(place.filename).name}, line {place.lineno})."


def find_function(root: Path, kind: str, source: str) -> NamedFunction:
    """Find and load the function that `source` names, relative to the workspace."""
    file = source.rpartition(":")[0]
    if file.endswith(".py"):
        path = root / Path(file).expanduser()
        if not path.is_file():
            raise InputError(f"Cannot load the {kind} {source} (there is no file {file}).")
        function = NamedFunction(kind, source, path, path.read_bytes())
    else:
        function = NamedFunction(kind, source)
    folders = [function.path.parent, root] if function.path else [root]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    function.load()
    return function
