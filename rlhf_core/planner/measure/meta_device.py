"""Running a model's code on the meta device, where tensors have sizes and no values, and counting their bytes."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

#: The sizes, strides and type of what an operation made from arguments like these. Working them out is slow.
_results: dict[Hashable, tuple[Any, ...]] = {}


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def _new_storages(result: Any, args: Any) -> set[torch.UntypedStorage]:
    made, given = ({tensor.untyped_storage() for tensor in tensors_in(each)} for each in (result, args))
    return made - given


def _outline(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


def _run(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one operation. Two of them need help on the meta device."""
    if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
        # Code that asks for a value, such as whether nothing is padded, gets 0 and takes its general path.
        return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
    if operation is torch.ops.aten._grouped_mm.default:  # the experts' product, which has shape rules for bf16 only
        return operation(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


class Operations(TorchDispatchMode):
    """Runs operations on the meta device, and counts them."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        given = args, list((kwargs or {}).items())
        key = operation, _outline(given)
        if key in _results:
            sizes, strides, dtype = _results[key]
            return torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
        result = _run(operation, args, kwargs or {})
        if isinstance(result, Tensor) and result.is_meta and _new_storages(result, given):
            _results[key] = result.shape, result.stride(), result.dtype
        return result


class Meter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, for as long as they live."""

    live = peak = 0

    def _free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        for storage in _new_storages(result, (args, list((kwargs or {}).values()))):
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result


class _Attend(torch.autograd.Function):
    """Allocates what a fused attention kernel does: it keeps its inputs and its output, and no scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        rows, heads, tokens, _ = query.shape
        output = query.new_empty(rows, tokens, heads, value.shape[-1]).transpose(1, 2)
        context.save_for_backward(query, key, value, output, None if mask is None else mask.to(query.dtype))
        return output

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.empty_like, context.saved_tensors[:3]), None


def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return _Attend.apply(query, key, value, attn_mask)


class FusedAttention(TorchFunctionMode):
    """Gives torch's attention the memory that it has on a real device. The meta device would write out the scores."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is torch.nn.functional.scaled_dot_product_attention
        return (attend if is_attention else function)(*args, **kwargs or {})


def copied(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)
