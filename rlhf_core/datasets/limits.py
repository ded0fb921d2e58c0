"""Limits on input size, so that a damaged file cannot fill the machine. Each is far above what real data needs."""

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
MAX_EXPANSION = 100
MIN_UNPACKED_LIMIT = 256 * 2**20

ROW_TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


def unpacked_limit(packed_bytes: int) -> int:
    return max(MIN_UNPACKED_LIMIT, MAX_EXPANSION * packed_bytes)


def too_large(name: str, packed_bytes: int) -> str:
    return (
        f"{name} unpacks to more than {unpacked_limit(packed_bytes) // 2**20:,} MiB, the limit for a file of its size. "
        "If that is intended, save it as plain JSON Lines."
    )
