"""What a stage asks of its workers: which models they hold, and how many tokens they see at a time."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..config.params import NO_REWARD, OWN_PAIRS, Lora, Params, Training
from ..config.round import ROUND_FILE, load_round
from ..errors import InputError
from ..rewards.sources import kind_of
from .model_shape import Shape, read_shape, saved_in

#: Groups that a rank reads between two updates of the progress bar.
INFERENCE_CHUNK = 32


@dataclass(frozen=True)
class Batch:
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

    @property
    def longest(self) -> int:
        """Tokens in the largest group that these lengths allow."""
        return self.sequence + (self.answers - 1) * self.answer

    def tokens_per_rank(self, ranks: int) -> float:
        """In a call that holds the largest group."""
        return self.longest + (math.ceil(self.groups / ranks) - 1) * self.mean


@dataclass(frozen=True)
class PlannedModel:
    """One model of a stage."""

    name: str
    #: The block of `roles` that it runs under.
    role: str
    kind: Literal["policy", "scorer", "sampler"]
    shape: Shape
    #: Members with one source read the same files.
    source: str
    #: What it reads without gradients or, for the sampler, writes.
    reads: Batch
    #: The terms of an optimiser step. Empty for a model that is not trained.
    learns: tuple[Batch, ...] = ()
    lora: Lora | None = None
    keeps_average: bool = False
    #: The longest prompt and answer that a sampler is started for.
    max_length: int = 0


@dataclass(frozen=True)
class Workload:
    models: tuple[PlannedModel, ...] = ()
    #: The policy's weights go to the sampler.
    syncs: bool = False
    #: Lengths are those of the prepared data, and not the longest that the settings allow.
    is_measured: bool = False


@dataclass(frozen=True)
class _Inputs:
    root: Path
    params: Params
    precision: str
    #: What `prepare` measured, by kind of data.
    summary: Mapping[str, Any]


def _summary(root: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((root / "metrics/prepare.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _lengths(inputs: _Inputs, kind: str, part: str, limit: int, assumed: float) -> tuple[int, float]:
    """The longest and the mean. `prepare` records them before cutting, so they hold for any limit."""
    seen = inputs.summary.get(kind, {}).get(f"{part}_length")
    return (min(seen["max"], limit), min(seen["mean"], limit)) if seen else (limit, assumed)


def _rows(inputs: _Inputs, kind: str, groups: int, answers: int) -> Batch:
    limit = inputs.params.data.max_length
    prompt, mean_prompt = (1, 1.0) if kind == "pretrain" else _lengths(inputs, kind, "prompt", limit - 1, 1)
    answer, mean_answer = _lengths(inputs, kind, "answer", limit - 1, limit - 1)
    mean = min(mean_prompt + mean_answer, limit) + (answers - 1) * mean_answer
    return Batch(groups, answers, prompt, answer, min(prompt + answer, limit), mean, answers * mean_answer / mean)


def _samples(inputs: _Inputs, prompts: int, samples: int, new_tokens: int) -> Batch:
    """Every answer may run to its limit."""
    limit = inputs.params.data.prompt_limit
    prompt, mean_prompt = _lengths(inputs, "prompts", "prompt", limit, limit)
    mean = mean_prompt + samples * new_tokens
    return Batch(prompts, samples, prompt, new_tokens, prompt + new_tokens, mean, samples * new_tokens / mean)


def _at_most(inputs: _Inputs, kind: str, split: str, rows: int) -> int:
    return min(rows, inputs.summary.get(kind, {}).get(split) or rows)


def _named(inputs: _Inputs, key: str, name: str, copy: str, revision: str = "main") -> Shape:
    """A clone may hold the stage's copy of a model and not the original."""
    try:
        return read_shape(inputs.root, key, name, revision)
    except InputError:
        if not (inputs.root / copy / "config.json").exists():
            raise
        return read_shape(inputs.root, key, copy)


def _sft_model(inputs: _Inputs) -> Shape:
    params = inputs.params
    if params.sft.from_:
        return _named(inputs, "sft.from", params.sft.from_, "models/sft")
    base = _named(inputs, "model.name", params.model.name, "models/sft", params.model.revision)
    return saved_in(base, inputs.precision)


def _sampler(inputs: _Inputs, shape: Shape, reads: Batch) -> PlannedModel:
    max_length = inputs.params.data.max_length + reads.answer
    return PlannedModel("sampler", "sampler", "sampler", shape, "sft", reads, max_length=max_length)


def _scorer(name: str, shape: Shape, reads: Batch) -> PlannedModel:
    return PlannedModel(name, "reward", "scorer", shape, name, reads)


def _reward_model(inputs: _Inputs, reads: Batch) -> list[PlannedModel]:
    source = inputs.params.reward.from_
    if source is None:
        return [_scorer("reward", saved_in(_sft_model(inputs), inputs.precision), reads)]
    if source == NO_REWARD or kind_of(source) != "model":
        return []
    return [_scorer("reward", _named(inputs, "reward.from", source, "models/reward"), reads)]


def _rewards(inputs: _Inputs, reads: Batch) -> list[PlannedModel]:
    scoring = inputs.params.scoring
    models = _reward_model(inputs, reads) if scoring.weight else []
    for number, extra in enumerate(scoring.extra, start=2):
        if kind_of(extra.source) == "model":
            models.append(_scorer(f"reward-{number}", read_shape(inputs.root, "scoring.extra", extra.source), reads))
    return models


def _learner(kind: Literal["policy", "scorer"], shape: Shape, settings: Training, step: Batch) -> PlannedModel:
    reads = replace(step, groups=max(step.groups, INFERENCE_CHUNK))
    return PlannedModel(
        "policy", "policy", kind, shape, "sft", reads, (step,), settings.lora if settings.lora.rank else None
    )


def _sft(inputs: _Inputs) -> Workload:
    model, sft = inputs.params.model, inputs.params.sft
    if sft.from_:
        return Workload()
    step = _rows(inputs, "sft", _at_most(inputs, "sft", "train", sft.batch_size), 1)
    return Workload((_learner("policy", read_shape(inputs.root, "model.name", model.name, model.revision), sft, step),))


def _reward(inputs: _Inputs) -> Workload:
    reward = inputs.params.reward
    if reward.from_:
        # A given model is only measured, and only if there are held-out pairs.
        measured = inputs.summary.get("preference", {}).get("held_out", 1)
        return Workload(
            tuple(_reward_model(inputs, _rows(inputs, "preference", INFERENCE_CHUNK, 2))) if measured else ()
        )
    step = _rows(inputs, "preference", _at_most(inputs, "preference", "train", reward.batch_size), 2)
    return Workload((_learner("scorer", _sft_model(inputs), reward, step),))


def _dpo(inputs: _Inputs) -> Workload:
    params, dpo, shape = inputs.params, inputs.params.dpo, _sft_model(inputs)
    answers = 1 if dpo.loss == "best_of_n" else 2
    if dpo.pairs == OWN_PAIRS:
        step = _rows(inputs, "preference", _at_most(inputs, "preference", "train", dpo.batch_size), answers)
    else:
        step = _samples(inputs, min(dpo.batch_size, params.rollout.prompts), answers, params.rollout.max_new_tokens)
    models = [replace(_learner("policy", shape, dpo, step), reads=step)]
    # A LoRA policy is its own reference unless that is the SFT model and a later round starts from another.
    is_later_round = (inputs.root / ROUND_FILE).exists() and load_round(inputs.root).parent != "models/sft"
    if dpo.loss in ("dpo", "ipo") and (not dpo.lora.rank or (is_later_round and params.rounds.reference == "sft")):
        models.append(PlannedModel("reference", "reference", "policy", shape, "sft", step))
    return Workload(tuple(models))


def _ppo(inputs: _Inputs) -> Workload:
    if not inputs.params.has_reward:
        return Workload()
    ppo, shape = inputs.params.ppo, _sft_model(inputs)
    reads = _samples(inputs, ppo.rollout_batch_size // ppo.samples, ppo.samples, ppo.max_new_tokens)
    step = replace(reads, groups=math.ceil(reads.groups / ppo.minibatches))
    terms = (step, _rows(inputs, "pretrain", ppo.ptx_batch_size, 1)) if ppo.ptx_coef else (step,)
    lora, rewards = ppo.lora if ppo.lora.rank else None, _rewards(inputs, reads)
    models = [
        _sampler(inputs, shape, reads),
        PlannedModel("policy", "policy", "policy", shape, "sft", reads, terms, lora, ppo.ema_decay is not None),
        *rewards,
    ]
    if not lora:
        models.append(PlannedModel("reference", "reference", "policy", shape, "sft", reads))
    if ppo.algorithm == "ppo":
        # The critic starts from the reward model if that reads the policy's tokens. Vocabularies may be padded.
        alike = (m for m in rewards if m.name == "reward" and abs(m.shape.vocabulary / shape.vocabulary - 1) < 0.01)
        start = next(alike, models[1])
        models.append(PlannedModel("critic", "critic", "scorer", start.shape, start.source, reads, (step,), lora))
    return Workload(tuple(models), syncs=True)


def _rollout(inputs: _Inputs) -> Workload:
    if inputs.params.dpo.pairs == OWN_PAIRS:
        return Workload()
    rollout = inputs.params.rollout
    prompts = _at_most(inputs, "prompts", "train", rollout.prompts)
    reads = _samples(inputs, prompts, rollout.samples_per_prompt, rollout.max_new_tokens)
    return Workload((_sampler(inputs, _sft_model(inputs), reads), *_rewards(inputs, reads)))


def _evaluation(inputs: _Inputs, new_tokens: int) -> Workload:
    settings, shape = inputs.params.evaluate, _sft_model(inputs)
    prompts = _at_most(inputs, "prompts", "held_out", settings.prompts)
    reads = _samples(inputs, prompts, 1, settings.max_new_tokens or new_tokens)
    models = [
        _sampler(inputs, shape, reads),
        PlannedModel("policy", "policy", "policy", saved_in(shape, inputs.precision), "trained", reads),
        PlannedModel("reference", "reference", "policy", shape, "sft", reads),
        *_rewards(inputs, reads),
    ]
    if settings.judge and kind_of(settings.judge.model) == "model":
        models.append(_scorer("judge", read_shape(inputs.root, "evaluate.judge.model", settings.judge.model), reads))
    return Workload(tuple(models), syncs=True)


_WORKLOADS: dict[str, Callable[[_Inputs], Workload]] = {
    "prepare": lambda _: Workload(),
    "sft": _sft,
    "reward": _reward,
    "ppo": _ppo,
    "evaluate_ppo": lambda i: _evaluation(i, i.params.ppo.max_new_tokens) if i.params.has_reward else Workload(),
    "rollout": _rollout,
    "dpo": _dpo,
    "evaluate_dpo": lambda i: _evaluation(i, i.params.rollout.max_new_tokens),
}


def workload_of(root: Path, params: Params, stage: str, precision: str) -> Workload:
    if stage not in _WORKLOADS:
        raise InputError(f"There is no stage {stage}. The stages are {', '.join(_WORKLOADS)}.")
    summary = _summary(root)
    return replace(_WORKLOADS[stage](_Inputs(root, params, precision, summary)), is_measured=bool(summary))
