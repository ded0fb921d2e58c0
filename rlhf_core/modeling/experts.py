"""The load-balancing loss of a mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .packing import Batch


def _sum_by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """Sum [distinct tokens, experts] over each answer and its prompt, into [answers, experts]."""
    most_parts = 2 * len(batch.parts)  # at most, each answer has a prompt of its own
    by_part = values.new_zeros(most_parts, values.shape[1]).index_add(0, batch.part_of, values)
    return by_part[batch.parts].sum(1)


def balance_loss(router_logits: Sequence[Tensor], batch: Batch, top_k: int) -> Tensor:
    """Compute the Switch Transformer's loss, experts x sum(share of picks x mean probability), averaged over layers.

    It is 1 when the load is even. It is taken within each answer and its prompt, so that it does not depend on which
    answers share a forward pass. Each of `router_logits` is [distinct tokens, experts]; the result is [answers].
    """
    token_counts = _sum_by_sequence(torch.ones_like(batch.part_of)[:, None], batch)

    layer_losses = []
    for logits in router_logits:
        probs = logits.float().softmax(-1)
        picks = torch.zeros_like(probs).scatter(1, probs.topk(top_k).indices, 1 / top_k)
        share_of_picks = _sum_by_sequence(picks, batch) / token_counts
        mean_probs = _sum_by_sequence(probs, batch) / token_counts
        expert_count = probs.shape[1]
        layer_losses.append(expert_count * (share_of_picks * mean_probs).sum(-1))
    return torch.stack(layer_losses).mean(0)
