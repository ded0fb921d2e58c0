"""Finds credentials in settings: in a URL, before its host or in its parameters, and in a command's options."""

import re
from urllib.parse import unquote_plus

HOLDS_A_KEY = "a URL may hold no credentials, not even in its query. Keep the key in an environment variable"

_URL = re.compile(r"://\S+")
#: Matches `user:password@` and `user@`. A password may hold an unescaped `/`, but `host:8000/` is a port and a path.
#: `ssh://git@host` only names an account, and `hf://name@main` a revision, so neither is a secret.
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
#: Matches `--api-key VALUE`, `--password=VALUE` and `HF_TOKEN=VALUE`, but not `--eos-token VALUE` or `--api-key-file`.
_SECRET_OPTION = re.compile(
    r"(?:^|\s)(?:--(?:[\w-]*(?:api[-_]?key|secret|password|(?:access|auth|api|hf)[-_]token)|token)[= ][^-]"
    r"|\w*(?:API_KEY|SECRET|PASSWORD|_TOKEN)=[^$\s])"
)


def _is_secret_name(name: str) -> bool:
    """Return whether a parameter is named like a secret, in any spelling: `apiKey`, `X-Amz-Signature`, `api%5Fkey`."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", unquote_plus(name)).lower()
    return bool(_SECRET.search(snake_case))


def _redact_parameter(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    if _is_secret_name(name) or _KNOWN_TOKEN.match(value):
        return f"{name}=..."
    return parameter[0]


def _redact_parameters(url: re.Match[str]) -> str:
    return _PARAMETER.sub(_redact_parameter, url[0])


def redact_url_keys(text: str) -> str:
    """Replace the credentials of every URL in `text` with dots: `https://a:b@host` gives `https://...@host`."""
    text = _USER.sub("...@", text)
    return _URL.sub(_redact_parameters, text)


def has_url_key(value: object) -> bool:
    """Return whether a string, or any string in nested lists and mappings, has a URL with credentials."""
    if isinstance(value, dict):
        return any(has_url_key(key) or has_url_key(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(has_url_key(item) for item in value)
    return isinstance(value, str) and redact_url_keys(value) != value


def has_command_key(command: object) -> bool:
    """Return whether a command, as one line or as a list of words, is given a key, a token or a password."""
    words = command if isinstance(command, list | tuple) else [command]
    line = " ".join(str(word) for word in words)
    has_known_token = any(_KNOWN_TOKEN.match(word) for word in re.split(r"[\s=]", line))
    return has_known_token or bool(_SECRET_OPTION.search(line))
