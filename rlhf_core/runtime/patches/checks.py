"""Checks that a library still has what a patch replaces or relies on.

With them, another version of a library stops a run with a clear error, and cannot silently change its results.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any
from unittest import mock

from ...errors import RunError


def unsupported(change: str) -> RunError:
    """Make the error for a library that has changed under one of our patches."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("ray", "deepspeed", "torch"))
    return RunError(
        f"A library has changed in a way that rlhf-flows does not support: {change}. This machine has {versions}. "
        "Install rlhf-flows again, so that pip chooses versions that it is tested with."
    )


def require(owner: Any, *names: str) -> None:
    """Check that a library's module, class or object still has these attributes."""
    for name in names:
        if not hasattr(owner, name):
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            raise unsupported(f"{owner_name} has no `{name}`")


def require_arguments(function: Callable[..., Any], *names: str) -> None:
    """Check that a function still takes these arguments."""
    missing = set(names) - set(inspect.signature(function).parameters)
    if missing:
        raise unsupported(f"{function.__qualname__} takes no `{min(missing)}`")


def require_call(owner: Any, caller: str, callee: str) -> None:
    """Check that a method still calls the one that we replace. A replacement that nothing calls would do nothing."""
    require(owner, caller)
    method = inspect.unwrap(getattr(owner, caller))
    if callee not in method.__code__.co_names:
        raise unsupported(f"`{caller}` does not call `{callee}`")


def replace(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute for good. It has to exist, because setting an unused one would silently do nothing."""
    require(owner, name)
    setattr(owner, name, value)


def replacing(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    """Replace an existing attribute inside a block."""
    require(owner, name)
    return mock.patch.object(owner, name, value)
