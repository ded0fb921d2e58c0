"""Finds a model's shape by building it on the meta device, as a worker would hold it."""

from pathlib import Path
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...config.optimisation import Lora
from ...errors import InputError
from ...models.architectures import LLAMA_LIKE
from ...models.building import Head, backbone, build_empty, linear_layers, model_class, quantised_layers
from ...models.files import find_origin, load_config
from ...models.remote_code import runs_own_code
from ..model_uses import ModelUse
from .model_shape import LinearShape, ModelShape
from .tracing import Tracer, layers_of

_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}

#: By the bytes of config.json and, for a model with its own code, its folder. Plans ask for the same ones often.
_configs: dict[tuple[bytes, Path | None], Any] = {}
_shapes: dict[tuple[int, Head], ModelShape] = {}


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _size(config: Any, name: str, default: int) -> int:
    """Read one of the sizes that `transformers` names alike in all configs. If layers differ, take the largest."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(layer, name, None) for layer in layers]
    sizes = [size for value in values for size in (value if isinstance(value, list | tuple) else [value])]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=default)


def _linear(name: str, layer: Any) -> LinearShape:
    rows, columns = layer.weight.shape
    return LinearShape(name, columns, rows) if isinstance(layer, nn.Linear) else LinearShape(name, rows, columns)


def _expert_width(model: Any, hidden: int) -> int:
    """Return the width of one expert, or 0. A layer's experts are fused into tensors with a matrix for each."""
    owners = (module for module in model.modules() if not isinstance(module, nn.Conv1d))
    stacks = [x for module in owners for x in module.parameters(recurse=False) if x.ndim == 3 and min(x.shape) > 1]
    return min((stack.shape[1] * stack.shape[2] // hidden for stack in stacks), default=0)


def shape_of(model: Any, head: Head) -> ModelShape:
    config, layers = model.config.get_text_config(), layers_of(model)
    linears = tuple(_linear(name, layer) for name, layer in linear_layers(model).items())
    hidden = _size(config, "hidden_size", min((each.inputs for each in linears), default=1))
    heads = _size(config, "num_attention_heads", 1)
    expert_width = _expert_width(model, hidden)
    routed = _size(config, "num_experts_per_tok", 1) * expert_width
    output = model.get_output_embeddings()
    is_encoder = head == "scorer" and not hasattr(model, "score")
    has_limit = is_encoder or not getattr(config, "rope_parameters", None)
    # Their memory is known without a trace, also under our CPU kernels, which a trace would not see.
    tracer = None if config.model_type in LLAMA_LIKE else Tracer(model, may_pack=not is_encoder)
    return ModelShape(
        architecture=config.model_type,
        elements=_count(model),
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        largest_layer=max(map(_count, layers), default=0),
        linears=linears,
        quantisable=sum(layer.weight.numel() for layer in quantised_layers(model).values()),
        hidden=hidden,
        layers=_size(config, "num_hidden_layers", max(1, len(layers))),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_size=_size(config, "head_dim", hidden // heads),
        mlp=max((each.inputs for each in linears), default=hidden) + routed,
        vocabulary=output.out_features if head == "policy" else _size(config, "vocab_size", 0),
        positions=_size(config, "max_position_embeddings", 0) * has_limit,
        trained_positions=_size(config, "max_position_embeddings", 0),
        tied=head == "policy" and output.weight in set(backbone(model).parameters()),
        has_experts=expert_width > 0,
        has_query_norms=any(name.endswith(".q_norm") for name, _ in model.named_modules()),
        is_encoder=is_encoder,
        can_checkpoint=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        packs=tracer.packs if tracer else True,
        trace=tracer.trace if tracer else lambda *_: None,
    )


def _config_in(folder: Path, where: str) -> Any:
    key = (folder / "config.json").read_bytes(), folder if runs_own_code(folder, where) else None
    if key not in _configs:
        config = _configs[key] = load_config(folder, where)
        if not any(name.endswith("Classification") for name in config.architectures or ()):
            config.num_labels = config.get_text_config().num_labels = 1  # as a scorer, it gets one output
    return _configs[key]


def _check_adapters(shape: ModelShape, lora: Lora, where: str) -> None:
    if not shape.linears:
        raise InputError(f"{where}: it has no linear layers for LoRA to adapt.")
    for target in lora.targets:
        if not shape.adapted([target]):
            found = ", ".join(sorted({each.name.rpartition(".")[2] for each in shape.linears}))
            raise InputError(f"{where}: lora.targets names {target}, but the model's linear layers are {found}.")


def measure(root: Path, use: ModelUse, precision: str) -> tuple[ModelShape, str]:
    """Return a model's shape and the precision of its files. Raises `InputError` if its stage could not load it.

    A model that a stage has yet to train will be stored in `precision`.
    """
    named = use.source
    while named.origin:
        named = named.origin
    where = f"{named.key}: cannot plan for {named.name}"
    config = _config_in(find_origin(root, use.source, "config"), where)
    head: Head = "scorer" if use.head == "scorer" else "policy"
    if use.new_head or use.source.trained:  # it is, or is made from, a language model
        model_class(config, "policy", where)
    if (key := (id(config), head)) not in _shapes:
        _shapes[key] = shape_of(build_empty(config, head, where), head)
    shape = _shapes[key]
    if use.learns and shape.is_encoder:
        raise InputError(f"{where}: its classifier does not score every token, so it cannot be trained as {use.name}.")
    if use.optimisation and use.optimisation.lora.rank:
        _check_adapters(shape, use.optimisation.lora, where)
    stored = _PRECISIONS.get(str(config.dtype or config.get_text_config().dtype), "fp32")
    return shape, precision if use.source.trained else stored
