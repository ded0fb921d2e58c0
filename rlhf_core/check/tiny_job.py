"""The tiny job that the check runs."""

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
from ..stages.sft import imitation
from ..storage.store import Store
from ..trajectories import Group
from ..workers.remote import Spec
from ..workers.specs import ModelSpec, SamplerSpec

VOCABULARY, ROW_TOKENS, HEAD_SIZE = 4096, 32, 64
#: Large enough that a step changes the log-probs by far more than rounding does.
RATE = 0.003


def write_tiny_model(folder: Path, tensor_parallel: int) -> None:
    heads = math.lcm(4, tensor_parallel)
    sizes = {"hidden_size": heads * HEAD_SIZE, "intermediate_size": 2 * heads * HEAD_SIZE, "num_attention_heads": heads}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)).save_pretrained(folder)


def rows(count: int) -> list[Group]:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(count, 2, ROW_TOKENS // 2)).tolist()
    return [Group(prompt, [answer]) for prompt, answer in tokens]


class TinyJob:
    """The workers of these roles, placed as a stage would place them, each with the tiny model. The policy learns."""

    def __init__(
        self, root: Path, settings: Settings, folder: Path, roles: Collection[str], cleanup: ExitStack
    ) -> None:
        source, work = ModelSource("the tiny model", str(folder)), Work("sft", 1)
        uses = {role: ModelUse(role, source, "policy", work) for role in roles}
        uses["policy"] = ModelUse("policy", source, "policy", work, (work,), Optimisation())
        uses["sampler"] = ModelUse("sampler", source, "sampler", work, is_always_synced=True)
        cluster = settings.cluster.model_copy(update={"memory_check": "warn"})
        models = StageModels("check", lambda _: list(uses.values()))
        self.attempt = Attempt(root, models, replace(settings, cluster=cluster), Reporter(), cleanup)

    def start(self, files: Store) -> dict[str, Any]:
        plan = self.attempt.plan()
        roles, transport = plan.cluster.roles, plan.forecast.conditions.transport
        specs: dict[str, Spec] = {}
        for name, use in self.attempt.uses.items():
            if use.head == "sampler":
                specs[name] = SamplerSpec(files, roles.sampler, 2 * ROW_TOKENS, transport, use.is_always_synced)
            else:
                specs[name] = ModelSpec(files, "policy", getattr(roles, name).layout(), use.optimisation)
        self.remotes, self.precision = self.attempt.launch(specs)
        return self.remotes

    def step(self) -> float:
        """Take an optimiser step on the same rows as ever, and return its loss."""
        policy = self.remotes["policy"]
        return policy.step([imitation(rows(2 * len(policy.ranks)))], RATE).result()["loss"]
