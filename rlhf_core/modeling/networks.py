"""A `transformers` model as a policy or as a scorer, run on either batch layout."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import InputError
from ..models.building import backbone
from ..runtime.heartbeat import beat
from ..trajectories import Group
from .attention import IMPLEMENTATION
from .experts import balance_loss
from .offloading import HostActivations
from .packing import Batch, pack, pad
from .vocabulary import ChunkedHead


@dataclass(frozen=True)
class Output:
    tokens: Tensor  # [trained tokens] a policy's log-probs, or a scorer's values
    scores: Tensor | None = None  # [answers] a scorer's value at each answer's last token
    balance: Tensor | None = None  # [answers] a mixture of experts' balance loss
    entropies: Tensor | None = None  # [trained tokens] a policy's, where they were asked for


def _beat_both_ways(layer: nn.Module, inputs: Any, output: Any) -> None:
    """Send a heartbeat for a layer's forward and backward pass, so that one slow pass is not taken for a stall."""
    beat()
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(lambda _: beat())


def _checkpointed(forward: Callable[..., Any], host: HostActivations | None, /, *args: Any, **kwargs: Any) -> Any:
    """Run a layer so that only its inputs are kept for the backward pass, on the device or on the `host`."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with host.saving() if host else nullcontext():
        # ZeRO-3 empties parameters between the two passes, which the shape check would take for a fault.
        return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)


class Network(nn.Module):
    """The base of policies and scorers. It stays in evaluation mode, which turns all dropout and router jitter off."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()
        config = model.config.get_text_config()
        # Only the eager implementation applies an attention soft-cap.
        capped = getattr(config, "attn_logit_softcapping", None)
        self._own_attention = "eager" if capped else model.config._attn_implementation
        self._experts_per_token = getattr(config, "num_experts_per_tok", None)
        self.use_packing(False)
        self._host: HostActivations | None = None
        self._layers = [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in self._layers:
            layer.register_forward_hook(_beat_both_ways)

    @functools.cached_property
    def backbone(self) -> Any:
        """The model without its head. As an attribute it would be a second child module, which ZeRO-3 would hook."""
        return backbone(self.model)

    @property
    def has_experts(self) -> bool:
        return bool(self._experts_per_token)

    def use_packing(self, packed: bool) -> None:
        self.packed = packed
        self.model.config._attn_implementation = IMPLEMENTATION if packed else self._own_attention

    def batch(self, groups: Sequence[Group], device: torch.device) -> Batch:
        return (pack if self.packed else pad)(groups, device)

    def recompute_activations(self, host: HostActivations | None = None) -> None:
        """Turn on gradient checkpointing. The version in `transformers` works only in training mode."""
        if not self._layers:
            raise InputError(f"{type(self.model).__name__} does not support gradient_checkpointing.")
        self._host = host
        for layer in self._layers:
            layer.forward = functools.partial(_checkpointed, layer.forward, host)

    def hidden(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The last layer's output as [tokens, hidden], and the balance loss if the model has one and is learning."""
        if self._host and torch.is_grad_enabled():
            self._host.begin_pass(batch.inputs["input_ids"].numel())
        routed = self._experts_per_token and torch.is_grad_enabled()
        extra = {"output_router_logits": True} if routed else {}
        output = self.backbone(**batch.inputs, use_cache=False, **extra)
        balance = None
        if routed and (router_logits := getattr(output, "router_logits", None)):
            routes = [layer.flatten(0, -2)[batch.distinct] for layer in router_logits]
            balance = balance_loss(routes, batch, int(self._experts_per_token or 1))
        return output.last_hidden_state.flatten(0, 1), balance

    def read(self, batch: Batch, hidden: Tensor, temperature: float, with_entropy: bool) -> Output:
        raise NotImplementedError

    def forward(self, batch: Batch, temperature: float = 1.0, with_entropy: bool = False) -> Output:
        hidden, balance = self.hidden(batch)
        return replace(self.read(batch, hidden, temperature, with_entropy), balance=balance)

    def probe(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return hidden states for the start-up check. It bypasses `forward`, so ZeRO-3 prefetches nothing for it."""
        return (self.hidden(batch)[0][batch.distinct].float(),)


class Policy(Network):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        head = model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise InputError(f"{type(model).__name__} has no linear output layer, so it cannot be a policy.")
        model.set_output_embeddings(ChunkedHead(head, model.config.get_text_config()).eval())

    @property
    def head(self) -> ChunkedHead:
        return self.model.get_output_embeddings()

    def read(self, batch: Batch, hidden: Tensor, temperature: float, with_entropy: bool) -> Output:
        picked = self.head(hidden[batch.predictors], batch.targets, temperature, with_entropy)
        return Output(picked[:, 0], entropies=picked[:, 1]) if with_entropy else Output(picked)

    def probe(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return the hidden states and, on the plain layout, also the model's own logits."""
        (hidden,) = super().probe(batch)
        if self.packed:
            return (hidden,)
        own = self.model(**batch.inputs, use_cache=False).logits.flatten(0, 1)[batch.distinct].float()
        return hidden, own


class Scorer(Network):
    """A reward model or a critic. Both apply the normalisation stored in the model's config."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.mean = getattr(model.config, "reward_mean", 0.0)
        self.std = getattr(model.config, "reward_std", 1.0)

    def read(self, batch: Batch, hidden: Tensor, temperature: float, with_entropy: bool) -> Output:
        raw = self.model.score(hidden[torch.cat([batch.predictors, batch.last])])[:, 0].float()
        values, scores = ((raw - self.mean) / self.std).split([len(batch.predictors), len(batch.last)])
        return Output(values, scores)
