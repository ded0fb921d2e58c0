"""Frozen linear layers in 4 bits, for QLoRA. bitsandbytes does the quantising.

Its own layer is not used: that one has to be built from whole weights, and in evaluation mode, which our models never
leave, it repacks itself on a CPU into a form with no backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

#: Weights that share one fp32 scale.
BLOCK = 64


class _Product(torch.autograd.Function):
    """Multiplies by a layer's weight. The backward pass unpacks it again, so that no 16-bit copy is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Nf4Linear") -> Tensor:
        ctx.layer = layer
        return linear(x, layer.unpacked())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0] @ ctx.layer.unpacked(), None


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Nf4Linear(nn.Linear):
    """Takes the place of a linear layer, whose bias it shares.

    `earlier` is a LoRA update, as its two factors, that has been merged into `weight`. It is taken out again and kept
    beside the 4-bit weight, because rounding to 4 bits would erase an update that small.
    """

    def __init__(self, layer: nn.Module, weight: Tensor, earlier: tuple[Tensor, Tensor] | None = None) -> None:
        from bitsandbytes.functional import quantize_4bit

        nn.Module.__init__(self)
        #: The model's files hold the weight as [inputs, outputs].
        self.is_transposed = isinstance(layer, Conv1D)
        weight = weight.T if self.is_transposed else weight
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", layer._parameters.get("bias"))
        down, up = (_frozen(factor.to(weight)) for factor in earlier) if earlier else (None, None)
        self.earlier_down, self.earlier_up = down, up
        unmerged = (weight.float() - self.earlier_update()).to(weight.dtype).contiguous()
        codes, state = quantize_4bit(unmerged, blocksize=BLOCK, quant_type="nf4")
        raw = torch.cat([codes.flatten(), state.absmax.view(torch.uint8)])
        # The bytes pose as numbers of the working precision, so that ZeRO-3 shards them like any other weight.
        self.packed = _frozen(pad(raw, (0, -len(raw) % 4)).view(weight.dtype))

    def earlier_update(self) -> Tensor | float:
        """Return, in fp32, what earlier stages' adapters add to the 4-bit weight."""
        if self.earlier_down is None or self.earlier_up is None:
            return 0.0
        return self.earlier_up.float() @ self.earlier_down.float()

    def unpacked(self) -> Tensor:
        """Return the 4-bit weight in the working precision."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        shape = torch.Size([self.out_features, self.in_features])
        codes, blocks = -(-shape.numel() // 2), -(-shape.numel() // BLOCK)
        raw = self.packed.data.view(torch.uint8)
        scales = raw[codes : codes + 4 * blocks].clone().view(torch.float32)
        state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=self.packed.dtype)
        return dequantize_4bit(raw[:codes, None], state).view(shape)

    @staticmethod
    def is_scale(unpacked: Tensor) -> Tensor:
        """Mark the weights that are the largest of their block. Quantising takes the block's scale from those."""
        blocks = pad(unpacked.abs().flatten(), (0, -unpacked.numel() % BLOCK)).view(-1, BLOCK)
        is_largest = blocks == blocks.amax(1, keepdim=True)
        return is_largest.flatten()[: unpacked.numel()].view(unpacked.shape)

    def whole(self) -> Tensor:
        """Return, in fp32, the weight that the layer as a whole multiplies by."""
        return self.unpacked().float() + self.earlier_update()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads a layer's weight. While ZeRO-3 holds that elsewhere, it has only a type and a device."""
        return self.whole().to(self.packed.dtype) if self.packed.numel() else self.packed

    def forward(self, input: Tensor) -> Tensor:
        output = _Product.apply(input, self)
        if self.earlier_down is not None and self.earlier_up is not None:
            output = output + linear(linear(input, self.earlier_down), self.earlier_up)
        return output if self.bias is None else output + self.bias
