"""Checks what a stage and the later ones will need, so that bad input is found before any training."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..algorithms.dry_run import try_preference_loss, try_rl_functions
from ..config.algorithms import PREFERENCE_LOSSES
from ..config.files import Settings
from ..config.params import NO_REWARD, NOTHING_RANKS, OWN_PAIRS, Params
from ..config.reward_kinds import reward_kind_of
from ..config.round import load_round
from ..config.tasks import Task
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..errors import InputError, RunError
from ..harness.benchmarks import check_benchmarks
from ..models.building import model_class
from ..models.files import ModelSource, find_model, load_config
from ..planner.workload import prepared_summary
from ..rewards.external import open_reward
from ..rewards.heads import inspect_reward_model
from ..rewards.interface import ExternalReward
from ..rl.distillation import check_teacher
from ..rl.generation import check_environment
from ..rl.model_scorer import label_index
from ..rl.trial_answers import TrialAnswers, varied_prompts
from ..rounds.history import NEW_LINE_ADVICE
from ..runtime.events import Reporter
from ..stage_inputs.context import open_data
from ..stage_inputs.model_locations import SFT_MODEL, ModelLocations, own_rewards, starting_model
from ..stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from ..stage_inputs.start_model import check_start
from ..stages.prepare import starting_renderer
from ..stages.table import JOBS, StageDef
from ..storage.access import probe_store
from ..storage.lineage import record_id
from ..storage.runs import open_store
from ..workers.remote_sampler import sampler_engine
from .job import Job
from .unused_settings import require_effect

TRIAL_NOTE = "This was a trial on stand-in answers to your prompts, which `reward_trial: false` in cluster.yaml skips."


@dataclass(frozen=True)
class _NamedReward:
    """A reward or a judge, with the key of the setting that names it."""

    key: str
    source: str
    label: str | None = None
    #: The tasks whose answers it scores. With None it scores all.
    tasks: frozenset[str] | None = None


def check_inputs(job: Job, settings: Settings, report: Reporter) -> None:
    """Raise an `InputError` for the first thing that would stop this stage or a later one."""
    if job.request:  # a side job's command has checked its request
        probe_store(open_store(job.root, settings.cluster))
        sampler_engine(settings.cluster.roles.sampler)
        return

    root = job.root
    params = settings.params
    stage = JOBS[job.stage]
    table = list(JOBS.values())
    planned = [other for other in table if other.name in (job.planned or ())]
    # Plain DVC does not say what follows. Any later stage may run then, and only this one is sure to.
    may_run = planned or table[table.index(stage) :]
    will_run = planned or [stage]
    # The checks that read prepared data have to wait until there is some.
    will_read_data = [] if stage.name == "prepare" else will_run

    report.phase("checking inputs", 1, "steps")
    require_effect(root, stage, params, report)
    probe_store(open_store(root, settings.cluster))
    _check_models(root, settings, may_run)
    if "ppo" in _settings_read_by(may_run):
        check_start(root, params, _policy_folder(root, params, may_run), report.warn)
    _check_round(root, stage)
    _check_data(root, params, will_read_data)
    _check_lengths(root, params, will_run, report)
    if "evaluate" in _settings_read_by(may_run):
        check_benchmarks(root, params.evaluate, report)
    # These two start processes. A stage with nothing to do leaves them to the next stage that has work.
    if not stage.is_skipped(params, ModelLocations(root, params)):
        _try_environments(root, settings, will_read_data)
        _try_rewards(root, settings, may_run, will_read_data, report)
    report.advance()


def _settings_read_by(stages: Collection[StageDef]) -> set[str]:
    return {key for stage in stages for key in stage.settings}


def _policy_folder(root: Path, params: Params, stages: Collection[StageDef]) -> Path:
    """Return the SFT model or, if these stages have yet to make it, the model that it starts from."""
    if "sft" in _settings_read_by(stages):
        return find_model(root, starting_model(params))
    return root / SFT_MODEL


def _named_rewards(params: Params, blocks: Collection[str]) -> list[_NamedReward]:
    """List the rewards and the judge that these blocks of settings name."""
    rewards = []
    if "reward" in blocks and params.reward.from_ and params.reward.from_ != NO_REWARD:
        sharing_tasks = frozenset(task.name for task in params.rl_tasks if not task.reward)
        rewards.append(_NamedReward("reward.from", params.reward.from_, tasks=sharing_tasks))
    if "scoring" in blocks:
        rewards += [_NamedReward("scoring.extra", extra.source) for extra in params.scoring.extra]
        rewards += [_NamedReward(own.key, own.source, tasks=own.tasks) for own in own_rewards(params)]
    judge = params.evaluate.judge
    if "evaluate" in blocks and judge:
        rewards.append(_NamedReward("evaluate.judge.model", judge.model, judge.label))
    return rewards


def _check_models(root: Path, settings: Settings, stages: Collection[StageDef]) -> None:
    """Check the models and losses that the settings of these stages name."""
    params = settings.params
    blocks = _settings_read_by(stages)
    if "sft" in blocks:
        start = starting_model(params)
        where = f"{start.key}: {start.name}"
        config = load_config(find_model(root, start), where)
        model_class(config, "policy", where)
        if "reward" in blocks and not params.shared_reward:
            model_class(config, "scorer", where)
    if "dpo" in blocks and params.dpo.loss not in PREFERENCE_LOSSES:
        try_preference_loss(root, params.dpo)
    if "ppo" in blocks and (params.ppo.loss or params.ppo.advantage):
        try_rl_functions(root, params.ppo)
    if "ppo" in blocks and params.ppo.needs.teacher:
        check_teacher(root, params, _policy_folder(root, params, stages))
    if "scoring" in blocks:
        sampler_engine(settings.cluster.roles.sampler)
    for reward in _named_rewards(params, blocks):
        _check_reward_model(root, reward)


def _check_reward_model(root: Path, reward: _NamedReward) -> None:
    if reward_kind_of(reward.source) != "model":
        if reward.label is not None:
            raise InputError(f"evaluate.judge.label goes with a classifier, and {reward.source} is not one.")
        return
    where = f"{reward.key}: {reward.source}"
    folder = find_model(root, ModelSource(reward.key, reward.source))
    label_index(inspect_reward_model(folder, where), reward.label, where)
    load_tokenizer(folder)


def _check_round(root: Path, stage: StageDef) -> None:
    """Refuse a round's stage if the SFT model has changed since the round began."""
    if not stage.in_round:
        return
    this_round = load_round(root)
    if this_round.sft and record_id(root / SFT_MODEL) != this_round.sft:
        raise InputError(f"{this_round.parent} descends from another SFT model. {NEW_LINE_ADVICE}")


def _check_data(root: Path, params: Params, stages: Collection[StageDef]) -> None:
    """Check that the prepared data has what each of these stages trains on."""
    for stage in stages:
        kinds = [kind for kind, is_needed in stage.data(params).items() if is_needed]
        if "prompts" in kinds:
            if stage.name == "rollout" and not params.has_reward:
                raise InputError(f"rollout: {NOTHING_RANKS}, or run only RL with `rlhf run evaluate_ppo`.")
            _check_borrowed_prompts(root, params, stage.name)

        if kinds and JUDGED_PAIRS in stage.deps and read_snapshot(root, JUDGED_PAIRS):
            continue  # people's judgements can stand in for the data
        for kind in kinds:
            open_data(root, kind, stage.name)


def _check_borrowed_prompts(root: Path, params: Params, stage: str) -> None:
    """Apply `data.max_dropped` to prompts that were taken from another kind of data, once a stage needs them."""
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


def _check_lengths(root: Path, params: Params, stages: Collection[StageDef], report: Reporter) -> None:
    """Warn where the stages may sample past the positions that the model was built for."""
    blocks = sorted(_settings_read_by(stages) & {"ppo", "rollout"})
    if not blocks:
        return
    config = load_config(_policy_folder(root, params, stages), "model.name").get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    # An agent's limit is for all its contexts together, so it says nothing of the longest one.
    for key, new_tokens in params.answer_limits(blocks, with_agents=False).items():
        if positions and params.data.prompt_limit + new_tokens > positions:
            report.warn(
                f"A prompt of {params.data.prompt_limit:,} tokens and {key} ({new_tokens:,}) are "
                f"more than the model's {positions:,} positions. What it writes past those is likely to be nonsense."
            )


def _try_environments(root: Path, settings: Settings, stages: Collection[StageDef]) -> None:
    """Try each environment and agent that one of these stages will play, on real rows of its task."""
    params = settings.params
    blocks = _settings_read_by(stages)
    tasks: tuple[Task, ...] = ()
    if "ppo" in blocks:
        tasks = params.rl_tasks
    elif "rollout" in blocks:
        tasks = params.dpo_tasks
    if not any(task.has_episodes for task in tasks):
        return

    renderer = starting_renderer(root, params) if "sft" in blocks else Renderer(load_tokenizer(root / SFT_MODEL))
    for task in tasks:
        if task.has_episodes:
            records = varied_prompts(root, [task.name]) if settings.cluster.reward_trial else []
            check_environment(root, settings, task, renderer, records)


def _called_rewards(params: Params, stages: Collection[StageDef]) -> list[_NamedReward]:
    """Return the rewards that these stages will call."""
    scoring_stages = [stage for stage in stages if "scoring" in stage.settings]
    if not params.runs_ppo:
        scoring_stages = [stage for stage in scoring_stages if stage.name == "evaluate_dpo"]
    if params.dpo.pairs == OWN_PAIRS:
        scoring_stages = [stage for stage in scoring_stages if stage.name != "rollout"]

    blocks = _settings_read_by(scoring_stages)
    if scoring_stages and params.scoring.weight:
        blocks.add("reward")
    return _named_rewards(params, blocks)


def _try_rewards(
    root: Path, settings: Settings, may_run: Collection[StageDef], will_run: Collection[StageDef], report: Reporter
) -> None:
    """Load the functions, services and judges that may be needed, and try those that will be on real rows.

    The processes of a trial are not used again, so it leaves no state behind.
    """
    params = settings.params
    named = _named_rewards(params, _settings_read_by(may_run))
    called = _called_rewards(params, will_run) if settings.cluster.reward_trial else []

    for reward in dict.fromkeys([*named, *called]):
        if reward_kind_of(reward.source) == "model":
            continue
        with closing(open_reward(root, reward.source, settings.cluster, report.warn)) as opened:
            if reward in called:
                tokenizer = load_tokenizer(_policy_folder(root, params, will_run))
                _try_out(opened, TrialAnswers(root, tokenizer, reward.tasks), params)


def _try_out(reward: ExternalReward, answers: TrialAnswers, params: Params) -> None:
    if not answers.records:
        return
    try:
        reward.try_out(answers.batches(params))
    except RunError as error:
        raise RunError(f"{error} {TRIAL_NOTE}") from None
