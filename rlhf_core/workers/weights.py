"""Getting a model's weights out, for an export or a sync: gathered from ZeRO-3, with LoRA merged, a few at a time.

Gathering is a collective, so every rank has to take part. Only the ranks that pass `keep=True` get the result.
"""

import functools
import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ..errors import RunError
from ..modeling.lora import adapted_layers
from ..modeling.nf4 import Nf4Linear
from ..modeling.rounding import add_update
from ..models.adapters import Adapter, AdapterBase
from ..runtime.heartbeat import beat
from ..runtime.patches.deepspeed_internals import full_shape, is_sharded
from ..runtime.patches.torch_internals import view_base
from ..runtime.patches.transformers_internals import as_in_files
from ..runtime.threads import in_background
from ..storage.store import Store
from .partitioning import in_buckets
from .specs import Bucket

#: The most bytes in one file of an export.
SHARD_BYTES = 2**31
HOST = torch.device("cpu")
#: The factors of the adapter in training, and of those that earlier stages trained.
_LOW_RANK_FACTOR = re.compile(r"\.lora_|\.earlier_(down|up)$")


# Merging adapters


def _base_layer(layer: Any) -> Any:
    """Return the layer inside peft's wrapper, or the layer itself if it has no adapter."""
    return getattr(layer, "base_layer", layer)


def _is_transposed(layer: Any) -> bool:
    """Check whether a model's files hold this layer's weight as [inputs, outputs]."""
    if isinstance(layer, Nf4Linear):
        return layer.is_transposed
    return isinstance(layer, Conv1D)


def _low_rank_update(layer: Any) -> Tensor:
    """Multiply out, in fp32, the adapter that a layer trains. The result is [outputs, inputs]."""
    down = layer.lora_A["default"].weight.float()
    up = layer.lora_B["default"].weight.float()
    return (up * layer.scaling["default"]) @ down


def _merged_4_bit(layer: Any, base: Nf4Linear) -> Tensor:
    """Unpack a 4-bit weight, and add the updates of earlier stages and of the layer's own adapter, if it has one."""
    weight = base.unpacked()
    update = torch.zeros_like(weight, dtype=torch.float32).add_(base.earlier_update())
    if base is not layer:
        update += _low_rank_update(layer)

    # A later stage takes the update out again, and must find the same scales. So the weights that set a scale are
    # rounded to the nearest number, which gives them back, and only the others are rounded at random.
    return torch.where(base.is_scale(weight), (weight + update).to(weight.dtype), add_update(weight, update))


def _merged(layer: Any) -> Tensor:
    """Compute the plain weight of a layer that has an adapter, or is in 4 bits, or both."""
    base = _base_layer(layer)
    if isinstance(base, Nf4Linear):
        merged = _merged_4_bit(layer, base)
    elif _is_transposed(base):
        merged = add_update(base.weight.T, _low_rank_update(layer))
    else:
        merged = add_update(base.weight, _low_rank_update(layer))

    if _is_transposed(base):
        return merged.T.contiguous()
    return merged


# Gathering


def _gathering(parameters: list[Tensor]) -> AbstractContextManager[None]:
    """Gather ZeRO-3's shards, so that these parameters are whole inside the block. Every rank has to enter."""
    if not any(is_sharded(parameter) for parameter in parameters):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters)


@dataclass(frozen=True)
class Weight:
    """One tensor of the plain model. It may still have to be gathered, or computed from a layer."""

    name: str
    tensor: Tensor
    #: The adapted or 4-bit layer that the weight is computed from.
    layer: Any = None

    def blank(self) -> Tensor:
        """Return a tensor on the meta device that has the full weight's shape and type."""
        base = _base_layer(self.layer)
        shape: Sequence[int]
        if not isinstance(base, Nf4Linear):
            shape = full_shape(self.tensor)
        elif base.is_transposed:
            shape = (base.in_features, base.out_features)
        else:
            shape = (base.out_features, base.in_features)
        return torch.empty(shape, dtype=self.tensor.dtype, device="meta")

    @property
    def nbytes(self) -> int:
        """The size of the full weight."""
        return self.blank().nbytes

    @torch.no_grad()
    def gather(self, keep: bool, place: torch.device = HOST) -> Tensor | None:
        """Return the full weight on `place`, with LoRA merged. Without `keep`, only help to gather it."""
        beat(f"gathering {self.name}")
        parameters = list(self.layer.parameters()) if self.layer else [self.tensor]
        with _gathering(parameters):
            if not keep:
                return None
            if self.layer:
                return _merged(self.layer).to(place)
            # ZeRO-3 frees a gathered parameter at the end of the block.
            return self.tensor.detach().to(place, copy=is_sharded(self.tensor))


def plain_weights(model: Any) -> list[Weight]:
    """List a model's weights under the names that it has without adapters. A tied weight appears once."""
    computed_layers = {name: module for name, module in model.named_modules() if isinstance(module, Nf4Linear)}
    computed_layers.update(adapted_layers(model))
    layer_of_weight = {f"{name}.weight": layer for name, layer in computed_layers.items()}

    persistent = model.state_dict()
    tensors = list(model.named_parameters())
    tensors += [(name, buffer) for name, buffer in model.named_buffers() if name in persistent]

    weights = []
    for name, tensor in tensors:
        if _LOW_RANK_FACTOR.search(name):
            continue
        plain_name = name.replace(".base_layer.", ".")
        plain_name = re.sub(r"\.packed$", ".weight", plain_name)
        weights.append(Weight(plain_name, tensor, layer_of_weight.get(plain_name)))
    return weights


def gather_all(weights: Sequence[Weight], keep: bool, place: torch.device = HOST) -> dict[str, Tensor]:
    """Gather these weights, and return them by name. Without `keep`, only help, and return none."""
    tensors = {}
    for weight in weights:
        tensor = weight.gather(keep, place)
        if tensor is not None:
            tensors[weight.name] = tensor
    return tensors


def trained_adapter(model: Any, base: AdapterBase, alpha: float, keep: bool) -> Adapter | None:
    """Gather the adapter that a model trains. Without `keep`, only help, and return None."""
    factors: dict[str, Any] = {}
    for name, layer in adapted_layers(model).items():
        down = Weight(name, layer.lora_A["default"].weight).gather(keep)
        up = Weight(name, layer.lora_B["default"].weight).gather(keep)
        factors[name] = (down, up)

    score = None
    if hasattr(model, "score"):
        score = Weight("score", model.score.weight).gather(keep)

    if not keep:
        return None
    return Adapter(base, alpha, factors, score)


# Tensors as bytes, for Ray's object store


def dtype_name(tensor: Tensor) -> str:
    """Return the name that a tensor's type has in the `torch` module, such as `bfloat16`."""
    return str(tensor.dtype).removeprefix("torch.")


def to_bucket(tensors: dict[str, Tensor]) -> Bucket:
    """View tensors in host memory as arrays of bytes."""
    bucket = {}
    for name, tensor in tensors.items():
        raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        bucket[name] = (raw, tuple(tensor.shape), dtype_name(tensor))
    return bucket


def from_bucket(bucket: Bucket) -> dict[str, Tensor]:
    """Rebuild a bucket's tensors. They are copied, since the bytes in Ray's object store are read-only."""
    tensors = {}
    for name, (raw, shape, dtype) in bucket.items():
        tensors[name] = torch.tensor(raw).view(getattr(torch, dtype)).view(shape)
    return tensors


# Exporting


def _require_sound(name: str, tensor: Tensor) -> None:
    """Refuse to publish a weight that is empty or not finite."""
    if not tensor.numel():
        raise RunError(f"The weight {name} came out empty, so the model was not published.")
    if tensor.is_floating_point():
        lowest, highest = tensor.aminmax()  # `isfinite` of the whole tensor would need as much memory again
        if not (lowest.isfinite() and highest.isfinite()):
            raise RunError(f"The weight {name} is NaN or infinite, so the model was not published.")


def _write_shard(tensors: dict[str, Tensor], target: Store) -> None:
    """Check tensors, and write them as one safetensors file."""
    for name, tensor in tensors.items():
        _require_sound(name, tensor)

    # Experts can be views of one fused tensor, which safetensors refuses.
    separate = dict(tensors)
    for name, tensor in tensors.items():
        if view_base(tensor) is not None:
            separate[name] = tensor.clone(memory_format=torch.contiguous_format)
    target.write(functools.partial(save_file, separate, metadata={"format": "pt"}))


def _shard_file_name(index: int, count: int) -> str:
    if count == 1:
        return "model.safetensors"
    return f"model-{index + 1:05d}-of-{count:05d}.safetensors"


def export(model: Any, target: Store, rank: int, world: int, sharded: bool) -> dict[str, str]:
    """Write the model as safetensors shards, and return the file of each tensor that this rank wrote.

    The ranks take the shards in turn. Each writes its own in the background while it helps to gather the others'.
    """
    weights = plain_weights(model)
    shard_bytes = SHARD_BYTES
    if sharded:  # a file is then at most a quarter of a rank's share of the model
        model_bytes = sum(weight.nbytes for weight in weights)
        shard_bytes = min(SHARD_BYTES, model_bytes // (4 * world))
    shards = in_buckets(weights, lambda weight: weight.nbytes, shard_bytes)

    file_of: dict[str, str] = {}
    writing: Future[None] | None = None
    for index, shard in enumerate(shards):
        is_ours = index % world == rank
        if is_ours and writing:  # so that a rank holds one shard at a time
            writing.result()

        tensors = gather_all(shard, keep=is_ours)
        if tensors:
            tensors = as_in_files(model, tensors)
            file = _shard_file_name(index, len(shards))
            writing = in_background(functools.partial(_write_shard, tensors, target / file))
            file_of.update(dict.fromkeys(tensors, file))
        del tensors

    if writing:
        writing.result()
    return file_of
