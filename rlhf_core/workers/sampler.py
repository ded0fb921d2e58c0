"""The interface of a sampler, and the built-in one."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ..errors import RunError
from ..modeling.cpu import fused_layers, small_batch
from ..modeling.generation import generate
from ..modeling.groups import Request, Sample, Sampling
from ..modeling.layout_check import choose_layout
from ..modeling.networks import Policy
from . import device
from .loading import class_for, load_whole
from .specs import SamplerSpec
from .sync.channels import join_channel
from .weights import plain_weights


class Sampler(Protocol):
    """Generates answers, as token ids, and takes new weights. After `sleep` it wakes by itself when next called."""

    def why_padded(self) -> str | None:
        """Why it cannot use its fast path for this model, if it cannot."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]: ...

    def warnings(self) -> list[str]:
        return []

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        """Connect to the policy. Each sync is then the three calls below, which are named as vLLM's are."""

    def start_weight_update(self) -> None: ...

    def update_weights(self, info: dict[str, Any]) -> None: ...

    def finish_weight_update(self) -> None: ...

    def sleep(self) -> None: ...


class BuiltinSampler(Sampler):
    def __init__(self, spec: SamplerSpec, precision: str) -> None:
        self.device, dtype = device.current(), device.DTYPES[precision]
        folder = spec.files.fetch()
        self.policy = Policy(load_whole(class_for(folder, "policy"), folder, dtype)).to(self.device)
        if self.device.type == "cpu":
            small_batch.use_in(self.policy)
            fused_layers.use_in(self.policy)
        self.padding_reason = choose_layout(self.policy, self.device, dtype)
        self.arranged = fused_layers.arrange_weights(self.policy)

    def why_padded(self) -> str | None:
        return self.padding_reason

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        return generate(self.policy.to(self.device), requests, sampling, self.device)

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        self.channel = join_channel(info)

    def start_weight_update(self) -> None:
        self.awaited = {weight.name: weight.tensor for weight in plain_weights(self.policy.model)}

    @torch.no_grad()
    def update_weights(self, info: dict[str, Any]) -> None:
        for name, tensor in self.channel.receive(info):
            weight = self.awaited.pop(name)
            if weight.numel():
                weight.copy_(tensor)
            if weight in self.arranged:
                self.arranged[weight].load(tensor)

    def finish_weight_update(self) -> None:
        if self.awaited:
            raise RunError(
                f"The sampler got no new value for {len(self.awaited)} weights, such as {min(self.awaited)}."
            )

    def sleep(self) -> None:
        if self.device.type != "cpu":
            self.policy.to("cpu")
            device.release_memory()
