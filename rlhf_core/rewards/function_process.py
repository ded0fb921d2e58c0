"""Loading and calling a reward function. This runs in the function's own process, and never in the stage's."""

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
from .conventions import LISTS, Arguments, as_messages, completion_ids, convention_of, renderings, trl_extras
from .interface import BadRewards, RewardInput, checked

KIND = "reward function"


@dataclass(frozen=True)
class Traits:
    """What the stage has to know of a function."""

    #: Whether `prompts` and `completions` hold lists of messages. None if only a call can tell.
    takes_messages: bool | None
    #: Whether it looks enough like one of TRL's to be asked that before it has failed on strings.
    may_be_trl: bool
    #: Whether a batch may be split over several processes.
    is_independent: bool
    is_async: bool
    #: Whether it can be given the answers' token ids at all.
    may_read_ids: bool
    #: The workspace's modules that it loaded in a way that reading its code does not show.
    untracked: list[str]


async def _awaited(results: list[Any]) -> list[Any]:
    async def value(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(value, results))


class Caller:
    def __init__(self, root: Path, source: str) -> None:
        self.root = root
        self.function: NamedFunction = find_function(root, KIND, source)
        self.loaded = self.function.load()
        self.parameters = inspect.signature(self.loaded).parameters
        self.convention = convention_of(self.parameters)
        self.files = local_modules(root, source)
        self.code = "".join(file.read_text(errors="replace") for file in self.files)
        with suppress(TypeError, OSError):  # it may come from an installed package
            self.code += inspect.getsource(self.loaded)
        #: One event loop for all calls, since a client that the function keeps is tied to its loop.
        self.runner = asyncio.Runner()

    def _untracked(self) -> list[str]:
        names = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        files = {Path(name).resolve() for name in names if isinstance(name, str) and Path(name).is_file()}
        files -= {file.resolve() for file in self.files}
        installed = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1])
        own = [
            file for file in files if file.is_relative_to(self.root) and not any(map(file.is_relative_to, installed))
        ]
        return sorted(str(file.relative_to(self.root)) for file in own)

    def traits(self) -> Traits:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        return Traits(
            takes_messages=getattr(self.loaded, "takes_messages", None) if self.convention is LISTS else False,
            may_be_trl=takes_all or "content" in self.code,
            is_independent=getattr(self.loaded, "independent", self.convention.per_answer),
            is_async=inspect.iscoroutinefunction(self.loaded),
            may_read_ids=self.function.may_read("completion_ids"),
            untracked=self._untracked(),
        )

    def _keeping_defaults(self, call: Arguments, episode: RewardInput) -> Arguments:
        """Leave out a field that the row lacks, where the function has a default for it."""
        with_default = {name for name, each in self.parameters.items() if each.default is not each.empty}
        lacking = with_default - episode.fields.keys()
        return {name: value for name, value in call.items() if value is not None or name not in lacking}

    def offers(self, episodes: Sequence[RewardInput], takes_messages: bool) -> list[Arguments]:
        """Build the arguments of each call."""
        calls = self.convention.calls(episodes)
        if self.convention.per_answer:
            return [self._keeping_defaults(call, episode) for call, episode in zip(calls, episodes, strict=True)]
        if self.convention is not LISTS:
            return calls
        # A function on strings may take all of its `**kwargs` for lists, so it gets only the extras that it mentions.
        mentioned = [*self.parameters, self.code]
        extras = trl_extras(episodes)
        extras = {name: extras[name] for name in extras if takes_messages or any(name in text for text in mentioned)}
        extras |= {name: texts for name, texts in renderings(episodes).items() if name in self.parameters}
        may_want_ids = takes_messages or any("completion_ids" in text for text in mentioned)
        if may_want_ids and self.function.may_read("completion_ids"):
            extras |= completion_ids(episodes)
        return [extras | calls[0] | (as_messages(episodes) if takes_messages else {})]

    def rewards(self, offers: list[Arguments], count: int, first: int = 0) -> list[float | None]:
        """Make the calls, and read `count` rewards from their results."""
        calls = [self.function.arguments(offered) for offered in offers]
        try:
            results = [self.loaded(**arguments) for arguments in calls]
            if any(map(inspect.isawaitable, results)):
                results = self.runner.run(_awaited(results))
            return checked(results if self.convention.per_answer else results[0], count, first, allow_none=True)
        except BadRewards as problem:
            raise BadRewards(f"The {self.function} {problem}.") from None
        except BaseException as error:
            raise BadRewards(self.function.blame(error)) from error


caller_of = functools.cache(Caller)


def describe(root: Path, source: str) -> Traits:
    return caller_of(root, source).traits()


def require_arguments(root: Path, source: str, episode: RewardInput) -> None:
    """Refuse a function that asks for something that it can never be given, without calling it."""
    caller = caller_of(root, source)
    caller.function.arguments(caller.offers([episode], takes_messages=False)[0])


def score(
    root: Path, source: str, episodes: Sequence[RewardInput], takes_messages: bool, first: int
) -> list[float | None]:
    caller = caller_of(root, source)
    try:
        return caller.rewards(caller.offers(episodes, takes_messages), len(episodes), first)
    except BadRewards as problem:
        if problem.__cause__:  # for the stage's log
            traceback.print_exception(problem.__cause__)
        raise
