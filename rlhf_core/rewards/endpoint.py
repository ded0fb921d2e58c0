"""POSTing JSON to a reward service or a judge. It slows down for a rate limit, and waits an outage out."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from ..config.cluster import Cluster
from ..errors import InputError, RunError, first_line
from .interface import BadRewards, overdue
from .server_errors import is_out_of_budget, reason_of, retry_after

DEFAULT_WAIT_SECONDS = Cluster().reward_wait_seconds
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
#: How often a request that waits looks whether its turn has come.
POLL_SECONDS = 0.02
#: The user hears of trouble that lasts this often.
REMINDER_SECONDS = 60.0
#: After a rate limit, one more request goes out at a time for each run of this many replies.
REPLIES_PER_SPEED_UP = 10

T = TypeVar("T")


class Refused(RunError):
    """The server refused a request in a way that trying again cannot change."""

    status = 0


class _Unavailable(Exception):
    """The server is busy, down or out of reach, which time may cure. The message lacks its subject."""

    def __init__(self, problem: str, status: int | None = None, asked_wait: float = 0.0) -> None:
        super().__init__(problem)
        self.status = status
        self.asked_wait = asked_wait


class Endpoint:
    """One server. All requests to it share its pace, and the clock of its outage."""

    def __init__(
        self,
        kind: str,
        url: str,
        token_variable: str,
        timeout: float,
        retries: int,
        wait_seconds: float,
        warn: Callable[[str], None],
    ) -> None:
        try:
            has_credentials = bool(httpx.URL(url).userinfo)
        except httpx.InvalidURL as error:
            raise InputError(f"The URL of a {kind} is not valid ({error}).") from None
        if has_credentials:
            raise InputError(f"A {kind}'s URL must hold no credentials. Put a token in {token_variable}.")
        self.name = f"The {kind} {url.partition('?')[0]}"
        self.url = url
        self.token_variable = token_variable
        self.timeout = timeout
        self.retries = retries
        self.wait_seconds = wait_seconds
        self.warn = warn
        #: In a trial, a server that has only ever failed is taken for broken, and is not waited for.
        self.is_on_trial = False
        #: Whether a trial comes before the stage, and so has shown that the URL is right.
        self.has_had_trial = False
        self.has_answered = False
        self.is_closed = False
        #: The time before which no request goes out. One request's pause holds back the others too.
        self._quiet_until = 0.0
        self._under_way = 0
        self._most_under_way = math.inf
        self._was_limited = False
        self._outage_began: float | None = None
        self._told_at = -math.inf

    @property
    def token(self) -> str:
        token = os.environ.get(self.token_variable, "").strip()
        if not (token.isascii() and token.isprintable()):  # httpx would show it in its error
            raise InputError(f"{self.token_variable} holds a character that cannot be sent in a header.")
        return token

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))

    def close(self) -> None:
        """End the waits, in whichever thread they are."""
        self.is_closed = True

    def _tell(self, message: str) -> None:
        if time.monotonic() - self._told_at >= REMINDER_SECONDS:
            self._told_at = time.monotonic()
            self.warn(message)

    def _hold_back(self, seconds: float) -> None:
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _reason(self, response: httpx.Response) -> str:
        in_url = [value for value in httpx.URL(self.url).params.values() if len(value) > 5]
        return reason_of(response, [self.token, *in_url])

    def _require_success(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        status = response.status_code
        described = f"status {status}{self._reason(response)}"
        if is_out_of_budget(response):
            raise RunError(f"{self.name} has no budget left: {described}. Raise the budget, and run again.")
        if response.is_server_error or status in (408, 429):
            asked_wait = retry_after(response.headers.get("Retry-After", ""))
            raise _Unavailable(f"answered with {described}", status, asked_wait)
        advice = f" Check {self.token_variable}." if status in (401, 403) else ""
        refusal = Refused(f"{self.name} refused the request with {described}.{advice}")
        refusal.status = status
        raise refusal

    async def _send(self, client: httpx.AsyncClient, body: Any, timeouts: int, as_api_key: bool) -> httpx.Response:
        """Wait for this request's turn, and send it once."""
        while time.monotonic() < self._quiet_until or self._under_way + 1 > self._most_under_way:
            if self.is_closed:
                raise RunError(f"{self.name} is no longer waited for, since the stage has ended.")
            await asyncio.sleep(POLL_SECONDS)
        headers = {}
        if self.token:
            headers = {"api-key": self.token} if as_api_key else {"Authorization": f"Bearer {self.token}"}
        self._under_way += 1
        try:
            return await asyncio.wait_for(client.post(self.url, json=body, headers=headers), timeouts * self.timeout)
        except TimeoutError:
            raise BadRewards(overdue(self.timeout, timeouts)) from None
        except httpx.HTTPError as error:
            raise _Unavailable(f"could not be reached ({first_line(error)})") from None
        finally:
            self._under_way -= 1

    def _read(self, response: httpx.Response, read: Callable[[Any], T]) -> T:
        self._require_success(response)
        self.has_answered = True
        self._outage_began = None
        self._most_under_way += 1 / REPLIES_PER_SPEED_UP
        body = None
        with suppress(ValueError):
            body = response.json()
        try:
            return read(body)
        except BadRewards as problem:
            has_reason = isinstance(body, dict) and "error" in body
            raise BadRewards(f"{problem}{self._reason(response) if has_reason else ''}") from None

    def _is_worth_waiting_for(self, problem: _Unavailable) -> bool:
        """Whether the trouble looks like an outage, and not like a wrong URL or a server that never worked."""
        if self.has_answered or problem.status == 429 or problem.asked_wait:
            return True
        return not self.is_on_trial and (self.has_had_trial or problem.status is not None)

    def _slow_down(self) -> None:
        """Halve the requests that go out at a time. The first 429 may be an accident, and costs only its pause."""
        if self._was_limited:
            self._most_under_way = max(1.0, min(self._most_under_way, self._under_way + 1) / 2)
        self._was_limited = True

    def _wait_out(self, problem: _Unavailable, has_tries_left: bool) -> None:
        """Hold all requests back for a while. Raises once the outage has lasted too long."""
        now = time.monotonic()
        if self._outage_began is None:
            self._outage_began = now
        lasted = now - self._outage_began
        limit = f"reward_wait_seconds ({self.wait_seconds:g})"
        if problem.asked_wait > max(self.wait_seconds, LONGEST_PAUSE_SECONDS):
            asked = f"a wait of {problem.asked_wait:.0f} seconds"
            raise RunError(f"{self.name} {problem}. It asks for {asked}, which is over {limit}. Run again after that.")
        if lasted >= self.wait_seconds and not has_tries_left:
            raise RunError(f"{self.name} {problem}. It has been unavailable for longer than {limit}.")
        if problem.status == 429:
            self._slow_down()
            self._tell(f"{self.name} {problem}. The stage slows down, and waits for up to {limit}.")
        else:
            self._tell(f"{self.name} {problem}. The stage has waited {lasted:.0f} seconds, and goes on up to {limit}.")
        # A pause as long as the outage so far doubles each time.
        self._hold_back(problem.asked_wait or min(LONGEST_PAUSE_SECONDS, max(FIRST_PAUSE_SECONDS, lasted)))

    def _try_again(self, problem: Exception, failures: int) -> None:
        """Pause after a failure that is no outage. Raises once the tries are used up."""
        if failures > self.retries:
            raise RunError(f"{self.name} {problem}, on the last of {self.retries + 1} tries.") from None
        self._tell(f"{self.name} {problem}. Trying again.")
        self._hold_back(min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 4 ** min(failures - 1, 10)))

    async def post(
        self,
        client: httpx.AsyncClient,
        body: Any,
        read: Callable[[Any], T],
        timeouts: int = 1,
        as_api_key: bool = False,
    ) -> T:
        """Return `read` of the reply's JSON. The request is tried again if `read` raises `BadRewards`, too.

        The token is a bearer token, or with `as_api_key` stands in Azure's header.
        """
        failures = 0
        waits = 0
        while True:
            try:
                return self._read(await self._send(client, body, timeouts, as_api_key), read)
            except (_Unavailable, BadRewards) as problem:
                if isinstance(problem, _Unavailable) and self._is_worth_waiting_for(problem):
                    waits += 1
                    self._wait_out(problem, has_tries_left=waits <= self.retries)
                else:
                    failures += 1
                    self._try_again(problem, failures)
