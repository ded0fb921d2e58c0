"""Whether two formulas have the same value, by math-verify."""

import cmath
import functools
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..runtime.isolation import IsolatedProcess

#: For reading each formula, and for comparing them. One that takes longer, such as 9^{9^{9^9}}, is not right.
SECONDS = 5
_one_at_a_time = threading.Lock()


@functools.lru_cache(maxsize=4096)
def _parsed(formula: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # It would take the last letter of 2h or 3ab for a unit.
    defaults = LatexExtractionConfig()
    config = LatexExtractionConfig(
        boxed_match_priority=0, normalization_config=replace(defaults.normalization_config, units=False)
    )
    # The box says that the formula is the answer as a whole, and `first_match` that no part may stand in for it.
    return parse(f"\\boxed{{{formula}}}", [config], extraction_mode="first_match", parsing_timeout=SECONDS)


def _differ_though_tiny(one: Any, other: Any) -> bool:
    """math-verify compares to a fixed number of decimal places, which makes all tiny numbers equal."""
    if not all(getattr(value, "is_number", False) for value in (one, other)):
        return False
    with suppress(TypeError, OverflowError):
        return 0 < abs(complex(one)) < 1e-4 and not cmath.isclose(complex(one), complex(other), rel_tol=1e-3)
    return False


def _verify(wanted: str, given: str) -> bool:
    from math_verify import verify

    gold, target = _parsed(wanted), _parsed(given)
    return verify(gold, target, timeout_seconds=SECONDS) and not _differ_though_tiny(gold[0], target[0])


_helper = functools.cache(IsolatedProcess)


def same_value(wanted: str, given: str) -> bool:
    if threading.current_thread() is threading.main_thread():
        return _verify(wanted, given)
    # math-verify times out by a signal, which only a main thread gets.
    with _one_at_a_time:
        return _helper().call(120, _verify, wanted, given)
