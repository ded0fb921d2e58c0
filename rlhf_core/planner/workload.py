"""What a stage asks of its workers: which models they hold, and how many tokens they see at a time."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.data import DataSettings
from ..config.optimisation import Lora
from ..config.params import Params
from .measure.model_shape import ModelShape, adapter_sizes
from .model_uses import EPISODES, Head, Held, ModelUse, Work, role_of


@dataclass(frozen=True)
class BatchShape:
    """The groups of one call, over all ranks. A group is a prompt and its answers."""

    groups: int
    answers: int
    #: The longest prompt, the longest answer, and the longest prompt and answer together.
    prompt: int
    answer: int
    sequence: int
    #: Tokens in an average group, and the share of them that are answers.
    mean: float
    answer_share: float
    #: A group's answers share one forward pass, however long they are.
    stays_whole: bool = False
    #: The answers come from a sampler, and not with the data.
    is_sampled: bool = False

    @property
    def longest(self) -> int:
        """Tokens in the largest group that these lengths allow."""
        return self.sequence + (self.answers - 1) * self.answer

    @property
    def mean_sequence(self) -> int:
        """Tokens in an average prompt and one answer."""
        return math.ceil(self.mean * (1 - self.answer_share + self.answer_share / self.answers))

    @property
    def mean_prompt(self) -> float:
        return self.mean * (1 - self.answer_share)

    def repeated_share(self, budget: int) -> float:
        """The tokens that cutting an average group at this budget adds by repeating its prompt, over the group's."""
        if self.stays_whole:
            return 0.0
        mean_answer = self.mean * self.answer_share / self.answers
        together = max(1, (budget - self.mean_prompt) // mean_answer)
        return (math.ceil(self.answers / together) - 1) * self.mean_prompt / self.mean

    def tokens_per_rank(self, ranks: int) -> float:
        """Tokens on the rank that gets the largest group, if its other groups are average."""
        return self.longest + (math.ceil(self.groups / ranks) - 1) * self.mean


@dataclass(frozen=True)
class PlannedModel:
    """A `ModelUse` in numbers: the model's sizes, and the lengths of its batches."""

    name: str
    #: The block of `roles` that it runs under.
    role: str
    kind: Head
    shape: ModelShape
    #: Models with one source read the same files.
    source: str
    #: The precision of those files.
    stored: str
    #: What it reads without gradients or, for the sampler, writes.
    reads: BatchShape
    #: The terms of an optimiser step. Empty for a model that is not trained.
    learns: tuple[BatchShape, ...] = ()
    lora: Lora | None = None
    keeps_average: bool = False
    keeps_best: bool = False
    #: The longest prompt and answer that a sampler is started for.
    max_length: int = 0
    is_always_synced: bool = False
    plays_episodes: bool = False
    held: Held = field(default_factory=Held)

    @property
    def is_quantised(self) -> bool:
        return bool(self.lora and self.lora.quantize)

    @property
    def checkpoint_bytes(self) -> int:
        """fp32 weights, two moments and any moving average, for each parameter that is trained."""
        trained = adapter_sizes(self.shape, self.lora)[0] if self.lora else self.shape.elements
        return 4 * (3 + self.keeps_average) * trained * bool(self.learns)


@dataclass(frozen=True)
class Workload:
    models: tuple[PlannedModel, ...] = ()
    #: The policy's weights go to the sampler.
    syncs: bool = False
    #: Lengths are those of the prepared data, and not the longest that the settings allow.
    is_measured: bool = False

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(model.role for model in self.models))

    @property
    def sampler(self) -> PlannedModel | None:
        return next((model for model in self.models if model.kind == "sampler"), None)


def prepared_summary(root: Path) -> dict[str, Any]:
    """What `prepare` measured, by kind of data. Empty before it has run."""
    try:
        return dict(json.loads((root / "metrics/prepare.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _batch(work: Work, data: DataSettings, summary: Mapping[str, Any]) -> BatchShape:
    def lengths(part: str, limit: int, assumed: float) -> tuple[int, float]:
        """Return the longest and mean length. `prepare` records them before truncation, so they suit any limit."""
        seen = summary.get(work.data, {}).get(f"{part}_length")
        return (min(seen["max"], limit), min(seen["mean"], limit)) if seen else (limit, assumed)

    if work.new_tokens:  # every sampled answer may run to its limit
        limit = data.prompt_limit + work.new_tokens
        prompt, mean_prompt = lengths("prompt", data.prompt_limit, data.prompt_limit)
        answer, mean_answer = work.new_tokens, float(work.new_tokens)
    else:
        limit = data.max_length
        prompt, mean_prompt = (1, 1.0) if work.data == "pretrain" else lengths("prompt", limit - 1, 1)
        answer, mean_answer = lengths("answer", limit - 1, limit - 1)
    mean = min(mean_prompt + mean_answer, limit) + (work.answers - 1) * mean_answer
    answer_share = work.answers * mean_answer / mean
    sequence = min(prompt + answer, limit)
    sizes = (work.groups, work.answers, prompt, answer, sequence, mean, answer_share)
    return BatchShape(*sizes, stays_whole=work.stays_whole, is_sampled=bool(work.new_tokens))


def workload_of(root: Path, params: Params, uses: Sequence[ModelUse], precision: str) -> Workload:
    summary = prepared_summary(root)

    def planned(use: ModelUse) -> PlannedModel:
        from .measure.model_builder import measure  # it imports torch

        shape, stored = measure(root, use, precision)
        return PlannedModel(
            name=use.name,
            role=role_of(use.name),
            kind=use.head,
            shape=shape,
            source=use.source.name,
            stored=stored,
            reads=_batch(use.reads, params.data, summary),
            learns=tuple(_batch(term, params.data, summary) for term in use.learns),
            lora=use.optimisation.lora if use.optimisation and use.optimisation.lora.rank else None,
            keeps_average=use.ema_decay is not None,
            keeps_best=use.keeps_best,
            max_length=use.max_length(params),
            is_always_synced=use.is_always_synced,
            plays_episodes=use.reads.data == EPISODES,
            held=use.held,
        )

    syncs = {"policy", "sampler"} <= {use.name for use in uses}
    return Workload(tuple(map(planned, uses)), syncs, is_measured=bool(summary))
