"""Rewards from the user's Python function or HTTP service. A bad or late reward is never taken as zero."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from ..errors import InputError, RunError, first_line
from ..runtime.functions import find_function

TOKEN_VARIABLE = "RLHF_REWARD_TOKEN"
FIRST_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Episode:
    """One answer, as a function or a service sees it."""

    prompt: str
    completion: str
    messages: list[dict[str, Any]]
    fields: dict[str, Any]


class BadRewards(Exception):
    """A function or a service gave no usable rewards. The message goes after its name."""


def _checked(rewards: Any, count: int) -> list[float]:
    if isinstance(rewards, str | dict) or not hasattr(rewards, "__iter__"):
        raise BadRewards(f"gave a {type(rewards).__name__}, not a list of numbers")
    values = []
    for index, reward in enumerate(rewards):
        try:
            values.append(float(reward))
        except (TypeError, ValueError):
            raise BadRewards(f"gave {reward!r:.60} for answer {index}, which is not a number") from None
        if not math.isfinite(values[-1]):
            raise BadRewards(f"gave {'NaN' if math.isnan(values[-1]) else 'infinity'} for answer {index}")
    if len(values) != count:
        raise BadRewards(f"gave {len(values)} rewards for {count} answers")
    return values


def _columns(episodes: Sequence[Episode]) -> dict[str, list[Any]]:
    return {
        "prompts": [episode.prompt for episode in episodes],
        "completions": [episode.completion for episode in episodes],
        "messages": [episode.messages for episode in episodes],
        "fields": [episode.fields for episode in episodes],
    }


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    """Return `work()`, or raise after `seconds`. It runs in a daemon thread, because Python cannot interrupt it."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise BadRewards(f"did not answer within reward_timeout_seconds ({seconds:g})")
    return outcome.result()


class RewardFunction:
    """A user's reward function. It asks for lists by name: `prompts`, `completions`, `messages`, `fields`, a field."""

    def __init__(self, root: Path, source: str, timeout: float) -> None:
        self.function, self.timeout = find_function(root, "reward function", source), timeout

    def arguments(self, episodes: Sequence[Episode]) -> dict[str, list[Any]]:
        names = {name for episode in episodes for name in episode.fields}
        fields = {name: [episode.fields.get(name) for episode in episodes] for name in names}
        return self.function.arguments(fields | _columns(episodes))

    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        arguments = self.arguments(episodes)
        try:
            return _checked(_within(self.timeout, lambda: self.function(**arguments)), len(episodes))
        except BadRewards as problem:
            raise RunError(f"The {self.function} {problem}.") from None


class RewardService:
    """A user's reward service. It is POSTed the lists of `_columns` as JSON, and answers `{"rewards": [...]}`."""

    def __init__(self, url: str, timeout: float, retries: int, warn: Callable[[str], None]) -> None:
        if "@" in urlsplit(url).netloc:
            raise InputError(f"A reward service's URL must hold no credentials. Put a token in {TOKEN_VARIABLE}.")
        self.url, self.timeout, self.retries, self.warn = url, timeout, retries, warn
        self.name = f"The reward service {url.partition('?')[0]}"

    def _ask(self, episodes: Sequence[Episode]) -> list[float]:
        token = os.environ.get(TOKEN_VARIABLE)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            response = _within(
                self.timeout,
                lambda: httpx.post(self.url, json=_columns(episodes), headers=headers, timeout=2 * self.timeout),
            )
        except httpx.HTTPError as error:
            raise BadRewards(f"could not be reached ({first_line(error)})") from None
        if response.is_server_error or response.status_code in (408, 429):
            raise BadRewards(f"answered with status {response.status_code}")
        if not response.is_success:
            raise RunError(f"{self.name} refused the request with status {response.status_code}.")
        try:
            rewards = response.json()["rewards"]
        except (ValueError, KeyError, TypeError):
            raise BadRewards('did not answer with JSON of the form {"rewards": [...]}') from None
        return _checked(rewards, len(episodes))

    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        for attempt in range(self.retries):
            try:
                return self._ask(episodes)
            except BadRewards as problem:
                self.warn(f"{self.name} {problem}. Trying again.")
                time.sleep(min(30.0, FIRST_PAUSE_SECONDS * 4**attempt))
        try:
            return self._ask(episodes)
        except BadRewards as problem:
            raise RunError(f"{self.name} {problem}, on the last of {self.retries + 1} tries.") from None
