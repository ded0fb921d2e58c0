"""The bytes that a pass through a model takes beyond its weights. `width` is the bytes of one number."""

from dataclasses import dataclass

from ..models.architectures import LLAMA_LIKE
from .footprints import Conditions
from .model_shape import Shape
from .workload import Batch

#: Logits that `modeling.vocabulary` makes at one time, on a CPU and on a GPU.
CHUNK_ELEMENTS = {False: 2**25, True: 2**27}
#: The same for `modeling.cpu.logits`.
KERNEL_CHUNK_ELEMENTS = 2**26


@dataclass(frozen=True)
class Pass:
    """One forward pass of one rank."""

    tokens: float
    answer_tokens: float
    #: Tokens that one token attends to.
    span: int


def largest_passes(shape: Shape, batch: Batch, ranks: int, budget: int) -> list[Pass]:
    """Return a call's first forward pass and, if it needs more than one, the largest of the rest.

    Groups are packed up to the budget, and a longer one runs alone.
    """
    span = min(batch.sequence, shape.positions or batch.sequence)
    longest, total = min(batch.longest, batch.answers * span), batch.tokens_per_rank(ranks)
    if shape.eager_attention or shape.is_encoder:  # padded, with one row for each answer
        longest, total = batch.answers * span, -(-batch.groups // ranks) * batch.answers * span
    sizes = [max(longest, min(total, budget))]
    if total > sizes[0]:  # the first is short of the budget by half a group, on average
        sizes.append(max(longest, min(total - sizes[0] + batch.mean / 2, budget)))
    return [Pass(n, min(n, max(batch.answers * batch.answer, n * batch.answer_share)), span) for n in sizes]


def _scores(shape: Shape, span: int, width: int) -> int:
    """Bytes per token of eager attention: the scores, their softmax in fp32, and that softmax converted back."""
    return shape.heads * span * (4 + 2 * width) if shape.eager_attention else 0


def saved_per_token(shape: Shape, span: int, conditions: Conditions, adapters: bool) -> float:
    """Bytes per token that one layer keeps for the backward pass."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    width, is_fused = conditions.width, conditions.has_kernels and shape.architecture in LLAMA_LIKE
    # LayerNorm and our own RMSNorm keep their input, and the next matrix their output.
    if not shape.gated or is_fused:
        norm = 2 * width
    else:  # RMSNorm keeps its input in fp32, and the normalised value if its weight learns
        norm = 4 + width + (0 if adapters else 4 if shape.architecture.startswith("gemma") else width)
    norms = (4 if shape.architecture in ("gemma2", "gemma3_text") else 2) * norm * shape.hidden
    if shape.architecture.startswith(("qwen3", "gemma3", "olmo")):
        norms += (norm - width) * (queries + keys)
    # Queries, keys, values and the output. In fp32 a GPU repeats keys and values for every head.
    attention = 5 * width * queries if conditions.on_gpu and width == 4 else 2 * width * (queries + keys)
    if width == 2 and not (conditions.on_gpu or conditions.has_kernels):  # a copy of them in fp32
        attention += 8 * (queries + keys)
    # GPT-2's GELU is written out in Python, so each of its steps is kept.
    copies = 3 if is_fused else 4 if shape.gated else 5 if shape.activation in ("gelu_new", "gelu_fast") else 2
    mlp = width * (copies * shape.mlp + 2 * shape.experts_per_token * shape.hidden)
    return norms + attention + mlp + _scores(shape, span, width)


def working_per_token(shape: Shape, span: int, width: int) -> float:
    """Bytes per token that exist only while one layer computes, forwards or backwards."""
    routed = 2 * shape.experts_per_token * shape.hidden
    return width * (3 * shape.mlp + 4 * shape.hidden + routed) + 8 * shape.hidden + _scores(shape, span, width)


def logit_bytes(shape: Shape, answer_tokens: float, conditions: Conditions) -> float:
    """Peak bytes of logits: two chunks and a log-softmax in fp32 or, with our kernels, a chunk and a head's copy."""
    elements, on_gpu = answer_tokens * shape.vocabulary, conditions.on_gpu
    if conditions.has_kernels:
        return 2 * (min(elements, KERNEL_CHUNK_ELEMENTS) + shape.embedding)
    return 8 * elements if elements <= CHUNK_ELEMENTS[on_gpu] else 12 * CHUNK_ELEMENTS[on_gpu]


def cache_per_token(shape: Shape, width: int) -> int:
    return 2 * shape.layers * shape.kv_heads * shape.head_size * width
