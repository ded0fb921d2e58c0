"""Where the pipeline's models are."""

from functools import cached_property
from pathlib import Path

from ..config.params import NO_REWARD, Params
from ..config.reward_kinds import kind_of
from ..config.round import ROUND_FILE, load_round
from ..datasets.render.renderer import load_tokenizer, same_tokens
from ..errors import InputError
from ..models.files import ModelSource, find_origin, load_config, local_path
from ..planner.workload import prepared_summary
from ..storage.lineage import read_record
from .snapshots import PPO_ROUND, read_snapshot

SFT_MODEL = "models/sft"
REWARD_MODEL = "models/reward"


def starting_model(params: Params) -> ModelSource:
    if params.sft.from_:
        return ModelSource("sft.from", params.sft.from_)
    return ModelSource("model.name", params.model.name, params.model.revision)


def teacher_of(params: Params) -> ModelSource:
    return ModelSource("ppo.teacher", str(params.ppo.teacher))


class ModelLocations:
    """Locates the models and rewards that earlier stages made, as a running stage finds them.

    `rlhf plan` looks `ahead`: there the outputs may be missing or stale, so the settings say what they will be.
    """

    def __init__(self, root: Path, params: Params, ahead: bool = False) -> None:
        self.root, self.params, self.ahead = root, params, ahead
        self.summary = prepared_summary(root)
        self.sft = self.output(SFT_MODEL, starting_model(params), trained=not params.sft.from_)

    def output(self, path: str, origin: ModelSource, trained: bool = True) -> ModelSource:
        """The model in a stage's output folder, which is made from `origin`."""
        if not self.ahead:
            return ModelSource(path, path)
        return ModelSource(origin.key, path, origin=origin, trained=trained or origin.trained)

    def at_most(self, kind: str, split: str, rows: int) -> int:
        """`rows`, or fewer if the prepared data is known to have fewer."""
        return min(rows, self.summary.get(kind, {}).get(split) or rows)

    @cached_property
    def parent(self) -> ModelSource:
        """The model that the round of DPO starts from."""
        path = load_round(self.root).parent if (self.root / ROUND_FILE).exists() else SFT_MODEL
        return self.sft if path == SFT_MODEL else self.output(path, self.sft)

    @cached_property
    def start(self) -> ModelSource:
        """The model that RL starts from."""
        path = f"models/{self.params.ppo.start}"
        return self.sft if path == SFT_MODEL else self.output(path, self.sft)

    @cached_property
    def is_ppo_round(self) -> bool:
        """Whether the RL model is the candidate of the present round."""
        pinned = read_snapshot(self.root, PPO_ROUND)
        return bool(pinned) and pinned[0] == str(load_round(self.root).number)

    @cached_property
    def ppo_baseline(self) -> ModelSource:
        """The model that RL's result is compared with: the one that it began with. A gate's limits need SFT's."""
        if self.is_ppo_round:
            return self.sft
        if self.ahead:
            return self.start
        settings = read_record(self.root / "models/ppo").get("settings", {})
        path = f"models/{settings.get('ppo', {}).get('start', 'sft')}"
        return self.output(path, self.sft)

    @cached_property
    def reward(self) -> str:
        """What the `reward` stage leaves: `models/reward`, a function, a service or `none`."""
        if not self.ahead:
            return read_record(self.root / REWARD_MODEL).get("source", REWARD_MODEL)
        given = self.params.reward.from_
        return given if given and (given == NO_REWARD or kind_of(given) != "model") else REWARD_MODEL

    @property
    def reward_model(self) -> ModelSource:
        given = self.params.reward.from_
        return self.output(REWARD_MODEL, ModelSource("reward.from", given) if given else self.sft, trained=not given)

    @property
    def runs_ppo(self) -> bool:
        return self.reward != NO_REWARD or bool(self.params.scoring.extra) or self.params.ppo.has_own_signal

    @cached_property
    def rewards(self) -> dict[str, tuple[str, float]]:
        """The source and the weight of each part of the reward, by name."""
        scoring = self.params.scoring
        parts = {"reward": (self.reward, scoring.weight)} if self.reward != NO_REWARD and scoring.weight else {}
        return parts | {f"reward-{n}": (extra.source, extra.weight) for n, extra in enumerate(scoring.extra, start=2)}

    @cached_property
    def critic(self) -> ModelSource:
        """The critic's start: the reward model if that is a decoder that reads the policy's tokens, or else RL's."""
        if self.reward != REWARD_MODEL or "reward" not in self.rewards:
            return self.start
        if self.reward_model.origin == self.sft:
            return self.reward_model
        return self.reward_model if self._reward_reads_policy_tokens() else self.start

    def _vocabulary(self, source: ModelSource) -> int:
        folder = find_origin(self.root, source, "config")
        return load_config(folder, f"{source.key}: {folder}").get_text_config().vocab_size

    def _reward_reads_policy_tokens(self) -> bool:
        from ..rewards.heads import has_score_head

        template = self.params.model.chat_template if self.ahead else None
        try:
            folder = find_origin(self.root, self.reward_model, "tokenizer")
            theirs = load_tokenizer(folder)
            sft_folder = find_origin(self.root, self.sft, "tokenizer")
            ours = load_tokenizer(sft_folder, local_path(self.root, template) if template else None)
        except InputError:
            # A job can be planned from configs alone, though not launched. Vocabularies may be padded.
            sizes = [self._vocabulary(source) for source in (self.reward_model, self.sft)]
            return abs(sizes[0] / sizes[1] - 1) < 0.01
        return same_tokens(ours, theirs) and has_score_head(load_config(folder, str(folder)))
