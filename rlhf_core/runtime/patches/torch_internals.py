"""Every use of torch's private parts in training and sampling."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .checks import require

#: The number of rows that oneDNN is told to expect when it packs a weight. Any number works.
_EXPECTED_ROWS = 64


def set_allocator_settings(settings: str) -> None:
    """Change the settings of torch's GPU allocator. Those that the text leaves out go back to their defaults."""
    require(torch._C, "_accelerator_setAllocatorSettings")
    torch._C._accelerator_setAllocatorSettings(settings)


def extension_folder(name: str) -> Path:
    """Return the folder in which torch builds the C++ extension of this name."""
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(name, verbose=False))


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, or None if it is no view."""
    return tensor._base


def registers_parameter(module: nn.Module, name: str) -> bool:
    """Check whether the module itself, and not a child, has registered a parameter of this name."""
    return name in module._parameters


def norm_of_each(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Return each tensor's L2 norm in fp32, from one fused call."""
    return torch._foreach_norm(tensors, 2, dtype=torch.float32)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one fused call."""
    torch._foreach_copy_(targets, sources)


def increment_each(tensors: list[Tensor]) -> None:
    """Add 1 to each tensor, in one fused call."""
    torch._foreach_add_(tensors, 1)


def causal_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    most_queries: int,
    most_keys: int,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Run the variable-length flash kernel on [tokens, heads, dim] inputs.

    The kernel lines each sequence's queries up with its last keys. torch's public `varlen_attn` wraps it, in a way
    that changes from release to release.
    """
    options: dict[str, Any] = {"scale": scale}
    if window is not None:
        options.update(window_size_left=window - 1, window_size_right=0)

    dropout = 0.0
    is_causal = True
    returns_debug_mask = False
    results = torch.ops.aten._flash_attention_forward(
        q, k, v, query_bounds, key_bounds, most_queries, most_keys, dropout, is_causal, returns_debug_mask, **options
    )
    return results[0]


def onednn_has_bf16() -> bool:
    """Check whether oneDNN can multiply bf16 matrices on this CPU."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_pack(weight: Tensor) -> Tensor:
    """Copy a linear layer's weight into the layout that `onednn_linear` reads."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _EXPECTED_ROWS)


def onednn_linear(input: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer whose weight `onednn_pack` has packed."""
    return torch.ops.mkldnn._linear_pointwise.default(input, packed_weight, bias, "none", [], "")
