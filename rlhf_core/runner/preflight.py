"""Checks of what later stages will need, so that bad input is found before any training."""

from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

from ..config.algorithms import PREFERENCE_LOSSES
from ..config.files import Settings
from ..config.params import NO_REWARD, NOTHING_RANKS, OWN_PAIRS, Params
from ..config.reward_kinds import kind_of
from ..config.round import load_round
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import InputError, RunError
from ..models.building import model_class
from ..models.files import ModelSource, find_model, load_config, local_path
from ..planner.workload import prepared_summary
from ..rewards.external import open_reward
from ..rewards.heads import inspect_reward_model
from ..rewards.interface import RewardInput
from ..rl.distillation import check_teacher
from ..rl.generation import check_environment
from ..rl.reward_inputs import TrialAnswers, varied_prompts
from ..rl.scoring import label_index
from ..rounds.history import NEW_LINE
from ..stage_inputs.context import open_data
from ..stage_inputs.model_locations import SFT_MODEL, starting_model
from ..stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from ..stages.table import StageDef
from ..storage.lineage import record_id
from ..workers.remote_sampler import sampler_engine

TRIAL_NOTE = "This was a trial on stand-in answers to your prompts, which `reward_trial: false` in cluster.yaml skips."


def settings_read_by(stages: Collection[StageDef]) -> set[str]:
    return {key for stage in stages for key in stage.settings}


def _policy_folder(root: Path, params: Params, stages: Collection[StageDef]) -> Path:
    """The SFT model or, if these stages have yet to make it, the model that it starts from."""
    return find_model(root, starting_model(params)) if "sft" in settings_read_by(stages) else root / SFT_MODEL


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
    """Check the models and losses that the settings of these stages name."""
    params, blocks = settings.params, settings_read_by(stages)
    if "sft" in blocks:
        start = starting_model(params)
        where = f"{start.key}: {start.name}"
        config = load_config(find_model(root, start), where)
        model_class(config, "policy", where)
        if "reward" in blocks and not params.reward.from_:
            model_class(config, "scorer", where)
    if "dpo" in blocks and params.dpo.loss not in PREFERENCE_LOSSES:
        from ..algorithms.dry_run import try_preference_loss

        try_preference_loss(root, params.dpo)
    if "ppo" in blocks and (params.ppo.loss or params.ppo.advantage):
        from ..algorithms.dry_run import try_rl_functions

        try_rl_functions(root, params.ppo)
    if "ppo" in blocks and params.ppo.needs.teacher:
        check_teacher(root, params, _policy_folder(root, params, stages))
    if "scoring" in blocks:
        sampler_engine(settings.cluster.roles.sampler)
    for key, source, label in _named_rewards(params, blocks):
        if kind_of(source) == "model":
            folder = find_model(root, ModelSource(key, source))
            label_index(inspect_reward_model(folder, f"{key}: {source}"), label, f"{key}: {source}")
            load_tokenizer(folder)
        elif label is not None:
            raise InputError(f"evaluate.judge.label goes with a classifier, and {source} is not one.")


def check_lengths(root: Path, params: Params, stages: Collection[StageDef], warn: Callable[[str], None]) -> None:
    """Warn where the stages may sample past the positions that the model was built for."""
    if not (blocks := sorted(settings_read_by(stages) & {"ppo", "rollout"})):
        return
    config = load_config(_policy_folder(root, params, stages), "model.name").get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    for block in blocks:
        new_tokens = getattr(params, block).max_new_tokens
        if positions and params.data.prompt_limit + new_tokens > positions:
            warn(
                f"A prompt of {params.data.prompt_limit:,} tokens and {block}.max_new_tokens ({new_tokens:,}) are "
                f"more than the model's {positions:,} positions. What it writes past those is likely to be nonsense."
            )


def _require_enough_stand_ins(root: Path, params: Params, stage: str) -> None:
    """Apply `data.max_dropped` to prompts that were taken from other data, once a stage needs them."""
    prompts = prepared_summary(root).get("prompts", {})
    too_long = prompts.get("dropped", {}).get("prompt_too_long", 0)
    if "taken_from" not in prompts or not too_long:
        return
    share = too_long / (too_long + prompts["train"] + prompts["held_out"])
    if share > params.data.max_dropped:
        raise InputError(
            f"{stage} takes its prompts from the {prompts['taken_from']} data. {share:.0%} of them are too long, and "
            f"data.max_dropped allows {params.data.max_dropped:.0%}. Raise data.max_prompt_length from "
            f"{params.data.prompt_limit} to {prompts['prompt_length']['max']} to keep them all."
        )


def check_data(root: Path, params: Params, stage: StageDef, stages: Collection[StageDef]) -> None:
    """Check, before `stage` runs, that the prepared data serves all of `stages`."""
    this_round = load_round(root)
    if this_round.sft and stage.in_round and record_id(root / SFT_MODEL) != this_round.sft:
        raise InputError(f"{this_round.parent} descends from another SFT model. {NEW_LINE}")
    for later in stages:
        if later.name == "rollout" and later.data(params)["prompts"] and not params.has_reward:
            raise InputError(f"rollout: {NOTHING_RANKS}, or run only RL with `rlhf run evaluate_ppo`.")
        if later.data(params).get("prompts"):
            _require_enough_stand_ins(root, params, later.name)
        for kind, is_needed in later.data(params).items():
            if is_needed and not (JUDGED_PAIRS in later.deps and read_snapshot(root, JUDGED_PAIRS)):
                open_data(root, kind, later.name)


def _called_rewards(params: Params, stages: Collection[StageDef]) -> list[str]:
    """The sources of the rewards that these stages will call."""
    scoring = [stage for stage in stages if "scoring" in stage.settings]
    if not params.runs_ppo:
        scoring = [stage for stage in scoring if stage.name == "evaluate_dpo"]
    if params.dpo.pairs == OWN_PAIRS:
        scoring = [stage for stage in scoring if stage.name != "rollout"]
    blocks = settings_read_by(scoring) | ({"reward"} if scoring and params.scoring.weight else set())
    return [source for _, source, _ in _named_rewards(params, blocks)]


def _trial_batches(root: Path, params: Params, stages: Collection[StageDef]) -> list[list[RewardInput]]:
    answers = TrialAnswers(root, load_tokenizer(_policy_folder(root, params, stages)))
    return answers.batches(params) if answers.records else []


def try_environment(root: Path, settings: Settings, certain: Collection[StageDef]) -> None:
    """Try `ppo.environment` on real rows, if one of these stages will play it."""
    params, blocks = settings.params, settings_read_by(certain)
    if not (params.ppo.environment and "ppo" in blocks):
        return
    if "sft" in blocks:
        template = params.model.chat_template and local_path(root, params.model.chat_template)
        tokenizer = load_tokenizer(
            find_model(root, starting_model(params)), template or None, params.model.template_args
        )
    else:
        tokenizer = load_tokenizer(root / SFT_MODEL)
    check_environment(
        root, settings, Renderer(tokenizer), varied_prompts(root) if settings.cluster.reward_trial else []
    )


def check_rewards(
    root: Path,
    settings: Settings,
    ahead: Collection[StageDef],
    certain: Collection[StageDef],
    warn: Callable[[str], None],
) -> None:
    """Load the functions, services and judges of the stages `ahead`, and try those of the `certain` ones on real rows.

    The processes of a trial are not used again, so it leaves no state behind.
    """
    params = settings.params
    called = _called_rewards(params, certain) if settings.cluster.reward_trial else []
    named = [source for _, source, _ in _named_rewards(params, settings_read_by(ahead))]
    sources = [source for source in dict.fromkeys([*named, *called]) if kind_of(source) != "model"]
    batches = _trial_batches(root, params, certain) if set(sources) & set(called) else []
    for source in sources:
        with closing(open_reward(root, source, settings.cluster, warn)) as reward:
            try:
                if batches and source in called:
                    reward.try_out(batches)
            except RunError as error:
                raise RunError(f"{error} {TRIAL_NOTE}") from None
