"""The start-up check that decides whether a model may use the packed layout.

It runs a few random tokens through the model twice, padded and packed, and compares the results.
"""

import re
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, first_line
from ..trajectories import Group
from .attention import UnsupportedAttention
from .networks import Network

#: Rounding stays well below these relative errors, and a token that sees the wrong tokens lands well above.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the median relative error over tokens. A median ignores a token that rounding routes to another expert."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return float(errors.median())


def _why_not_packed(network: Network, groups: list[Group], expected: Tensor, dtype: torch.dtype) -> str | None:
    """Run the groups packed, and return why the result cannot be trusted. None means that it can."""
    config = network.model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    other_types = layer_types - {"full_attention", "sliding_attention"}
    if other_types:
        return f"it has layers of kind {', '.join(sorted(other_types))}"

    batch = network.batch(groups, expected.device)
    try:
        hidden = network.probe(batch).hidden
    except UnsupportedAttention as reason:
        return str(reason)
    except (TypeError, KeyError, ValueError, AttributeError, RuntimeError) as error:
        return f"its code does not take a custom attention ({first_line(error)})"

    calls = batch.inputs["rlhf_attention"].calls
    window_of_layer = dict(calls)
    if len(window_of_layer) < len(calls):
        return "it runs a layer several times"
    if len(window_of_layer) != config.num_hidden_layers:
        return "not every layer is an attention layer that can be replaced"

    has_window = bool(getattr(config, "sliding_window", None))
    if layer_types:
        has_window = "sliding_attention" in layer_types
    if has_window and not any(window_of_layer.values()):
        return "its sliding window is not passed to attention"

    if _relative_error(hidden, expected) <= TOLERANCE[dtype]:  # which NaN is not
        return None
    return "its packed outputs differ from its plain ones"


def _candidate_scales(config: Any) -> list[float]:
    """List the factors that a model might multiply its logits by: 1, and its config's scales and their inverses."""
    scales = []
    for key, value in config.to_dict().items():
        if re.search("scal|multiplier", key) and isinstance(value, int | float) and value != 0:
            scales.append(value)
    inverses = [1 / scale for scale in scales]
    return [1.0, *scales, *inverses]


def _match_logits(policy: Any, hidden: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Set the scale of the policy's head so that it gives the model's own logits. Returns whether any scale does."""
    head = policy.head
    if expected.shape[-1] != head.out_features:
        return False

    def try_scale(scale: float) -> float:
        head.scale = scale
        return _relative_error(head.logits(hidden), expected)

    if try_scale(head.scale) <= tolerance:
        return True
    best = min(_candidate_scales(policy.model.config.get_text_config()), key=try_scale)
    return try_scale(best) <= tolerance


def _probe_groups(vocabulary_size: int) -> list[Group]:
    """Make two small groups of random tokens, the same ones every time."""
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> list[int]:
        return torch.randint(vocabulary_size, (count,), generator=generator).tolist()

    return [Group(tokens(2), [tokens(2)]), Group(tokens(3), [tokens(2), tokens(4)])]


@torch.no_grad()
def choose_layout(network: Network, device: torch.device, dtype: torch.dtype) -> str | None:
    """Turn packing on if it gives the model's own results. Otherwise return why the padded layout stays."""
    groups = _probe_groups(network.model.config.get_text_config().vocab_size)
    name = type(network.model).__name__

    network.use_packing(False)
    padded = network.probe(network.batch(groups, device))
    if not padded.hidden.isfinite().all():
        raise InputError(f"{name} gives NaN or infinite outputs in {dtype}: check its weights, or raise `precision`.")
    if padded.logits is not None and not _match_logits(network, padded.hidden, padded.logits, TOLERANCE[dtype]):
        raise InputError(f"{name} transforms its logits in a way that is not supported.")

    network.use_packing(True)
    reason = _why_not_packed(network, groups, padded.hidden, dtype)
    network.use_packing(reason is None)
    return reason
