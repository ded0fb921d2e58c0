"""The tiny job that the check runs: a small random Llama that learns from random tokens."""

import math
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ..config.files import Settings
from ..config.optimisation import Optimisation
from ..models.files import ModelSource
from ..planner.model_uses import ModelUse, StageModels, Work
from ..runner.attempt import Attempt
from ..runtime.events import Reporter
from ..stages.sft import imitation_task
from ..storage.store import Store
from ..trajectories import Group
from ..workers.remote import WorkerSpec
from ..workers.specs import ModelSpec, SamplerSpec

VOCABULARY = 4096
ROW_TOKENS = 32
HEAD_SIZE = 64
#: Large enough that a step changes the log-probs by far more than rounding does.
LEARNING_RATE = 0.003
#: A check is meant to be quick. If other jobs hold the hardware for longer than this, it fails and names them.
QUEUE_SECONDS = 20


def write_tiny_model(folder: Path, tensor_parallel: int) -> None:
    """Save a two-layer Llama with random weights, whose heads can be split over `tensor_parallel` devices."""
    heads = math.lcm(4, tensor_parallel)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        hidden_size=heads * HEAD_SIZE,
        intermediate_size=2 * heads * HEAD_SIZE,
        num_attention_heads=heads,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def random_groups(count: int) -> list[Group]:
    """Return prompts of random tokens, each with one answer. Every call gives the same ones."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(count, 2, ROW_TOKENS // 2))
    return [Group(prompt, [answer]) for prompt, answer in tokens.tolist()]


class TinyJob:
    """The workers of some roles, placed as a stage would place them, each with the tiny model.

    There is always a policy, which learns, and a sampler.
    """

    def __init__(
        self, root: Path, settings: Settings, folder: Path, roles: Collection[str], cleanup: ExitStack
    ) -> None:
        source = ModelSource("the tiny model", str(folder))
        work = Work("sft", 1)
        uses = {role: ModelUse(role, source, "policy", work) for role in roles}
        uses["policy"] = ModelUse("policy", source, "policy", work, learns=(work,), optimisation=Optimisation())
        uses["sampler"] = ModelUse("sampler", source, "sampler", work, is_always_synced=True)
        models = StageModels("check", lambda _: list(uses.values()))

        cluster = settings.cluster.model_copy(update={"memory_check": "warn"})
        self.attempt = Attempt(root, models, replace(settings, cluster=cluster), Reporter(), cleanup, QUEUE_SECONDS)

    def start(self, files: Store) -> dict[str, Any]:
        """Start the workers, which load the tiny model from `files`. Return each role's remote model or sampler."""
        plan = self.attempt.plan()
        roles = plan.cluster.roles
        transport = plan.forecast.conditions.transport

        specs: dict[str, WorkerSpec] = {}
        for name, use in self.attempt.uses.items():
            if use.head == "sampler":
                specs[name] = SamplerSpec(files, roles.sampler, 2 * ROW_TOKENS, transport, use.is_always_synced)
            else:
                specs[name] = ModelSpec(files, "policy", getattr(roles, name).layout(), use.optimisation)

        self.remotes, self.precision = self.attempt.launch(specs)
        return self.remotes

    def step(self) -> float:
        """Take an optimiser step, always on the same rows, and return its loss."""
        policy = self.remotes["policy"]
        groups = random_groups(2 * len(policy.ranks))
        metrics = policy.step([imitation_task(groups)], LEARNING_RATE).result()
        return metrics["loss"]
