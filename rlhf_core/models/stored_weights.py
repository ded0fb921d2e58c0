"""Reads one of a model's weights as it is held in memory. Files may name it otherwise, split it, or fuse it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from .files import weight_files
from .fused_experts import parts_in_files
from .tensor_files import TensorFiles


def loaded_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """Map each name in a model's files to the one that `from_pretrained` gives it. Older files have other prefixes."""
    conversions, weights = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamed = {x: rename_source_key(x, renamings, converters, model.base_model_prefix, weights)[0] for x in stored}
    return {name: name if name in weights and new not in weights else new for name, new in renamed.items()}


class StoredWeights:
    def __init__(self, model: Any, folder: Path) -> None:
        self.model, self.files = model, TensorFiles(weight_files(folder))
        #: Each weight's shape and type, from before any is sharded or quantised.
        self.blanks = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
        self.stored_as = {loaded: stored for stored, loaded in loaded_names(model, self.files.file_of).items()}

    def read(self, names: list[str]) -> Tensor | None:
        """Read the weight that goes by any of `names`, or return None if the files lack it."""
        for name in names:
            for way in (self._renamed, self._stacked, self._assembled, self._as_named, self._as_loaded):
                if (tensor := way(name)) is not None and tensor.shape == self.blanks[name].shape:
                    return tensor
        return None

    def _stored(self, name: str) -> str | None:
        spellings = (name, name.removeprefix(f"{self.model.base_model_prefix}."))
        return next((spelling for spelling in spellings if spelling in self.files.file_of), None)

    def _copy(self, stored: str | None, name: str) -> Tensor | None:
        return self.files.read(stored).to(self.blanks[name].dtype, copy=True) if stored else None

    def _as_named(self, name: str) -> Tensor | None:
        return self._copy(self._stored(name), name)

    def _as_loaded(self, name: str) -> Tensor | None:
        return self._copy(self.stored_as.get(name), name)

    def _renamed(self, name: str) -> Tensor | None:
        saved = revert_weight_conversion(self.model, {name: self.blanks[name]})
        return next((self._copy(self._stored(new), name) for new, x in saved.items() if x is self.blanks[name]), None)

    def _stacked(self, name: str) -> Tensor | None:
        """Read a weight that the files hold in several parts, as they do experts, by copying each into its place."""
        blank = self.blanks[name]
        saved = parts_in_files(self.model, name, blank)
        if len(saved) < 2 or not all(map(self._stored, saved)):
            return None
        whole = torch.empty(blank.shape, dtype=blank.dtype)
        views = parts_in_files(self.model, name, whole)
        if any(view._base is not whole for view in views.values()):
            return None
        if sum(view.numel() for view in views.values()) != whole.numel():
            return None
        for part, view in views.items():
            tensor = self.files.read(str(self._stored(part)))
            if tensor.shape != view.shape:
                return None
            view.copy_(tensor)
        return whole

    def _assembled(self, name: str) -> Tensor | None:
        """Saving the indices of a weight's elements shows where each lies in the files."""
        blank = self.blanks[name]
        saved = revert_weight_conversion(self.model, {name: blank})
        if any(tensor is blank for tensor in saved.values()) or not all(map(self._stored, saved)):
            return None
        kind = torch.int32 if blank.numel() < 2**31 else torch.int64
        indices = {
            other: torch.full(self.blanks[other].shape, -1, dtype=kind) for other in self._fused_with(name, saved)
        }
        indices[name] = torch.arange(blank.numel(), dtype=kind).view(blank.shape)
        whole = torch.empty(blank.numel(), dtype=blank.dtype)
        for part, places in revert_weight_conversion(self.model, indices).items():
            tensor = self.files.read(str(self._stored(part))).to(blank.dtype)
            if tensor.shape != places.shape:
                return None
            is_own = places >= 0
            whole[places[is_own]] = tensor[is_own]
        return whole.view(blank.shape)

    def _fused_with(self, name: str, saved: dict[str, Tensor]) -> list[str]:
        """The other weights of the same block that are saved in the same tensor."""
        block = name.rsplit(".", 2)[0] + "."
        others = (other for other in self.blanks if other.startswith(block) and other != name)
        return [x for x in others if saved.keys() & revert_weight_conversion(self.model, {x: self.blanks[x]}).keys()]
