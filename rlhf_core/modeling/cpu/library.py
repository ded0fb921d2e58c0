"""Building the kernels for this processor, once for each node, and calling them with tensors.

The sources include nothing of torch, so they compile in seconds and suit any release of it.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import first_line
from ...runtime.compiler import compiler_command
from ...runtime.heartbeat import beat
from ...runtime.process_setup import scratch_folder

SOURCES = Path(__file__).parent
FLAGS = ["-std=gnu++17", "-O2", "-march=native", "-fopenmp", "-fPIC", "-fno-strict-aliasing", "-Wno-psabi"]

_NUMBERS = {"Index": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}
_ELEMENTS = {"Index*": torch.int64, "float*": torch.float32, "bf16*": torch.bfloat16}


def _kernel(function: Any, parameters: str) -> Callable[..., None]:
    """Wrap a C function to take tensors, or None for null. Each is checked, as a wrong one would corrupt memory."""
    types = [parameter.split()[-2] for parameter in parameters.split(",")]
    function.argtypes, function.restype = [_NUMBERS.get(name, ctypes.c_void_p) for name in types], None
    pointers = [(at, _ELEMENTS[name]) for at, name in enumerate(types) if name not in _NUMBERS]

    def call(*given: Any) -> None:
        values = list(given)
        for at, dtype in pointers:
            if (x := given[at]) is not None:
                if not (x.dtype is dtype and x.is_cpu and x.is_contiguous()):
                    raise TypeError(f"Argument {at} of {function.__name__} is not a contiguous CPU tensor of {dtype}.")
                values[at] = x.data_ptr()
        function(*values)

    return call


def _compile(*arguments: Any) -> bytes:
    command = [*compiler_command(), *FLAGS, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


def _build() -> dict[str, Callable[..., None]]:
    # The compiler's macros name its version and the processor's instructions, so nodes can share the folder.
    macros = sorted(_compile("-dM", "-E", "-xc++", "-").splitlines())
    texts = [file.read_bytes() for file in (SOURCES / "kernels.cpp", *sorted(SOURCES.glob("*.h")))]
    key = hashlib.sha256(repr((FLAGS, macros, texts)).encode()).hexdigest()[:16]
    path = scratch_folder() / f"kernels-{key}.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        beat("compiling the CPU kernels")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _compile("-shared", SOURCES / "kernels.cpp", "-o", built := Path(folder, path.name))
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(path)
        library = ctypes.CDLL(str(path))
    signatures = re.findall(r"^KERNEL (\w+)\((.*?)\)", b"".join(texts).decode(), re.MULTILINE | re.DOTALL)
    return {name: _kernel(library[name], parameters) for name, parameters in signatures}


kernels: dict[str, Callable[..., None]] = {}


@functools.cache
def build_error() -> str | None:
    """Build and load `kernels` on the first call. Returns why that failed, or None."""
    try:
        kernels.update(_build())
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").splitlines()
        return f"{error.cmd[0]} failed ({next((line for line in said if 'error' in line), error.returncode)})"
    except OSError as error:
        return first_line(error)
    return None


def serves(x: Tensor) -> bool:
    return x.dtype is torch.bfloat16 and x.is_cpu and build_error() is None
