"""What a stage asks of its workers, in numbers: the sizes of its models, and the tokens that they see at a time."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config.data import DataSettings
from ..config.optimisation import Lora
from ..config.params import Params
from ..config.tasks import Task
from .measure.model_shape import ModelShape, adapter_sizes
from .model_uses import HeldAnswers, ModelKind, ModelUse, Work, role_of


@dataclass(frozen=True)
class BatchShape:
    """The groups of one call to a model, over all its ranks. A group is a prompt and its answers.

    Lengths are in tokens. A sequence is a prompt with one answer.
    """

    groups: int
    #: The answers in each group.
    answers: int
    longest_prompt: int
    longest_answer: int
    longest_sequence: int
    #: The length of an average group, in which the prompt counts once.
    mean_group: float
    #: The share of an average group's tokens that are in its answers.
    answer_share: float
    #: Whether a group's answers share one forward pass, however long they are.
    stays_whole: bool = False
    #: Whether the answers come from a sampler, and not with the data.
    is_sampled: bool = False
    #: The most sequences in one answer, which is more than 1 if it may branch. They always share a forward pass.
    sequences: int = 1

    @property
    def longest_group(self) -> int:
        """The length of the largest group that these lengths allow."""
        return self.longest_sequence + (self.answers - 1) * self.longest_answer

    @property
    def mean_sequence(self) -> int:
        """The length of an average prompt with one answer."""
        prompt_share = 1 - self.answer_share
        one_answer_share = self.answer_share / self.answers
        return math.ceil(self.mean_group * (prompt_share + one_answer_share))

    @property
    def mean_prompt(self) -> float:
        """The length of an average prompt."""
        return self.mean_group * (1 - self.answer_share)

    @property
    def length_setting(self) -> str:
        """The setting that shortens these sequences."""
        return "max_new_tokens" if self.is_sampled else "data.max_length"

    def repeated_share(self, micro_batch_tokens: int) -> float:
        """Return the extra work, as a share of an average group, of cutting that group into micro-batches.

        Each piece has to read the prompt again.
        """
        if self.stays_whole:
            return 0.0
        mean_answer = self.mean_group * self.answer_share / self.answers
        answers_per_piece = max(1, (micro_batch_tokens - self.mean_prompt) // mean_answer)
        pieces = math.ceil(self.answers / answers_per_piece)
        return (pieces - 1) * self.mean_prompt / self.mean_group

    def groups_per_rank(self, ranks: int) -> int:
        """Count the groups of the rank that gets the most."""
        return math.ceil(self.groups / ranks)

    def tokens_per_rank(self, ranks: int) -> float:
        """Count the tokens on the rank that gets the largest group, if its other groups are average."""
        other_groups = self.groups_per_rank(ranks) - 1
        return self.longest_group + other_groups * self.mean_group


@dataclass(frozen=True)
class PlannedModel:
    """A `ModelUse` in numbers: the model's sizes, and the lengths of its batches."""

    name: str
    #: The block of `roles` that it runs under.
    role: str
    kind: ModelKind
    shape: ModelShape
    #: Models with one source read the same files.
    source: str
    stored_precision: str
    #: What it reads without gradients or, for the sampler, writes.
    reads: BatchShape
    #: The batch of each loss term in an optimiser step. Empty for a model that is not trained.
    learns: tuple[BatchShape, ...] = ()
    lora: Lora | None = None
    #: Whether it keeps a moving average of its weights.
    keeps_average: bool = False
    #: Whether the weights of its best step so far are kept in the store.
    keeps_best: bool = False
    #: The longest prompt and answer that a sampler is started for.
    max_length: int = 0
    is_always_synced: bool = False
    #: The tasks that a sampler answers.
    tasks: tuple[Task, ...] = ()
    held: HeldAnswers = field(default_factory=HeldAnswers)

    @property
    def is_quantised(self) -> bool:
        """Whether its frozen weights are held in 4 bits."""
        return bool(self.lora and self.lora.quantize)

    @property
    def main_batch(self) -> BatchShape:
        """The call that takes most of its time."""
        return self.learns[0] if self.learns else self.reads

    @property
    def pads_branches(self) -> bool:
        """Whether it reads answers that branch, and needs a row for each of their sequences."""
        return self.main_batch.sequences > 1 and not self.shape.packs

    @property
    def trained_elements(self) -> int:
        """The number of parameters that the optimiser changes."""
        if not self.learns:
            return 0
        if self.lora:
            return adapter_sizes(self.shape, self.lora).elements
        return self.shape.elements

    @property
    def checkpoint_bytes(self) -> int:
        """The size of its checkpoint, which holds everything in fp32."""
        weights = 4 * self.trained_elements
        adam_moments = 2 * weights
        moving_average = weights if self.keeps_average else 0
        return weights + adam_moments + moving_average


@dataclass(frozen=True)
class Workload:
    """All the models of one stage."""

    models: tuple[PlannedModel, ...] = ()
    #: Whether the policy's weights go to the sampler.
    syncs: bool = False
    #: Whether lengths are those of the prepared data, and not the longest that the settings allow.
    is_measured: bool = False

    @property
    def roles(self) -> list[str]:
        """The roles that the models run under, each once."""
        return list(dict.fromkeys(model.role for model in self.models))

    @property
    def sampler(self) -> PlannedModel | None:
        """The sampler, if the stage has one."""
        for model in self.models:
            if model.kind == "sampler":
                return model
        return None

    @property
    def trained_policy(self) -> PlannedModel | None:
        """The policy, if the stage trains one. It is the model that the stage publishes."""
        for model in self.models:
            if model.name == "policy" and model.learns:
                return model
        return None


def prepared_summary(root: Path) -> dict[str, Any]:
    """Return what `prepare` measured, by kind of data. It is empty before that stage has run."""
    try:
        return dict(json.loads((root / "metrics/prepare.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class _TokenLengths(NamedTuple):
    """The lengths of a batch's prompts, or of its answers."""

    longest: int
    mean: float


def _lengths(measured: Mapping[str, Any] | None, limit: int, assumed_mean: float) -> _TokenLengths:
    """Cut measured lengths to a limit. `prepare` records them before truncation, so they suit any limit."""
    if not measured:
        return _TokenLengths(limit, assumed_mean)
    return _TokenLengths(min(measured["max"], limit), min(measured["mean"], limit))


def _batch_shape(work: Work, data: DataSettings, summary: Mapping[str, Any]) -> BatchShape:
    """Add lengths to a call's size: those of the prepared data, or else the longest that the settings allow."""
    measured = summary.get(work.data, {})
    if work.new_tokens:
        limit = data.prompt_limit + work.new_tokens
        prompt = _lengths(measured.get("prompt_length"), data.prompt_limit, assumed_mean=data.prompt_limit)
        answer = _TokenLengths(work.new_tokens, float(work.new_tokens))  # every sampled answer may run to its limit
    else:
        limit = data.max_length
        if work.data == "pretrain":
            prompt = _TokenLengths(1, 1.0)
        else:
            prompt = _lengths(measured.get("prompt_length"), limit - 1, assumed_mean=1)
        answer = _lengths(measured.get("answer_length"), limit - 1, assumed_mean=limit - 1)

    if work.benchmark_length > prompt.longest + answer.longest:
        limit = work.benchmark_length
        prompt = _TokenLengths(limit - answer.longest, prompt.mean)

    mean_sequence = min(prompt.mean + answer.mean, limit)
    mean_group = mean_sequence + (work.answers - 1) * answer.mean
    return BatchShape(
        groups=work.groups,
        answers=work.answers,
        longest_prompt=prompt.longest,
        longest_answer=answer.longest,
        longest_sequence=min(prompt.longest + answer.longest, limit),
        mean_group=mean_group,
        answer_share=work.answers * answer.mean / mean_group,
        stays_whole=work.stays_whole,
        is_sampled=bool(work.new_tokens),
        sequences=work.sequences,
    )


def _planned_model(
    root: Path, params: Params, use: ModelUse, precision: str, summary: Mapping[str, Any]
) -> PlannedModel:
    from .measure.model_builder import measure  # it imports torch

    shape, stored_precision = measure(root, use, precision)

    lora = None
    if use.optimisation and use.optimisation.lora.rank:
        lora = use.optimisation.lora

    reads = use.reads
    if role_of(use.name) in ("reward", "sampler"):  # they take an agent's conversations one at a time
        reads = replace(reads, sequences=1)

    return PlannedModel(
        name=use.name,
        role=role_of(use.name),
        kind=use.head,
        shape=shape,
        source=use.source.name,
        stored_precision=stored_precision,
        reads=_batch_shape(reads, params.data, summary),
        learns=tuple(_batch_shape(term, params.data, summary) for term in use.learns),
        lora=lora,
        keeps_average=use.ema_decay is not None,
        keeps_best=use.keeps_best,
        max_length=use.max_length(params),
        is_always_synced=use.is_always_synced,
        tasks=use.tasks,
        held=use.held,
    )


def measure_workload(root: Path, params: Params, uses: Sequence[ModelUse], precision: str) -> Workload:
    """Measure a stage's models, and work out the lengths of their batches."""
    summary = prepared_summary(root)
    models = tuple(_planned_model(root, params, use, precision, summary) for use in uses)
    names = {use.name for use in uses}
    return Workload(models, syncs="policy" in names and "sampler" in names, is_measured=bool(summary))
