"""Checks of what later stages will need, so that bad input is found before any training."""

from collections.abc import Collection
from pathlib import Path

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from ..config.files import Settings
from ..config.params import NO_REWARD, OWN_PAIRS, Params
from ..config.round import ROUND_STAGES, load_round
from ..datasets.chat import load_tokenizer
from ..datasets.prepared import PreparedSplit
from ..errors import InputError
from ..models.files import find_model, load_config
from ..models.remote_code import own_class
from ..rewards.external import Episode, RewardFunction, RewardService
from ..rewards.heads import classifier_class, inspect_reward_model
from ..rewards.sources import kind_of
from ..rounds.history import NEW_LINE
from ..storage.lineage import record_id
from ..workers.remote import sampler_engine
from .context import SFT_MODEL, open_data
from .prepare import starting_model
from .scoring import label_index

EVALUATIONS = {"evaluate_ppo", "evaluate_dpo"}
SAMPLING = {"ppo", "rollout", *EVALUATIONS}


def _named_rewards(params: Params, stages: Collection[str]) -> list[tuple[str, str, str | None]]:
    """Each as its setting, its source and its label."""
    named: list[tuple[str, str, str | None]] = []
    if params.reward.from_ and params.reward.from_ != NO_REWARD and "reward" in stages:
        named.append(("reward.from", params.reward.from_, None))
    if SAMPLING.intersection(stages):
        named += [("scoring.extra", extra.source, None) for extra in params.scoring.extra]
    if params.evaluate.judge and EVALUATIONS.intersection(stages):
        named.append(("evaluate.judge.model", params.evaluate.judge.model, params.evaluate.judge.label))
    return named


def check_models(root: Path, settings: Settings, stages: Collection[str]) -> None:
    params = settings.params
    if "sft" in stages:
        where = f"sft.from: {params.sft.from_}" if params.sft.from_ else f"model.name: {params.model.name}"
        config = load_config(starting_model(root, params), where)
        is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if is_encoder or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or own_class(config, "AutoModelForCausalLM")):
            raise InputError(f"{where}: its architecture, {config.model_type}, is not a causal language model.")
        if "reward" in stages and not params.reward.from_:
            classifier_class(config, where)
    if SAMPLING.intersection(stages):
        sampler_engine(settings.cluster.roles.sampler)
    for key, source, label in _named_rewards(params, stages):
        if kind_of(source) == "model":
            folder = find_model(root, key, source)
            label_index(inspect_reward_model(folder, f"{key}: {source}"), label, f"{key}: {source}")
            load_tokenizer(folder)
        elif label is not None:
            raise InputError(f"evaluate.judge.label goes with a classifier, and {source} is not one.")
        elif kind_of(source) == "function":
            RewardFunction(root, source, 0)
        else:
            RewardService(source, 0, 0, print)


def check_data(root: Path, params: Params, stage: str, stages: Collection[str]) -> None:
    """Before `stage`, for all of `stages`."""
    this_round = load_round(root)
    if this_round.sft and stage in ROUND_STAGES and record_id(root / SFT_MODEL) != this_round.sft:
        raise InputError(f"{this_round.parent} descends from another SFT model. {NEW_LINE}")
    own_pairs = params.dpo.pairs == OWN_PAIRS
    needs = {
        "sft": ["sft"] * (not params.sft.from_),
        "reward": ["preference"] * (not params.reward.from_),
        "ppo": (["prompts"] + ["pretrain"] * bool(params.ppo.ptx_coef)) * params.has_reward,
        "rollout": ["prompts"] * (not own_pairs),
        "dpo": ["preference"] * own_pairs,
    }
    for later in stages:
        for kind in needs.get(later, ()):
            open_data(root, kind, later)
    if SAMPLING.intersection(stages):
        prompts = PreparedSplit(root / "data/prepared/prompts", "train")
        episodes = [Episode("", "", [], record.fields) for record in prompts.take(range(min(len(prompts), 100)))]
        for _, source, _ in _named_rewards(params, {*stages, "reward"}):
            if kind_of(source) == "function" and episodes:
                RewardFunction(root, source, 0).arguments(episodes)
