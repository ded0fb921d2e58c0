"""Measures a model's shape by building it on the meta device, as a worker would hold it."""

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
from .model_shape import LinearShape, ModelShape, Task
from .tracing import Tracer, count_parameters, layers_of

_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}

# Plans ask for the same models often, so each is loaded and built once.
#: By the bytes of config.json and, for a model with its own code, its folder.
_configs: dict[tuple[bytes, Path | None], Any] = {}
#: By the `id` of a config in `_configs`, and the head.
_shapes: dict[tuple[int, Head], ModelShape] = {}


def measure(root: Path, use: ModelUse, precision: str) -> tuple[ModelShape, str]:
    """Return a model's shape and the precision of its files. Raise `InputError` if its stage could not load it.

    A model that an earlier stage has yet to train will be stored in `precision`.
    """
    original = use.source
    while original.origin:
        original = original.origin
    where = f"{original.key}: cannot plan for {original.name}"

    config = _cached_config(find_origin(root, use.source, "config"), where)
    if use.new_head or use.source.trained:
        # It is a language model, or is made from one. This raises if the architecture has none.
        model_class(config, "policy", where)

    head: Head = "scorer" if use.head == "scorer" else "policy"
    shape = _cached_shape(config, head, where)
    if use.learns and shape.is_encoder:
        raise InputError(f"{where}: its classifier does not score every token, so it cannot be trained as {use.name}.")
    if use.optimisation and use.optimisation.lora.rank:
        _check_adapters(shape, use.optimisation.lora, where)

    if use.source.trained:
        return shape, precision
    stored_dtype = config.dtype or config.get_text_config().dtype
    return shape, _PRECISIONS.get(str(stored_dtype), "fp32")


def _cached_config(folder: Path, where: str) -> Any:
    config_bytes = (folder / "config.json").read_bytes()
    code_folder = folder if runs_own_code(folder, where) else None
    key = (config_bytes, code_folder)
    if key not in _configs:
        config = load_config(folder, where)
        is_classifier = any(name.endswith("Classification") for name in config.architectures or ())
        if not is_classifier:  # as a scorer, it gets one output
            config.num_labels = 1
            config.get_text_config().num_labels = 1
        _configs[key] = config
    return _configs[key]


def _cached_shape(config: Any, head: Head, where: str) -> ModelShape:
    key = (id(config), head)
    if key not in _shapes:
        _shapes[key] = shape_of(build_empty(config, head, where), head)
    return _shapes[key]


def _check_adapters(shape: ModelShape, lora: Lora, where: str) -> None:
    """Raise `InputError` unless the model has the layers that LoRA is to adapt."""
    if not shape.linears:
        raise InputError(f"{where}: it has no linear layers for LoRA to adapt.")
    for target in lora.targets:
        if not shape.adapted_layers([target]):
            short_names = {linear.name.rpartition(".")[2] for linear in shape.linears}
            listing = ", ".join(sorted(short_names))
            raise InputError(f"{where}: lora.targets names {target}, but the model's linear layers are {listing}.")


def shape_of(model: Any, head: Head) -> ModelShape:
    """Read the sizes of a model that is on the meta device."""
    config = model.config.get_text_config()
    layers = layers_of(model)
    linears = tuple(_linear_shape(name, layer) for name, layer in linear_layers(model).items())
    input_widths = [linear.inputs for linear in linears]

    hidden = _config_size(config, "hidden_size", default=min(input_widths, default=1))
    heads = _config_size(config, "num_attention_heads", default=1)

    dense_width = max(input_widths, default=hidden)
    expert_width = _expert_width(model, hidden)
    routed_width = _config_size(config, "num_experts_per_tok", default=1) * expert_width

    if head == "policy":
        output_layer = model.get_output_embeddings()
        vocabulary = output_layer.out_features
        tied = output_layer.weight in set(backbone(model).parameters())
    else:
        vocabulary = _config_size(config, "vocab_size", default=0)
        tied = False

    is_encoder = head == "scorer" and not hasattr(model, "score")
    trained_positions = _config_size(config, "max_position_embeddings", default=0)
    has_length_limit = is_encoder or not getattr(config, "rope_parameters", None)

    # The memory of Llama's layers is known without a trace, also under our CPU kernels, which a trace would not see.
    tracer = None
    if config.model_type not in LLAMA_LIKE:
        tracer = Tracer(model, may_pack=not is_encoder)

    tensor_sizes = [parameter.numel() for parameter in model.parameters()]
    return ModelShape(
        architecture=config.model_type,
        elements=sum(tensor_sizes),
        largest_tensor=max(tensor_sizes),
        largest_layer=max((count_parameters(layer) for layer in layers), default=0),
        linears=linears,
        quantisable=sum(layer.weight.numel() for layer in quantised_layers(model).values()),
        hidden=hidden,
        layers=_config_size(config, "num_hidden_layers", default=max(1, len(layers))),
        heads=heads,
        kv_heads=_config_size(config, "num_key_value_heads", default=heads),
        head_size=_config_size(config, "head_dim", default=hidden // heads),
        mlp=dense_width + routed_width,
        vocabulary=vocabulary,
        positions=trained_positions if has_length_limit else 0,
        trained_positions=trained_positions,
        tied=tied,
        has_experts=expert_width > 0,
        has_query_norms=any(name.endswith(".q_norm") for name, _ in model.named_modules()),
        is_encoder=is_encoder,
        can_checkpoint=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        packs=tracer is None or tracer.packs,
        trace=tracer.trace if tracer else _no_trace,
    )


def _no_trace(tokens: int, element_bytes: int, task: Task) -> None:
    """Stand in for the trace of a model whose memory the formulas give."""
    return None


def _config_size(config: Any, name: str, default: int) -> int:
    """Read one of the sizes that `transformers` names alike in all configs. If layers differ, take the largest."""
    layer_configs = [config]
    if getattr(config, "is_heterogeneous", False):
        layer_configs = config.per_layer_config

    values: list[Any] = []
    for layer_config in layer_configs:
        value = getattr(layer_config, name, None)
        if isinstance(value, list | tuple):
            values.extend(value)
        else:
            values.append(value)

    sizes = [value for value in values if isinstance(value, int) and value > 0]
    return max(sizes, default=default)


def _linear_shape(name: str, layer: Any) -> LinearShape:
    rows, columns = layer.weight.shape
    if isinstance(layer, nn.Linear):
        return LinearShape(name, inputs=columns, outputs=rows)
    # GPT-2's Conv1D stores its weight transposed.
    return LinearShape(name, inputs=rows, outputs=columns)


def _expert_width(model: Any, hidden: int) -> int:
    """Return the width of one expert, or 0. A layer's experts are fused into tensors with a matrix for each."""
    widths = []
    for module in model.modules():
        if isinstance(module, nn.Conv1d):  # its weight has three dimensions too
            continue
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 3 and min(parameter.shape) > 1:
                _, rows, columns = parameter.shape
                widths.append(rows * columns // hidden)
    return min(widths, default=0)
