"""The bytes that a pass through a model takes beyond its weights. `width` is the bytes of one number.

A model's layers are measured by its `trace`. The formulas here are those of Llama's layer, and also stand in for a
layer that cannot be traced.
"""

import math
from dataclasses import dataclass

from ...models.architectures import LLAMA_LIKE
from ..measure.model_shape import ModelShape, Task
from ..workload import BatchShape, PlannedModel
from .footprints import Conditions

#: Logits that `modeling.vocabulary` makes at one time, on a CPU and on a GPU.
CHUNK_ELEMENTS = {False: 2**25, True: 2**27}
#: The same for `modeling.cpu.logits`.
KERNEL_CHUNK_ELEMENTS = 2**26


@dataclass(frozen=True)
class Pass:
    """One forward pass of one rank."""

    tokens: float
    answer_tokens: float
    #: Tokens in a row.
    span: int


def largest_passes(shape: ModelShape, batch: BatchShape, ranks: int, budget: int) -> list[Pass]:
    """Return a call's first forward pass and, if it needs more than one, those of the rest that may be the largest.

    Answers are packed up to the budget. A longer one runs alone, as does a longer group that must stay whole.
    """

    def one(tokens: float, span: int) -> Pass:
        return Pass(tokens, min(tokens, max(batch.answers * batch.answer, tokens * batch.answer_share)), span)

    span = min(batch.sequence, shape.positions or batch.sequence)
    rows = math.ceil(batch.groups / ranks) * batch.answers
    longest = span * (batch.answers if batch.stays_whole else 1)
    if shape.packs:
        longest = min(longest, batch.longest)
        total = batch.tokens_per_rank(ranks)
    else:  # one row for each answer
        total = rows * span
    passes = [one(max(longest, min(total, budget)), span)]
    if total > passes[0].tokens:  # the first is short of the budget by half a group, on average
        passes.append(one(max(longest, min(total - passes[0].tokens + batch.mean / 2, budget)), span))
        if not shape.packs and batch.mean_sequence < span:  # a scan pads each row to whole chunks, so short ones cost
            passes.append(one(min(rows * batch.mean_sequence, budget), batch.mean_sequence))
    return passes


def _llama_saves(shape: ModelShape, conditions: Conditions, adapters: bool) -> float:
    """Bytes per token that Llama's layer keeps for the backward pass."""
    width, is_fused = conditions.width, conditions.has_kernels and shape.architecture in LLAMA_LIKE
    queries_and_keys = (shape.heads + shape.kv_heads) * shape.head_size
    # Our RMSNorm keeps its input. The stock one keeps that in fp32, and the normalised value if its weight learns.
    norm = width if is_fused else 4 + width * (not adapters)
    norms = 2 * (norm + width) * shape.hidden + norm * queries_and_keys * shape.has_query_norms
    # Values are as large as keys, and attention's output as the queries.
    return norms + 2 * width * queries_and_keys + (3 if is_fused else 4) * width * shape.mlp


def _attention_copies(shape: ModelShape, conditions: Conditions) -> float:
    """Bytes per token that our packed attention keeps beyond its inputs and its output, where it has no kernel."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    if conditions.on_gpu:  # in fp32, keys and values are repeated for every head
        return 4 * (3 * queries - 2 * keys) * (conditions.width == 4)
    return 8 * (queries + keys) * (conditions.width == 2 and not conditions.has_kernels)


def working_per_token(shape: ModelShape, span: int, width: int) -> float:
    """Bytes per token that exist only while one layer computes, without gradients."""
    if layers := shape.trace(span, width, "score"):
        return max(layer.peak for layer in layers) / span
    return width * (3 * shape.mlp + 4 * shape.hidden) + 8 * shape.hidden


def learning_per_token(
    shape: ModelShape, span: int, conditions: Conditions, adapters: bool, checkpoints: bool
) -> float:
    """Bytes per token at the peak of a forward and backward pass."""
    width = conditions.width
    working = working_per_token(shape, span, width)
    if layers := shape.trace(span, width, "adapt" if adapters else "train"):
        saved = [layer.kept / span for layer in layers]
        working = max(working, *((layer.peak - layer.kept) / span for layer in layers))
    else:
        saved = [_llama_saves(shape, conditions, adapters)] * shape.layers
    copies = _attention_copies(shape, conditions) * shape.packs
    if checkpoints:  # each layer keeps its input, and one at a time is computed again
        return checkpointed_per_token(shape, width) + max(saved) + copies + working
    return sum(saved) + len(saved) * copies + working


def checkpointed_per_token(shape: ModelShape, width: int) -> float:
    """Bytes per token that gradient checkpointing keeps: each layer's input."""
    return shape.layers * width * shape.hidden


def logit_bytes(shape: ModelShape, answer_tokens: float, conditions: Conditions) -> float:
    """Peak bytes of logits: two chunks and a log-softmax in fp32 or, with our kernels, a chunk and a head's copy."""
    elements, on_gpu = answer_tokens * shape.vocabulary, conditions.on_gpu
    if conditions.has_kernels:
        return 2 * (min(elements, KERNEL_CHUNK_ELEMENTS) + shape.embedding)
    return 8 * elements if elements <= CHUNK_ELEMENTS[on_gpu] else 12 * CHUNK_ELEMENTS[on_gpu]


def cache_per_row(shape: ModelShape, tokens: int, width: int) -> float:
    """Bytes that a sampler keeps for one row: the keys and values of attention layers, and the state of any others."""
    if layers := shape.trace(tokens, width, "sample"):
        return sum(layer.kept for layer in layers)
    return tokens * 2 * shape.layers * shape.kv_heads * shape.head_size * width


def is_guessed(model: PlannedModel) -> bool:
    """Whether Llama's formulas stand in for the layers of another architecture."""
    task: Task = "sample" if model.kind == "sampler" else "train" if model.learns else "score"
    shape = model.shape
    span = min(model.reads.sequence, shape.positions or model.reads.sequence)
    return shape.architecture not in LLAMA_LIKE and shape.trace(span, 2, task) is None
