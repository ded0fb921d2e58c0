"""Keeping checkpointed activations in host memory between a forward and a backward pass."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class HostActivations:
    """Pinned buffers that every pass uses again, each as large as a full micro-batch needs.

    torch's own `save_on_cpu` pins new memory for each length that it has not seen, and keeps it. With answers of many
    lengths, that grows to several times what one pass takes.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.buffers: list[Tensor] = []
        self._used = 0
        self._tokens = 1

    def begin_pass(self, tokens: int) -> None:
        """Take the buffers back from the last pass, whose backward pass has been queued by now."""
        self._used = 0
        self._tokens = tokens
        if tokens > self.budget:
            self.budget = tokens
            self.buffers.clear()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.accelerator.empty_host_cache()

    def _next_buffer(self, size: int) -> Tensor:
        """Return `size` bytes of the buffer that is next in turn. A model saves its tensors in one order."""
        if self._used == len(self.buffers):
            self.buffers.append(torch.empty(0, dtype=torch.uint8))
        if len(self.buffers[self._used]) < size:
            room = -(-size // self._tokens) * self.budget
            self.buffers[self._used] = torch.empty(room, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
        self._used += 1
        return self.buffers[self._used - 1][:size]

    def _to_host(self, tensor: Tensor) -> tuple[Tensor, torch.device]:
        copy = self._next_buffer(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        return copy.copy_(tensor.detach(), non_blocking=True), tensor.device

    @staticmethod
    def _to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
        copy, device = saved
        return copy.to(device, non_blocking=True)

    def saving(self) -> AbstractContextManager[Any]:
        """Move what autograd saves inside the block to the host."""
        return saved_tensors_hooks(self._to_host, self._to_device)
