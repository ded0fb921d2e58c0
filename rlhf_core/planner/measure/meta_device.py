"""Runs a model's code on torch's meta device, where tensors have sizes but no values, and counts their bytes."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

#: The sizes, strides and dtype of an operation's result, by the operation and the outline of its arguments.
#: Torch is slow to work them out on the meta device.
_result_outlines: dict[Hashable, tuple[Any, ...]] = {}


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in a value, looking inside lists and tuples."""
    if isinstance(values, Tensor):
        return [values]

    tensors = []
    if isinstance(values, list | tuple):
        for value in values:
            tensors += tensors_in(value)
    return tensors


def detached_copy(values: Any) -> Any:
    """Copy every tensor in a nested value, so that no copy belongs to autograd's graph."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


def _new_storages(result: Any, arguments: Any) -> set[torch.UntypedStorage]:
    """Return the storages that an operation allocated. A view of an argument allocates none."""
    in_result = {tensor.untyped_storage() for tensor in tensors_in(result)}
    in_arguments = {tensor.untyped_storage() for tensor in tensors_in(arguments)}
    return in_result - in_arguments


def _outline(value: Any) -> tuple[Any, ...]:
    """Describe an argument, as a hashable value, by all that can decide the size of an operation's result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(_outline(item) for item in value)
    return type(value), value


def _run(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one operation. Two of them need help on the meta device."""
    if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
        # Code that asks for a value, such as whether nothing is padded, gets 0 and takes its general path.
        return torch.zeros((), dtype=args[0].dtype, device="cpu").item()

    if operation is torch.ops.aten._grouped_mm.default:
        # This is the product of a layer's experts, for which torch has shape rules only in bf16.
        inputs, weights, *other_args = args
        product = operation(inputs.bfloat16(), weights.bfloat16(), *other_args, **kwargs)
        return product.to(inputs.dtype)

    return operation(*args, **kwargs)


class MetaOperations(TorchDispatchMode):
    """A context that runs torch's operations on the meta device, and counts them."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        kwargs = kwargs or {}
        arguments = (args, list(kwargs.items()))

        key = (operation, _outline(arguments))
        if key in _result_outlines:
            sizes, strides, dtype = _result_outlines[key]
            return torch.empty_strided(sizes, strides, dtype=dtype, device="meta")

        result = _run(operation, args, kwargs)
        if isinstance(result, Tensor) and result.is_meta and _new_storages(result, arguments):
            _result_outlines[key] = (result.shape, result.stride(), result.dtype)
        return result


class MemoryMeter(TorchDispatchMode):
    """A context that counts the bytes of the tensors that are allocated in it, until they are freed."""

    live_bytes = 0
    peak_bytes = 0

    def _free(self, size: int) -> None:
        self.live_bytes -= size

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)

        for storage in _new_storages(result, (args, list(kwargs.values()))):
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result


class _FusedAttentionKernel(torch.autograd.Function):
    """Allocates what a fused attention kernel does: it keeps its inputs and its output, but no scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Allocate the output, and save what the kernel would for its backward pass."""
        rows, heads, tokens, _ = query.shape
        output = query.new_empty(rows, tokens, heads, value.shape[-1]).transpose(1, 2)
        if mask is not None:
            mask = mask.to(query.dtype)
        context.save_for_backward(query, key, value, output, mask)
        return output

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        """Allocate the gradients of the query, the key and the value."""
        query, key, value = context.saved_tensors[:3]
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None


def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Stand in for `scaled_dot_product_attention`, and allocate what its fused kernel would."""
    return _FusedAttentionKernel.apply(query, key, value, attn_mask)


class FusedAttention(TorchFunctionMode):
    """A context in which attention takes the memory that it does on a real device.

    Left to itself, the meta device would allocate the whole matrix of scores.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            return attend(*args, **kwargs)
        return function(*args, **kwargs)
