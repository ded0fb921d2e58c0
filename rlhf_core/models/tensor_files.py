"""Reading weights from safetensors and PyTorch files, one tensor at a time."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor


def _names(file: Path) -> list[str]:
    if file.suffix == ".safetensors":
        return list(safe_open(file, framework="pt").keys())
    return list(torch.load(file, map_location="meta", weights_only=True))


class TensorFiles:
    """Keeps no file mapped, so that a tensor leaves memory when its reader drops it."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.file_of = {name: file for file in files for name in _names(file)}

    def read(self, name: str) -> Tensor:
        file = self.file_of[name]
        if file.suffix == ".safetensors":
            return safe_open(file, framework="pt").get_tensor(name)
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)[name]
