"""Finds the keys in URLs: a user or password before the host, and parameters that are named like a secret."""

import re
from urllib.parse import unquote_plus

HOLDS_A_KEY = "a URL must hold no credentials, in its query either, as it is stored. Put them in the environment"

_URL = re.compile(r"(?P<scheme>[a-z0-9]{1,16})://(?P<rest>\S+)", re.IGNORECASE)
#: A password may hold an unescaped `/`, which only a port number before it tells from a path.
_USER = re.compile(r"[^/?#]*@|[^/?#:\[]*:(?!\d*[/?#]).*@")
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


def names_a_key(name: str) -> bool:
    """Whether a URL's parameter is named like a secret, in any spelling: `apiKey`, `X-Amz-Signature`, `api%5Fkey`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", unquote_plus(name))
    return bool(_SECRET.search(words.lower()))


def _hidden_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    is_key = names_a_key(name) or _KNOWN_TOKEN.match(value)
    return f"{name}=..." if is_key else match[0]


def _hidden(url: re.Match[str]) -> str:
    scheme, rest = url["scheme"], url["rest"]
    user = _USER.match(rest)
    # `ssh://git@host` names an account, and `hf://name@main` a revision.
    if user and (":" in user[0] or scheme.lower() not in ("ssh", "hf")):
        rest = "...@" + rest[user.end() :]
    return f"{scheme}://{_PARAMETER.sub(_hidden_parameter, rest)}"


def without_keys(text: str) -> str:
    """Replace the keys of every URL in `text` by three dots."""
    return _URL.sub(_hidden, text) if "://" in text else text


def holds_key(value: object) -> bool:
    """Whether a text, or any text in nested lists and mappings, has a URL with a key."""
    if isinstance(value, dict):
        return any(map(holds_key, value.items()))
    if isinstance(value, list | tuple):
        return any(map(holds_key, value))
    return isinstance(value, str) and without_keys(value) != value
