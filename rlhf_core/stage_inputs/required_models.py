"""The models that each stage loads, and how much each reads at a time. The memory plan and the launcher use this."""

import math
from dataclasses import replace

from ..algorithms.selection import preference_loss, rl_needs_reference
from ..config.params import NO_REWARD, OWN_PAIRS, Params
from ..config.reward_kinds import reward_kind_of
from ..config.tasks import Task, longest_answer
from ..feedback.questions import read_request
from ..models.files import ModelSource
from ..planner.memory import driver_memory
from ..planner.model_uses import EPISODES, ModelUse, Work
from .model_locations import ModelLocations, starting_model, teacher_of
from .recorded_prompts import Candidate, read_recorded_prompts
from .snapshots import JUDGED_PAIRS, RATINGS, read_snapshot

#: Groups that a rank scores between two updates of the progress bar.
INFERENCE_CHUNK = 32
#: The size that a whole benchmark is planned with, since the plan does not load its data.
USUAL_BENCHMARK_ITEMS = 1024


def _reward_models(locations: ModelLocations, work: Work) -> list[ModelUse]:
    """List the parts of the reward that are models. Functions and services need no workers."""
    uses = []
    for name, part in locations.rewards.items():
        if reward_kind_of(part.source) != "model":
            continue
        if name == "reward":
            uses.append(ModelUse(name, locations.reward_model, "scorer", work))
        else:
            uses.append(ModelUse(name, ModelSource(part.key, part.source), "scorer", work))
    return uses


def sft(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the model of the `sft` stage. It loads none if `sft.from` names one."""
    if params.sft.from_:
        return []
    step = Work("sft", locations.at_most("sft", "train", params.sft.batch_size))
    held_out = replace(step, groups=max(step.groups, INFERENCE_CHUNK))
    return [ModelUse("policy", starting_model(params), "policy", held_out, (step,), params.sft)]


def reward(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the model of the `reward` stage. A model that learns has the name `policy`."""
    given = params.shared_reward
    if not given:
        source = locations.sft
    elif given == NO_REWARD or reward_kind_of(given) != "model":
        return []
    elif locations.ahead:
        source = locations.reward_model
    else:
        source = ModelSource("reward.from", given)

    judgements = len(read_snapshot(locations.root, JUDGED_PAIRS))
    if given and not judgements:
        # A given model is then only measured, and only if there may be held-out pairs.
        if locations.summary.get("preference", {}).get("held_out") == 0:
            return []
        return [ModelUse("reward", source, "scorer", Work("preference", INFERENCE_CHUNK, 2))]

    batch_size = params.reward.batch_size
    step = Work("preference", locations.at_most("preference", "train", batch_size), 2, stays_whole=True)
    if judgements:  # their lengths are not known, so they count as the longest allowed
        step = replace(step, data="feedback", groups=min(batch_size, step.groups + judgements))
    held_out = replace(step, groups=max(step.groups, INFERENCE_CHUNK), stays_whole=False)
    return [ModelUse("policy", source, "scorer", held_out, (step,), params.reward, new_head=not given)]


def sampling_work(tasks: tuple[Task, ...], prompts: int, answers: int) -> Work:
    """Return the size of a call that answers these tasks. Any answer is planned to be as long as the longest task's."""
    data = "prompts"
    if any(task.has_episodes for task in tasks):
        data = EPISODES
    sequences = max((task.max_turns for task in tasks if task.agent), default=1)
    return Work(data, prompts, answers, longest_answer(tasks), sequences=sequences)


def _with_recorded_prompts(work: Work, locations: ModelLocations, candidate: Candidate) -> Work:
    """Plan the prompts at their limit if some are recorded, since `prepare` has not measured those."""
    if work.data == "prompts" and read_recorded_prompts(locations.root, candidate).reply_ids:
        return replace(work, data="recorded")
    return work


def ppo(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models of the `ppo` stage: a sampler, the policy, and whichever others the algorithm needs."""
    settings = params.ppo
    prompts = settings.rollout_batch_size // settings.group_size
    tasks = params.rl_tasks
    samples = _with_recorded_prompts(sampling_work(tasks, prompts, settings.group_size), locations, "ppo")
    minibatch = replace(samples, groups=math.ceil(samples.groups / settings.minibatches))
    loss_terms = [minibatch]
    if settings.ptx_coef:
        loss_terms.append(Work("pretrain", settings.ptx_batch_size))

    reward_models = _reward_models(locations, samples)
    needs_reference = rl_needs_reference(locations.root, settings)
    held = driver_memory.held_in_rl_step(settings, needs_reference, len(reward_models))
    sampler = ModelUse("sampler", locations.start, "sampler", samples, is_always_synced=True, held=held, tasks=tasks)
    policy = ModelUse(
        "policy",
        locations.start,
        "policy",
        samples,
        tuple(loss_terms),
        settings,
        ema_decay=settings.ema_decay,
        keeps_best=settings.keep == "best",
    )

    uses = [sampler, policy, *reward_models]
    # With its adapters off, a LoRA policy is its own reference.
    if needs_reference and not settings.lora.rank:
        uses.append(ModelUse("reference", locations.start, "policy", samples))
    if settings.needs.teacher:
        uses.append(ModelUse("teacher", teacher_of(params), "policy", samples))
    if settings.needs.critic:
        new_head = locations.critic == locations.start
        uses.append(ModelUse("critic", locations.critic, "scorer", samples, (minibatch,), settings, new_head))
    return uses


def rollout(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models of the `rollout` stage."""
    recorded = len(read_recorded_prompts(locations.root, "dpo").reply_ids)
    prompts = min(params.rollout.prompts, locations.at_most("prompts", "train", params.rollout.prompts) + recorded)
    tasks = params.dpo_tasks
    samples = _with_recorded_prompts(sampling_work(tasks, prompts, params.rollout.samples_per_prompt), locations, "dpo")
    held = driver_memory.held_pairs(prompts)
    sampler = ModelUse("sampler", locations.parent, "sampler", samples, held=held, tasks=tasks)
    return [sampler, *_reward_models(locations, samples)]


def _kto_step(params: Params, locations: ModelLocations, pairs: Work) -> Work:
    """Return the size of a step of KTO. Each pair gives two rows, and each rating gives one."""
    ratings = len(read_snapshot(locations.root, RATINGS))
    step = replace(pairs, groups=min(params.dpo.batch_size, 2 * pairs.groups + ratings))
    longest_pair_row = params.data.prompt_limit + (step.new_tokens or 0)
    if ratings and longest_pair_row < params.data.max_length:  # a rating's row may be longer
        return replace(step, data="feedback", new_tokens=None)
    return step


def dpo(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models of the `dpo` stage: the policy, and a reference if the loss needs one."""
    settings = params.dpo
    _, needs = preference_loss(locations.root, settings)
    answers = 1 if needs.chosen_only or needs.unpaired else 2
    if settings.pairs == OWN_PAIRS:
        step = Work("preference", locations.at_most("preference", "train", settings.batch_size), answers)
    else:
        step = sampling_work(params.dpo_tasks, min(settings.batch_size, params.rollout.prompts), answers)
        step = _with_recorded_prompts(step, locations, "dpo")
    if needs.unpaired:
        step = _kto_step(params, locations, step)

    uses = [ModelUse("policy", locations.parent, "policy", step, (replace(step, stays_whole=True),), settings)]
    reference = locations.parent if params.rounds.reference == "previous" else locations.sft
    # With its adapters off, a LoRA policy is exactly the model that it started from.
    is_own_reference = settings.lora.rank and reference == locations.parent
    if needs.reference and not is_own_reference:
        uses.append(ModelUse("reference", reference, "policy", step))
    return uses


def sample_pairs(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models that sample and score pairs for the labelling page."""
    request = read_request(locations.root)
    prompts = locations.at_most("prompts", "train", request.prompts)
    tasks = params.rl_tasks if params.ppo.has_episodes else params.dpo_tasks
    samples = sampling_work(tasks, prompts, params.feedback.samples_per_prompt)
    held = driver_memory.held_texts("feedback.pairs", prompts * samples.answers)

    uses = [ModelUse("sampler", ModelSource(request.model, request.model), "sampler", samples, held=held, tasks=tasks)]
    if request.is_scored:
        uses += _reward_models(locations, samples)
    return uses


def evaluation_tasks(params: Params, tasks: tuple[Task, ...]) -> tuple[Task, ...]:
    """Return the tasks with `evaluate.max_new_tokens`, if that is set."""
    limit = params.evaluate.max_new_tokens
    if limit is None:
        return tasks
    return tuple(replace(task, max_new_tokens=limit) for task in tasks)


def evaluation_models(
    params: Params,
    locations: ModelLocations,
    baseline: ModelSource,
    second: ModelSource | None,
    tasks: tuple[Task, ...],
    count: int = 3,
) -> list[ModelUse]:
    """List the models of an `Evaluator`. `count` models answer: by default the baseline, a new one and a champion."""
    settings = params.evaluate
    prompts = locations.at_most("prompts", "held_out", settings.prompts)
    tasks = evaluation_tasks(params, tasks)
    samples = sampling_work(tasks, prompts, settings.samples_per_prompt)
    held = driver_memory.held_texts("evaluate.prompts", count * prompts * samples.answers)
    reads = samples
    if settings.benchmarks:
        items = settings.benchmark_items or USUAL_BENCHMARK_ITEMS
        reads = replace(samples, groups=max(prompts, items), benchmark_length=settings.benchmark_length)

    uses = [ModelUse("sampler", baseline, "sampler", reads, held=held, tasks=tasks)]
    if second:
        uses.append(ModelUse("policy", second, "policy", reads))
    uses.append(ModelUse("reference", baseline, "policy", reads))
    uses += _reward_models(locations, samples)
    if settings.judge and reward_kind_of(settings.judge.model) == "model":
        uses.append(ModelUse("judge", ModelSource("evaluate.judge.model", settings.judge.model), "scorer", samples))
    return uses


def evaluate_ppo(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models that evaluate RL's result."""
    trained = locations.output("models/ppo", locations.start)
    return evaluation_models(params, locations, locations.ppo_baseline, trained, params.rl_tasks)


def evaluate_dpo(params: Params, locations: ModelLocations) -> list[ModelUse]:
    """List the models that evaluate DPO's result."""
    trained = locations.output("models/dpo", locations.sft)
    return evaluation_models(params, locations, locations.sft, trained, params.dpo_tasks)
