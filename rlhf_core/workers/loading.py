"""Loading a model from its files: whole, or a tensor at a time into ZeRO-3 shards or 4 bits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, first_line
from ..modeling.nf4 import Nf4Linear
from ..models.adapters import Adapter, read_adapter
from ..models.building import Head, auto_class, quantised_layers, remove_towers
from ..models.files import load_config
from ..models.remote_code import runs_own_code
from ..models.stored_weights import StoredWeights
from ..runtime.heartbeat import beat
from ..runtime.patches.deepspeed_internals import shard_like
from . import device
from .specs import ModelSpec

#: The name of a scorer's head.
HEAD = "score.weight"


def class_for(folder: Path, head: Head) -> Any:
    """Return the Auto class that loads the model in a folder with this head."""
    return auto_class(load_config(folder, str(folder)), head)


def load_whole(auto: Any, folder: Path, dtype: torch.dtype, may_lack: tuple[str, ...] = (), **config: Any) -> Any:
    """Load a model's text part like `from_pretrained`, except that a missing weight is an error, not a random one."""
    has_own_code = runs_own_code(folder, str(folder))
    try:
        # Our models learn in evaluation mode, for which the hub's kernels need have no backward pass.
        model, info = auto.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=has_own_code, use_kernels=False, **config
        )
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        if "memory" in str(error).lower():  # running out of it is no fault of the files
            raise
        raise InputError(f"Cannot load the model in {folder} ({first_line(error)}).") from None

    tower_names = set(remove_towers(model))
    missing = set(info["missing_keys"]) - set(may_lack) - tower_names
    if missing:
        raise InputError(f"The model in {folder} lacks {len(missing)} weights, such as {min(missing)}.")
    return model.eval()


def new_head(like: Tensor, seed: int) -> Tensor:
    """Make small random weights for a scoring head, the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(like.shape, generator=generator) / (like.shape[1] + 1)
    return weight.to(like.dtype)


class _Sharder:
    """Splits parameters over the ranks for ZeRO-3, as they are read."""

    def __init__(self, deepspeed_config: dict[str, Any], dtype: torch.dtype) -> None:
        self.config = deepspeed_config
        self.dtype = dtype
        self.first_sharded: nn.Parameter | None = None

    def shard(self, parameters: list[nn.Parameter]) -> None:
        """Replace each parameter's data by this rank's shard of it. Every rank has to call it."""
        import deepspeed

        if self.first_sharded is None:
            self.first_sharded = parameters[0]
            deepspeed.zero.Init(module=nn.ParameterList(parameters), config_dict_or_path=self.config, dtype=self.dtype)
        else:
            shard_like(self.first_sharded, parameters)


def _empty_model(spec: ModelSpec, folder: Path, dtype: torch.dtype) -> Any:
    """Build the model with real buffers, and with its parameters on the meta device."""
    from accelerate import init_empty_weights

    config = load_config(folder, str(folder))
    if spec.new_head:
        config.num_labels = 1
        config.get_text_config().num_labels = 1

    has_own_code = runs_own_code(folder, str(folder))
    with init_empty_weights(include_buffers=False):
        model = auto_class(config, spec.kind).from_config(config, dtype=dtype, trust_remote_code=has_own_code)
    model.tie_weights()
    remove_towers(model)
    return model


def _names_by_parameter(model: Any) -> dict[Tensor, list[str]]:
    """Return each parameter's names. A tied parameter has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _set_parameter(model: Any, names: list[str], tensor: Tensor) -> list[nn.Parameter]:
    """Put one new parameter into the model under all of these names, and return it in a list."""
    parameter = nn.Parameter(tensor)
    for name in names:
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, parameter)
    return [parameter]


def _set_4_bit_layer(model: Any, layer_name: str, weight: Tensor, earlier: Adapter | None) -> list[nn.Parameter]:
    """Replace a linear layer by a 4-bit one, and return its new parameters. Its bias is loaded separately."""
    update = earlier.update(layer_name) if earlier else None
    layer = Nf4Linear(model.get_submodule(layer_name), weight.to(device.current()), update)
    model.set_submodule(layer_name, layer)
    return [parameter for name, parameter in layer.named_parameters() if name != "bias"]


def _load_buffers(model: Any, stored: StoredWeights) -> None:
    """Read the buffers that the files have. The others keep the values that the model was built with."""
    persistent = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in persistent:
            tensor = stored.read([name])
            if tensor is not None:
                buffer.copy_(tensor)


def _load_by_tensor(spec: ModelSpec, folder: Path, dtype: torch.dtype, sharder: _Sharder | None) -> Any:
    """Load a model so that no rank ever holds it whole: each weight is quantised or split as soon as it is read."""
    model = _empty_model(spec, folder, dtype)
    stored = StoredWeights(model, folder)
    in_4_bits = set()
    earlier = None
    if spec.is_quantised:
        in_4_bits = set(quantised_layers(model))
        earlier = read_adapter(folder)

    for blank, names in _names_by_parameter(model).items():
        beat(f"loading {names[0]}")
        is_new_head = spec.new_head and names == [HEAD]
        tensor = new_head(blank, spec.seed) if is_new_head else stored.read(names)
        if tensor is None:
            raise InputError(f"The model in {folder} lacks the weight {names[0]} of shape {tuple(blank.shape)}.")

        layer_name = names[0].removesuffix(".weight")
        if layer_name in in_4_bits and len(names) == 1:
            parameters = _set_4_bit_layer(model, layer_name, tensor, earlier)
        else:
            parameters = _set_parameter(model, names, tensor)
        if sharder:
            sharder.shard(parameters)

    _load_buffers(model, stored)
    return model.eval()


def load_model(spec: ModelSpec, dtype: torch.dtype, deepspeed_config: dict[str, Any]) -> Any:
    """Load the model of a `ModelWorker`. Only ZeRO-3 reads the DeepSpeed config."""
    folder = spec.files.fetch()
    if spec.layout.zero_stage == 3:
        return _load_by_tensor(spec, folder, dtype, _Sharder(deepspeed_config, dtype))
    if spec.is_quantised:
        return _load_by_tensor(spec, folder, dtype, sharder=None)

    auto = class_for(folder, spec.kind)
    if not spec.new_head:
        return load_whole(auto, folder, dtype)
    model = load_whole(auto, folder, dtype, may_lack=(HEAD,), num_labels=1)
    model.score.weight.data = new_head(model.score.weight, spec.seed)
    return model
