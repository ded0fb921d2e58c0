"""Reads a server's error response: its reason, how long it asks us to wait, and whether a budget is spent."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx

#: At most this many characters of a server's reason are quoted.
LONGEST_REASON = 300

_BUDGET_SPENT = re.compile(
    r"insufficient[ _](?:quota|credits?|balance|funds)"  # insufficient_quota
    r"|credit balance|out of credits?"  # Your credit balance is too low
    r"|billing[ _]hard[ _]limit"  # billing_hard_limit_reached
    r"|(?<!token )(?<!thinking )budget[ _]"  # Budget has been exceeded, but not a budget of tokens
    r"(?:has been |is |was |limit )?(?:exceeded|exhausted|reached|spent)"
    r"|exceeded ?(?:your |the |its )?(?:monthly |daily )?budget"  # You exceeded your monthly budget
    r"|spend(?:ing)? (?:limit|cap)|no credits"  # Spending limit reached
    r"|(?:monthly|API) usage limit",  # You have reached your API usage limits
    re.IGNORECASE,
)
#: Some servers say this of a spent budget, and others of a limit per minute. The latter also say to retry.
_OVER_QUOTA = re.compile(r"exceeded your (?:current )?quota", re.IGNORECASE)
_RETRY_ADVICE = re.compile(r"retry|try again|per ?minute", re.IGNORECASE)
#: An API key that a server repeats in its error.
_API_KEY = re.compile(
    r"\bsk-[\w*.-]+"  # sk-abc123
    r"|[\w-]+\*{3,}[\w-]*"  # abc***123
    r"|(?<=Bearer )[\w.-]{8,}"  # Bearer abcd1234
)


def retry_after(header: str) -> float:
    """Return the seconds to wait from a Retry-After header, which holds seconds or a date. 0 if it holds neither."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _error_message(response: httpx.Response) -> str:
    """Return the message and the code from an error's JSON, or the whole body if it has none.

    The rest of the JSON is left out, because it may repeat the request.
    """
    try:
        error = response.json()
    except ValueError:
        return response.text
    if not isinstance(error, dict):
        return response.text
    if isinstance(error.get("error"), dict):
        error = error["error"]

    texts = []
    for key in ("message", "error", "detail", "code", "type"):
        value = error.get(key)
        if isinstance(value, str) and value not in texts:
            texts.append(value)
    if not texts:
        return response.text
    return "; ".join(texts)


def quote_reason(response: httpx.Response, secrets: Iterable[str]) -> str:
    """Return the server's own reason as " (it said: ...)", with secrets and keys hidden. Empty if it gave none."""
    message = _error_message(response)
    for secret in secrets:
        if secret:
            # A server may repeat the whole secret, or only its start.
            pattern = rf"{re.escape(secret)}|{re.escape(secret[:8])}[\w.*-]*"
            message = re.sub(pattern, "[hidden]", message)

    one_line = " ".join(message.split())
    message = _API_KEY.sub("[hidden]", one_line[: 2 * LONGEST_REASON])
    if not message:
        return ""
    return f" (it said: {message[:LONGEST_REASON]!r})"


def is_out_of_budget(response: httpx.Response) -> bool:
    """Return whether the account cannot pay, so that neither waiting nor another prompt would help."""
    if response.status_code == 402:
        return True
    if response.status_code not in (400, 401, 403, 429):
        return False

    message = _error_message(response)
    if _BUDGET_SPENT.search(message):
        return True
    advises_retry = "Retry-After" in response.headers or _RETRY_ADVICE.search(response.text)
    return bool(_OVER_QUOTA.search(message)) and not advises_retry
