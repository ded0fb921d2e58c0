"""A model's weights as a plain checkpoint has them: gathered from ZeRO-3, with LoRA merged, a bucket at a time."""

import functools
import re
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from ..errors import RunError
from ..modeling.lora import adapted_layers
from ..modeling.nf4 import Nf4Linear
from ..modeling.rounding import add_update
from ..models.adapters import Adapter, Base
from ..runtime.heartbeat import beat
from ..runtime.threads import in_background
from ..storage.store import Store
from .parameters import gathered, in_buckets
from .specs import Bucket

SHARD_BYTES = 2**31
HOST = torch.device("cpu")
#: The factors of the adapter in training, and of those that earlier stages trained.
_LOW_RANK = re.compile(r"\.lora_|\.earlier_(down|up)$")


def _low_rank_update(layer: Any) -> Tensor:
    """Multiply out, in fp32, the adapter that a layer trains. The result is [outputs, inputs]."""
    down = layer.lora_A["default"].weight.float()
    up = layer.lora_B["default"].weight.float()
    return (up * layer.scaling["default"]) @ down


def _merged_4_bit(layer: Any, base: Nf4Linear) -> Tensor:
    weight = base.unpacked()
    update = torch.zeros_like(weight, dtype=torch.float32).add_(base.earlier_update())
    if base is not layer:
        update += _low_rank_update(layer)
    # A later stage takes the update out again, and must find the same scales. The nearest number gives those back.
    return torch.where(base.is_scale(weight), (weight + update).to(weight.dtype), add_update(weight, update))


def _merged(layer: Any) -> Tensor:
    """Compute the plain weight of a layer that has an adapter, or is in 4 bits, or both."""
    base = getattr(layer, "base_layer", layer)
    if isinstance(base, Nf4Linear):
        merged = _merged_4_bit(layer, base)
    else:
        merged = add_update(base.weight.T if _is_transposed(base) else base.weight, _low_rank_update(layer))
    return merged.T.contiguous() if _is_transposed(base) else merged


def _is_transposed(layer: Any) -> bool:
    """Whether a model's files hold this layer's weight as [inputs, outputs]."""
    return layer.is_transposed if isinstance(layer, Nf4Linear) else isinstance(layer, Conv1D)


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: Tensor
    #: The adapted or 4-bit layer that the weight is computed from.
    layer: Any = None

    def blank(self) -> Tensor:
        """Return a tensor on the meta device that has the full weight's shape and type."""
        shape = getattr(self.tensor, "ds_shape", self.tensor.shape)
        base = getattr(self.layer, "base_layer", self.layer)
        if isinstance(base, Nf4Linear):
            shape = (base.out_features, base.in_features)
            shape = shape[::-1] if base.is_transposed else shape
        return torch.empty(shape, dtype=self.tensor.dtype, device="meta")

    @property
    def size(self) -> int:
        return self.blank().nbytes

    @torch.no_grad()
    def whole(self, keep: bool, place: torch.device = HOST) -> Tensor | None:
        """Return the full weight, with LoRA merged. A rank without `keep` only helps to gather it."""
        beat(f"gathering {self.name}")
        with gathered(list(self.layer.parameters()) if self.layer else [self.tensor]):
            if not keep:
                return None
            if self.layer:
                return _merged(self.layer).to(place)
            return self.tensor.detach().to(place, copy=hasattr(self.tensor, "ds_id"))


def plain_weights(model: Any) -> list[Weight]:
    """List a model's weights under the names that it has without adapters. A tied weight appears once."""
    quantised = {name: module for name, module in model.named_modules() if isinstance(module, Nf4Linear)}
    layers = {f"{name}.weight": layer for name, layer in (quantised | adapted_layers(model)).items()}
    stored = model.state_dict()
    weights = []
    for name, tensor in [
        *model.named_parameters(),
        *((name, b) for name, b in model.named_buffers() if name in stored),
    ]:
        if not _LOW_RANK.search(name):
            plain = re.sub(r"\.packed$", ".weight", name.replace(".base_layer.", "."))
            weights.append(Weight(plain, tensor, layers.get(plain)))
    return weights


def trained_adapter(model: Any, base: Base, alpha: float, keep: bool) -> Adapter | None:
    """Gather the adapter that a model trains. A rank without `keep` only helps."""
    factors = {}
    for name, layer in adapted_layers(model).items():
        factors[name] = tuple(Weight(name, part["default"].weight).whole(keep) for part in (layer.lora_A, layer.lora_B))
    score = Weight("score", model.score.weight).whole(keep) if hasattr(model, "score") else None
    return Adapter(base, alpha, cast(Any, factors), score) if keep else None


def collect(weights: Sequence[Weight], keep: bool, place: torch.device = HOST) -> dict[str, Tensor]:
    """Gather weights by name. A rank without `keep` only helps, and gets none."""
    return {weight.name: tensor for weight in weights if (tensor := weight.whole(keep, place)) is not None}


def to_bucket(tensors: dict[str, Tensor]) -> Bucket:
    return {
        name: (t.contiguous().view(-1).view(torch.uint8).numpy(), tuple(t.shape), str(t.dtype).removeprefix("torch."))
        for name, t in tensors.items()
    }


def from_bucket(bucket: Bucket) -> dict[str, Tensor]:
    """Rebuild a bucket's tensors. They are copied, since the bytes in Ray's object store are read-only."""
    return {
        name: torch.tensor(raw).view(getattr(torch, dtype)).view(shape) for name, (raw, shape, dtype) in bucket.items()
    }


def _write_shard(tensors: dict[str, Tensor], target: Store) -> None:
    for name, tensor in tensors.items():
        if not tensor.numel():
            raise RunError(f"The weight {name} came out empty, so the model was not published.")
        if tensor.is_floating_point() and not all(map(torch.isfinite, tensor.aminmax())):  # with no copy
            raise RunError(f"The weight {name} is NaN or infinite, so the model was not published.")
    # Experts can be views of one fused tensor, which safetensors refuses.
    own = {n: t if t._base is None else t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    target.write(functools.partial(save_file, own, metadata={"format": "pt"}))


def export(model: Any, target: Store, rank: int, world: int, sharded: bool) -> dict[str, str]:
    """Write the model as safetensors shards, and return the file of each tensor of this rank.

    The shards are dealt out to the ranks. Each writes its own while it helps to gather the others'.
    """
    weights = plain_weights(model)
    total = sum(weight.size for weight in weights)
    shards = in_buckets(weights, lambda w: w.size, min(SHARD_BYTES, total // (4 * world)) if sharded else SHARD_BYTES)
    written: dict[str, str] = {}
    writing: Future[None] | None = None
    for index, shard in enumerate(shards):
        is_own = index % world == rank
        if is_own and writing:  # so that a rank holds one shard at a time
            writing.result()
        if tensors := collect(shard, keep=is_own):
            tensors = revert_weight_conversion(model, tensors)
            file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
            writing = in_background(functools.partial(_write_shard, tensors, target / file))
            written.update(dict.fromkeys(tensors, file))
        del tensors
    if writing:
        writing.result()
    return written
