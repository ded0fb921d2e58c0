"""Reading weights from safetensors and PyTorch files, one tensor at a time."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor


def _tensor_names(file: Path) -> list[str]:
    if file.suffix == ".safetensors":
        return list(safe_open(file, framework="pt").keys())
    return list(torch.load(file, map_location="meta", weights_only=True))


class TensorFiles:
    """The tensors in a set of files. No file stays mapped, so a tensor leaves memory when its reader drops it."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.file_of: dict[str, Path] = {}
        for file in files:
            for name in _tensor_names(file):
                self.file_of[name] = file

    def read(self, name: str) -> Tensor:
        """Return the tensor of this name. Its memory may be mapped from the file."""
        file = self.file_of[name]
        if file.suffix == ".safetensors":
            return safe_open(file, framework="pt").get_tensor(name)
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)[name]
