"""Says why a stage does not fit, judging by what fills the memory that is shortest."""

from collections.abc import Callable, Sequence

from .memory.footprints import ACTIVATIONS, AGENTS, CUDA_CONTEXT, FRAGMENTATION, KV_CACHE, PROCESS, RETAINED
from .memory.sampler_memory import agents_per_engine
from .memory.usage import ANSWER_CACHE, ANSWERS, NODE, STORED_ANSWERS, MemoryItem
from .search.forecast import Forecast
from .workload import PlannedModel

#: Puts one cause into words, given the largest item that it accounts for.
Explainer = Callable[[Forecast, MemoryItem], str]

#: These items follow from the others, or from no setting.
_OVERHEADS = (FRAGMENTATION, RETAINED, CUDA_CONTEXT, PROCESS)


def explain_cause(forecast: Forecast, items: Sequence[MemoryItem]) -> str:
    """Say which property of the job takes most of these items' memory, and which setting changes it."""
    items_by_cause: dict[Explainer, list[MemoryItem]] = {}
    for item in items:
        explainer = _cause_of(item)
        if explainer:
            items_by_cause.setdefault(explainer, []).append(item)

    def bytes_of_cause(explainer: Explainer) -> int:
        return sum(item.size for item in items_by_cause[explainer])

    main_cause = max(items_by_cause, key=bytes_of_cause)
    largest_item = max(items_by_cause[main_cause], key=lambda item: item.size)
    return main_cause(forecast, largest_item)


def _cause_of(item: MemoryItem) -> Explainer | None:
    if item.what in (ANSWERS, STORED_ANSWERS):
        return _explain_many_answers
    if item.what in (ACTIVATIONS, ANSWER_CACHE):
        return _explain_long_rows
    if item.what == AGENTS:
        return _explain_many_agents
    if item.what == KV_CACHE:
        return _explain_cache
    if item.role == NODE or item.what in _OVERHEADS:
        return None
    return _explain_large_model


def _model_of(forecast: Forecast, item: MemoryItem) -> PlannedModel:
    return next(model for model in forecast.workload.models if model.name == item.role)


def _explain_many_answers(forecast: Forecast, _: MemoryItem) -> str:
    sampler = forecast.workload.sampler
    assert sampler
    return (
        f"The cause is the number of answers: the driver holds {sampler.held.answers:,} of up to "
        f"{sampler.reads.longest_answer:,} tokens at a time. Lower {sampler.held.setting} or max_new_tokens."
    )


def _explain_many_agents(forecast: Forecast, item: MemoryItem) -> str:
    agents = agents_per_engine(_model_of(forecast, item), forecast.cluster.roles.sampler, forecast.conditions)
    return f"The cause is the agents: each engine of the sampler runs {agents:,} at once. Lower agents_at_once."


def _explain_long_rows(forecast: Forecast, item: MemoryItem) -> str:
    model = _model_of(forecast, item)
    batch = model.main_batch
    if batch.stays_whole and batch.answers > 1:
        unit = "pair"
        tokens = batch.longest_group
    else:
        unit = "row"
        tokens = batch.longest_sequence

    role = getattr(forecast.cluster.roles, model.role)
    if model.pads_branches and role.micro_batch_tokens <= batch.sequences * tokens:
        return (
            f"The cause is the agent's branches: the {model.name} runs on padded batches, so an episode may take "
            f"{batch.sequences} rows of {batch.longest_sequence:,} tokens on one device. Lower max_turns or "
            "max_new_tokens."
        )
    if model.kind != "sampler" and role.micro_batch_tokens > tokens:
        setting = f"roles.{model.role}.micro_batch_tokens"
        return f"The cause is the micro-batch of {role.micro_batch_tokens:,} tokens. Lower {setting}."
    return (
        f"The cause is the length: the {model.name} takes a {unit} of {tokens:,} tokens on one device, however many "
        f"devices there are. Lower {model.reads.length_setting}."
    )


def _explain_cache(forecast: Forecast, item: MemoryItem) -> str:
    model = _model_of(forecast, item)
    role = forecast.cluster.roles.sampler
    layout = role.layout()
    if role.engine == "vllm" and forecast.conditions.on_gpu:
        return (
            f"The cause is the sampler's cache: vLLM takes {layout.memory_share:.0%} of a GPU, and needs "
            f"room for a row of {model.max_length:,} tokens. Lower roles.sampler.memory_share or max_new_tokens."
        )
    return (
        f"The cause is the sampler's cache for up to {layout.batch_size:,} rows of {model.reads.longest_sequence:,} "
        "tokens. Lower roles.sampler.batch_size or max_new_tokens."
    )


def _explain_large_model(forecast: Forecast, item: MemoryItem) -> str:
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
