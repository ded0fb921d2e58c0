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

#: The C types that a kernel's parameters may have: numbers, and pointers to a tensor's elements.
_NUMBER_TYPES = {"Index": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}
_POINTER_TYPES = {"Index*": torch.int64, "float*": torch.float32, "bf16*": torch.bfloat16}
#: Finds each kernel's name and parameters in the sources.
_SIGNATURE = re.compile(r"^KERNEL (\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)

#: The kernels by name, once `build_error` has loaded them.
kernels: dict[str, Callable[..., None]] = {}


def _wrap(function: Any, parameters: str) -> Callable[..., None]:
    """Wrap a C function to take tensors, or None for null. Each is checked, as a wrong one would corrupt memory."""
    type_names = [parameter.split()[-2] for parameter in parameters.split(",")]
    function.argtypes = [_NUMBER_TYPES.get(name, ctypes.c_void_p) for name in type_names]
    function.restype = None
    pointers = [(index, _POINTER_TYPES[name]) for index, name in enumerate(type_names) if name not in _NUMBER_TYPES]

    def call(*arguments: Any) -> None:
        values = list(arguments)
        for index, dtype in pointers:
            tensor = arguments[index]
            if tensor is None:
                continue
            if not (tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()):
                raise TypeError(f"Argument {index} of {function.__name__} is not a contiguous CPU tensor of {dtype}.")
            values[index] = tensor.data_ptr()
        function(*values)

    return call


def _run_compiler(*arguments: Any) -> bytes:
    command = [*compiler_command(), *FLAGS, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


def _compile_to(path: Path) -> None:
    """Compile the library. It appears at `path` whole or not at all, since other workers may be loading it."""
    beat("compiling the CPU kernels")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        _run_compiler("-shared", SOURCES / "kernels.cpp", "-o", built)
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(path)


def _build() -> dict[str, Callable[..., None]]:
    """Load the library for these sources and this processor, compiling it first if need be. Returns its kernels."""
    # The compiler's macros name its version and the processor's instructions, so nodes can share the folder.
    macros = sorted(_run_compiler("-dM", "-E", "-xc++", "-").splitlines())
    files = [SOURCES / "kernels.cpp", *sorted(SOURCES.glob("*.h"))]
    sources = [file.read_bytes() for file in files]
    key = hashlib.sha256(repr((FLAGS, macros, sources)).encode()).hexdigest()[:16]

    path = scratch_folder() / f"kernels-{key}.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        _compile_to(path)
        library = ctypes.CDLL(str(path))

    signatures = _SIGNATURE.findall(b"".join(sources).decode())
    return {name: _wrap(library[name], parameters) for name, parameters in signatures}


def _compiler_complaint(failure: subprocess.CalledProcessError) -> str:
    """Return the compiler's first line about an error, or else its exit status."""
    for line in failure.stderr.decode(errors="replace").splitlines():
        if "error" in line:
            return line
    return str(failure.returncode)


@functools.cache
def build_error() -> str | None:
    """Build and load `kernels` on the first call. Returns why that failed, or None."""
    try:
        kernels.update(_build())
    except subprocess.CalledProcessError as error:
        return f"{error.cmd[0]} failed ({_compiler_complaint(error)})"
    except OSError as error:
        return first_line(error)
    return None


def serves(x: Tensor) -> bool:
    """Check whether the kernels can take this tensor: it is bf16 on a CPU, and they could be built."""
    return x.dtype is torch.bfloat16 and x.is_cpu and build_error() is None
