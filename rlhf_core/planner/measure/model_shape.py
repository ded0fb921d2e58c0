"""A model's sizes, as `measuring` finds them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...config.optimisation import Lora

#: What a pass is for: training all weights, training adapters, reading without gradients, or filling a sampler's cache.
Task = Literal["train", "adapt", "score", "sample"]


@dataclass(frozen=True)
class LayerBytes:
    """The memory of one layer for one row."""

    #: What outlives the layer's forward pass: the tensors saved for the backward pass, or the sampler's cache.
    kept: float
    #: The most that exists at one time, including that.
    peak: float


@dataclass(frozen=True)
class LinearShape:
    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True, eq=False)
class ModelShape:
    architecture: str
    #: The parameters that a worker holds, those of its largest tensor, and those of its largest layer.
    elements: int
    largest_tensor: int
    largest_layer: int
    #: The layers that LoRA adapts by default. Fused experts are not among them.
    linears: tuple[LinearShape, ...]
    #: The parameters that QLoRA holds in 4 bits.
    quantisable: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    #: The MLP's width for one token. With experts, it includes all that the token is routed to.
    mlp: int
    vocabulary: int
    #: The longest row that it takes, or 0 if it has no limit.
    positions: int
    #: The longest row that it was built for, or 0 if its config does not say. Rotary models run on past it.
    trained_positions: int
    tied: bool
    has_experts: bool
    has_query_norms: bool
    #: A classifier that runs its own forward pass, such as BERT. It is never sharded or trained.
    is_encoder: bool
    can_checkpoint: bool
    #: Whether rows are packed. Otherwise they are padded, and the built-in sampler takes one prompt at a time.
    packs: bool
    #: Each layer's memory, given a row's tokens, the bytes of a number and the task. None where that is not measured.
    trace: Callable[[int, int, Task], Sequence[LayerBytes] | None]

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @functools.cached_property
    def largest_linear(self) -> int:
        return max((each.inputs * each.outputs for each in self.linears), default=0)

    def adapted(self, targets: Sequence[str]) -> list[LinearShape]:
        """Return the layers that these `lora.targets` name."""
        endings = tuple(f".{target}" for target in targets)
        return [each for each in self.linears if not endings or each.name.endswith(endings)]


@functools.lru_cache(maxsize=64)
def adapter_sizes(shape: ModelShape, lora: Lora) -> tuple[int, int]:
    """Count the parameters of all of a model's adapters, and those of their largest matrix."""
    widths = [width for each in shape.adapted(lora.targets) for width in (each.inputs, each.outputs)]
    return lora.rank * sum(widths), lora.rank * max(widths)
