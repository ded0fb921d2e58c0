"""One engine of the sampler: the interface that both kinds share, and the built-in kind."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..agents.players import EpisodeSpecs, player_for
from ..config.cluster import SamplerRole
from ..datasets.render.renderer import Renderer, load_tokenizer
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
from .specs import AnswersByItem, SamplerSpec, SamplingJob
from .sync.channels import join_channel
from .weights import plain_weights


def with_text(sample: Trajectory, renderer: Renderer) -> Trajectory:
    """Return the trajectory with the policy's last turn decoded into `text`."""
    last_turn = sample.tokens[sample.last_turn_start :].tolist()
    return replace(sample, text=renderer.decode(last_turn))


class Sampler(ABC):
    """Generates answers, as token ids, and takes new weights. After `sleep` it wakes by itself when next called."""

    folder: Path
    role: SamplerRole

    @functools.cached_property
    def renderer(self) -> Renderer:
        """The model's tokenizer and chat template."""
        return Renderer(load_tokenizer(self.folder))

    @functools.cached_property
    def _players(self) -> dict[tuple[str, ...], Any]:
        """The players that have been started, by the names of their tasks."""
        return {}

    def sample(
        self, job: SamplingJob, sampling: SamplingOptions, environments: EpisodeSpecs | None = None
    ) -> AnswersByItem:
        """Do this engine's part of a job. Every engine is given the whole job, and takes items from a shared queue."""
        queue = SharedQueue(job.name, job.sizes)
        if environments:
            answers = self._play(job, queue, sampling, environments)
        else:
            answers = self.answer(job.items, queue, sampling)

        if sampling.with_text:
            for by_request in answers.values():
                for samples in by_request:
                    samples[:] = [with_text(sample, self.renderer) for sample in samples]
        return answers

    def _play(
        self,
        job: SamplingJob,
        queue: SharedQueue,
        sampling: SamplingOptions,
        environments: EpisodeSpecs,
    ) -> AnswersByItem:
        """Play an episode for each seed. The environments, or the agents, run on this worker's node."""
        tasks = tuple(environments)
        if tasks not in self._players:
            self._players[tasks] = player_for(environments, self.renderer)
        player = self._players[tasks]

        at_once = player.most_at_once(self.role.layout().batch_size)
        # In lockstep nothing may depend on timing, so all prompts are dealt at the start.
        room = sum(job.sizes) if self.role.lockstep else at_once
        item_numbers = itertools.chain(queue.deal(room), queue.first_come())

        requests = [request for (request,) in job.items]
        episodes_by_item = player.play(
            requests, item_numbers, self.turns(sampling), sampling.max_new_tokens, at_once, self.role.lockstep
        )
        return {number: [episodes] for number, episodes in episodes_by_item.items()}

    def warnings(self) -> list[str]:
        """Return what the user should be told about how the engine was set up."""
        return []

    @abstractmethod
    def why_padded(self) -> str | None:
        """Return why the engine cannot use its fast path for this model, or None if it does."""

    @abstractmethod
    def answer(
        self, items: Sequence[Sequence[SamplingRequest]], queue: SharedQueue, sampling: SamplingOptions
    ) -> AnswersByItem:
        """Answer the items that this engine takes from the queue."""

    @abstractmethod
    def turns(self, sampling: SamplingOptions) -> TurnWriter:
        """Return the writer of episodes' turns for one call."""

    @abstractmethod
    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        """Connect to the policy. Each sync is then the three calls below, which are named as vLLM's are."""

    @abstractmethod
    def start_weight_update(self) -> None:
        """Get ready for new weights."""

    @abstractmethod
    def update_weights(self, info: dict[str, Any]) -> None:
        """Receive one bucket of the new weights."""

    @abstractmethod
    def finish_weight_update(self) -> None:
        """Get ready to sample with the new weights."""

    @abstractmethod
    def sleep(self) -> None:
        """Free the device for another role."""


class BuiltinSampler(Sampler):
    """An engine that needs nothing but torch. It runs the same `Policy` class as training does."""

    def __init__(self, spec: SamplerSpec, precision: str) -> None:
        self.device = device.current()
        self.folder = spec.files.fetch()
        self.role = spec.role

        dtype = device.DTYPES[precision]
        model = load_whole(class_for(self.folder, "policy"), self.folder, dtype)
        self.policy = Policy(model).to(self.device)
        if self.device.type == "cpu":
            small_batch.use_in(self.policy)
            fused_layers.use_in(self.policy)

        self.padding_reason = choose_layout(self.policy, self.device, dtype)
        self.packed_layers = fused_layers.pack_weights(self.policy)

    def why_padded(self) -> str | None:
        """Return why the model cannot run on packed batches, or None if it does."""
        return self.padding_reason

    def answer(
        self, items: Sequence[Sequence[SamplingRequest]], queue: SharedQueue, sampling: SamplingOptions
    ) -> AnswersByItem:
        """Take items from the queue one by one, and decode each as one batch."""
        policy = self.policy.to(self.device)
        # Every engine begins with an item of its own, so that the check of a sync covers all of them.
        item_numbers = itertools.chain(queue.deal(room=1), queue.first_come())
        return {number: generate(policy, items[number], sampling, self.device) for number in item_numbers}

    def turns(self, sampling: SamplingOptions) -> TurnWriter:
        """Wake up, and return the built-in decoding loop for episodes."""
        return BuiltinTurns(self.policy.to(self.device), sampling, self.device)

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        """Open the channel that the policy has named."""
        self.channel = join_channel(info)

    def start_weight_update(self) -> None:
        """List the weights that the sync has to bring."""
        self.awaited = {weight.name: weight.tensor for weight in plain_weights(self.policy.model)}

    @torch.no_grad()
    def update_weights(self, info: dict[str, Any]) -> None:
        """Copy one bucket into the model, and into the packed copies of its weights."""
        for name, tensor in self.channel.receive(info):
            weight = self.awaited.pop(name)
            if weight.numel():  # packing has emptied most of them
                weight.copy_(tensor)
            if weight in self.packed_layers:
                self.packed_layers[weight].load(tensor)

    def finish_weight_update(self) -> None:
        """Check that every weight has arrived."""
        if self.awaited:
            raise RunError(
                f"The sampler got no new value for {len(self.awaited)} weights, such as {min(self.awaited)}."
            )

    def sleep(self) -> None:
        """Move the weights to host memory."""
        if self.device.type != "cpu":
            self.policy.to("cpu")
            device.release_memory()
