"""Checks of what later stages will need, so that bad input is found before any training."""

from collections.abc import Collection
from pathlib import Path

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from ..config.algorithms import PREFERENCE_LOSSES
from ..config.files import Settings
from ..config.params import NO_REWARD, Params
from ..config.round import load_round
from ..datasets.chat import load_tokenizer
from ..datasets.prepared import PreparedSplit
from ..errors import InputError
from ..models.files import ModelSource, find_model, load_config
from ..models.remote_code import own_class
from ..rewards.external import Episode, RewardFunction, RewardService
from ..rewards.heads import classifier_class, inspect_reward_model
from ..rewards.sources import kind_of
from ..rounds.history import NEW_LINE
from ..storage.lineage import record_id
from ..workers.remote import sampler_engine
from .context import open_data
from .scoring import label_index
from .sources import SFT_MODEL, starting_model
from .table import StageDef


def settings_read_by(stages: Collection[StageDef]) -> set[str]:
    return {key for stage in stages for key in stage.settings}


def _named_rewards(params: Params, blocks: Collection[str]) -> list[tuple[str, str, str | None]]:
    """The rewards and the judge that these blocks of settings name, each as its key, its source and its label."""
    named: list[tuple[str, str, str | None]] = []
    if "reward" in blocks and params.reward.from_ and params.reward.from_ != NO_REWARD:
        named.append(("reward.from", params.reward.from_, None))
    if "scoring" in blocks:
        named += [("scoring.extra", extra.source, None) for extra in params.scoring.extra]
    if "evaluate" in blocks and params.evaluate.judge:
        named.append(("evaluate.judge.model", params.evaluate.judge.model, params.evaluate.judge.label))
    return named


def check_models(root: Path, settings: Settings, stages: Collection[StageDef]) -> None:
    """Check the models and functions that the settings of these stages name."""
    params, blocks = settings.params, settings_read_by(stages)
    if "sft" in blocks:
        start = starting_model(params)
        where = f"{start.key}: {start.name}"
        config = load_config(find_model(root, start), where)
        is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if is_encoder or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or own_class(config, "AutoModelForCausalLM")):
            raise InputError(f"{where}: its architecture, {config.model_type}, is not a causal language model.")
        if "reward" in blocks and not params.reward.from_:
            classifier_class(config, where)
    if "dpo" in blocks and params.dpo.loss not in PREFERENCE_LOSSES:
        from ..algorithms.trial import try_preference_loss

        try_preference_loss(root, params.dpo)
    if "ppo" in blocks and (params.ppo.loss or params.ppo.advantage):
        from ..algorithms.trial import try_rl_functions

        try_rl_functions(root, params.ppo)
    if "scoring" in blocks:
        sampler_engine(settings.cluster.roles.sampler)
    for key, source, label in _named_rewards(params, blocks):
        if kind_of(source) == "model":
            folder = find_model(root, ModelSource(key, source))
            label_index(inspect_reward_model(folder, f"{key}: {source}"), label, f"{key}: {source}")
            load_tokenizer(folder)
        elif label is not None:
            raise InputError(f"evaluate.judge.label goes with a classifier, and {source} is not one.")
        elif kind_of(source) == "function":
            RewardFunction(root, source, 0)
        else:
            RewardService(source, 0, 0, print)


def check_data(root: Path, params: Params, stage: StageDef, stages: Collection[StageDef]) -> None:
    """Check, before `stage` runs, that the prepared data serves all of `stages`."""
    this_round, blocks = load_round(root), settings_read_by(stages)
    if this_round.sft and stage.in_round and record_id(root / SFT_MODEL) != this_round.sft:
        raise InputError(f"{this_round.parent} descends from another SFT model. {NEW_LINE}")
    for later in stages:
        for kind, is_needed in later.data(params).items():
            if is_needed:
                open_data(root, kind, later.name)
    if "scoring" in blocks:
        prompts = PreparedSplit(root / "data/prepared/prompts", "train")
        episodes = [Episode("", "", [], record.fields) for record in prompts.take(range(min(len(prompts), 100)))]
        for _, source, _ in _named_rewards(params, {*blocks, "reward"}):
            if kind_of(source) == "function" and episodes:
                RewardFunction(root, source, 0).arguments(episodes)
