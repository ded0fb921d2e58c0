"""Finding out whether a function wants strings or, as TRL passes them for chat data, lists of messages.

The two have one signature, and a function that catches its own errors gives 0 on the wrong kind. So it is called with
strings and messages that note how they are used. This runs in a process that is thrown away afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .function_process import caller_of
from .interface import BadRewards, RewardInput

#: The kinds of object in which the function has looked a key up.
_looked_into: set[type] = set()


class _Text(str):
    """A string whose items are `_Letter`s."""

    def __getitem__(self, key: Any) -> str:
        item = super().__getitem__(key)
        return _Text(item) if isinstance(key, slice) else _Letter(item)

    def __iter__(self) -> Iterator[str]:
        return map(_Letter, super().__iter__())


class _Letter(str):
    """What a function holds when it believes that it has taken a message out of a list."""

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            _looked_into.add(_Letter)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        if key in ("content", "role"):
            _looked_into.add(_Letter)
        return super().__contains__(key)

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "values"):
            _looked_into.add(_Letter)
        raise AttributeError(name)


class _Message(dict[str, Any]):
    def __getitem__(self, key: str) -> Any:
        _looked_into.add(_Message)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        _looked_into.add(_Message)
        return super().get(key, default)


def _watched_messages(messages: list[dict[str, Any]]) -> list[_Message]:
    return list(map(_Message, messages))


def _watched_text(text: str) -> _Text:
    return _Text(text or " ")


def wants_messages(root: Path, source: str, episodes: Sequence[RewardInput]) -> bool | None:
    """Whether the function needs messages. None if it applies to none of these rows, so that they cannot tell."""
    caller = caller_of(root, source)

    def rewards(wrap: Callable[[Any], Any], takes_messages: bool = False) -> list[float | None] | None:
        """Call the function with each prompt and completion wrapped. Returns None if it fails."""
        (offered,) = caller.offers(episodes, takes_messages)
        offered |= {name: list(map(wrap, offered[name])) for name in ("prompts", "completions")}
        with suppress(BadRewards):
            return caller.rewards([offered], len(episodes))
        return None

    on_strings = rewards(_watched_text)
    if on_strings is None and (on_strings := rewards(str)):  # it tells a subclass from a real string
        _looked_into.clear()
    if _Letter in _looked_into:
        return True
    if on_strings and len(set(on_strings)) > 1:
        return False
    # It may have checked the type first, and then have failed or given every string the same default.
    on_messages = rewards(_watched_messages, takes_messages=True)
    gave_default = on_strings is None or all(reward is None or reward <= 0 for reward in on_strings)
    if _Message in _looked_into and gave_default and on_messages not in (None, on_strings):
        return True
    return None if on_strings and set(on_strings) == {None} else False
