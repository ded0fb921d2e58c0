"""The balance loss of a mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balance_loss(router_logits: Sequence[Tensor], group_of: Tensor, top_k: int) -> Tensor:
    """The Switch Transformer's loss, experts x sum(share of picks x mean probability), averaged over layers.

    It is 1 when the load is even. It is taken within each group, so that it does not depend on which groups share
    a forward pass. Each of `router_logits` is [tokens, experts]; the result is [groups].
    """
    sizes = torch.bincount(group_of)[:, None]
    layers = []
    for logits in router_logits:
        probs = logits.float().softmax(-1)
        picks = torch.zeros_like(probs).scatter(1, probs.topk(top_k).indices, 1 / top_k)
        share, mean = (x.new_zeros(len(sizes), x.shape[1]).index_add(0, group_of, x) / sizes for x in (picks, probs))
        layers.append(probs.shape[1] * (share * mean).sum(-1))
    return torch.stack(layers).mean(0)
