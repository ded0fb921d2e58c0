"""Scoring sampled answers: by reward models with any tokenizer, by external rewards, and their weighted sum."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cluster.group import Pending
from ..datasets.chat import Renderer, load_tokenizer, same_tokens
from ..datasets.prepared import Record
from ..errors import InputError, RunError
from ..modeling.groups import Group
from ..models.files import find_model
from ..rewards.external import ExternalReward, open_reward
from ..rewards.heads import RewardModel, convert, inspect_reward_model
from ..rewards.sources import kind_of, short_name
from ..rewards.totals import Part, Reward, rewards_from
from ..runtime.threads import side_by_side
from ..workers.remote import Spec
from ..workers.specs import ClassifierSpec
from .context import Context
from .episodes import TrialAnswers, episodes_of

Scores = Pending[list[float]]
MAIN_LANE = 0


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
        text_config = self.config.get_text_config()
        limit = getattr(text_config, "max_position_embeddings", None)
        if limit is None or getattr(text_config, "rope_parameters", None):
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
        #: By the names that the metrics use.
        self.weights: dict[str, float] = {}
        self.models: dict[str, ModelScorer] = {}
        self.external: dict[str, str] = {}
        self._lanes: dict[Hashable, dict[str, ExternalReward]] = {}
        self._has_warned = False

    def __bool__(self) -> bool:
        return bool(self.weights)

    def add(
        self, name: str, source: str, weight: float = 1.0, label: str | None = None, folder: Path | None = None
    ) -> None:
        """Add a part. `name` is that of its workers, if it is a model."""
        context, part = self.context, short_name(source)
        if part in self.weights:
            part = f"{part}-{len(self.weights) + 1}"
        self.weights[part] = weight
        if kind_of(source) == "model":
            folder = folder or find_model(context.root, context.uses[name].source)
            self.models[part] = ModelScorer(context, name, folder, self.renderer, label)
        else:
            self.external[part] = source
            self._opened(MAIN_LANE)

    @property
    def specs(self) -> dict[str, Spec]:
        return {scorer.name: scorer.spec for scorer in self.models.values()}

    def _opened(self, lane: Hashable) -> dict[str, ExternalReward]:
        """The lane's functions, services and judges. A function has its own process, and so state, in each lane."""
        context, opened = self.context, self._lanes.setdefault(lane, {})
        for part in [part for part in self.external if part not in opened]:
            opened[part] = open_reward(context.root, self.external[part], context.cluster, context.report.warn)
            context.cleanup.callback(opened[part].close)
            opened[part].adapt_to(TrialAnswers(context.root, self.renderer.tokenizer).made_up())
        return opened

    def _external_parts(
        self, records: Sequence[Record], groups: Sequence[Group], step: int | None, lane: Hashable
    ) -> dict[str, Part]:
        steps, opened = self.context.params.ppo.steps, self._opened(lane)
        episodes = episodes_of(records, groups, self.renderer, (steps if step is None else step, steps))
        results = side_by_side([functools.partial(reward, episodes) for reward in opened.values()])
        pairs = zip(opened.items(), results, strict=True)
        return {part: Part(self.weights[part], scores, reward.may_not_apply) for (part, reward), scores in pairs}

    def _note_unscored(self, rewards: Sequence[Reward]) -> None:
        if self and (unscored := sum(reward.total is None for reward in rewards)) and not self._has_warned:
            self._has_warned = True
            self.context.report.warn(
                f"{unscored} of {len(rewards)} answers are unscored: no reward applies to them, or a verdict "
                "could not be read. They are not taken as 0. The metrics count all such answers as `unscored`."
            )

    def score(
        self,
        remotes: Mapping[str, Any],
        records: Sequence[Record],
        groups: Sequence[Group],
        step: int | None = None,
        lane: Hashable = MAIN_LANE,
    ) -> Pending[list[Reward]]:
        """Start computing each answer's reward. `step` is that of the RL loop.

        Functions, services and judges are called side by side, while the models compute.
        """
        started = {part: scorer.score(remotes, records, groups) for part, scorer in self.models.items()}

        def total() -> list[Reward]:
            parts = self._external_parts(records, groups, step, lane) if self.external else {}
            for part, pending in started.items():
                if not np.isfinite(scores := pending.result()).all():
                    name = self.models[part].name
                    raise RunError(f"The {name} model gave a NaN or infinite score, so nothing was published.")
                parts[part] = Part(self.weights[part], scores)
            rewards = rewards_from(parts, sum(len(group.answers) for group in groups))
            self._note_unscored(rewards)
            return rewards

        return Pending(total)


def training_rewards(context: Context, renderer: Renderer) -> Scorers:
    """Build the reward that training optimises: what the `reward` stage made or was given, plus `scoring.extra`."""
    scorers = Scorers(context, renderer)
    for name, (source, weight) in context.sources.rewards.items():
        scorers.add(name, source, weight)
    return scorers
