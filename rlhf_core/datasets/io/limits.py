"""Limits on input size, so that a damaged file cannot fill the machine. Each is far above what real data needs."""

from ...errors import InputError

MAX_ROW_CHARACTERS = 16 * 2**20
#: Levels of lists and objects in a row.
MAX_NESTING = 64
#: A packed file may unpack to this many times its size, or to `MIN_UNPACKED_LIMIT` bytes if that is more.
MAX_EXPANSION = 100
MIN_UNPACKED_LIMIT = 256 * 2**20

ROW_TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


def check_expansion(name: str, packed_bytes: int, unpacked_bytes: float) -> None:
    """Raise `InputError` if a file unpacks to more than a file of its size may."""
    limit = max(MIN_UNPACKED_LIMIT, MAX_EXPANSION * packed_bytes)
    if unpacked_bytes > limit:
        raise InputError(
            f"{name} unpacks to more than {limit // 2**20:,} MiB, the limit for a file of its size. "
            "If that is intended, save it as plain JSON Lines."
        )
