"""The interface of a sampler, and the built-in one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from ..config.cluster import SamplerRole
from ..datasets.chat import Renderer, load_tokenizer
from ..environments.episode import EnvironmentSpec
from ..environments.playing import Player
from ..errors import RunError
from ..modeling.cpu import fused_layers, small_batch
from ..modeling.generation import generate
from ..modeling.groups import Request, Sampling, Trajectory, TurnWriter
from ..modeling.layout_check import choose_layout
from ..modeling.networks import Policy
from ..modeling.turns import BuiltinTurns
from . import device
from .loading import class_for, load_whole
from .specs import SamplerSpec
from .sync.channels import join_channel
from .weights import plain_weights


class Sampler(Protocol):
    """Generates answers, as token ids, and takes new weights. After `sleep` it wakes by itself when next called."""

    folder: Path
    role: SamplerRole
    _player: Player | None = None

    def why_padded(self) -> str | None:
        """Why it cannot use its fast path for this model, if it cannot."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]: ...

    def turns(self, sampling: Sampling) -> TurnWriter: ...

    def play(
        self, requests: Sequence[Request], sampling: Sampling, environment: EnvironmentSpec
    ) -> list[list[Trajectory]]:
        """Play an episode for each seed. The environments run on this worker's node."""
        self._player = self._player or Player(environment, Renderer(load_tokenizer(self.folder)))
        writer, role = self.turns(sampling), self.role
        return self._player.play(requests, writer, sampling.max_new_tokens, role.batch_size, role.lockstep)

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
        self.folder, self.role = spec.files.fetch(), spec.role
        self.policy = Policy(load_whole(class_for(self.folder, "policy"), self.folder, dtype)).to(self.device)
        if self.device.type == "cpu":
            small_batch.use_in(self.policy)
            fused_layers.use_in(self.policy)
        self.padding_reason = choose_layout(self.policy, self.device, dtype)
        self.arranged = fused_layers.arrange_weights(self.policy)

    def why_padded(self) -> str | None:
        return self.padding_reason

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]:
        return generate(self.policy.to(self.device), requests, sampling, self.device)

    def turns(self, sampling: Sampling) -> TurnWriter:
        return BuiltinTurns(self.policy.to(self.device), sampling, self.device)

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
