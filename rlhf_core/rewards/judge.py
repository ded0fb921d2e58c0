"""A reward from a language model behind an OpenAI-compatible server."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx

from ..config.judge import load_judge
from ..errors import RunError
from .endpoint import Endpoint, Refused
from .episodes import BadRewards, Episode, ExternalReward
from .verdicts import question, read_verdict

TOKEN_VARIABLE = "RLHF_JUDGE_TOKEN"
#: Statuses by which a server turns down one prompt, such as one that is too long, and may still take others.
BAD_PROMPT = (400, 413, 422)
#: `max_unreadable` is a share of at least this many verdicts, so that an early accident does not stop a run.
FEWEST_VERDICTS = 20
TRIAL_ANSWERS = 8


def _reply_of(body: Any) -> tuple[str, bool]:
    """Take a chat completion's text, and whether that was cut off. Reasoning that comes apart from it is left out."""
    try:
        choice = body["choices"][0]
        content = choice["message"].get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        return text, choice.get("finish_reason") == "length"
    except (LookupError, TypeError, AttributeError):
        raise BadRewards("did not answer with a chat completion") from None


class Judge(ExternalReward):
    """Asks for one verdict on each answer. One that cannot be read gives None."""

    def __init__(
        self, root: Path, source: str, timeout: float, retries: int, requests: int, warn: Callable[[str], None]
    ) -> None:
        self.settings, self.name, self.requests = load_judge(root, source), f"The judge {source}", requests
        # Many requests may fail in the same way, and that is said once.
        self.endpoint = Endpoint("judge", self.settings.url, TOKEN_VARIABLE, timeout, retries, functools.cache(warn))
        self.asked = self.unreadable = 0
        self._last_failure = ""

    async def _verdict(self, client: httpx.AsyncClient, turns: asyncio.Semaphore, episode: Episode) -> float | None:
        settings = self.settings
        body: dict[str, Any] = settings.model_dump(include={"model", "temperature", "max_tokens"})
        body |= {**settings.request, "messages": [{"role": "user", "content": question(settings, episode)}]}
        body = {key: value for key, value in body.items() if value is not None}
        try:
            async with turns:
                reply, is_cut_off = await self.endpoint.post(client, body, _reply_of)
        except Refused as refusal:
            if refusal.status not in BAD_PROMPT:
                raise
            self._last_failure = str(refusal)
            return None
        if is_cut_off:
            self._last_failure = "A reply was cut off: raise `max_tokens` in the judge's file."
            return None
        verdict = read_verdict(reply, episode.completion, settings.scale)
        if verdict is None:
            self._last_failure = f"One reply ended with {reply[-120:]!r}."
        return verdict

    async def _verdicts(self, episodes: Sequence[Episode]) -> list[float | None]:
        turns = asyncio.Semaphore(self.requests)
        try:
            async with self.endpoint.client() as client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._verdict(client, turns, episode)) for episode in episodes]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def __call__(self, episodes: Sequence[Episode]) -> list[float | None]:
        verdicts = asyncio.run(self._verdicts(episodes))
        self.asked += len(verdicts)
        self.unreadable += verdicts.count(None)
        count = f"{self.name} has given {self.unreadable} of {self.asked} verdicts that cannot be read"
        if self.unreadable > self.settings.max_unreadable * max(self.asked, FEWEST_VERDICTS):
            raise RunError(f"{count}, over max_unreadable ({self.settings.max_unreadable:g}). {self._last_failure}")
        if None in verdicts:
            self.endpoint.warn(f"{count}. Those answers count as unscored, and not as 0. {self._last_failure}")
        return verdicts

    def try_out(self, batches: Sequence[Sequence[Episode]]) -> None:
        verdicts = asyncio.run(self._verdicts(batches[0][:TRIAL_ANSWERS]))
        if set(verdicts) == {None}:
            raise RunError(f"{self.name} gave {len(verdicts)} verdicts, and none can be read. {self._last_failure}")
