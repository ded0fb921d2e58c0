"""Scoring sampled answers: by reward models with any tokenizer, by external rewards, and their weighted sum."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from ..cluster.worker_group import Pending
from ..config.reward_kinds import kind_of
from ..datasets.prepared import Record
from ..datasets.render.renderer import Renderer, load_tokenizer, same_tokens
from ..errors import InputError, RunError
from ..models.files import find_model
from ..rewards.external import open_reward
from ..rewards.heads import RewardModel, convert, inspect_reward_model
from ..rewards.interface import ExternalReward
from ..rewards.sources import short_name
from ..rewards.totals import Reward, RewardPart, rewards_from
from ..runtime.threads import side_by_side
from ..stage_inputs.context import Context
from ..trajectories import Group, Trajectory
from ..workers.remote import Spec
from ..workers.specs import ClassifierSpec
from .reward_inputs import Scorable, TrialAnswers, episodes_of, scorables

Scores = Pending[list[float]]
MAIN_LANE = 0
#: The part of the reward that an episode brings with it.
ENVIRONMENT = "environment"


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

    def _retokenised(self, record: Record, texts: Sequence[str]) -> Group:
        answers = [[{"role": "assistant", "content": text}] for text in texts]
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

    def _terminated(self, ids: np.ndarray) -> np.ndarray:
        """Give an answer that was cut off the terminator too, since that is where the model learnt to score."""
        if int(ids[-1]) in self.policy.stop_ids:
            return ids
        return np.append(ids, np.int32(self.policy.terminator))

    def _tokens(self, scorable: Scorable) -> Group:
        group: Group
        if self.shares_tokens and self.reads_terminator:
            group = Group(scorable.group.prompt, [self._terminated(ids) for ids in scorable.group.answers])
        else:
            group = self._retokenised(scorable.for_models, scorable.texts)
        text_config = self.config.get_text_config()
        limit = getattr(text_config, "max_position_embeddings", None)
        if limit is None or getattr(text_config, "rope_parameters", None):
            return group
        answers = [ids[1 - limit :] for ids in group.answers]
        return Group(group.prompt[max(map(len, answers)) - limit :], answers)

    @staticmethod
    def _transcript(record: Record) -> str:
        return "\n\n".join(message["content"] for message in record.prompt)

    def score(self, remotes: Mapping[str, Any], answers: Sequence[Scorable]) -> Scores:
        if self.is_decoder:
            outputs = remotes[self.name].infer([self._tokens(each) for each in answers])
            return outputs.then(lambda result: [output.score for group in result for output in group])
        texts = [(self._transcript(each.for_models), text) for each in answers for text in each.texts]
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
        self._has_environment = False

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
            self.open_lane(MAIN_LANE)

    def add_environment(self) -> None:
        self.weights[ENVIRONMENT], self._has_environment = 1.0, True

    @property
    def specs(self) -> dict[str, Spec]:
        return {scorer.name: scorer.spec for scorer in self.models.values()}

    def open_lane(self, lane: Hashable) -> dict[str, ExternalReward]:
        """The lane's functions, services and judges. A function has its own process, and so state, in each lane."""
        context, opened = self.context, self._lanes.setdefault(lane, {})
        for part in [part for part in self.external if part not in opened]:
            opened[part] = open_reward(context.root, self.external[part], context.cluster, context.report.warn)
            context.cleanup.callback(opened[part].close)
            opened[part].adapt_to(TrialAnswers(context.root, self.renderer.tokenizer).made_up())
        return opened

    def external_parts(
        self, records: Sequence[Record], samples: Sequence[Sequence[Trajectory]], step: int | None, lane: Hashable
    ) -> dict[str, RewardPart]:
        """Call the functions, services and judges side by side. Any thread may do so in a lane that is open."""
        steps, opened = self.context.params.ppo.steps, self.open_lane(lane)
        progress = (steps if step is None else step, steps)
        episodes = episodes_of(scorables(records, samples), self.renderer, progress) if opened else []
        if not episodes:
            return {}
        results = side_by_side([functools.partial(reward, episodes) for reward in opened.values()])
        pairs = zip(opened.items(), results, strict=True)
        return {part: RewardPart(self.weights[part], scores, reward.may_not_apply) for (part, reward), scores in pairs}

    def _note_unscored(self, rewards: Sequence[Reward]) -> None:
        if self and (unscored := sum(reward.total is None for reward in rewards)):
            self.context.report.warn_once(
                f"unscored by {list(self.weights)}",
                f"{unscored} of {len(rewards)} answers are unscored: no reward applies to them, or a verdict "
                "could not be read. They are not taken as 0. The metrics count all such answers as `unscored`.",
            )

    def score(
        self,
        remotes: Mapping[str, Any],
        records: Sequence[Record],
        samples: Sequence[Sequence[Trajectory]],
        step: int | None = None,
        lane: Hashable = MAIN_LANE,
        external: Future[dict[str, RewardPart]] | None = None,
    ) -> Pending[list[Reward]]:
        """Start computing each answer's reward. A failed episode is unscored. `step` is that of the RL loop.

        The `external_parts` are called while the models compute, unless they are under way already as `external`.
        """
        everything = [each for drawn in samples for each in drawn]
        sound = [each for each in everything if not each.has_failed]
        answers = scorables(records, samples) if self.models else []
        started = {part: scorer.score(remotes, answers) for part, scorer in self.models.items() if answers}

        def total() -> list[Reward]:
            parts = dict(external.result() if external else self.external_parts(records, samples, step, lane))
            for part, pending in started.items():
                if not np.isfinite(scores := pending.result()).all():
                    name = self.models[part].name
                    raise RunError(f"The {name} model gave a NaN or infinite score, so nothing was published.")
                parts[part] = RewardPart(self.weights[part], scores)
            if self._has_environment:
                earned = [each.transcript.reward for each in sound if each.transcript]
                parts[ENVIRONMENT] = RewardPart(1.0, earned, may_not_apply=True)
            rewards = rewards_from(parts, len(sound)) if sound else []
            self._note_unscored(rewards)
            in_order = iter(rewards)
            return [Reward(None, {}) if each.has_failed else next(in_order) for each in everything]

        return Pending(total)


def training_rewards(context: Context, renderer: Renderer) -> Scorers:
    """Build the reward that training optimises: what the `reward` stage made or was given, plus the other parts."""
    scorers = Scorers(context, renderer)
    if context.plays_episodes:
        scorers.add_environment()
    for name, (source, weight) in context.sources.rewards.items():
        scorers.add(name, source, weight)
    return scorers
