"""The start-up check that decides whether a model may use the packed layout."""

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


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The median relative error over tokens. The median ignores a token that rounding routes to another expert."""
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-12)).median())


def _why_not_packed(network: Network, groups: list[Group], expected: Tensor, dtype: torch.dtype) -> str | None:
    config = network.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of kind {', '.join(sorted(other))}"
    batch = network.batch(groups, expected.device)
    try:
        (hidden,) = network.probe(batch)
    except UnsupportedAttention as reason:
        return str(reason)
    except (TypeError, KeyError, ValueError, AttributeError, RuntimeError) as error:
        return f"its code does not take a custom attention ({first_line(error)})"
    calls = batch.inputs["rlhf_attention"].calls
    windows = dict(calls).values()
    if len(windows) < len(calls):
        return "it runs a layer several times"
    if len(windows) != config.num_hidden_layers:
        return "not every layer is an attention layer that can be replaced"
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and not any(windows):
        return "its sliding window is not passed to attention"
    if not _error(hidden, expected) <= TOLERANCE[dtype]:
        return "its packed outputs differ from its plain ones"
    return None


def _match_logits(policy: Any, hidden: Tensor, own: Tensor, tolerance: float) -> bool:
    """Make the policy's head give the model's `own` logits, if need be by another factor that the config names."""
    head, settings = policy.head, policy.model.config.get_text_config().to_dict()
    named = [x for key, x in settings.items() if re.search("scal|multiplier", key) and isinstance(x, int | float) and x]

    def error_with(scale: float) -> float:
        head.scale = scale
        return _error(head.logits(hidden), own)

    if own.shape[-1] != head.out_features:
        return False
    if error_with(head.scale) <= tolerance:
        return True
    return error_with(min([1.0, *named, *(1 / x for x in named)], key=error_with)) <= tolerance


@torch.no_grad()
def choose_layout(network: Network, device: torch.device, dtype: torch.dtype) -> str | None:
    """Turn packing on if it gives the model's own results. Otherwise return why the plain layout stays."""
    generator = torch.Generator().manual_seed(0)
    size = network.model.config.get_text_config().vocab_size

    def tokens(count: int) -> list[int]:
        return torch.randint(size, (count,), generator=generator).tolist()

    groups = [Group(tokens(2), [tokens(2)]), Group(tokens(3), [tokens(2), tokens(4)])]
    network.use_packing(False)
    hidden, *logits = network.probe(network.batch(groups, device))
    name = type(network.model).__name__
    if not hidden.isfinite().all():
        raise InputError(f"{name} gives NaN or infinite outputs in {dtype}: check its weights, or raise `precision`.")
    if logits and not _match_logits(network, hidden, logits[0], TOLERANCE[dtype]):
        raise InputError(f"{name} transforms its logits in a way that is not supported.")
    network.use_packing(True)
    reason = _why_not_packed(network, groups, hidden, dtype)
    network.use_packing(reason is None)
    return reason
