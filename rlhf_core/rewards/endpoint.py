"""Posts JSON to a reward service or an LLM judge. It retries, slows down for a rate limit, and waits out an outage."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx

from ..config.cluster import Cluster
from ..errors import InputError, RunError, first_line
from .interface import BadRewards
from .server_errors import is_out_of_budget, quote_reason, retry_after
from .timeouts import describe_timeout

DEFAULT_WAIT_SECONDS = Cluster().reward_wait_seconds
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
#: How often a waiting request checks whether it may be sent.
POLL_SECONDS = 0.02
#: While trouble lasts, the user is warned this often.
REMINDER_SECONDS = 60.0
#: After a rate limit, one more request may be in flight for each this many successful replies.
REPLIES_PER_SPEED_UP = 10

T = TypeVar("T")


class RequestRefused(RunError):
    """The server refused a request, and sending it again would not help."""

    #: The HTTP status of the refusal.
    status = 0


class _Unavailable(Exception):
    """The server is busy, down or out of reach, so waiting may help. The message follows the server's name."""

    def __init__(self, problem: str, status: int | None = None, requested_wait: float = 0.0) -> None:
        super().__init__(problem)
        #: The HTTP status, or None if the server could not be reached.
        self.status = status
        #: The seconds in the server's Retry-After header.
        self.requested_wait = requested_wait


class Endpoint:
    """One server. All requests to it share one rate limit, and one clock for an outage."""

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

        url_without_query = url.partition("?")[0]
        self.name = f"The {kind} {url_without_query}"
        self.url = url
        self.token_variable = token_variable
        self.timeout = timeout
        self.retries = retries
        self.wait_seconds = wait_seconds
        self.warn = warn

        #: During the trial before a run, a server that has only ever failed is taken as broken, and is not waited for.
        self.is_on_trial = False
        #: Whether a trial came before the stage, and has shown that the URL is right.
        self.has_had_trial = False
        self.has_answered = False
        self.is_closed = False

        #: No request is sent before this time. One request's pause holds back the others too.
        self._paused_until = 0.0
        self._in_flight = 0
        self._max_in_flight = math.inf
        self._was_rate_limited = False
        self._outage_start: float | None = None
        self._last_warning_time = -math.inf

    @property
    def token(self) -> str:
        """The access token from the environment variable. It is empty if that is not set."""
        token = os.environ.get(self.token_variable, "").strip()
        if not token.isascii() or not token.isprintable():
            # httpx would refuse it too, but would show the token in its error.
            raise InputError(f"{self.token_variable} holds a character that cannot be sent in a header.")
        return token

    def client(self) -> httpx.AsyncClient:
        """Create an HTTP client with no limits of its own, since this class applies the timeout and the rate limit."""
        return httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))

    def close(self) -> None:
        """Make all waiting requests give up, in whichever thread they are."""
        self.is_closed = True

    async def post(
        self,
        client: httpx.AsyncClient,
        body: Any,
        read: Callable[[Any], T],
        timeout_multiple: int = 1,
        as_api_key: bool = False,
    ) -> T:
        """Send a request until it succeeds, and return what `read` makes of the reply's JSON.

        The request is also sent again if `read` raises `BadRewards`. The token is sent as a bearer token, or with
        `as_api_key` in Azure's header.
        """
        failures = 0
        waits = 0
        while True:
            try:
                response = await self._send(client, body, timeout_multiple, as_api_key)
                return self._read_response(response, read)
            except (_Unavailable, BadRewards) as problem:
                if isinstance(problem, _Unavailable) and self._is_outage(problem):
                    waits += 1
                    self._pause_for_outage(problem, has_tries_left=waits <= self.retries)
                else:
                    failures += 1
                    self._pause_for_retry(problem, failures)

    async def _send(self, client: httpx.AsyncClient, body: Any, multiple: int, as_api_key: bool) -> httpx.Response:
        """Wait until the request may be sent, and send it once."""
        while time.monotonic() < self._paused_until or self._in_flight + 1 > self._max_in_flight:
            if self.is_closed:
                raise RunError(f"{self.name} is no longer waited for, since the stage has ended.")
            await asyncio.sleep(POLL_SECONDS)

        headers = self._headers(as_api_key)
        self._in_flight += 1
        try:
            request = client.post(self.url, json=body, headers=headers)
            return await asyncio.wait_for(request, multiple * self.timeout)
        except TimeoutError:
            raise BadRewards(describe_timeout(self.timeout, multiple)) from None
        except httpx.HTTPError as error:
            raise _Unavailable(f"could not be reached ({first_line(error)})") from None
        finally:
            self._in_flight -= 1

    def _headers(self, as_api_key: bool) -> dict[str, str]:
        token = self.token
        if not token:
            return {}
        if as_api_key:
            return {"api-key": token}
        return {"Authorization": f"Bearer {token}"}

    def _read_response(self, response: httpx.Response, read: Callable[[Any], T]) -> T:
        """Check the status, note that the server works, and pass the JSON to `read`. Invalid JSON is passed as None."""
        self._raise_for_status(response)
        self.has_answered = True
        self._outage_start = None
        self._max_in_flight += 1 / REPLIES_PER_SPEED_UP

        try:
            body = response.json()
        except ValueError:
            body = None
        try:
            return read(body)
        except BadRewards as problem:
            message = str(problem)
            if isinstance(body, dict) and "error" in body:
                message += self._quote_reason(response)
            raise BadRewards(message) from None

    def _raise_for_status(self, response: httpx.Response) -> None:
        """Raise `_Unavailable` for an error that may pass, and a `RunError` for any other."""
        if response.is_success:
            return
        status = response.status_code
        description = f"status {status}{self._quote_reason(response)}"
        if is_out_of_budget(response):
            raise RunError(f"{self.name} has no budget left: {description}. Raise the budget, and run again.")
        if response.is_server_error or status in (408, 429):
            requested_wait = retry_after(response.headers.get("Retry-After", ""))
            raise _Unavailable(f"answered with {description}", status, requested_wait)

        message = f"{self.name} refused the request with {description}."
        if status in (401, 403):
            message += f" Check {self.token_variable}."
        refusal = RequestRefused(message)
        refusal.status = status
        raise refusal

    def _quote_reason(self, response: httpx.Response) -> str:
        """Quote the server's reason. Hide the token, and any value in the URL's query that is long enough for a key."""
        possible_keys = [value for value in httpx.URL(self.url).params.values() if len(value) > 5]
        return quote_reason(response, secrets=[self.token, *possible_keys])

    def _is_outage(self, problem: _Unavailable) -> bool:
        """Return whether the trouble looks like an outage, and not like a wrong URL or a server that never worked."""
        if self.has_answered or problem.status == 429 or problem.requested_wait:
            return True
        if self.is_on_trial:
            return False
        return self.has_had_trial or problem.status is not None

    def _pause_for_outage(self, problem: _Unavailable, has_tries_left: bool) -> None:
        """Hold all requests back for a while. Raises `RunError` once the outage has lasted too long."""
        now = time.monotonic()
        if self._outage_start is None:
            self._outage_start = now
        outage_seconds = now - self._outage_start

        what_happened = f"{self.name} {problem}."
        limit = f"reward_wait_seconds ({self.wait_seconds:g})"
        if problem.requested_wait > max(self.wait_seconds, LONGEST_PAUSE_SECONDS):
            raise RunError(
                f"{what_happened} It asks for a wait of {problem.requested_wait:.0f} seconds, which is over {limit}. "
                "Run again after that."
            )
        if outage_seconds >= self.wait_seconds and not has_tries_left:
            raise RunError(f"{what_happened} It has been unavailable for longer than {limit}.")

        if problem.status == 429:
            self._slow_down()
            self._remind(f"{what_happened} The stage slows down, and waits for up to {limit}.")
        else:
            self._remind(
                f"{what_happened} The stage has waited {outage_seconds:.0f} seconds, and goes on up to {limit}."
            )

        # Each pause is as long as the outage so far, so the pauses double.
        backoff = min(LONGEST_PAUSE_SECONDS, max(FIRST_PAUSE_SECONDS, outage_seconds))
        self._pause(problem.requested_wait or backoff)

    def _pause_for_retry(self, problem: Exception, failures: int) -> None:
        """Pause after a failure that is not an outage. Raises `RunError` once the retries are used up."""
        if failures > self.retries:
            raise RunError(f"{self.name} {problem}, on the last of {self.retries + 1} tries.") from None
        self._remind(f"{self.name} {problem}. Trying again.")
        backoff = FIRST_PAUSE_SECONDS * 4 ** min(failures - 1, 10)
        self._pause(min(LONGEST_PAUSE_SECONDS, backoff))

    def _slow_down(self) -> None:
        """Halve the number of requests in flight. The first 429 may be an accident, so it only causes a pause."""
        if self._was_rate_limited:
            # The request that was just refused no longer counts as in flight.
            current = min(self._max_in_flight, self._in_flight + 1)
            self._max_in_flight = max(1.0, current / 2)
        self._was_rate_limited = True

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _remind(self, message: str) -> None:
        """Warn the user, unless the last warning was recent."""
        now = time.monotonic()
        if now - self._last_warning_time >= REMINDER_SECONDS:
            self._last_warning_time = now
            self.warn(message)
