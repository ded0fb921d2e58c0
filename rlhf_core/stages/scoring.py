"""Scoring sampled answers: by reward models with any tokenizer, functions and services, and their weighted sum."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cluster.group import Pending
from ..datasets.chat import Renderer, load_tokenizer, same_tokens
from ..datasets.prepared import Record
from ..errors import InputError, RunError
from ..modeling.groups import Group
from ..models.files import find_model
from ..rewards.external import Episode, RewardFunction, RewardService
from ..rewards.heads import RewardModel, convert, inspect_reward_model
from ..rewards.sources import kind_of
from ..workers.remote import Spec
from ..workers.specs import ClassifierSpec
from .context import Context

Scores = Pending[list[float]]


def prompt_text(record: Record) -> str:
    """The last thing that the user said."""
    return next((message["content"] for message in reversed(record.prompt) if message["role"] == "user"), "")


def episodes_of(records: Sequence[Record], groups: Sequence[Group], renderer: Renderer) -> list[Episode]:
    episodes = []
    for record, group in zip(records, groups, strict=True):
        for text in map(renderer.decode, group.answers):
            messages = [*record.prompt, {"role": "assistant", "content": text}]
            episodes.append(Episode(prompt_text(record), text, messages, record.fields))
    return episodes


def label_index(model: RewardModel, label: str | None, where: str) -> int | None:
    labels = [str(name) for _, name in sorted(model.config.id2label.items())]
    if label is None and model.head is None and len(labels) > 1:
        raise InputError(
            f"{where}: it has the labels {', '.join(labels)}, and not one score. Only a judge takes a label."
        )
    if label is not None and (label not in labels or len(labels) < 2):
        raise InputError(f"{where}: it has no label {label}. Its labels are {', '.join(labels)}.")
    return None if label is None else labels.index(label)


class ModelScorer:
    """Scores answers with a reward model or a classifier, on the `reward` role's devices."""

    def __init__(self, context: Context, name: str, folder: Path, policy: Renderer, label: str | None = None) -> None:
        model = inspect_reward_model(folder, name)
        self.name, self.policy, self.config = name, policy, model.config
        self.tokenizer = load_tokenizer(folder)
        if model.is_foreign:
            folder = context.folder(f".converted/{name}")
            convert(model, folder)
        self.is_decoder = model.head is not None
        # Our models, and those of the other RLHF tools, read the score at the answer's terminator.
        self.reads_terminator = hasattr(model.config, "reward_mean") or not self.tokenizer.chat_template
        self.shares_tokens = self.is_decoder and same_tokens(self.tokenizer, policy.tokenizer)
        self.spec: Spec
        if self.is_decoder:
            self.renderer = Renderer(self.tokenizer)
            self.spec = context.spec_of(context.uses[name], folder)
        else:
            layout = context.cluster.roles.reward.layout()
            self.spec = ClassifierSpec(context.share(folder), layout, label_index(model, label, name))

    def _retokenised(self, record: Record, group: Group) -> Group:
        answers = [[{"role": "assistant", "content": self.policy.decode(ids)}] for ids in group.answers]
        if self.reads_terminator:
            prompt = record.prompt
            if not self.renderer.is_chat and len(prompt) > 1:
                prompt = [{"role": "user", "content": self._transcript(record)}]
            return self.renderer.group(prompt, answers, record.tools if self.renderer.is_chat else None)
        rows = []
        for answer in answers:
            text = self.tokenizer.apply_chat_template(record.prompt + answer, tools=record.tools, tokenize=False)
            rows.append(self.tokenizer(text, add_special_tokens=False)["input_ids"])
            while rows[-1][-1] == self.config.pad_token_id:  # as the model's own forward pass would
                rows[-1].pop()
        shortest = min(map(len, rows)) - 1
        shared = next((at for at in range(shortest) if len({row[at] for row in rows}) > 1), shortest)
        return Group(rows[0][:shared], [row[shared:] for row in rows])

    def _tokens(self, record: Record, group: Group) -> Group:
        if self.shares_tokens and self.reads_terminator:
            # An answer that was cut off gets the terminator too, since that is where the model learnt to score.
            ends = [[] if ids[-1] in self.policy.stop_ids else [self.policy.terminator] for ids in group.answers]
            group = Group(group.prompt, [ids + end for ids, end in zip(group.answers, ends, strict=True)])
        else:
            group = self._retokenised(record, group)
        limit = getattr(self.config, "max_position_embeddings", None)
        if limit is None or getattr(self.config, "rope_parameters", None):
            return group
        answers = [ids[1 - limit :] for ids in group.answers]
        return Group(group.prompt[max(map(len, answers)) - limit :], answers)

    @staticmethod
    def _transcript(record: Record) -> str:
        return "\n\n".join(message["content"] for message in record.prompt)

    def score(self, remotes: Mapping[str, Any], records: Sequence[Record], groups: Sequence[Group]) -> Scores:
        pairs = list(zip(records, groups, strict=True))
        if self.is_decoder:
            outputs = remotes[self.name].infer([self._tokens(record, group) for record, group in pairs])
            return outputs.then(lambda result: [output.score for group in result for output in group])
        texts = [(self._transcript(r), self.policy.decode(ids)) for r, group in pairs for ids in group.answers]
        # A base model continues its prompt, so the two are one text.
        return remotes[self.name].score(texts if self.policy.is_chat else [("".join(text),) for text in texts])


class Scorers:
    """A weighted sum of rewards. Add `specs` to the workers that the stage starts, then call `score`."""

    def __init__(self, context: Context, renderer: Renderer) -> None:
        self.context, self.renderer = context, renderer
        self.models: dict[str, tuple[ModelScorer, float]] = {}
        self.external: list[tuple[Callable[[Sequence[Episode]], list[float]], float]] = []

    def __bool__(self) -> bool:
        return bool(self.models or self.external)

    def add(
        self, name: str, source: str, weight: float = 1.0, label: str | None = None, folder: Path | None = None
    ) -> None:
        context, timeout = self.context, self.context.cluster.reward_timeout_seconds
        if kind_of(source) == "model":
            folder = folder or find_model(context.root, context.uses[name].source)
            self.models[name] = ModelScorer(context, name, folder, self.renderer, label), weight
        elif kind_of(source) == "function":
            self.external.append((RewardFunction(context.root, source, timeout), weight))
        else:
            service = RewardService(source, timeout, context.cluster.reward_retries, context.report.warn)
            self.external.append((service, weight))

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: scorer.spec for name, (scorer, _) in self.models.items()}

    def score(
        self, remotes: Mapping[str, Any], records: Sequence[Record], groups: Sequence[Group]
    ) -> Pending[np.ndarray]:
        """Start computing one reward per answer. Functions and services are called while the models compute."""
        started = {name: scorer.score(remotes, records, groups) for name, (scorer, _) in self.models.items()}

        def total() -> np.ndarray:
            episodes = episodes_of(records, groups, self.renderer) if self.external else []
            parts = [weight * np.array(reward(episodes)) for reward, weight in self.external]
            for name, pending in started.items():
                parts.append(self.models[name][1] * np.array(pending.result()))
                if not np.isfinite(parts[-1]).all():
                    raise RunError(f"The {name} model gave a NaN or infinite score, so nothing was published.")
            return np.sum(parts, axis=0)

        return Pending(total)


def training_rewards(context: Context, renderer: Renderer) -> Scorers:
    """Build the reward that training optimises: what the `reward` stage made or was given, plus `scoring.extra`."""
    scorers = Scorers(context, renderer)
    for name, (source, weight) in context.sources.rewards.items():
        scorers.add(name, source, weight)
    return scorers
