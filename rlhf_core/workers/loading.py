"""Reading a model's files into a network: whole, or straight into ZeRO-3 shards."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.core_model_loading import revert_weight_conversion

from ..errors import InputError, first_line
from ..models.files import load_config, weight_files
from ..models.remote_code import runs_own_code
from ..models.tensor_files import TensorFiles
from ..runtime.heartbeat import beat
from .specs import ModelSpec

HEAD = "score.weight"


def load_whole(auto_class: Any, folder: Path, dtype: torch.dtype, may_lack: tuple[str, ...] = (), **config: Any) -> Any:
    """Load an unsharded model like `from_pretrained`, except that a missing weight is an error, not a random one."""
    own_code = runs_own_code(folder, str(folder))
    try:
        # Our models learn in evaluation mode, for which the hub's kernels need have no backward pass.
        model, info = auto_class.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=own_code, use_kernels=False, **config
        )
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        if "memory" in str(error).lower():
            raise
        raise InputError(f"Cannot load the model in {folder} ({first_line(error)}).") from None
    if missing := sorted(set(info["missing_keys"]) - set(may_lack)):
        raise InputError(f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return model.eval()


def _read_parameter(model: Any, checkpoint: TensorFiles, names: list[str], like: Tensor) -> Tensor | None:
    """Read the parameter that goes by `names` in memory. Files may name it otherwise, or hold it in parts."""
    prefix = f"{model.base_model_prefix}."

    def stored(name: str) -> str | None:
        return next((n for n in (name, name.removeprefix(prefix)) if n in checkpoint.file_of), None)

    for name in names:
        parts = revert_weight_conversion(model, {name: torch.empty_like(like, device="meta")})
        if found := stored(name) or (len(parts) == 1 and stored(next(iter(parts)))):
            tensor = checkpoint.read(found)
            if tensor.shape == like.shape:
                return tensor.to(like.dtype, copy=True)
        elif all(map(stored, parts)):
            # Experts are stored apart and held fused. Saving the elements' indices shows where each part belongs.
            indices = torch.arange(like.numel(), dtype=torch.int32 if like.numel() < 2**31 else torch.int64)
            whole = torch.empty(like.numel(), dtype=like.dtype)
            for part, places in revert_weight_conversion(model, {name: indices.view(like.shape)}).items():
                whole[places] = checkpoint.read(str(stored(part))).to(like.dtype)
            return whole.view(like.shape)
    return None


def new_head(like: Tensor, seed: int) -> Tensor:
    weight = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)) / (like.shape[1] + 1)
    return weight.to(like.dtype)


def _load_sharded(auto_class: Any, spec: ModelSpec, folder: Path, dtype: torch.dtype, zero: dict[str, Any]) -> Any:
    """Load a model under ZeRO-3. Each parameter is split as soon as it is read, so no rank ever holds the model."""
    import deepspeed
    from accelerate import init_empty_weights

    config = load_config(folder, str(folder))
    if spec.new_head:
        config.num_labels = 1
    with init_empty_weights(include_buffers=False):
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=runs_own_code(folder, str(folder)))
    model.tie_weights()
    checkpoint = TensorFiles(weight_files(folder))
    tied: dict[Tensor, list[str]] = {}
    for name, empty in model.named_parameters(remove_duplicate=False):
        tied.setdefault(empty, []).append(name)
    first: Any = None
    for empty, names in tied.items():
        beat(f"loading {names[0]}")
        new = spec.new_head and names == [HEAD]
        tensor = new_head(empty, spec.seed) if new else _read_parameter(model, checkpoint, names, empty)
        if tensor is None:
            raise InputError(f"The model in {folder} lacks the weight {names[0]} of shape {tuple(empty.shape)}.")
        parameter = nn.Parameter(tensor)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)
        if first is None:
            first = parameter
            deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=zero, dtype=dtype)
        else:
            first.convert_to_zero_parameters([parameter])
    persistent = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in persistent and (tensor := _read_parameter(model, checkpoint, [name], buffer)) is not None:
            buffer.copy_(tensor)
    return model.eval()


def load_model(spec: ModelSpec, dtype: torch.dtype, zero: dict[str, Any]) -> Any:
    folder = spec.files.fetch()
    auto_class = AutoModelForCausalLM if spec.kind == "policy" else AutoModelForSequenceClassification
    if spec.layout.zero_stage == 3:
        return _load_sharded(auto_class, spec, folder, dtype, zero)
    if not spec.new_head:
        return load_whole(auto_class, folder, dtype)
    model = load_whole(auto_class, folder, dtype, may_lack=(HEAD,), num_labels=1)
    model.score.weight.data = new_head(model.score.weight, spec.seed)
    return model
