"""Keeping checkpointed activations in host memory between a forward and a backward pass."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class HostActivations:
    """Pinned host buffers for activations. Every pass reuses them, so each is sized for `budget` tokens.

    torch's own `save_on_cpu` pins new memory for each length that it has not seen, and keeps it. With answers of many
    lengths, that grows to several times what one pass takes.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.buffers: list[Tensor] = []
        self._buffers_in_use = 0
        self._tokens_in_pass = 1

    def begin_pass(self, tokens: int) -> None:
        """Take the buffers back from the last pass, whose backward pass has been queued by now."""
        self._buffers_in_use = 0
        self._tokens_in_pass = tokens
        if tokens <= self.budget:
            return

        self.budget = tokens
        self.buffers.clear()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.accelerator.empty_host_cache()

    def _next_buffer(self, size: int) -> Tensor:
        """Return `size` bytes of the next free buffer. A model saves its tensors in the same order in every pass."""
        index = self._buffers_in_use
        if index == len(self.buffers):
            self.buffers.append(torch.empty(0, dtype=torch.uint8))
        if len(self.buffers[index]) < size:
            bytes_per_token = math.ceil(size / self._tokens_in_pass)
            capacity = bytes_per_token * self.budget
            self.buffers[index] = torch.empty(capacity, dtype=torch.uint8, pin_memory=torch.cuda.is_available())

        self._buffers_in_use += 1
        return self.buffers[index][:size]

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
