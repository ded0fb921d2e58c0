"""Counting the floating-point operations that a forward and a backward pass need."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..models.building import backbone
from ..trajectories import Group


def _products_per_token(model: Any, experts_per_token: int) -> float:
    """Count a token's operations in the backbone's matrices: a forward product, and one for each gradient."""
    looked_up = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    total = 0.0
    for name, parameter in backbone(model).named_parameters():
        shape = getattr(parameter, "ds_shape", parameter.shape)
        if name.endswith(".packed"):  # two 4-bit weights to a byte, and 1/8 more for their scales
            weights = shape.numel() * parameter.element_size() * 16 / 9
        elif len(shape) == 3 and min(shape) > 1 and experts_per_token:
            weights = shape[1] * shape[2] * experts_per_token
        elif len(shape) == 2 and parameter not in looked_up:
            weights = shape.numel()
        else:
            continue
        total += weights * (6 if parameter.requires_grad else 4)
    return total


def _attention_windows(config: Any) -> list[int | None]:
    """List each attention layer's sliding window, or None where it sees all earlier tokens."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * config.num_hidden_layers
    known = {"full_attention": None, "sliding_attention": window}
    return [known[kind] for kind in kinds if kind in known]


def _pairs(length: int, window: int | None) -> float:
    """Count the pairs of a query and a key in a causal sequence."""
    seen = min(length, window or length)
    return seen * (seen + 1) / 2 + (length - seen) * seen


class FlopCounter:
    """Counts the matrix products of one model: linear layers, chosen experts, attention and a policy's head."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.per_token = _products_per_token(model, getattr(config, "num_experts_per_tok", None) or 0)
        self.per_trained_token = 0
        if head := model.get_output_embeddings():
            self.per_trained_token = head.in_features * head.out_features * (6 if head.weight.requires_grad else 4)
        heads = getattr(config, "num_attention_heads", None)
        self.windows = _attention_windows(config) if heads else []
        # Scores and values are two products, and each has two gradients.
        self.per_pair = 12 * heads * (getattr(config, "head_dim", None) or config.hidden_size // heads) if heads else 0

    def _attention(self, group: Group) -> float:
        prompt = len(group.prompt)
        pairs = 0.0
        for window in set(self.windows):
            in_prompt = _pairs(prompt, window)
            in_answers = sum(_pairs(prompt + len(answer), window) - in_prompt for answer in group.answers)
            pairs += self.windows.count(window) * (in_prompt + in_answers)
        return self.per_pair * pairs

    def count(self, groups: Sequence[Group]) -> float:
        """Count the operations of learning from these groups, with each prompt once."""
        return sum(
            self.per_token * group.tokens + self.per_trained_token * group.trained_tokens + self._attention(group)
            for group in groups
        )
