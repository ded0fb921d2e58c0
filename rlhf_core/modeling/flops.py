"""Counting the floating-point operations that a forward and a backward pass need."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..models.building import backbone
from ..runtime.patches.deepspeed_internals import full_shape
from ..trajectories import Group
from ..trees import Tree


def _operations_per_weight(parameter: Tensor) -> int:
    """Count two operations for the forward product, two for the input's gradient, and two if the weight has one."""
    return 6 if parameter.requires_grad else 4


def _operations_per_token(model: Any, experts_per_token: int) -> float:
    """Count a token's operations in the backbone's matrices."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    total = 0.0
    for name, parameter in backbone(model).named_parameters():
        shape = full_shape(parameter)
        if name.endswith(".packed"):  # two 4-bit weights to a byte, and 1/8 more for their scales
            weights = shape.numel() * parameter.element_size() * 16 / 9
        elif len(shape) == 3 and min(shape) > 1 and experts_per_token:  # a matrix for each expert
            weights = shape[1] * shape[2] * experts_per_token
        elif len(shape) == 2 and parameter not in embeddings:
            weights = shape.numel()
        else:
            continue
        total += weights * _operations_per_weight(parameter)
    return total


def _attention_windows(config: Any) -> list[int | None]:
    """List each attention layer's sliding window, or None where it sees all earlier tokens."""
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return [window] * config.num_hidden_layers
    window_of_type = {"full_attention": None, "sliding_attention": window}
    return [window_of_type[layer_type] for layer_type in layer_types if layer_type in window_of_type]


def _query_key_pairs(length: int, window: int | None) -> float:
    """Count the pairs of a query and a key in a causal sequence."""
    most_keys = min(length, window or length)
    return most_keys * (most_keys + 1) / 2 + (length - most_keys) * most_keys


def _pairs_in_tree(tree: Tree, window: int | None) -> float:
    """Count the pairs of a query and a key in a tree, where each token is a query once."""
    pairs = 0.0
    for run in tree.runs:
        pairs += _query_key_pairs(run.position + len(run.tokens), window) - _query_key_pairs(run.position, window)
    return pairs


class FlopCounter:
    """Counts the matrix products of one model: linear layers, chosen experts, attention and a policy's head."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.per_token = _operations_per_token(model, getattr(config, "num_experts_per_tok", None) or 0)

        self.per_trained_token = 0
        head = model.get_output_embeddings()
        if head:
            self.per_trained_token = head.in_features * head.out_features * _operations_per_weight(head.weight)

        self.windows: list[int | None] = []
        self.per_pair = 0
        heads = getattr(config, "num_attention_heads", None)
        if heads:
            self.windows = _attention_windows(config)
            head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
            # Scores and values are two products, and each has two gradients.
            self.per_pair = 12 * heads * head_size

    def _attention_operations(self, group: Group) -> float:
        prompt = len(group.prompt)
        trees = [group.tree(answer) for answer in range(len(group.answers))]
        pairs = 0.0
        for window in set(self.windows):
            in_prompt = _query_key_pairs(prompt, window)
            in_answers = sum(_pairs_in_tree(tree, window) - in_prompt for tree in trees)
            pairs += self.windows.count(window) * (in_prompt + in_answers)
        return self.per_pair * pairs

    def count(self, groups: Sequence[Group]) -> float:
        """Count the operations of learning from these groups, with each prompt once."""
        counts = []
        for group in groups:
            in_backbone = self.per_token * group.tokens
            in_head = self.per_trained_token * group.trained_tokens
            counts.append(in_backbone + in_head + self._attention_operations(group))
        return sum(counts)
