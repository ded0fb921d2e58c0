"""Naming why a stage does not fit, from what fills the memory that is shortest."""

from collections.abc import Callable, Sequence

from .memory.usage import ANSWERS, STORED_ANSWERS, Item
from .search.forecast import Forecast
from .workload import PlannedModel


def _length_setting(model: PlannedModel) -> str:
    return "max_new_tokens" if model.reads.is_sampled else "data.max_length"


def _many_answers(forecast: Forecast, _: Item) -> str:
    assert forecast.workload.sampler
    held, length = forecast.workload.sampler.held, forecast.workload.sampler.reads.answer
    return (
        f"The cause is the number of answers: the driver holds {held.answers:,} of up to {length:,} tokens at a time. "
        f"Lower {held.setting} or max_new_tokens."
    )


def _model_of(forecast: Forecast, item: Item) -> PlannedModel:
    return next(model for model in forecast.workload.models if model.name == item.role)


def _long_rows(forecast: Forecast, item: Item) -> str:
    model = _model_of(forecast, item)
    batch = model.learns[0] if model.learns else model.reads
    role = getattr(forecast.cluster.roles, model.role)
    unit, tokens = ("pair", batch.longest) if batch.stays_whole and batch.answers > 1 else ("row", batch.sequence)
    if model.kind != "sampler" and role.micro_batch_tokens > tokens:
        setting = f"roles.{model.role}.micro_batch_tokens"
        return f"The cause is the micro-batch of {role.micro_batch_tokens:,} tokens. Lower {setting}."
    return (
        f"The cause is the length: the {model.name} takes a {unit} of {tokens:,} tokens on one device, however many "
        f"devices there are. Lower {_length_setting(model)}."
    )


def _cache(forecast: Forecast, item: Item) -> str:
    model = _model_of(forecast, item)
    role = forecast.cluster.roles.sampler
    if role.engine == "vllm" and forecast.conditions.on_gpu:
        return (
            f"The cause is the sampler's cache: vLLM takes {role.layout().memory_share:.0%} of a GPU, and needs "
            f"room for a row of {model.max_length:,} tokens. Lower roles.sampler.memory_share or max_new_tokens."
        )
    return (
        f"The cause is the sampler's cache for up to {role.layout().batch_size:,} rows of {model.reads.sequence:,} "
        "tokens. Lower roles.sampler.batch_size or max_new_tokens."
    )


def _large_model(forecast: Forecast, item: Item) -> str:
    model = _model_of(forecast, item)
    size = f"{model.shape.elements / 1e9:,.1f}B parameters"
    if model.kind != "sampler" or not forecast.conditions.on_gpu:
        return f"The cause is the size of the {model.name}, which has {size}. Add devices, or take a smaller model."
    if forecast.cluster.roles.sampler.engine != "vllm":
        return f"The cause is the built-in sampler, which holds all {size} on each GPU. vLLM can split them."
    return (
        f"The cause is the size of the sampler, which splits {size} over the GPUs of one node. "
        "Take larger GPUs, more of them on a node, or a smaller model."
    )


_CAUSES = {
    ANSWERS: _many_answers,
    STORED_ANSWERS: _many_answers,
    "activations": _long_rows,
    "KV cache": _cache,
    "one answer's cache": _long_rows,
}
#: They follow from the other items, or from no setting.
_OVERHEADS = ("fragmentation", "freed, but kept by the allocator", "CUDA context and communication", "process")


def cause(forecast: Forecast, items: Sequence[Item]) -> str:
    """Say which property of the job takes most of these items' memory, and which setting changes it."""
    by_cause: dict[Callable[[Forecast, Item], str], list[Item]] = {}
    for item in items:
        if item.what in _CAUSES or (item.role != "node" and item.what not in _OVERHEADS):
            by_cause.setdefault(_CAUSES.get(item.what, _large_model), []).append(item)
    explain = max(by_cause, key=lambda explain: sum(item.size for item in by_cause[explain]))
    return explain(forecast, max(by_cause[explain], key=lambda item: item.size))
