"""Frozen linear layers in 4 bits, for QLoRA. bitsandbytes does the quantising.

Its own layer is not used: that one has to be built from whole weights, and in evaluation mode, which our models never
leave, it repacks itself on a CPU into a form with no backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

#: Weights that share one fp32 scale.
BLOCK = 64


class _Nf4Product(torch.autograd.Function):
    """Multiplies by a layer's weight. The backward pass unpacks it again, so that no 16-bit copy is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Nf4Linear") -> Tensor:
        """Return the product, without the bias."""
        ctx.layer = layer
        return linear(x, layer.unpacked())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        """Return the input's gradient. The weight is frozen."""
        return grads[0] @ ctx.layer.unpacked(), None


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Nf4Linear(nn.Linear):
    """A linear layer whose weight is stored in 4 bits. It replaces `layer`, and shares its bias.

    `earlier` is a LoRA update, as its two factors, that has been merged into `weight`. It is taken out again and kept
    beside the 4-bit weight, because rounding to 4 bits would erase an update that small.
    """

    def __init__(self, layer: Any, weight: Tensor, earlier: tuple[Tensor, Tensor] | None = None) -> None:
        from bitsandbytes.functional import quantize_4bit

        nn.Module.__init__(self)
        #: The model's files hold the weight as [inputs, outputs].
        self.is_transposed = isinstance(layer, Conv1D)
        if self.is_transposed:
            weight = weight.T
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", layer.bias)

        self.earlier_down: nn.Parameter | None = None
        self.earlier_up: nn.Parameter | None = None
        if earlier:
            down, up = earlier
            self.earlier_down = _frozen(down.to(weight))
            self.earlier_up = _frozen(up.to(weight))

        unmerged = (weight.float() - self.earlier_update()).to(weight.dtype).contiguous()
        codes, state = quantize_4bit(unmerged, blocksize=BLOCK, quant_type="nf4")
        raw = torch.cat([codes.flatten(), state.absmax.view(torch.uint8)])
        # The bytes pose as numbers of the working precision, so that ZeRO-3 shards them like any other weight.
        padding = -len(raw) % 4
        self.packed = _frozen(pad(raw, (0, padding)).view(weight.dtype))

    def earlier_update(self) -> Tensor | float:
        """Return, in fp32, what earlier stages' adapters add to the 4-bit weight."""
        if self.earlier_down is None or self.earlier_up is None:
            return 0.0
        return self.earlier_up.float() @ self.earlier_down.float()

    def unpacked(self) -> Tensor:
        """Return the 4-bit weight in the working precision."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        shape = torch.Size([self.out_features, self.in_features])
        code_bytes = math.ceil(shape.numel() / 2)
        scale_bytes = 4 * math.ceil(shape.numel() / BLOCK)

        raw = self.packed.data.view(torch.uint8)
        scales = raw[code_bytes : code_bytes + scale_bytes].clone().view(torch.float32)
        state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=self.packed.dtype)
        return dequantize_4bit(raw[:code_bytes, None], state).view(shape)

    @staticmethod
    def is_scale(unpacked: Tensor) -> Tensor:
        """Mark the weights that are the largest of their block. Quantising takes the block's scale from those."""
        padding = -unpacked.numel() % BLOCK
        blocks = pad(unpacked.abs().flatten(), (0, padding)).view(-1, BLOCK)
        is_largest = blocks == blocks.amax(1, keepdim=True)
        return is_largest.flatten()[: unpacked.numel()].view(unpacked.shape)

    def whole(self) -> Tensor:
        """Return, in fp32, the 4-bit weight plus the earlier update."""
        return self.unpacked().float() + self.earlier_update()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The whole weight, for code that reads one. While ZeRO-3 has it sharded, it has only a type and a device."""
        if not self.packed.numel():
            return self.packed
        return self.whole().to(self.packed.dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Apply the 4-bit weight, the earlier update and the bias."""
        output = _Nf4Product.apply(input, self)
        if self.earlier_down is not None and self.earlier_up is not None:
            output = output + linear(linear(input, self.earlier_down), self.earlier_up)
        if self.bias is not None:
            output = output + self.bias
        return output
