"""Reading a model's files into a network: whole, or a tensor at a time into ZeRO-3 shards or 4 bits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, first_line
from ..modeling.nf4 import Nf4Linear
from ..models.adapters import read_adapter
from ..models.building import Head, auto_class, quantised_layers, remove_towers
from ..models.files import load_config
from ..models.remote_code import runs_own_code
from ..models.stored_weights import StoredWeights
from ..runtime.heartbeat import beat
from . import device
from .specs import ModelSpec

HEAD = "score.weight"


def class_for(folder: Path, head: Head) -> Any:
    return auto_class(load_config(folder, str(folder)), head)


def load_whole(auto: Any, folder: Path, dtype: torch.dtype, may_lack: tuple[str, ...] = (), **config: Any) -> Any:
    """Load a model's text part like `from_pretrained`, except that a missing weight is an error, not a random one."""
    own_code = runs_own_code(folder, str(folder))
    try:
        # Our models learn in evaluation mode, for which the hub's kernels need have no backward pass.
        model, info = auto.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=own_code, use_kernels=False, **config
        )
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        if "memory" in str(error).lower():
            raise
        raise InputError(f"Cannot load the model in {folder} ({first_line(error)}).") from None
    if missing := sorted(set(info["missing_keys"]) - {*may_lack, *remove_towers(model)}):
        raise InputError(f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return model.eval()


def new_head(like: Tensor, seed: int) -> Tensor:
    weight = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)) / (like.shape[1] + 1)
    return weight.to(like.dtype)


class _Shards:
    """Splits parameters over the ranks for ZeRO-3, as they are read."""

    def __init__(self, zero: dict[str, Any], dtype: torch.dtype) -> None:
        self.zero, self.dtype = zero, dtype
        self.first: Any = None

    def add(self, parameters: list[nn.Parameter]) -> None:
        import deepspeed

        if self.first is None:
            self.first = parameters[0]
            deepspeed.zero.Init(module=nn.ParameterList(parameters), config_dict_or_path=self.zero, dtype=self.dtype)
        else:
            self.first.convert_to_zero_parameters(parameters)


def _empty_model(spec: ModelSpec, folder: Path, dtype: torch.dtype) -> Any:
    from accelerate import init_empty_weights

    config = load_config(folder, str(folder))
    if spec.new_head:
        config.num_labels = config.get_text_config().num_labels = 1
    own_code = runs_own_code(folder, str(folder))
    with init_empty_weights(include_buffers=False):
        model = auto_class(config, spec.kind).from_config(config, dtype=dtype, trust_remote_code=own_code)
    model.tie_weights()
    remove_towers(model)
    return model


def _load_by_tensor(spec: ModelSpec, folder: Path, dtype: torch.dtype, shards: _Shards | None) -> Any:
    """Load a model so that no rank ever holds it whole: each weight is quantised or split as soon as it is read."""
    model = _empty_model(spec, folder, dtype)
    stored = StoredWeights(model, folder)
    in_4_bits = quantised_layers(model) if spec.is_quantised else {}
    earlier = read_adapter(folder) if spec.is_quantised else None
    tied: dict[Tensor, list[str]] = {}
    for name, empty in model.named_parameters(remove_duplicate=False):
        tied.setdefault(empty, []).append(name)
    for empty, names in tied.items():
        beat(f"loading {names[0]}")
        new = spec.new_head and names == [HEAD]
        tensor = new_head(empty, spec.seed) if new else stored.read(names)
        if tensor is None:
            raise InputError(f"The model in {folder} lacks the weight {names[0]} of shape {tuple(empty.shape)}.")
        layer = names[0].removesuffix(".weight")
        if layer in in_4_bits and len(names) == 1:
            update = earlier.update(layer) if earlier else None
            model.set_submodule(layer, Nf4Linear(in_4_bits[layer], tensor.to(device.current()), update))
            parameters = [x for name, x in model.get_submodule(layer).named_parameters() if name != "bias"]
        else:
            parameters = [nn.Parameter(tensor)]
            for owner, _, attribute in (name.rpartition(".") for name in names):
                setattr(model.get_submodule(owner), attribute, parameters[0])
        if shards:
            shards.add(parameters)
    persistent = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in persistent and (tensor := stored.read([name])) is not None:
            buffer.copy_(tensor)
    return model.eval()


def load_model(spec: ModelSpec, dtype: torch.dtype, zero: dict[str, Any]) -> Any:
    folder = spec.files.fetch()
    shards = _Shards(zero, dtype) if spec.layout.zero_stage == 3 else None
    if shards or spec.is_quantised:
        return _load_by_tensor(spec, folder, dtype, shards)
    if not spec.new_head:
        return load_whole(class_for(folder, spec.kind), folder, dtype)
    model = load_whole(class_for(folder, spec.kind), folder, dtype, may_lack=(HEAD,), num_labels=1)
    model.score.weight.data = new_head(model.score.weight, spec.seed)
    return model
