"""Finds out whether a reward function wants strings or, as TRL passes them for chat data, lists of messages.

Both kinds have the same signature, and a function that catches its own errors just gives 0 on the wrong kind. So it
is called with strings and messages that record how they are used. This runs in a process that is thrown away.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .function_process import load_function
from .interface import BadRewards, RewardInput

#: The classes below in whose objects the function has looked up a key such as "content".
_used_as_dictionary: set[type] = set()


class _WatchedText(str):
    """A string whose characters record how they are used."""

    def __getitem__(self, key: Any) -> str:
        item = super().__getitem__(key)
        if isinstance(key, slice):
            return _WatchedText(item)
        return _WatchedCharacter(item)

    def __iter__(self) -> Iterator[str]:
        return map(_WatchedCharacter, super().__iter__())


class _WatchedCharacter(str):
    """A character of a `_WatchedText`. A function that expects a list of messages takes it for a message."""

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            _used_as_dictionary.add(_WatchedCharacter)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        if key in ("content", "role"):
            _used_as_dictionary.add(_WatchedCharacter)
        return super().__contains__(key)

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "values"):
            _used_as_dictionary.add(_WatchedCharacter)
        raise AttributeError(name)


class _WatchedMessage(dict[str, Any]):
    """A message that records whether any of its keys is read."""

    def __getitem__(self, key: str) -> Any:
        _used_as_dictionary.add(_WatchedMessage)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        _used_as_dictionary.add(_WatchedMessage)
        return super().get(key, default)


def _watch_messages(messages: list[dict[str, Any]]) -> list[_WatchedMessage]:
    return [_WatchedMessage(message) for message in messages]


def _watch_text(text: str) -> _WatchedText:
    # An empty text would have no character to watch.
    return _WatchedText(text or " ")


def wants_messages(root: Path, source: str, inputs: Sequence[RewardInput]) -> bool | None:
    """Return whether the function needs messages. None if it applies to none of these rows, so they cannot tell."""
    function = load_function(root, source)

    def try_call(wrap: Callable[[Any], Any], takes_messages: bool = False) -> list[float | None] | None:
        """Call the function with each prompt and completion wrapped. Return its rewards, or None if it fails."""
        (arguments,) = function.build_calls(inputs, takes_messages)
        for name in ("prompts", "completions"):
            arguments[name] = [wrap(item) for item in arguments[name]]
        try:
            return function.run_calls([arguments], len(inputs))
        except BadRewards:
            return None

    string_rewards = try_call(_watch_text)
    if string_rewards is None:
        string_rewards = try_call(str)
        if string_rewards:
            # It works on strings, and failed only because it tells a subclass from a real string.
            _used_as_dictionary.clear()

    if _WatchedCharacter in _used_as_dictionary:
        return True
    if string_rewards and len(set(string_rewards)) > 1:
        return False

    # It may have checked the type first, and then have failed or have given every string the same default.
    message_rewards = try_call(_watch_messages, takes_messages=True)
    reads_messages = _WatchedMessage in _used_as_dictionary
    ignores_strings = string_rewards is None or all(reward is None or reward <= 0 for reward in string_rewards)
    scores_messages = message_rewards is not None and message_rewards != string_rewards
    if reads_messages and ignores_strings and scores_messages:
        return True

    if string_rewards and set(string_rewards) == {None}:
        return None
    return False
