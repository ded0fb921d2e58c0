"""Where the pipeline's models are."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.params import NO_REWARD, Params
from ..config.ppo import OWN_STARTS
from ..config.reward_kinds import reward_kind_of
from ..config.round import ROUND_FILE, load_round
from ..datasets.render.renderer import load_tokenizer, same_tokens
from ..errors import InputError
from ..models.files import ModelSource, find_origin, load_config, local_path
from ..planner.workload import prepared_summary
from ..storage.lineage import read_record
from .snapshots import PPO_ROUND, read_snapshot

SFT_MODEL = "models/sft"
REWARD_MODEL = "models/reward"


@dataclass(frozen=True)
class RewardSource:
    """One part of the reward that training optimises."""

    #: The setting that names it.
    key: str
    source: str
    weight: float
    #: The names of the tasks whose answers it scores.
    tasks: frozenset[str]


def own_rewards(params: Params) -> list[RewardSource]:
    """List the rewards that tasks name. One that several tasks name is listed, and so loaded, once."""
    tasks_by_source: dict[str, list[str]] = {}
    for task in params.rl_tasks:
        if task.reward and task.reward != NO_REWARD:
            tasks_by_source.setdefault(task.reward, []).append(task.name)

    rewards = []
    for source, names in tasks_by_source.items():
        rewards.append(RewardSource(f"tasks.{names[0]}.reward", source, params.scoring.weight, frozenset(names)))
    return rewards


def starting_model(params: Params) -> ModelSource:
    """Return the model that the pipeline starts from."""
    if params.sft.from_:
        return ModelSource("sft.from", params.sft.from_)
    return ModelSource("model.name", params.model.name, params.model.revision)


def teacher_of(params: Params) -> ModelSource:
    """Return the teacher of distillation."""
    return ModelSource("ppo.teacher", str(params.ppo.teacher))


class ModelLocations:
    """Locates the models and rewards that earlier stages made.

    A running stage reads those stages' outputs. `rlhf plan` looks `ahead`: the outputs may then be missing or stale,
    so the settings say what they will be.
    """

    def __init__(self, root: Path, params: Params, ahead: bool = False) -> None:
        self.root = root
        self.params = params
        self.ahead = ahead
        #: The counts and lengths of the prepared data, by kind.
        self.summary = prepared_summary(root)
        self.sft = self.output(SFT_MODEL, starting_model(params), trained=not params.sft.from_)

    def output(self, path: str, origin: ModelSource, trained: bool = True) -> ModelSource:
        """Return the model in a stage's output folder, which is made from `origin`."""
        if not self.ahead:
            return ModelSource(path, path)
        return ModelSource(origin.key, path, origin=origin, trained=trained or origin.trained)

    def at_most(self, kind: str, split: str, rows: int) -> int:
        """Return `rows`, or fewer if the prepared data is known to have fewer."""
        counts = self.summary.get(kind, {})
        prepared_rows = counts.get(split)
        if split == "train" and "epoch" in counts:  # some rows repeat
            prepared_rows = counts["epoch"]["rows"]
        if not prepared_rows:
            return rows
        return min(rows, prepared_rows)

    @cached_property
    def parent(self) -> ModelSource:
        """The model that the round of DPO starts from."""
        if not (self.root / ROUND_FILE).exists():
            return self.sft
        return self._sft_or_descendant(load_round(self.root).parent)

    @cached_property
    def start(self) -> ModelSource:
        """The model that RL starts from."""
        name = self.params.ppo.start
        path = f"models/{name}"
        if name in OWN_STARTS:
            return self._sft_or_descendant(path)
        if not self.ahead or (self.root / path).exists():
            return ModelSource("ppo.start", path)
        # The link is made when a run starts. Until then, an experiment's model is taken to be like the SFT model.
        if "/" in name or local_path(self.root, name):
            return ModelSource("ppo.start", name)
        return self.output(path, self.sft)

    @cached_property
    def is_ppo_round(self) -> bool:
        """Whether the RL model is the candidate of the present round."""
        snapshot = read_snapshot(self.root, PPO_ROUND)
        return bool(snapshot) and snapshot[0] == str(load_round(self.root).number)

    @cached_property
    def ppo_baseline(self) -> ModelSource:
        """The model that RL's result is compared with, which is the one that it began with."""
        if self.is_ppo_round:  # the promotion gate's limits are relative to the SFT model
            return self.sft
        if self.ahead:
            return self.start
        settings = read_record(self.root / "models/ppo").get("settings", {})
        start = settings.get("ppo", {}).get("start", "sft")
        return self.output(f"models/{start}", self.sft)

    @cached_property
    def reward(self) -> str:
        """What the `reward` stage leaves: `models/reward`, a function, a service or `none`."""
        if not self.ahead:
            return read_record(self.root / REWARD_MODEL).get("source", REWARD_MODEL)
        given = self.params.shared_reward
        if given and (given == NO_REWARD or reward_kind_of(given) != "model"):
            return given
        return REWARD_MODEL

    @property
    def reward_model(self) -> ModelSource:
        """The model in `models/reward`."""
        given = self.params.reward.from_
        if given:
            return self.output(REWARD_MODEL, ModelSource("reward.from", given), trained=False)
        return self.output(REWARD_MODEL, self.sft)

    @property
    def has_rl_signal(self) -> bool:
        """Whether RL has anything to learn from, going by the reward that the `reward` stage has left."""
        has_episodes = any(task.has_episodes for task in self.params.rl_tasks)
        return bool(self.rewards) or has_episodes or self.params.ppo.needs.teacher

    @cached_property
    def rewards(self) -> dict[str, RewardSource]:
        """The parts of the reward, by the names that their workers have: `reward`, `reward-2` and so on."""
        scoring = self.params.scoring
        tasks = self.params.rl_tasks

        others = []
        all_tasks = frozenset(task.name for task in tasks)
        for extra in scoring.extra:
            others.append(RewardSource("scoring.extra", extra.source, extra.weight, all_tasks))
        if scoring.weight:
            others += own_rewards(self.params)

        parts = {}
        sharing_tasks = frozenset(task.name for task in tasks if not task.reward)
        if sharing_tasks and self.reward != NO_REWARD and scoring.weight:
            parts["reward"] = RewardSource("reward.from", self.reward, scoring.weight, sharing_tasks)
        for number, part in enumerate(others, start=2):
            parts[f"reward-{number}"] = part
        return parts

    @cached_property
    def critic(self) -> ModelSource:
        """The model that the critic starts from: the reward model if it reads the policy's tokens, or else RL's."""
        if self.reward != REWARD_MODEL or "reward" not in self.rewards:
            return self.start
        if self.reward_model.origin == self.sft or self._reward_reads_policy_tokens():
            return self.reward_model
        return self.start

    def _sft_or_descendant(self, path: str) -> ModelSource:
        if path == SFT_MODEL:
            return self.sft
        return self.output(path, self.sft)

    def _vocabulary_size(self, source: ModelSource) -> int:
        folder = find_origin(self.root, source, "config")
        return load_config(folder, f"{source.key}: {folder}").get_text_config().vocab_size

    def _reward_reads_policy_tokens(self) -> bool:
        """Return whether the reward model is a decoder with the policy's tokenizer."""
        from ..rewards.heads import has_score_head

        try:
            reward_folder = find_origin(self.root, self.reward_model, "tokenizer")
            reward_tokenizer = load_tokenizer(reward_folder)
            policy_tokenizer = self._policy_tokenizer()
        except InputError:
            # A job can be planned from configs alone, though not launched. Vocabularies may be padded.
            ratio = self._vocabulary_size(self.reward_model) / self._vocabulary_size(self.sft)
            return abs(ratio - 1) < 0.01
        if not same_tokens(policy_tokenizer, reward_tokenizer):
            return False
        return has_score_head(load_config(reward_folder, str(reward_folder)))

    def _policy_tokenizer(self) -> Any:
        folder = find_origin(self.root, self.sft, "tokenizer")
        template = None
        if self.ahead and self.params.model.chat_template:
            template = local_path(self.root, self.params.model.chat_template)
        return load_tokenizer(folder, template)
