"""Running a model's code on the meta device, where tensors have sizes and no values, and counting their bytes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _run(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one operation. Two of them need help on the meta device."""
    if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
        # Code that asks for a value, such as whether nothing is padded, gets 0 and takes its general path.
        return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
    if operation is torch.ops.aten._grouped_mm.default:  # the experts' product, which has shape rules for bf16 only
        return operation(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


class Meter(TorchDispatchMode):
    """Counts operations, and the bytes of the tensors that they make, for as long as those live."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.live = self.peak = 0

    def _free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _run(operation, args, kwargs or {})
        given = {tensor.untyped_storage() for tensor in tensors_in(args, kwargs)}
        for storage in {tensor.untyped_storage() for tensor in tensors_in(result)} - given:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.operations += 1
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
