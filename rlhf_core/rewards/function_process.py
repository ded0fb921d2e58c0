"""Loads and calls a reward function. This code runs in the function's own process, and never in the stage's."""

import asyncio
import functools
import inspect
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runtime.functions import NamedFunction, find_function
from ..runtime.imports import local_modules
from . import conventions
from .conventions import DEFAULT_CONVENTION, Arguments
from .interface import BadRewards, RewardInput, RewardResult, checked_rewards

KIND = "reward function"


@dataclass(frozen=True)
class FunctionTraits:
    """What the stage needs to know about a reward function."""

    #: Whether `prompts` and `completions` hold lists of messages. None if only a call can tell.
    takes_messages: bool | None
    #: Whether it looks like one of TRL's functions. It is then probed for messages before it can fail on strings.
    may_be_trl: bool
    #: Whether a batch may be split over several processes.
    is_independent: bool
    is_async: bool
    #: Whether it can take the answers' token ids.
    may_read_ids: bool
    #: The workspace's modules that it has loaded in a way that reading its code does not show.
    untracked_modules: list[str]


class LoadedFunction:
    """A reward function that has been imported into this process."""

    def __init__(self, root: Path, source: str) -> None:
        self.root = root
        self.named: NamedFunction = find_function(root, KIND, source)
        self.function = self.named.load()
        self.parameters = inspect.signature(self.function).parameters
        self.convention = conventions.convention_of(self.parameters)

        self.files = local_modules(root, source)
        self.code = "".join(file.read_text(errors="replace") for file in self.files)
        with suppress(TypeError, OSError):  # the function may come from an installed package
            self.code += inspect.getsource(self.function)

        #: All calls share one event loop, since a client that the function keeps is tied to its loop.
        self.event_loop = asyncio.Runner()

    def traits(self) -> FunctionTraits:
        """Describe the function from its signature, its attributes and its code, without calling it."""
        takes_messages: bool | None = False
        if self.convention is DEFAULT_CONVENTION:
            takes_messages = getattr(self.function, "takes_messages", None)
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        return FunctionTraits(
            takes_messages=takes_messages,
            may_be_trl=takes_kwargs or "content" in self.code,
            is_independent=getattr(self.function, "independent", self.convention.per_answer),
            is_async=inspect.iscoroutinefunction(self.function),
            may_read_ids=self.named.may_read("completion_ids"),
            untracked_modules=self._untracked_modules(),
        )

    def build_calls(self, inputs: Sequence[RewardInput], takes_messages: bool) -> list[Arguments]:
        """Build the available arguments for each call that a batch takes."""
        calls = self.convention.build_calls(inputs)
        if self.convention.per_answer:
            return [self._leave_defaults(call, answer) for call, answer in zip(calls, inputs, strict=True)]
        if self.convention is not DEFAULT_CONVENTION:
            return calls

        arguments = self._optional_arguments(inputs, takes_messages)
        arguments.update(calls[0])
        if takes_messages:
            arguments.update(conventions.message_arguments(inputs))
        return [arguments]

    def run_calls(self, calls: list[Arguments], count: int, first_index: int = 0) -> list[float | None]:
        """Make the calls, and read `count` rewards from their results. Raises `BadRewards` if either step fails."""
        named_arguments = [self.named.arguments(available) for available in calls]
        try:
            results = [self.function(**arguments) for arguments in named_arguments]
            if any(inspect.isawaitable(result) for result in results):
                results = self.event_loop.run(_await_all(results))
            batch_result: RewardResult = results if self.convention.per_answer else results[0]
            return checked_rewards(batch_result, count, first_index, allow_none=True)
        except BadRewards as problem:
            raise BadRewards(f"The {self.named} {problem}.") from None
        except BaseException as error:
            raise BadRewards(self.named.blame(error)) from error

    def _mentions(self, name: str) -> bool:
        """Return whether a name occurs in the function's parameters or anywhere in its code."""
        return any(name in parameter for parameter in self.parameters) or name in self.code

    def _optional_arguments(self, inputs: Sequence[RewardInput], takes_messages: bool) -> Arguments:
        """Build the arguments that a function gets only if it shows that it wants them.

        A function on strings may treat all of its `**kwargs` as lists, so it gets only those of TRL's extra arguments
        that it mentions.
        """
        arguments = {}
        for name, value in conventions.trl_trainer_arguments(inputs).items():
            if takes_messages or self._mentions(name):
                arguments[name] = value
        for name, texts in conventions.rendering_arguments(inputs).items():
            if name in self.parameters:
                arguments[name] = texts

        may_want_ids = takes_messages or self._mentions("completion_ids")
        if may_want_ids and self.named.may_read("completion_ids"):
            arguments["completion_ids"] = conventions.completion_id_lists(inputs)
        return arguments

    def _leave_defaults(self, call: Arguments, answer: RewardInput) -> Arguments:
        """Leave out each field that the row lacks, if the function has a default value for it."""
        arguments = dict(call)
        for name, parameter in self.parameters.items():
            has_default = parameter.default is not parameter.empty
            if has_default and name not in answer.fields and arguments.get(name) is None:
                arguments.pop(name, None)
        return arguments

    def _untracked_modules(self) -> list[str]:
        """List the workspace's modules that are loaded, but that no `import` in the function's files names."""
        loaded_files = set()
        for module in list(sys.modules.values()):
            # A lazy module would import more on an ordinary attribute lookup.
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and Path(path).is_file():
                loaded_files.add(Path(path).resolve())
        tracked_files = {file.resolve() for file in self.files}

        installation_folders = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1])
        untracked = []
        for file in loaded_files - tracked_files:
            if not file.is_relative_to(self.root):
                continue
            if not any(file.is_relative_to(folder) for folder in installation_folders):
                untracked.append(str(file.relative_to(self.root)))
        return sorted(untracked)


async def _await_all(results: list[Any]) -> list[Any]:
    """Await all awaitable results at the same time, and keep the others as they are."""

    async def value_of(result: Any) -> Any:
        if inspect.isawaitable(result):
            return await result
        return result

    return await asyncio.gather(*[value_of(result) for result in results])


@functools.cache
def load_function(root: Path, source: str) -> LoadedFunction:
    """Import a reward function, once for each process."""
    return LoadedFunction(root, source)


def describe(root: Path, source: str) -> FunctionTraits:
    """Import a reward function, and return its traits."""
    return load_function(root, source).traits()


def require_arguments(root: Path, source: str, answer: RewardInput) -> None:
    """Raise `InputError` if the function requires an argument that it can never be given. It is not called."""
    function = load_function(root, source)
    calls = function.build_calls([answer], takes_messages=False)
    function.named.arguments(calls[0])


def score(
    root: Path, source: str, inputs: Sequence[RewardInput], takes_messages: bool, first_index: int
) -> list[float | None]:
    """Return the function's rewards for some answers, which start at `first_index` of their batch."""
    function = load_function(root, source)
    try:
        calls = function.build_calls(inputs, takes_messages)
        return function.run_calls(calls, len(inputs), first_index)
    except BadRewards as problem:
        if problem.__cause__:  # the traceback goes to the stage's log
            traceback.print_exception(problem.__cause__)
        raise
