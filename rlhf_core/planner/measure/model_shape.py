"""A model's sizes, as `model_builder` measures them. Using them needs no torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...config.optimisation import Lora

#: What a pass is for: training all weights, training adapters, reading without gradients, or filling a sampler's cache.
Task = Literal["train", "adapt", "score", "sample"]


@dataclass(frozen=True)
class LayerBytes:
    """The memory that one layer takes for one row."""

    #: What outlives the layer's forward pass: the tensors saved for the backward pass, or the sampler's cache.
    kept: float
    #: The most that exists at one time, including `kept`.
    peak: float


@dataclass(frozen=True)
class LinearShape:
    """The name and the widths of one linear layer."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True, eq=False)
class ModelShape:
    """All that the memory formulas need to know about a model."""

    architecture: str
    #: The number of parameters that a worker holds.
    elements: int
    #: The number of parameters in its largest tensor, and in its largest layer.
    largest_tensor: int
    largest_layer: int
    #: The layers that LoRA adapts by default. Fused experts are not among them.
    linears: tuple[LinearShape, ...]
    #: The number of parameters that QLoRA holds in 4 bits.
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
    #: Whether the output layer shares its weights with the embedding.
    tied: bool
    has_experts: bool
    has_query_norms: bool
    #: Whether it is a classifier that runs its own forward pass, such as BERT. That is never sharded or trained.
    is_encoder: bool
    #: Whether its layers support gradient checkpointing.
    can_checkpoint: bool
    #: Whether rows are packed. Otherwise they are padded, and the built-in sampler takes one prompt at a time.
    packs: bool
    #: Returns each layer's memory, given a row's tokens, the bytes of one element and the task.
    #: It returns None for a model that is not traced, or that cannot be.
    trace: Callable[[int, int, Task], Sequence[LayerBytes] | None]

    @property
    def embedding(self) -> int:
        """The number of parameters in the embedding."""
        return self.vocabulary * self.hidden

    @functools.cached_property
    def largest_linear(self) -> int:
        """The number of weights in the largest linear layer."""
        return max((linear.inputs * linear.outputs for linear in self.linears), default=0)

    def clip_length(self, tokens: int) -> int:
        """Cut a row's length to the longest that the model takes."""
        if self.positions:
            return min(tokens, self.positions)
        return tokens

    def adapted_layers(self, targets: Sequence[str]) -> list[LinearShape]:
        """Return the layers that these `lora.targets` name. With no targets, return all linear layers."""
        if not targets:
            return list(self.linears)
        endings = tuple(f".{target}" for target in targets)
        return [linear for linear in self.linears if linear.name.endswith(endings)]


class AdapterSizes(NamedTuple):
    """The number of parameters in all of a model's LoRA adapters, and in their largest matrix."""

    elements: int
    largest_tensor: int


@functools.lru_cache(maxsize=64)
def adapter_sizes(shape: ModelShape, lora: Lora) -> AdapterSizes:
    """Count the parameters of a model's adapters. A layer gets one matrix for its inputs and one for its outputs."""
    matrices = []
    for linear in shape.adapted_layers(lora.targets):
        matrices.append(lora.rank * linear.inputs)
        matrices.append(lora.rank * linear.outputs)
    return AdapterSizes(sum(matrices), max(matrices))
