"""Keeps access tokens out of the imported settings and the summary.

The first defence is that no flag's value is ever printed, and that only flags with a setting are stored. This module
cleans the values that are stored: names, paths and URLs.
"""

import re
from collections.abc import Iterable

from ..config.url_keys import redact_url_keys

REMOVED = "<SECRET>"
SHORTEST_SECRET = 8  # So that `--use_wandb true` does not blank a word of a path.
SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:(?<!eos_)(?<!eot_)(?<!pad_)token|secret(?:[_.-]\w+)?|password|passwd|pass|credentials?|auth"
    r"|use_wandb|(?:api|access|private|wandb)[_.-]?key)[_\d]*$",
    re.IGNORECASE,
)
KNOWN_TOKEN = re.compile(r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|sk-[\w-]{32,})")


def names_a_secret(name: str) -> bool:
    """Return whether a flag or variable is named like a secret, such as `HF_TOKEN` or `--api_key`."""
    return bool(SECRET_NAME.search(name))


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Remove from `text` the keys of URLs, the given `secrets`, and anything shaped like a token."""
    text = redact_url_keys(text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, REMOVED)
    return KNOWN_TOKEN.sub(REMOVED, text)
