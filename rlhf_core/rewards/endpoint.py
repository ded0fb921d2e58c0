"""POSTing JSON to a reward service or a judge, with a deadline and retries."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx

from ..errors import InputError, RunError, first_line
from .episodes import BadRewards, overdue

FIRST_PAUSE_SECONDS = 1.0
#: A server that asks for a longer wait stops the run, which can be resumed later.
LONGEST_WAIT_SECONDS = 3600.0

T = TypeVar("T")


class Refused(RunError):
    """The server refused a request in a way that trying again cannot change."""

    status = 0


def retry_after(header: str) -> float:
    """Read the seconds to wait from a Retry-After header, which holds either those or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


class Endpoint:
    def __init__(
        self, kind: str, url: str, token_variable: str, timeout: float, retries: int, warn: Callable[[str], None]
    ) -> None:
        try:
            has_credentials = bool(httpx.URL(url).userinfo)
        except httpx.InvalidURL as error:
            raise InputError(f"The URL of a {kind} is not valid ({error}).") from None
        if has_credentials:
            raise InputError(f"A {kind}'s URL must hold no credentials. Put a token in {token_variable}.")
        self.name = f"The {kind} {url.partition('?')[0]}"
        self.url, self.token_variable = url, token_variable
        self.timeout, self.retries = timeout, retries
        self.warn = warn
        #: The time before which no request goes out. One request's pause holds back the others too.
        self._quiet_until = 0.0

    def client(self) -> httpx.AsyncClient:
        token = os.environ.get(self.token_variable, "").strip()
        if not (token.isascii() and token.isprintable()):  # httpx would show it in its error
            raise InputError(f"{self.token_variable} holds a character that cannot be sent in a header.")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits(max_connections=None))

    def _hold_back(self, seconds: float) -> None:
        if seconds > LONGEST_WAIT_SECONDS:
            raise RunError(f"{self.name} asks for a wait of {seconds:.0f} seconds. Run again after that.")
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _refusal(self, response: httpx.Response) -> Refused:
        if response.status_code in (401, 403):  # the body may repeat the token
            reason = f" Check {self.token_variable}."
        else:
            reason = f" It said: {' '.join(response.text.split())[:200]!r}" if response.text else ""
        error = Refused(f"{self.name} refused the request with status {response.status_code}.{reason}")
        error.status = response.status_code
        return error

    async def _post_once(self, client: httpx.AsyncClient, body: Any, timeouts: int) -> Any:
        while (pause := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            response = await asyncio.wait_for(client.post(self.url, json=body), timeouts * self.timeout)
        except TimeoutError:
            raise BadRewards(overdue(self.timeout, timeouts)) from None
        except httpx.HTTPError as error:
            raise BadRewards(f"could not be reached ({first_line(error)})") from None
        if response.is_server_error or response.status_code in (408, 429):
            self._hold_back(retry_after(response.headers.get("Retry-After", "")))
            raise BadRewards(f"answered with status {response.status_code}")
        if not response.is_success:
            raise self._refusal(response)
        with suppress(ValueError):
            return response.json()
        return None

    async def post(self, client: httpx.AsyncClient, body: Any, read: Callable[[Any], T], timeouts: int = 1) -> T:
        """Return `read` of the reply's JSON. The request is tried again if `read` raises `BadRewards`, too."""
        for attempt in range(self.retries):
            try:
                return read(await self._post_once(client, body, timeouts))
            except BadRewards as problem:
                self.warn(f"{self.name} {problem}. Trying again.")
                self._hold_back(min(30.0, FIRST_PAUSE_SECONDS * 4**attempt))
        try:
            return read(await self._post_once(client, body, timeouts))
        except BadRewards as problem:
            raise RunError(f"{self.name} {problem}, on the last of {self.retries + 1} tries.") from None
