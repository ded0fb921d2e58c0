"""The time limit for one call of a reward function or a reward service, which grows with the batch."""

import math

#: A call gets `reward_timeout_seconds` once for each this many answers.
ANSWERS_PER_TIMEOUT = 512


def timeout_multiple(answers: int) -> int:
    """Return how many times `reward_timeout_seconds` a call with this many answers may take."""
    return max(1, math.ceil(answers / ANSWERS_PER_TIMEOUT))


def describe_timeout(timeout: float, multiple: int) -> str:
    """Say that a call was late, in words that follow the reward's name."""
    limit = f"reward_timeout_seconds ({timeout:g})"
    if multiple > 1:
        return f"did not answer within {multiple} times {limit}"
    return f"did not answer within {limit}"
