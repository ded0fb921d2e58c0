"""A `transformers` model wrapped as a policy or as a scorer, which runs on packed or on padded batches."""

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
from ..runtime.patches.transformers_internals import set_attention_implementation
from ..trajectories import Group
from .attention import IMPLEMENTATION, padded_implementation
from .experts import balance_loss
from .offloading import HostActivations
from .packing import Batch, pack, pad
from .vocabulary import ChunkedHead


@dataclass(frozen=True)
class NetworkOutput:
    """The result of a network's forward pass."""

    tokens: Tensor  # [trained tokens] a policy's log-probs, or a scorer's values
    scores: Tensor | None = None  # [answers] a scorer's value at each answer's last token
    balance: Tensor | None = None  # [answers] a mixture of experts' balance loss
    entropies: Tensor | None = None  # [trained tokens] a policy's, where they were asked for


@dataclass(frozen=True)
class ProbeOutput:
    """What the start-up check compares between the two layouts, in fp32."""

    hidden: Tensor  # [distinct tokens, hidden]
    logits: Tensor | None = None  # [distinct tokens, vocabulary] from a policy's own code, on the padded layout


def _beat_both_ways(layer: nn.Module, inputs: Any, output: Any) -> None:
    """Send a heartbeat for a layer's forward and backward pass, so that one slow pass is not taken for a stall."""
    beat()
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(lambda _: beat())


def _checkpointed(forward: Callable[..., Any], host: HostActivations | None, /, *args: Any, **kwargs: Any) -> Any:
    """Run a layer so that only its inputs are kept for the backward pass, on the device or on the `host`."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    saving = host.saving() if host else nullcontext()
    with saving:
        # ZeRO-3 empties parameters between the two passes, which the shape check would take for a fault.
        return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)


class Network(nn.Module):
    """The base of policies and scorers. It stays in evaluation mode, which turns all dropout and router jitter off."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()
        self._padded_implementation = padded_implementation(model.config)
        self._experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0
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
        """Whether the model is a mixture of experts."""
        return bool(self._experts_per_token)

    def use_packing(self, packed: bool) -> None:
        """Switch between packed batches with our attention, and padded batches with the model's own."""
        self.packed = packed
        implementation = IMPLEMENTATION if packed else self._padded_implementation
        set_attention_implementation(self.model.config, implementation)

    def batch(self, groups: Sequence[Group], device: torch.device) -> Batch:
        """Turn groups into a batch of the current layout."""
        if self.packed:
            return pack(groups, device)
        return pad(groups, device)

    def recompute_activations(self, host: HostActivations | None = None) -> None:
        """Turn on gradient checkpointing. The version in `transformers` works only in training mode."""
        if not self._layers:
            raise InputError(f"{type(self.model).__name__} does not support gradient_checkpointing.")
        self._host = host
        for layer in self._layers:
            layer.forward = functools.partial(_checkpointed, layer.forward, host)

    def hidden(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the last layer's output as [tokens, hidden], and the balance loss if a mixture of experts learns."""
        is_learning = torch.is_grad_enabled()
        if self._host and is_learning:
            self._host.begin_pass(batch.inputs["input_ids"].numel())

        needs_balance = self.has_experts and is_learning
        options = {"use_cache": False}
        if needs_balance:
            options["output_router_logits"] = True
        output = self.backbone(**batch.inputs, **options)

        balance = None
        if needs_balance and getattr(output, "router_logits", None):
            router_logits = [logits.flatten(0, -2)[batch.distinct] for logits in output.router_logits]
            balance = balance_loss(router_logits, batch, int(self._experts_per_token))
        return output.last_hidden_state.flatten(0, 1), balance

    def apply_head(self, batch: Batch, hidden: Tensor, temperature: float, with_entropy: bool) -> NetworkOutput:
        """Turn the last layer's output into the network's output."""
        raise NotImplementedError

    def forward(self, batch: Batch, temperature: float = 1.0, with_entropy: bool = False) -> NetworkOutput:
        """Run the backbone and the head on a batch."""
        hidden, balance = self.hidden(batch)
        output = self.apply_head(batch, hidden, temperature, with_entropy)
        return replace(output, balance=balance)

    def probe(self, batch: Batch) -> ProbeOutput:
        """Run the backbone for the start-up check. It bypasses `forward`, so ZeRO-3 prefetches nothing for it."""
        hidden, _ = self.hidden(batch)
        return ProbeOutput(hidden[batch.distinct].float())


class Policy(Network):
    """A language model. Its output is the log-prob of each trained token."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        head = model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise InputError(f"{type(model).__name__} has no linear output layer, so it cannot be a policy.")
        model.set_output_embeddings(ChunkedHead(head, model.config.get_text_config()).eval())

    @property
    def head(self) -> ChunkedHead:
        """The output layer."""
        return self.model.get_output_embeddings()

    def apply_head(self, batch: Batch, hidden: Tensor, temperature: float, with_entropy: bool) -> NetworkOutput:
        """Compute the trained tokens' log-probs and, if asked, the entropy at each."""
        result = self.head(hidden[batch.predictors], batch.targets, temperature, with_entropy)
        if with_entropy:
            return NetworkOutput(result[:, 0], entropies=result[:, 1])
        return NetworkOutput(result)

    def probe(self, batch: Batch) -> ProbeOutput:
        """Return the hidden states and, on the padded layout, also the model's own logits."""
        output = super().probe(batch)
        if self.packed:
            return output
        logits = self.model(**batch.inputs, use_cache=False).logits.flatten(0, 1)
        return ProbeOutput(output.hidden, logits[batch.distinct].float())


class Scorer(Network):
    """A reward model or a critic. Both apply the normalisation stored in the model's config."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.mean = getattr(model.config, "reward_mean", 0.0)
        self.std = getattr(model.config, "reward_std", 1.0)

    def apply_head(self, batch: Batch, hidden: Tensor, temperature: float, with_entropy: bool) -> NetworkOutput:
        """Compute the value before each trained token, and the score at the end of each answer."""
        positions = torch.cat([batch.predictors, batch.last])
        raw = self.model.score(hidden[positions])[:, 0].float()
        normalised = (raw - self.mean) / self.std
        values, scores = normalised.split([len(batch.predictors), len(batch.last)])
        return NetworkOutput(values, scores)
