"""Finds the C++ compiler that builds the bf16 kernels for CPUs."""

import os
import shlex
import shutil


def compiler_command() -> list[str]:
    """Return the words of `$CXX`, or `g++` if it is not set."""
    return shlex.split(os.environ.get("CXX", "")) or ["g++"]


def has_compiler() -> bool:
    """Return whether the compiler is installed."""
    return shutil.which(compiler_command()[0]) is not None
