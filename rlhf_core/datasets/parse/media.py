"""Refuses rows that come with an image, a video or a sound. Without it, their text would lose its meaning."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..rows import BadRow

_MEDIUM = r"(?:image|img|picture|pic|photo|screenshot|video|audio|speech|sound|wav|media)s?"
_HOLDER = r"(?:file_?)?(?:path|url|uri|link|file|name|byte|base64|b64|data|array|list|src)s?"
#: A column that is there for the medium itself, such as `images`, `imageUrl` or `audio_path_2`.
_COLUMN_FOR_MEDIA = re.compile(rf"(?:input_?|decoded_?)?{_MEDIUM}(?:_?{_HOLDER})?(?:_?\d+)?|pixel_values")
#: A column that may be for one, such as `left_image`, or the `file_name` of an image folder's metadata.
_COLUMN_NEAR_MEDIA = re.compile(rf"(?:^|_)(?:{_MEDIUM}|frames?)(?:_|\d|$)|^file_?names?$")
_MEDIA_SUFFIX = re.compile(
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
#: The bytes with which PNG, JPEG, GIF, WAV, FLAC, Ogg and MP3 files start.
_MEDIA_FILE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")
#: The ways in which tables write an empty value.
_EMPTY_SPELLINGS = ("", "[]", "{}", "none", "null", "nan", "false")


class _NameHints(NamedTuple):
    """What a column's name says about media."""

    is_for_media: bool
    may_be_for_media: bool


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
    """Whether a column holds a medium. The less its name says so, the more its value and the row's text must."""
    hints = _name_hints(key)
    value = values[key]
    if hints.is_for_media:
        return _media_column_is_filled(value, values)
    if not any(_is_media_file(item) for item in _scalars(value)):
        return False
    return hints.may_be_for_media or _has_placeholder(values)


@functools.lru_cache(maxsize=1024)
def _name_hints(key: str) -> _NameHints:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", key.strip()).lower()
    return _NameHints(
        is_for_media=bool(_COLUMN_FOR_MEDIA.fullmatch(snake_case)),
        may_be_for_media=bool(_COLUMN_NEAR_MEDIA.search(snake_case)),
    )


def _media_column_is_filled(value: Any, values: Mapping[str, Any]) -> bool:
    """Whether the value of a column such as `image` is a medium, or says where one is kept."""
    if isinstance(value, list | dict):
        return any(item not in (None, "") for item in _scalars(value))
    if isinstance(value, bytes):
        return bool(value)
    if isinstance(value, str) and (_URL_OR_BASE64.match(value) or _MEDIA_SUFFIX.search(value[-_LONGEST_PATH:])):
        return True
    if _is_media_file(value):
        return True
    # Any other value may be the id of a medium, if the text has a place for one.
    is_empty = str(value).strip().lower() in _EMPTY_SPELLINGS
    return not is_empty and _has_placeholder(values)


def _is_media_file(value: Any) -> bool:
    """Whether a value is a medium's file or its path, and not a sentence that ends in one."""
    if isinstance(value, bytes):
        return value.startswith(_MEDIA_FILE_STARTS)
    if not isinstance(value, str):
        return False
    if _DATA_URL.match(value):
        return True
    if len(value) > _LONGEST_PATH or not _MEDIA_SUFFIX.search(value):
        return False

    first_word, *more_words = value.split()
    starts_like_path = "/" in first_word or "\\" in first_word
    starts_like_json = first_word.startswith(("[", "{"))
    return not more_words or starts_like_path or starts_like_json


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
