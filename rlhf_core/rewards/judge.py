"""A reward from an LLM judge behind an OpenAI-compatible server. `verdicts.py` has its prompt and reads its reply."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx

from ..config.judge import load_judge
from ..errors import RunError
from .endpoint import DEFAULT_WAIT_SECONDS, Endpoint, RequestRefused
from .interface import BadRewards, ExternalReward, RewardInput
from .verdicts import judge_prompt, read_verdict

TOKEN_VARIABLE = "RLHF_JUDGE_TOKEN"
#: With these statuses a server refuses one prompt, such as one that is too long. It may still take others.
BAD_PROMPT_STATUSES = (400, 413, 422)
#: `max_unreadable` is a share of at least this many verdicts, so that an early accident does not stop a run.
FEWEST_VERDICTS = 20
#: The trial before a run asks for this many verdicts.
TRIAL_ANSWERS = 8
#: The values of `finish_reason` for a reply that the model finished. Some servers give no reason at all.
NORMAL_FINISH_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")


@dataclass(frozen=True)
class _JudgeReply:
    """The text of a chat completion, and the reason that it ended."""

    text: str
    finish_reason: str


@dataclass(frozen=True)
class _RequestFormat:
    """The form of request that a server takes."""

    #: The request's body, without the messages.
    body: dict[str, Any]
    #: Whether the token goes in Azure's `api-key` header.
    as_api_key: bool = False


def _read_chat_completion(body: Any) -> _JudgeReply:
    """Read the reply out of a server's JSON. Reasoning that comes in a field of its own is left out."""
    try:
        choice = body["choices"][0]
        content = choice["message"].get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        finish_reason = str(choice.get("finish_reason") or "stop").lower()
    except (LookupError, TypeError, AttributeError):
        raise BadRewards("did not answer with a chat completion") from None
    return _JudgeReply(content, finish_reason)


class LlmJudge(ExternalReward):
    """Asks a language model for a verdict on each answer. A verdict that cannot be read gives None."""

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
        self.max_requests = requests
        self.endpoint = Endpoint("judge", self.settings.url, TOKEN_VARIABLE, timeout, retries, wait_seconds, warn)

        #: The number of verdicts that were asked for, and the number of those that could not be read.
        self.asked = 0
        self.unreadable = 0
        self._last_failure = ""
        self._request_format = _RequestFormat(self.settings.body)
        #: The refusal of the bearer token. It says more than a later refusal of a header that the server may not know.
        self._bearer_refusal: RequestRefused | None = None

    def __call__(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        verdicts = asyncio.run(self._judge_all(inputs))
        self.asked += len(verdicts)
        self.unreadable += verdicts.count(None)

        summary = f"{self.name} has given {self.unreadable} of {self.asked} verdicts that cannot be read"
        max_share = self.settings.max_unreadable
        if self.unreadable > max_share * max(self.asked, FEWEST_VERDICTS):
            raise RunError(f"{summary}, over max_unreadable ({max_share:g}). {self._last_failure}")
        if None in verdicts:
            self.endpoint.warn(f"{summary}. Those answers count as unscored, and not as 0. {self._last_failure}")
        return verdicts

    def try_out(self, batches: Sequence[Sequence[RewardInput]]) -> None:
        """Ask for a few verdicts, and raise if none of them can be read."""
        self.endpoint.is_on_trial = True
        verdicts = asyncio.run(self._judge_all(batches[0][:TRIAL_ANSWERS]))
        if set(verdicts) == {None}:
            raise RunError(f"{self.name} gave {len(verdicts)} verdicts, and none can be read. {self._last_failure}")

    def close(self) -> None:
        """Stop waiting for the server."""
        self.endpoint.close()

    async def _judge_all(self, inputs: Sequence[RewardInput]) -> list[float | None]:
        """Get the verdicts on all answers, with up to `max_requests` in flight. The first error cancels the rest."""
        slots = asyncio.Semaphore(self.max_requests)
        try:
            async with self.endpoint.client() as client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._judge(client, slots, answer)) for answer in inputs]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _judge(self, client: httpx.AsyncClient, slots: asyncio.Semaphore, answer: RewardInput) -> float | None:
        """Get the verdict on one answer. If there is none that can be read, note why and return None."""
        try:
            async with slots:
                reply = await self._request_reply(client, answer)
        except RequestRefused as refusal:
            if refusal.status not in BAD_PROMPT_STATUSES:
                raise
            self._last_failure = str(refusal)
            return None

        if reply.finish_reason == "length":
            self._last_failure = "A reply was cut off: raise `max_tokens` in the judge's file."
            return None
        if reply.finish_reason not in NORMAL_FINISH_REASONS:
            self._last_failure = f"The server ended a reply with the finish_reason {reply.finish_reason[:40]!r}."
            return None

        verdict = read_verdict(reply.text, answer.completion, self.settings.scale)
        if verdict is None:
            self._last_failure = f"One reply ended with {reply.text[-120:]!r}."
        return verdict

    async def _request_reply(self, client: httpx.AsyncClient, answer: RewardInput) -> _JudgeReply:
        """Send one answer to the judge. If the server refuses the form of the request, adapt it and try again."""
        messages = [{"role": "user", "content": judge_prompt(self.settings, answer)}]
        while True:
            request_format = self._request_format
            body = request_format.body | {"messages": messages}
            try:
                return await self.endpoint.post(
                    client, body, _read_chat_completion, as_api_key=request_format.as_api_key
                )
            except RequestRefused as refusal:
                # Another request may have adapted the format in the meantime.
                if self._request_format is request_format:
                    self._adapt_format_or_raise(refusal)

    def _adapt_format_or_raise(self, refusal: RequestRefused) -> None:
        """Switch to the form of request that a refusal points to. Raise if the refusal is about something else."""
        current = self._request_format
        if refusal.status == 401 and not self.endpoint.has_answered:
            if current.as_api_key or not self.endpoint.token:
                raise (self._bearer_refusal or refusal) from None
            self._bearer_refusal = refusal
            self._request_format = replace(current, as_api_key=True)
            return

        body = self._without_unsupported_keys(current.body, refusal)
        if body == current.body:
            raise refusal from None
        self._request_format = replace(current, body=body)

    def _without_unsupported_keys(self, body: dict[str, Any], refusal: RequestRefused) -> dict[str, Any]:
        """Rename `max_tokens`, or drop the default temperature, if the server says that it does not support them."""
        reason = str(refusal)
        if refusal.status != 400 or not re.search(r"(?i)unsupported|not support", reason):
            return body

        body = dict(body)
        if "max_completion_tokens" in reason and "max_tokens" in body:
            max_tokens = body.pop("max_tokens")
            body.setdefault("max_completion_tokens", max_tokens)
        elif "temperature" in reason and "temperature" not in self.settings.model_fields_set:
            body.pop("temperature", None)
        return body
