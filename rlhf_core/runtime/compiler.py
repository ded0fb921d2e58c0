"""The C++ compiler that builds the kernels for bf16 on a CPU."""

import os
import shlex
import shutil


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["g++"]


def has_compiler() -> bool:
    return shutil.which(compiler_command()[0]) is not None
