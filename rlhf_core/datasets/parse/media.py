"""Recognises rows that come with an image, a video or a sound. Without it, their text would lose its meaning."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..rows import BadRow

_MEDIUM = r"(?:image|img|picture|pic|photo|screenshot|video|audio|speech|sound|wav|media)s?"
_HOLDER = r"(?:file_?)?(?:path|url|uri|link|file|name|byte|base64|b64|data|array|list|src)s?"
#: A column that is there for the medium itself, such as `images`, `imageUrl` or `audio_path_2`.
_COLUMN_FOR_MEDIA = re.compile(rf"(?:input_?|decoded_?)?{_MEDIUM}(?:_?{_HOLDER})?(?:_?\d+)?|pixel_values")
#: A column that may be, such as `left_image`, or the `file_name` of an image folder's metadata.
_COLUMN_NEAR_MEDIA = re.compile(rf"(?:^|_)(?:{_MEDIUM}|frames?)(?:_|\d|$)|^file_?names?$")
_SUFFIX = re.compile(
    r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|mp4|mov|avi|mkv|webm|mpe?g|wav|mp3|flac|ogg|opus|m4a|aac)"
    r"""(?:[?#]\S*)?["'\]}\s]*\Z""",
    re.IGNORECASE,
)
_DATA_URL = re.compile(r"data:(?:image|video|audio)/")
_URL_OR_BASE64 = re.compile(r"""[\["']*(?:(?:https?|s3|gs|file)://\S+\Z|[A-Za-z0-9+/]{64})""")
#: Where a model's input takes the medium: `<image>`, `<image 1>`, `<|image_pad|>`, `<start_of_image>`, `[IMG]`.
_PLACEHOLDER = re.compile(
    r"[<\[]\|?(?:\w{1,20}_)?(?:image|img|video|audio|vision|speech)(?:[_ -]?\w{1,20})?\|?[>\]]", re.IGNORECASE
)
_LONGEST_PATH = 2048


def refuse_media(values: Mapping[str, Any], unused: Iterable[str], field: str | None = None) -> None:
    """Raise `BadRow` if one of the `unused` keys of a row or a message holds a medium that its text goes with."""
    for key in unused:
        if _holds_a_medium(key, values):
            raise BadRow(
                "only text is supported, and the row would lose its meaning without this image, video or sound. "
                "If the text stands alone, remove this field",
                f"{field}.{key}" if field else key,
            )


def _holds_a_medium(key: str, values: Mapping[str, Any]) -> bool:
    is_for_media, is_near_media = _read_name(key)
    value = values[key]
    if is_for_media:
        if isinstance(value, list | dict):
            return any(item not in (None, "") for item in _scalars(value))
        if isinstance(value, str) and (_URL_OR_BASE64.match(value) or _SUFFIX.search(value[-_LONGEST_PATH:])):
            return True
        if isinstance(value, bytes):
            return bool(value)
        return _is_media_file(value) or (_is_an_id(value) and _has_placeholder(values))
    if not any(map(_is_media_file, _scalars(value))):
        return False
    return is_near_media or _has_placeholder(values)


@functools.lru_cache(maxsize=1024)
def _read_name(key: str) -> tuple[bool, bool]:
    """Whether a column's name says that it holds a medium, and whether it says that it may."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", key.strip()).lower()
    return bool(_COLUMN_FOR_MEDIA.fullmatch(name)), bool(_COLUMN_NEAR_MEDIA.search(name))


def _is_an_id(value: Any) -> bool:
    """Whether a value could stand for a medium that is kept elsewhere. Tables write an empty value in several ways."""
    return str(value).strip().lower() not in ("", "[]", "{}", "none", "null", "nan", "false")


def _is_media_file(value: Any) -> bool:
    """Whether a value is a medium's file or its path, and not a sentence that ends in one."""
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3"))
    if not isinstance(value, str):
        return False
    if _DATA_URL.match(value):
        return True
    if len(value) > _LONGEST_PATH or not _SUFFIX.search(value):
        return False
    first_word, *more = value.split()
    return not more or "/" in first_word or "\\" in first_word or first_word.startswith(("[", "{"))


def _has_placeholder(values: Mapping[str, Any]) -> bool:
    return any(isinstance(item, str) and _PLACEHOLDER.search(item) for item in _scalars(dict(values)))


def _scalars(value: Any) -> Iterator[Any]:
    """Yield all that a value holds, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _scalars(item)
    else:
        yield value
