"""Finds the keys in URLs: a user or password before the host, and parameters that are named like a secret."""

import re
from urllib.parse import unquote_plus

HOLDS_A_KEY = "a URL may hold no credentials, not even in its query. Keep the key in an environment variable"

_URL = re.compile(r"://\S+")
#: A password may hold an unescaped `/`, unless a port's number before it shows a path. Without a password,
#: `ssh://git@host` names an account and `hf://name@main` a revision.
_USER = re.compile(r"(?<=://)(?:[^/?#:\[\s]*:(?!\d*[/?#])\S{0,4096}|(?<!ssh://)(?<!hf://)[^/?#\s]*)@")
_PARAMETER = re.compile(r"(?<=[?&;#])([^=?&;#]+)=([^?&;#]+)")
#: Matched against a name's words, joined by `_`. So `api_key` is a secret, but `keyword` and `max_tokens` are not.
_SECRET = re.compile(
    r"(?:secret|passw(?:or)?d|passphrase|credential|signature|authori[sz]ation|authentication)"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!stop_)token(?![a-z])"
    r"|(?:^|_|api|app|access|auth|private|subscription|session|client|licen[sc]e)keys?(?![a-z])"
    r"|(?:^|_)(?:o?auth|sig|pass|pwd|pw|jwt|bearer|hmac|sas|session_?id)(?![a-z])"
    r"|^(?:code|tokens)$"
)
_KNOWN_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20}|gh[pousr]_[A-Za-z0-9]{20}|sk-[\w-]{20}")


def _names_a_key(name: str) -> bool:
    """Whether a URL's parameter is named like a secret, in any spelling: `apiKey`, `X-Amz-Signature`, `api%5Fkey`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", unquote_plus(name))
    return bool(_SECRET.search(words.lower()))


def _hidden_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    is_key = _names_a_key(name) or _KNOWN_TOKEN.match(value)
    return f"{name}=..." if is_key else match[0]


def without_keys(text: str) -> str:
    """Replace the keys of every URL in `text` by three dots."""
    text = _USER.sub("...@", text)
    return _URL.sub(lambda url: _PARAMETER.sub(_hidden_parameter, url[0]), text)


def holds_key(value: object) -> bool:
    """Whether a text, or any text in nested lists and mappings, has a URL with a key."""
    if isinstance(value, dict):
        return any(map(holds_key, value.items()))
    if isinstance(value, list | tuple):
        return any(map(holds_key, value))
    return isinstance(value, str) and without_keys(value) != value
