"""Reading a model's weights one at a time, in the form that the model holds them in memory.

The files may have a weight under another name, split into several tensors, or fused with other weights.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime.patches.torch_internals import view_base
from ..runtime.patches.transformers_internals import as_in_files, loaded_names
from .files import weight_files
from .fused_experts import parts_in_files
from .tensor_files import TensorFiles


class StoredWeights:
    """The weights in a model's folder, looked up by the names that they have in `model`."""

    def __init__(self, model: Any, folder: Path) -> None:
        self.model = model
        self.files = TensorFiles(weight_files(folder))
        #: Each weight's shape and type, from before any is sharded or quantised.
        self.blanks = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
        #: For each weight, the tensor in the files that `from_pretrained` would load into it.
        self.stored_as = {loaded: stored for stored, loaded in loaded_names(model, self.files.file_of).items()}

    def read(self, names: list[str]) -> Tensor | None:
        """Read the weight that goes by any of `names`, or return None if the files lack it."""
        readers = (self._read_renamed, self._read_split, self._read_by_index, self._read_as_named, self._read_as_loaded)
        for name in names:
            for reader in readers:
                tensor = reader(name)
                if tensor is not None and tensor.shape == self.blanks[name].shape:
                    return tensor
        return None

    def _name_in_files(self, name: str) -> str | None:
        """Return the name as the files spell it, with or without the base model's prefix. None if they lack it."""
        without_prefix = name.removeprefix(f"{self.model.base_model_prefix}.")
        for spelling in (name, without_prefix):
            if spelling in self.files.file_of:
                return spelling
        return None

    def _has_all(self, parts: dict[str, Tensor]) -> bool:
        return all(self._name_in_files(part) for part in parts)

    def _read_part(self, part: str) -> Tensor:
        stored_name = self._name_in_files(part)
        assert stored_name
        return self.files.read(stored_name)

    def _copy(self, stored_name: str | None, name: str) -> Tensor | None:
        """Copy a stored tensor out of its file, in the type of the weight `name`."""
        if not stored_name:
            return None
        return self.files.read(stored_name).to(self.blanks[name].dtype, copy=True)

    def _read_as_named(self, name: str) -> Tensor | None:
        """Read a weight that has the same name in the files."""
        return self._copy(self._name_in_files(name), name)

    def _read_as_loaded(self, name: str) -> Tensor | None:
        """Read a weight that has an older name, which only `from_pretrained` still knows."""
        return self._copy(self.stored_as.get(name), name)

    def _read_renamed(self, name: str) -> Tensor | None:
        """Read a weight that `save_pretrained` at most renames."""
        blank = self.blanks[name]
        for saved_name, tensor in as_in_files(self.model, {name: blank}).items():
            if tensor is blank:
                return self._copy(self._name_in_files(saved_name), name)
        return None

    def _read_split(self, name: str) -> Tensor | None:
        """Read a weight that the files hold in several parts, as they do experts, by copying each into its place."""
        blank = self.blanks[name]
        parts = parts_in_files(self.model, name, blank)
        if len(parts) < 2 or not self._has_all(parts):
            return None

        whole = torch.empty(blank.shape, dtype=blank.dtype)
        views = parts_in_files(self.model, name, whole)
        if any(view_base(view) is not whole for view in views.values()):
            return None
        if sum(view.numel() for view in views.values()) != whole.numel():
            return None

        for part, view in views.items():
            tensor = self._read_part(part)
            if tensor.shape != view.shape:
                return None
            view.copy_(tensor)
        return whole

    def _read_by_index(self, name: str) -> Tensor | None:
        """Read a weight that the files rearrange in any other way, such as transposed or fused with others.

        A tensor of the elements' indices goes through the conversion for saving. That shows where each element lies.
        """
        blank = self.blanks[name]
        parts = as_in_files(self.model, {name: blank})
        is_only_renamed = any(tensor is blank for tensor in parts.values())
        if is_only_renamed or not self._has_all(parts):
            return None

        index_type = torch.int32 if blank.numel() < 2**31 else torch.int64
        indices = {}
        for other in self._fused_with(name, parts):
            indices[other] = torch.full(self.blanks[other].shape, -1, dtype=index_type)
        indices[name] = torch.arange(blank.numel(), dtype=index_type).view(blank.shape)

        whole = torch.empty(blank.numel(), dtype=blank.dtype)
        for part, places in as_in_files(self.model, indices).items():
            tensor = self._read_part(part).to(blank.dtype)
            if tensor.shape != places.shape:
                return None
            is_wanted = places >= 0
            whole[places[is_wanted]] = tensor[is_wanted]
        return whole.view(blank.shape)

    def _fused_with(self, name: str, parts: dict[str, Tensor]) -> list[str]:
        """Return the other weights of the same block that are saved in one of these tensors too."""
        block = name.rsplit(".", 2)[0] + "."
        others = []
        for other, blank in self.blanks.items():
            if other == name or not other.startswith(block):
                continue
            other_parts = as_in_files(self.model, {other: blank})
            if parts.keys() & other_parts.keys():
                others.append(other)
        return others
