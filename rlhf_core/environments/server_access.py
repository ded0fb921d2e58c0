"""Fills a server's secrets in from environment variables, and keeps them out of all that the server sends back."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from ..errors import InputError

#: A message from a server may be this large.
MAX_MESSAGE_BYTES = 100 * 2**20
#: A shorter value, such as `1` or `eu`, is no secret, and hiding it would garble results.
SHORTEST_SECRET = 8
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def shown_url(kind: str, url: str, schemes: tuple[str, ...]) -> str:
    """Check a server's URL, and return it as messages may show it: without its query, which may hold a key."""
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname:
        beginnings = " or ".join(f"{scheme}://" for scheme in schemes)
        raise InputError(f"The `url` of an {kind} must begin with {beginnings}, and name a host.")
    if "@" in parts.netloc:
        raise InputError(f"The `url` of an {kind} must hold no credentials. Put them in `headers`.")
    return f"{parts.scheme}://{parts.netloc}{parts.path}"


class Secrets:
    """The environment variables that one server's settings name as `${NAME}`."""

    def __init__(self, server_name: str) -> None:
        self.server_name = server_name
        #: The `${NAME}` of each value that has been filled in.
        self._placeholders: dict[str, str] = {}

    def filled(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Replace each `${NAME}` in the values with that environment variable."""
        return {key: _VARIABLE.sub(self._read, value) for key, value in settings.items()}

    def filled_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Fill in HTTP headers, and refuse a bad one. The HTTP library would do so too, but would quote it."""
        filled = {key: value.strip() for key, value in self.filled(headers).items()}
        for key, value in filled.items():
            if not value.isascii() or not value.isprintable():
                raise InputError(f"The header {key} of the {self.server_name} has a character that cannot be sent.")
        return filled

    def hide(self, text: str) -> str:
        """Replace each secret in a text with its `${NAME}`. The longest goes first, since it may hold another."""
        for value in sorted(self._placeholders, key=len, reverse=True):
            text = text.replace(value, self._placeholders[value])
        return text

    def hide_within(self, value: Any) -> Any:
        """Hide the secrets in each text of a JSON value."""
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, list):
            return [self.hide_within(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide_within(item) for key, item in value.items()}
        return value

    def _read(self, placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        value = os.environ.get(name, "").strip()
        if not value:
            raise InputError(
                f"The {self.server_name} needs the environment variable {name}, which is not set. "
                "On a cluster, set it on each sampler's node too, before Ray starts."
            )
        if len(value) >= SHORTEST_SECRET:
            self._placeholders[value] = placeholder[0]
        return value
