"""A reward from a language model behind an OpenAI-compatible server."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx

from ..config.judge import load_judge
from ..errors import RunError
from .endpoint import DEFAULT_WAIT_SECONDS, Endpoint, Refused
from .interface import BadRewards, ExternalReward, RewardInput
from .verdicts import question, read_verdict

TOKEN_VARIABLE = "RLHF_JUDGE_TOKEN"
#: Statuses by which a server turns down one prompt, such as one that is too long, and may still take others.
BAD_PROMPT = (400, 413, 422)
#: `max_unreadable` is a share of at least this many verdicts, so that an early accident does not stop a run.
FEWEST_VERDICTS = 20
TRIAL_ANSWERS = 8
#: What servers call the end of a reply that the model finished. Some give no reason at all.
NORMAL_STOPS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")


def _reply_of(body: Any) -> tuple[str, str]:
    """Take a chat completion's text, and why that ended. Reasoning that comes apart from it is left out."""
    try:
        choice = body["choices"][0]
        content = choice["message"].get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        return text, str(choice.get("finish_reason") or "stop").lower()
    except (LookupError, TypeError, AttributeError):
        raise BadRewards("did not answer with a chat completion") from None


@dataclass(frozen=True)
class _Dialect:
    """The form of request that a server takes."""

    #: All of the body but the messages.
    body: dict[str, Any]
    #: Whether the token goes in Azure's `api-key` header.
    as_api_key: bool = False


class LlmJudge(ExternalReward):
    """Asks for one verdict on each answer. One that cannot be read gives None."""

    def __init__(
        self,
        root: Path,
        source: str,
        timeout: float,
        retries: int,
        requests: int,
        warn: Callable[[str], None],
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
    ) -> None:
        self.settings = load_judge(root, source)
        self.name = f"The judge {source}"
        self.requests = requests
        self.endpoint = Endpoint("judge", self.settings.url, TOKEN_VARIABLE, timeout, retries, wait_seconds, warn)
        self.asked = self.unreadable = 0
        self._last_failure = ""
        self._dialect = _Dialect(self.settings.body)
        #: Why the bearer token was refused, which says more than the refusal of a header that the server may not know.
        self._first_denial: Refused | None = None

    def _dialect_after(self, refusal: Refused, used: _Dialect) -> _Dialect | None:
        """Find the form of request that a refusal points to. None if it is about something else."""
        body = dict(used.body)
        if refusal.status == 401 and self.endpoint.token and not (used.as_api_key or self.endpoint.has_answered):
            return replace(used, as_api_key=True)
        if refusal.status != 400 or not re.search(r"(?i)unsupported|not support", str(refusal)):
            return None
        if "max_completion_tokens" in str(refusal) and "max_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))
        elif "temperature" in str(refusal) and "temperature" not in self.settings.model_fields_set:
            body.pop("temperature", None)
        return None if body == used.body else replace(used, body=body)

    async def _ask(self, client: httpx.AsyncClient, episode: RewardInput) -> tuple[str, str]:
        """Ask for one verdict, in the form of request that this server turns out to take."""
        messages = [{"role": "user", "content": question(self.settings, episode)}]
        while True:
            used = self._dialect
            try:
                body = used.body | {"messages": messages}
                return await self.endpoint.post(client, body, _reply_of, as_api_key=used.as_api_key)
            except Refused as refusal:
                if self._dialect is not used:  # another request has found the cure meanwhile
                    continue
                better = self._dialect_after(refusal, used)
                if better is None:
                    is_denied_again = refusal.status == 401 and not self.endpoint.has_answered
                    raise (self._first_denial or refusal) if is_denied_again else refusal from None
                if refusal.status == 401:
                    self._first_denial = refusal
                self._dialect = better

    async def _verdict(self, client: httpx.AsyncClient, turns: asyncio.Semaphore, episode: RewardInput) -> float | None:
        try:
            async with turns:
                reply, finish_reason = await self._ask(client, episode)
        except Refused as refusal:
            if refusal.status not in BAD_PROMPT:
                raise
            self._last_failure = str(refusal)
            return None
        if finish_reason == "length":
            self._last_failure = "A reply was cut off: raise `max_tokens` in the judge's file."
            return None
        if finish_reason not in NORMAL_STOPS:
            self._last_failure = f"The server ended a reply with the finish_reason {finish_reason[:40]!r}."
            return None
        verdict = read_verdict(reply, episode.completion, self.settings.scale)
        if verdict is None:
            self._last_failure = f"One reply ended with {reply[-120:]!r}."
        return verdict

    async def _verdicts(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        turns = asyncio.Semaphore(self.requests)
        try:
            async with self.endpoint.client() as client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._verdict(client, turns, episode)) for episode in episodes]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def __call__(self, episodes: Sequence[RewardInput]) -> list[float | None]:
        verdicts = asyncio.run(self._verdicts(episodes))
        self.asked += len(verdicts)
        self.unreadable += verdicts.count(None)
        count = f"{self.name} has given {self.unreadable} of {self.asked} verdicts that cannot be read"
        if self.unreadable > self.settings.max_unreadable * max(self.asked, FEWEST_VERDICTS):
            raise RunError(f"{count}, over max_unreadable ({self.settings.max_unreadable:g}). {self._last_failure}")
        if None in verdicts:
            self.endpoint.warn(f"{count}. Those answers count as unscored, and not as 0. {self._last_failure}")
        return verdicts

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        self.endpoint.is_on_trial = True
        verdicts = asyncio.run(self._verdicts(batches[0][:TRIAL_ANSWERS]))
        if set(verdicts) == {None}:
            raise RunError(f"{self.name} gave {len(verdicts)} verdicts, and none can be read. {self._last_failure}")

    def close(self) -> None:
        self.endpoint.close()
