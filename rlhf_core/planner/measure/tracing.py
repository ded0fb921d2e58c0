"""Measures what a model's layers allocate for one row, by running one layer of each kind on the meta device."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import logging
from transformers.modeling_layers import GradientCheckpointingLayer

from ...modeling.attention import IMPLEMENTATION
from ...models.building import backbone, linear_layers
from .meta_device import FusedAttention, MemoryMeter, MetaOperations, attend, detached_copy, tensors_in
from .model_shape import LayerBytes, Task

#: A layer's forward pass, as a function of its hidden states alone.
LayerCall = Callable[[Tensor], Any]
#: Runs a layer on its hidden states, and returns the layer's output and the memory that it took.
MeasureLayer = Callable[[LayerCall, Tensor], tuple[Any, LayerBytes]]

#: By the bytes of one element.
DTYPES = {2: torch.bfloat16, 4: torch.float32}
#: The tokens of two short rows, which show how a layer's cost grows.
SHORT_ROW = 8
LONG_ROW = 16


def count_parameters(module: nn.Module) -> int:
    """Count the elements of all of a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def layers_of(model: Any) -> list[nn.Module]:
    """Return a model's layers: the modules that `transformers` marks as such, or else its largest list of modules."""
    modules = list(backbone(model).modules())

    marked = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    if marked:
        nested: set[nn.Module] = set()
        for layer in marked:
            nested.update(module for module in layer.modules() if module is not layer)
        return [layer for layer in marked if layer not in nested]

    def size(layers: list[nn.Module]) -> int:
        return sum(count_parameters(layer) for layer in layers)

    lists = [list(module) for module in modules if isinstance(module, nn.ModuleList)]
    return max(lists, key=size, default=[])


def _layer_kind(layer: nn.Module) -> tuple[Any, ...]:
    """Return a key that is equal for layers whose modules have the same classes, switches and sizes."""
    modules = []
    for module in layer.modules():
        switches = tuple(value for value in vars(module).values() if isinstance(value, bool | str))
        modules.append((type(module), switches))
    sizes = [parameter.shape for parameter in layer.parameters()]
    return tuple(modules), tuple(sizes)


@dataclass
class _PackedAttentionStandIn:
    """Stands in for our attention over packed rows and, with a `cache`, for the built-in sampler's."""

    cache: list[Tensor] | None = None
    #: The sliding window of each call so far.
    windows: list[int | None] = field(default_factory=list)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Allocate what one layer's attention would, and note its window."""
        self.windows.append(window)
        if self.cache is not None:
            self.cache += [k.clone(), v.clone()]
        return attend(q, k, v).transpose(1, 2)


@dataclass(frozen=True)
class _TracedRow:
    """What one row took on its way through the model."""

    layers: list[LayerBytes]
    operations: int


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hold back the warnings of `transformers` about slow kernels, which say nothing of the workers' devices."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _measure_inference(call: LayerCall, hidden: Tensor) -> tuple[Any, LayerBytes]:
    """Run a layer without gradients. What it keeps, other than its output, is its cache."""
    with MemoryMeter() as meter:
        output = call(hidden.clone())
    output_bytes = tensors_in(output)[0].untyped_storage().nbytes()
    cache_bytes = max(0, meter.live_bytes - output_bytes)
    return output, LayerBytes(cache_bytes, meter.peak_bytes)


def _measure_training(call: LayerCall, hidden: Tensor) -> tuple[Any, LayerBytes]:
    """Run a layer forwards and backwards. What it keeps in between is what autograd saves."""
    leaf = hidden.detach().requires_grad_()
    with torch.enable_grad():
        with MemoryMeter() as meter:
            output = call(leaf.clone())
            loss = tensors_in(output)[0].sum()

        output = detached_copy(output)  # so that the meter counts the output only if autograd holds it
        saved_bytes = meter.live_bytes

        with meter:
            torch.autograd.grad(loss, leaf)
    return output, LayerBytes(saved_bytes, meter.peak_bytes)


def _extrapolate(short: LayerBytes, long: LayerBytes, tokens: int) -> LayerBytes:
    """Extend the straight line through a layer's memory for the two short rows to a row of `tokens`."""
    steps = (tokens - LONG_ROW) / (LONG_ROW - SHORT_ROW)
    kept = long.kept + steps * (long.kept - short.kept)
    peak = long.peak + steps * (long.peak - short.peak)
    return LayerBytes(kept, peak)


def _packed_inputs(tokens: int, attention: _PackedAttentionStandIn) -> dict[str, Any]:
    positions = torch.arange(tokens, device="meta")[None]
    return {"position_ids": positions, "rlhf_attention": attention, "use_cache": False}


class Tracer:
    """Runs rows through a model on the meta device, packed or padded as a worker would run them.

    `trace(tokens, element_bytes, task)` returns each layer's memory for one row, and remembers its answers.
    """

    def __init__(self, model: Any, may_pack: bool) -> None:
        self.model = model.eval()
        self.backbone = backbone(model)
        self.config = model.config.get_text_config()
        self.layer_kinds = {layer: _layer_kind(layer) for layer in layers_of(model)}
        self.linear_weights = {layer.weight for layer in linear_layers(model).values()}

        if getattr(self.config, "attn_logit_softcapping", None):
            self.padded_attention = "eager"
        else:
            self.padded_attention = self.config._attn_implementation
        self.packs = may_pack and self._can_pack()

        self.trace = functools.cache(self._trace)
        self._cached_row = functools.cache(self._trace_row)

    def _trace(self, tokens: int, element_bytes: int, task: Task) -> list[LayerBytes] | None:
        """Measure each layer on one row. Return None if the model's code needs real values."""
        try:
            if tokens <= LONG_ROW or not self._loops_over_tokens(element_bytes):
                return self._cached_row(tokens, element_bytes, task).layers

            # A step for each token would take seconds, and each adds as much as the last.
            short_row = self._cached_row(SHORT_ROW, element_bytes, task)
            long_row = self._cached_row(LONG_ROW, element_bytes, task)
        except Exception:  # each architecture fails in its own way
            return None

        pairs = zip(short_row.layers, long_row.layers, strict=True)
        return [_extrapolate(short, long, tokens) for short, long in pairs]

    def _loops_over_tokens(self, element_bytes: int) -> bool:
        """Check whether each further token costs a further operation, as it does in a recurrent layer."""
        short_row = self._cached_row(SHORT_ROW, element_bytes, "score")
        long_row = self._cached_row(LONG_ROW, element_bytes, "score")
        return long_row.operations - short_row.operations >= LONG_ROW - SHORT_ROW

    def _can_pack(self) -> bool:
        """Check whether the model passes those checks of `modeling.layout_check` that need no values."""
        layer_types = set(getattr(self.config, "layer_types", None) or ())
        if layer_types - {"full_attention", "sliding_attention"}:
            return False

        attention = _PackedAttentionStandIn()
        try:
            self._run(_measure_inference, SHORT_ROW, _packed_inputs(SHORT_ROW, attention))
        except Exception:  # each architecture refuses a custom attention in its own way
            return False

        # One layer of each kind has run, and each has to have called our attention.
        if len(attention.windows) != len(set(self.layer_kinds.values())):
            return False

        if layer_types:
            has_window = "sliding_attention" in layer_types
        else:
            has_window = bool(getattr(self.config, "sliding_window", None))
        return not has_window or any(attention.windows)

    def _trace_row(self, tokens: int, element_bytes: int, task: Task) -> _TracedRow:
        """Set the model up for a task, and run one row through it."""
        self.model.to(DTYPES[element_bytes])
        for parameter in self.model.parameters():
            # An adapter keeps its layer's input, just as a weight that learns does.
            learns = task == "train" or parameter in self.linear_weights
            parameter.requires_grad_(learns and parameter.is_floating_point())

        if not self.packs:
            inputs = {"use_cache": task == "sample"}
        elif task == "sample":
            inputs = _packed_inputs(tokens, _PackedAttentionStandIn(cache=[]))
        else:
            inputs = _packed_inputs(tokens, _PackedAttentionStandIn())

        if task in ("score", "sample"):
            return self._run(_measure_inference, tokens, inputs)
        return self._run(_measure_training, tokens, inputs)

    def _run(self, measure_layer: MeasureLayer, tokens: int, inputs: dict[str, Any]) -> _TracedRow:
        """Run the model on one row. Only the first layer of each kind computes, and the others repeat its result."""
        result_of_kind: dict[Hashable, tuple[Any, LayerBytes]] = {}
        measured_layers = []

        def forward(layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            def call(states: Tensor) -> Any:
                return type(layer).forward(layer, states, *args, **kwargs)

            kind = self.layer_kinds[layer]
            if kind not in result_of_kind:
                result_of_kind[kind] = measure_layer(call, hidden)
            output, layer_bytes = result_of_kind[kind]
            measured_layers.append(layer_bytes)
            return output

        for layer in self.layer_kinds:
            layer.forward = functools.partial(forward, layer)

        is_packed = "rlhf_attention" in inputs
        self.backbone.config._attn_implementation = IMPLEMENTATION if is_packed else self.padded_attention

        with _without_warnings(), torch.no_grad(), torch.device("meta"), MetaOperations() as counter, FusedAttention():
            self.backbone(input_ids=torch.zeros(1, tokens, dtype=torch.long), **inputs)
        if not measured_layers:
            raise LookupError("no layers were found")
        return _TracedRow(measured_layers, counter.count)
