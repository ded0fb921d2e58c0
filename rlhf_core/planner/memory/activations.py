"""Counts the bytes that a pass through a model takes beyond its weights.

A model's layers are measured by its `trace`. The formulas here are those of Llama's layer, and also stand in for a
layer that cannot be traced.
"""

from dataclasses import dataclass

from ...models.architectures import LLAMA_LIKE
from ..measure.model_shape import ModelShape, Task
from ..workload import BatchShape, PlannedModel
from .footprints import Conditions

# Copies of limits in modules that import torch. A test keeps them equal.
#: The logits that `modeling.vocabulary` makes at one time.
CHUNK_ELEMENTS_CPU = 2**25
CHUNK_ELEMENTS_DEVICE = 2**27
#: The same for `modeling.cpu.logits`.
KERNEL_CHUNK_ELEMENTS = 2**26
#: The keys that `modeling.spans` lets attention gather for each token of a pack with branches.
KEYS_PER_TOKEN = 2


@dataclass(frozen=True)
class ForwardPass:
    """The size of one micro-batch on one rank."""

    tokens: float
    #: Those of its tokens that are in answers, and so need logits.
    answer_tokens: float
    #: The tokens in each of its rows.
    row_tokens: int
    #: Whether its answers may branch.
    has_branches: bool = False


def largest_passes(shape: ModelShape, batch: BatchShape, ranks: int, micro_batch_tokens: int) -> list[ForwardPass]:
    """Return a call's first forward pass, followed by the later passes that may need the most memory.

    Answers are packed up to the size of a micro-batch. A longer answer runs alone, as does a longer group that must
    stay whole. Without packing, each sequence of an answer that branches is a row, and any may be the longest.
    """
    longest_row = shape.clip_length(batch.longest_sequence)
    rows = batch.groups_per_rank(ranks) * batch.answers * batch.sequences

    # This many tokens cannot be split between passes.
    indivisible = longest_row
    if batch.stays_whole:
        indivisible *= batch.answers

    if shape.packs:
        indivisible = min(indivisible, batch.longest_group)
        rank_tokens = batch.tokens_per_rank(ranks)
    else:  # each sequence has a row of its own
        indivisible *= batch.sequences
        rank_tokens = rows * longest_row

    first_tokens = max(indivisible, min(rank_tokens, micro_batch_tokens))
    passes = [_forward_pass(batch, first_tokens, longest_row)]
    if rank_tokens <= first_tokens:
        return passes

    # On average, the first pass is short of a full micro-batch by half a group.
    tokens_left = rank_tokens - first_tokens + batch.mean_group / 2
    second_tokens = max(indivisible, min(tokens_left, micro_batch_tokens))
    passes.append(_forward_pass(batch, second_tokens, longest_row))

    if not shape.packs and batch.mean_sequence < longest_row:
        # A scan pads each row to whole chunks, so many short rows can cost more than a few long ones.
        short_rows_tokens = min(rows * batch.mean_sequence, micro_batch_tokens)
        passes.append(_forward_pass(batch, short_rows_tokens, batch.mean_sequence))
    return passes


def _forward_pass(batch: BatchShape, tokens: float, row_tokens: int) -> ForwardPass:
    """Describe a pass of this many tokens, with as many answer tokens as it is likely to have at most."""
    in_longest_group = batch.answers * batch.longest_answer
    in_average_groups = tokens * batch.answer_share
    answer_tokens = min(tokens, max(in_longest_group, in_average_groups))
    return ForwardPass(tokens, answer_tokens, row_tokens, has_branches=batch.sequences > 1)


def working_per_token(shape: ModelShape, row_tokens: int, element_bytes: int) -> float:
    """Return the bytes per token that exist only while one layer computes, without gradients."""
    layers = shape.trace(row_tokens, element_bytes, "score")
    if layers:
        return max(layer.peak for layer in layers) / row_tokens

    mlp = 3 * element_bytes * shape.mlp
    hidden_states = 4 * element_bytes * shape.hidden
    norm_in_fp32 = 2 * 4 * shape.hidden
    return mlp + hidden_states + norm_in_fp32


def learning_per_token(
    shape: ModelShape, row_tokens: int, conditions: Conditions, has_adapters: bool, checkpoints: bool
) -> float:
    """Return the bytes per token at the peak of a forward and backward pass."""
    element_bytes = conditions.element_bytes
    working = working_per_token(shape, row_tokens, element_bytes)

    task: Task = "adapt" if has_adapters else "train"
    layers = shape.trace(row_tokens, element_bytes, task)
    if layers:
        saved_by_layer = [layer.kept / row_tokens for layer in layers]
        backward_working = max(layer.peak - layer.kept for layer in layers) / row_tokens
        working = max(working, backward_working)
    else:
        saved_by_layer = [_saved_by_llama_layer(shape, conditions, has_adapters)] * shape.layers

    attention_copies = _attention_copies(shape, conditions)
    if checkpoints:  # each layer keeps its input, and one layer at a time is computed again
        layer_inputs = checkpointed_per_token(shape, element_bytes)
        return layer_inputs + max(saved_by_layer) + attention_copies + working
    return sum(saved_by_layer) + len(saved_by_layer) * attention_copies + working


def _saved_by_llama_layer(shape: ModelShape, conditions: Conditions, has_adapters: bool) -> float:
    """Return the bytes per token that Llama's layer keeps for the backward pass."""
    element_bytes = conditions.element_bytes
    is_fused = conditions.has_kernels and shape.architecture in LLAMA_LIKE
    queries_and_keys = (shape.heads + shape.kv_heads) * shape.head_size

    if is_fused:  # our RMSNorm keeps its input
        norm_bytes = element_bytes
    elif has_adapters:  # the stock one keeps its input in fp32
        norm_bytes = 4
    else:  # and also the normalised value, since its weight learns
        norm_bytes = 4 + element_bytes

    # The layer has two norms, and the linear layers after each keep its output.
    layer_norms = 2 * (norm_bytes + element_bytes) * shape.hidden
    query_norms = norm_bytes * queries_and_keys if shape.has_query_norms else 0
    # Values are as large as keys, and attention's output is as large as the queries.
    attention = 2 * element_bytes * queries_and_keys
    mlp_tensors = 3 if is_fused else 4
    mlp = mlp_tensors * element_bytes * shape.mlp
    return layer_norms + query_norms + attention + mlp


def _attention_copies(shape: ModelShape, conditions: Conditions) -> float:
    """Return the bytes per token that our packed attention keeps beyond its inputs and output, if it has no kernel."""
    if not shape.packs:
        return 0
    queries = shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size

    if conditions.on_gpu and not conditions.is_16_bit:  # keys and values are repeated for every head
        return 4 * (3 * queries - 2 * keys)
    if not conditions.on_gpu and conditions.is_16_bit and not conditions.has_kernels:  # it computes in fp32
        return 2 * 4 * (queries + keys)
    return 0


def gathered_per_token(shape: ModelShape, conditions: Conditions, checkpoints: bool) -> float:
    """Return the bytes per token of the further keys and values that attention keeps for the contexts of branches."""
    if not shape.packs or conditions.has_kernels:
        return 0
    heads = shape.kv_heads
    if conditions.on_gpu and not conditions.is_16_bit:
        heads = shape.heads
    element_bytes = conditions.element_bytes if conditions.on_gpu else 4
    layers = 1 if checkpoints else shape.layers
    return layers * (KEYS_PER_TOKEN - 1) * 2 * heads * shape.head_size * element_bytes


def checkpointed_per_token(shape: ModelShape, element_bytes: int) -> float:
    """Return the bytes per token that gradient checkpointing keeps, which are each layer's input."""
    return shape.layers * element_bytes * shape.hidden


def logit_bytes(shape: ModelShape, answer_tokens: float, conditions: Conditions) -> float:
    """Return the most bytes that logits take at one time. They are made a chunk at a time."""
    elements = answer_tokens * shape.vocabulary
    if conditions.has_kernels:  # our kernels work in bf16
        chunk = min(elements, KERNEL_CHUNK_ELEMENTS)
        copy_of_head = shape.embedding
        return 2 * (chunk + copy_of_head)

    chunk = CHUNK_ELEMENTS_DEVICE if conditions.on_gpu else CHUNK_ELEMENTS_CPU
    if elements <= chunk:  # the logits and their log-softmax, in fp32
        return 2 * 4 * elements
    return 3 * 4 * chunk  # two chunks and a log-softmax


def cache_per_row(shape: ModelShape, tokens: int, element_bytes: int) -> float:
    """Return the bytes that a sampler keeps for one row: attention's keys and values, and any other layer's state."""
    layers = shape.trace(tokens, element_bytes, "sample")
    if layers:
        return sum(layer.kept for layer in layers)

    keys_and_values = 2 * shape.kv_heads * shape.head_size
    return tokens * shape.layers * keys_and_values * element_bytes


def is_guessed(model: PlannedModel) -> bool:
    """Check whether Llama's formulas stand in for the layers of another architecture."""
    shape = model.shape
    if shape.architecture in LLAMA_LIKE:
        return False

    task: Task
    if model.kind == "sampler":
        task = "sample"
    elif model.learns:
        task = "train"
    else:
        task = "score"
    return shape.trace(shape.clip_length(model.reads.longest_sequence), 2, task) is None
