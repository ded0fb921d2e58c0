"""Reading a server's error: its reason, how long it asks us to wait, and whether a budget is spent."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx

LONGEST_REASON = 300
_SPENT = re.compile(
    r"insufficient[ _](?:quota|credits?|balance|funds)|credit balance|out of credits?|billing[ _]hard[ _]limit"
    r"|(?<!token )(?<!thinking )budget[ _](?:has been |is |was |limit )?(?:exceeded|exhausted|reached|spent)"
    r"|exceeded ?(?:your |the |its )?(?:monthly |daily )?budget|spend(?:ing)? (?:limit|cap)|no credits"
    r"|(?:monthly|API) usage limit",
    re.IGNORECASE,
)
#: Some servers say this of a spent budget, and others of a limit for each minute. Those say when to come back.
_OVER_QUOTA = re.compile(r"exceeded your (?:current )?quota", re.IGNORECASE)
_COME_BACK = re.compile(r"retry|try again|per ?minute", re.IGNORECASE)
#: A key that a server repeats, whole or with its middle masked.
_KEY = re.compile(r"\bsk-[\w*.-]+|[\w-]+\*{3,}[\w-]*|(?<=Bearer )[\w.-]{8,}")


def retry_after(header: str) -> float:
    """Read the seconds to wait from a Retry-After header, which holds either those or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _message(response: httpx.Response) -> str:
    """Take the message and the code out of an error's JSON, which may also repeat the request. Else take all."""
    with suppress(ValueError, AttributeError):
        body = response.json()
        error = body["error"] if isinstance(body.get("error"), dict) else body
        parts = [error.get(key) for key in ("message", "error", "detail", "code", "type")]
        if texts := [part for part in parts if isinstance(part, str)]:
            return "; ".join(dict.fromkeys(texts))
    return response.text


def reason_of(response: httpx.Response, secrets: Iterable[str]) -> str:
    """Quote the server's own reason, without any key, as words to follow its status. Empty if it gave none."""
    message = _message(response)
    for secret in filter(None, secrets):
        message = re.sub(rf"{re.escape(secret)}|{re.escape(secret[:8])}[\w.*-]*", "[hidden]", message)
    message = _KEY.sub("[hidden]", " ".join(message.split())[: 2 * LONGEST_REASON])
    return f" (it said: {message[:LONGEST_REASON]!r})" if message else ""


def is_out_of_budget(response: httpx.Response) -> bool:
    """Whether the account cannot pay, so that neither waiting nor another prompt would help."""
    if response.status_code == 402:
        return True
    if response.status_code not in (400, 401, 403, 429):
        return False
    message = _message(response)
    may_come_back = "Retry-After" in response.headers or _COME_BACK.search(response.text)
    return bool(_SPENT.search(message) or (_OVER_QUOTA.search(message) and not may_come_back))
