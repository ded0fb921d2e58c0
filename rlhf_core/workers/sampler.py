"""The interface of a sampler, and the built-in one."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..config.cluster import SamplerRole
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..environments.episode import EnvironmentSpec
from ..environments.player import Player
from ..errors import RunError
from ..modeling.cpu import fused_layers, small_batch
from ..modeling.episode_decoding import BuiltinTurns
from ..modeling.generation import generate
from ..modeling.layout_check import choose_layout
from ..modeling.networks import Policy
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory, TurnWriter
from . import device
from .loading import class_for, load_whole
from .shared_queue import SharedQueue
from .specs import SamplerSpec, SamplingJob
from .sync.channels import join_channel
from .weights import plain_weights

#: By the number of each item that an engine took: the answers to each of the item's requests.
Answered = dict[int, list[list[Trajectory]]]


def with_text(sample: Trajectory, renderer: Renderer) -> Trajectory:
    """Decode the policy's last turn."""
    return replace(sample, text=renderer.decode(sample.tokens[sample.last_turn_start :].tolist()))


class Sampler(ABC):
    """Generates answers, as token ids, and takes new weights. After `sleep` it wakes by itself when next called."""

    folder: Path
    role: SamplerRole
    _player: Player | None = None

    @functools.cached_property
    def renderer(self) -> Renderer:
        return Renderer(load_tokenizer(self.folder))

    @abstractmethod
    def why_padded(self) -> str | None:
        """Why it cannot use its fast path for this model, if it cannot."""

    @abstractmethod
    def answer(
        self, items: Sequence[Sequence[SamplingRequest]], queue: SharedQueue, sampling: SamplingOptions
    ) -> Answered:
        """Answer the items that this engine takes from the queue."""

    @abstractmethod
    def turns(self, sampling: SamplingOptions) -> TurnWriter: ...

    def _play(
        self, job: SamplingJob, queue: SharedQueue, sampling: SamplingOptions, environment: EnvironmentSpec
    ) -> Answered:
        """Play an episode for each seed. The environments run on this worker's node."""
        self._player = self._player or Player(environment, self.renderer)
        at_once = self.role.layout().batch_size
        # In lockstep nothing may depend on timing, so all prompts are dealt at the start.
        dealt = queue.deal(sum(job.sizes) if self.role.lockstep else at_once)
        played = self._player.play(
            [request for (request,) in job.items],
            itertools.chain(dealt, queue.first_come()),
            self.turns(sampling),
            sampling.max_new_tokens,
            at_once,
            self.role.lockstep,
        )
        return {number: [episodes] for number, episodes in played.items()}

    def sample(
        self, job: SamplingJob, sampling: SamplingOptions, environment: EnvironmentSpec | None = None
    ) -> Answered:
        """Do this engine's part of a job. Every engine is given the whole job."""
        queue = SharedQueue(job.name, job.sizes)
        if environment:
            answered = self._play(job, queue, sampling, environment)
        else:
            answered = self.answer(job.items, queue, sampling)
        if sampling.with_text:
            for samples in itertools.chain.from_iterable(answered.values()):
                samples[:] = [with_text(sample, self.renderer) for sample in samples]
        return answered

    def warnings(self) -> list[str]:
        return []

    @abstractmethod
    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        """Connect to the policy. Each sync is then the three calls below, which are named as vLLM's are."""

    @abstractmethod
    def start_weight_update(self) -> None: ...

    @abstractmethod
    def update_weights(self, info: dict[str, Any]) -> None: ...

    @abstractmethod
    def finish_weight_update(self) -> None: ...

    @abstractmethod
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

    def answer(
        self, items: Sequence[Sequence[SamplingRequest]], queue: SharedQueue, sampling: SamplingOptions
    ) -> Answered:
        policy = self.policy.to(self.device)
        # Every engine begins with an item of its own, so that a proof of the sync covers all of them.
        taken = itertools.chain(queue.deal(room=1), queue.first_come())
        return {number: generate(policy, items[number], sampling, self.device) for number in taken}

    def turns(self, sampling: SamplingOptions) -> TurnWriter:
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
