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
from .meta_device import FusedAttention, Meter, Operations, attend, copied, tensors_in
from .model_shape import LayerBytes, Task

Call = Callable[[Tensor], Any]

DTYPES = {2: torch.bfloat16, 4: torch.float32}
#: The tokens of two short rows, which show how a layer's cost grows.
SHORT, LONG = 8, 16


def layers_of(model: Any) -> list[nn.Module]:
    """Return a model's layers: those that `transformers` marks as such, or else those of its largest list."""
    modules = list(backbone(model).modules())
    marked = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    inner = {module for layer in marked for module in layer.modules() if module is not layer}
    lists = [list(module) for module in modules if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda each: sum(p.numel() for layer in each for p in layer.parameters()), default=[])
    return [layer for layer in marked if layer not in inner] or largest


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """Layers are of one kind if their modules have the same classes, switches and sizes."""
    switches = [(type(x), *(v for v in vars(x).values() if isinstance(v, bool | str))) for x in layer.modules()]
    return *switches, *(parameter.shape for parameter in layer.parameters())


@dataclass
class _PackedAttention:
    """Stands in for our attention over packed rows and, with a `cache`, for the built-in sampler's."""

    cache: list[Tensor] | None
    windows: list[int | None] = field(default_factory=list)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.windows.append(window)
        if self.cache is not None:
            self.cache += [k.clone(), v.clone()]
        return attend(q, k, v).transpose(1, 2)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the warnings of `transformers` about slow kernels, which say nothing of the workers' devices."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _infer(call: Call, hidden: Tensor) -> tuple[Any, LayerBytes]:
    """Run a layer without gradients. What it keeps, other than its output, is its cache."""
    with Meter() as meter:
        output = call(hidden.clone())
    returned = tensors_in(output)[0].untyped_storage().nbytes()
    return output, LayerBytes(max(0, meter.live - returned), meter.peak)


def _learn(call: Call, hidden: Tensor) -> tuple[Any, LayerBytes]:
    """Run a layer forwards and backwards. What it keeps in between is what autograd saves."""
    leaf = hidden.detach().requires_grad_()
    with torch.enable_grad():
        with Meter() as meter:
            output = call(leaf.clone())
            total = tensors_in(output)[0].sum()
        output = copied(output)  # so that the meter counts the output only if autograd holds it
        saved = meter.live
        with meter:
            torch.autograd.grad(total, leaf)
    return output, LayerBytes(saved, meter.peak)


class Tracer:
    """Runs rows through a model on the meta device, in the layout that a worker would choose for it."""

    def __init__(self, model: Any, may_pack: bool) -> None:
        self.model, self.backbone = model.eval(), backbone(model)
        self.config = model.config.get_text_config()
        self.kinds = {layer: _kind(layer) for layer in layers_of(model)}
        capped = getattr(self.config, "attn_logit_softcapping", None)
        self.own_attention = "eager" if capped else self.config._attn_implementation
        self.linear_weights = {layer.weight for layer in linear_layers(model).values()}
        self.packs = may_pack and self._passes_layout_check()
        self.trace = functools.cache(self._trace)
        self._measure = functools.cache(self._measure_row)

    def _run(self, measure: Callable[..., Any], tokens: int, **inputs: Any) -> tuple[list[LayerBytes], int]:
        """Measure each layer, and count operations. Later layers of a kind only repeat the first one's output."""
        seen: dict[Hashable, tuple[Any, LayerBytes]] = {}
        measured = []

        def forward(layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            kind = self.kinds[layer]
            if kind not in seen:
                seen[kind] = measure(lambda x: type(layer).forward(layer, x, *args, **kwargs), hidden)
            output, size = seen[kind]
            measured.append(size)
            return output

        for layer in self.kinds:
            layer.forward = functools.partial(forward, layer)
        self.backbone.config._attn_implementation = IMPLEMENTATION if "rlhf_attention" in inputs else self.own_attention
        with _quiet(), torch.no_grad(), torch.device("meta"), Operations() as operations, FusedAttention():
            self.backbone(input_ids=torch.zeros(1, tokens, dtype=torch.long), **inputs)
        if not measured:
            raise LookupError("no layers were found")
        return measured, operations.count

    def _packed_inputs(self, tokens: int, attention: _PackedAttention) -> dict[str, Any]:
        positions = torch.arange(tokens, device="meta")[None]
        return {"position_ids": positions, "rlhf_attention": attention, "use_cache": False}

    def _passes_layout_check(self) -> bool:
        """Whether the model passes the checks of `modeling.layout_check` that need no values."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"}:
            return False
        attention = _PackedAttention(None)
        try:
            self._run(_infer, SHORT, **self._packed_inputs(SHORT, attention))
        except Exception:  # each architecture refuses a custom attention in its own way
            return False
        slides = "sliding_attention" in kinds if kinds else getattr(self.config, "sliding_window", None)
        return len(attention.windows) == len(set(self.kinds.values())) and (any(attention.windows) or not slides)

    def _measure_row(self, tokens: int, width: int, task: Task) -> tuple[list[LayerBytes], int]:
        self.model.to(DTYPES[width])
        for parameter in self.model.parameters():
            # An adapter keeps its layer's input, just as a weight that learns does.
            learns = task == "train" or parameter in self.linear_weights
            parameter.requires_grad_(learns and parameter.is_floating_point())
        if self.packs:
            inputs = self._packed_inputs(tokens, _PackedAttention([] if task == "sample" else None))
        elif task == "sample":
            inputs = {"use_cache": True}
        else:
            inputs = {"use_cache": False}
        return self._run(_infer if task in ("score", "sample") else _learn, tokens, **inputs)

    def _loops_over_tokens(self, width: int) -> bool:
        (_, fewer), (_, more) = (self._measure(tokens, width, "score") for tokens in (SHORT, LONG))
        return more - fewer >= LONG - SHORT

    def _trace(self, tokens: int, width: int, task: Task) -> list[LayerBytes] | None:
        """Measure each layer on one row, with `width` bytes to a number. None if the model's code needs real values."""
        try:
            if tokens <= LONG or not self._loops_over_tokens(width):
                return self._measure(tokens, width, task)[0]
            # A step for each token would take seconds, and each adds as much as the last.
            (short, _), (long, _) = (self._measure(length, width, task) for length in (SHORT, LONG))
        except Exception:  # each architecture fails in its own way
            return None
        steps = (tokens - LONG) / (LONG - SHORT)
        return [
            LayerBytes(b.kept + steps * (b.kept - a.kept), b.peak + steps * (b.peak - a.peak))
            for a, b in zip(short, long, strict=True)
        ]
