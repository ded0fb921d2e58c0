"""Decides whether two LaTeX formulas have the same value, with math-verify."""

import cmath
import functools
import threading
from dataclasses import replace
from typing import Any

from ..runtime.isolation import IsolatedProcess

#: The time limit for parsing each formula, and for comparing them. One that exceeds it, like 9^{9^{9^9}}, is wrong.
TIMEOUT_SECONDS = 5
#: The time limit for a call in the helper process, which may first have to start and import math-verify.
HELPER_SECONDS = 120
_helper_lock = threading.Lock()


def same_value(reference: str, candidate: str) -> bool:
    """Return whether a candidate formula has the value of the reference formula. Any thread may call this."""
    if threading.current_thread() is threading.main_thread():
        return _verify(reference, candidate)

    # math-verify times out by a signal, which only a main thread receives.
    with _helper_lock:
        return _helper_process().call(HELPER_SECONDS, _verify, reference, candidate)


@functools.cache
def _helper_process() -> IsolatedProcess:
    return IsolatedProcess()


def _verify(reference: str, candidate: str) -> bool:
    from math_verify import verify

    parsed_reference = _parse(reference)
    parsed_candidate = _parse(candidate)
    if not verify(parsed_reference, parsed_candidate, timeout_seconds=TIMEOUT_SECONDS):
        return False
    return not _are_different_tiny_numbers(parsed_reference[0], parsed_candidate[0])


@functools.lru_cache(maxsize=4096)
def _parse(formula: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # With units on, math-verify would take the last letter of 2h or 3ab for a unit.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)
    # The box says that the whole formula is the answer, and `first_match` that no part of it may stand in for it.
    return parse(f"\\boxed{{{formula}}}", [config], extraction_mode="first_match", parsing_timeout=TIMEOUT_SECONDS)


def _are_different_tiny_numbers(reference: Any, candidate: Any) -> bool:
    """Catch what math-verify misses: it compares a fixed number of decimal places, so all tiny numbers are equal."""
    if not getattr(reference, "is_number", False) or not getattr(candidate, "is_number", False):
        return False
    try:
        is_tiny = 0 < abs(complex(reference)) < 1e-4
        return is_tiny and not cmath.isclose(complex(reference), complex(candidate), rel_tol=1e-3)
    except (TypeError, OverflowError):
        return False
