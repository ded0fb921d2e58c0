"""The models that each stage loads. A stage that has nothing to do under the settings loads none."""

import math
from dataclasses import replace

from ..algorithms.selection import preference_loss, rl_needs_reference
from ..config.params import NO_REWARD, OWN_PAIRS, Params
from ..config.reward_kinds import kind_of
from ..feedback.questions import read_request
from ..models.files import ModelSource
from ..planner.memory import driver_memory
from ..planner.model_uses import EPISODES, ModelUse, Work
from .model_locations import ModelLocations, starting_model, teacher_of
from .snapshots import JUDGED_PAIRS, RATINGS, read_snapshot

#: Groups that a rank scores between two updates of the progress bar.
INFERENCE_CHUNK = 32


def _reward_models(sources: ModelLocations, work: Work) -> list[ModelUse]:
    """The parts of the reward that are models. Functions and services need no workers."""
    uses = []
    for name, (source, _) in sources.rewards.items():
        if kind_of(source) == "model":
            model = sources.reward_model if name == "reward" else ModelSource("scoring.extra", source)
            uses.append(ModelUse(name, model, "scorer", work))
    return uses


def sft(params: Params, sources: ModelLocations) -> list[ModelUse]:
    if params.sft.from_:
        return []
    step = Work("sft", sources.at_most("sft", "train", params.sft.batch_size))
    held_out = replace(step, groups=max(step.groups, INFERENCE_CHUNK))
    return [ModelUse("policy", starting_model(params), "policy", held_out, (step,), params.sft)]


def _with_judgements(work: Work, count: int, batch_size: int) -> Work:
    """Add pinned judgements to a step's work. Their lengths are not known, so they count as the longest allowed."""
    return replace(work, data="feedback", groups=min(batch_size, work.groups + count)) if count else work


def reward(params: Params, sources: ModelLocations) -> list[ModelUse]:
    given, size = params.reward.from_, params.reward.batch_size
    is_model = bool(given) and given != NO_REWARD and kind_of(str(given)) == "model"
    source = ModelSource("reward.from", given) if given else sources.sft
    source = sources.reward_model if given and sources.ahead else source
    judged = len(read_snapshot(sources.root, JUDGED_PAIRS))
    if given and not (is_model and judged):
        # A given model is only measured, and only if there are held-out pairs.
        if not is_model or not sources.summary.get("preference", {}).get("held_out", 1):
            return []
        return [ModelUse("reward", source, "scorer", Work("preference", INFERENCE_CHUNK, 2))]
    pairs = Work("preference", sources.at_most("preference", "train", size), 2, stays_whole=True)
    step = _with_judgements(pairs, judged, size)
    held_out = replace(step, groups=max(step.groups, INFERENCE_CHUNK), stays_whole=False)
    return [ModelUse("policy", source, "scorer", held_out, (step,), params.reward, new_head=not given)]


def _rl_data(params: Params) -> str:
    return EPISODES if params.ppo.environment else "prompts"


def ppo(params: Params, sources: ModelLocations) -> list[ModelUse]:
    if not sources.runs_ppo:
        return []
    settings = params.ppo
    prompts = settings.rollout_batch_size // settings.samples
    samples = Work(_rl_data(params), prompts, settings.samples, settings.max_new_tokens)
    step = replace(samples, groups=math.ceil(samples.groups / settings.minibatches))
    terms = (step, Work("pretrain", settings.ptx_batch_size)) if settings.ptx_coef else (step,)
    policy = ModelUse("policy", sources.start, "policy", samples, terms, settings)
    reward_models = _reward_models(sources, samples)
    needs_reference = rl_needs_reference(sources.root, settings)
    held = driver_memory.rl_step(settings, needs_reference, len(reward_models))
    uses = [
        ModelUse("sampler", sources.start, "sampler", samples, is_always_synced=True, held=held),
        replace(policy, ema_decay=settings.ema_decay, keeps_best=settings.keep == "best"),
        *reward_models,
    ]
    # With its adapters off, a LoRA policy is its own reference.
    if needs_reference and not settings.lora.rank:
        uses.append(ModelUse("reference", sources.start, "policy", samples))
    if settings.needs.teacher:
        uses.append(ModelUse("teacher", teacher_of(params), "policy", samples))
    if settings.needs.critic:
        new_head = sources.critic == sources.start
        uses.append(ModelUse("critic", sources.critic, "scorer", samples, (step,), settings, new_head))
    return uses


def rollout(params: Params, sources: ModelLocations) -> list[ModelUse]:
    if params.dpo.pairs == OWN_PAIRS:
        return []
    prompts = sources.at_most("prompts", "train", params.rollout.prompts)
    samples = Work("prompts", prompts, params.rollout.samples_per_prompt, params.rollout.max_new_tokens)
    sampler = ModelUse("sampler", sources.parent, "sampler", samples, held=driver_memory.pairs(prompts))
    return [sampler, *_reward_models(sources, samples)]


def _single_answers(params: Params, sources: ModelLocations, pairs: Work) -> Work:
    """A step of KTO. Each pair gives two rows, and ratings are planned for where they may be longer than those."""
    size, ratings = params.dpo.batch_size, len(read_snapshot(sources.root, RATINGS))
    step = replace(pairs, groups=min(size, 2 * pairs.groups + ratings))
    if params.data.prompt_limit + (step.new_tokens or 0) >= params.data.max_length or not ratings:
        return step
    return replace(step, data="feedback", new_tokens=None)


def dpo(params: Params, sources: ModelLocations) -> list[ModelUse]:
    settings = params.dpo
    _, needs = preference_loss(sources.root, settings)
    answers = 1 if needs.chosen_only or needs.unpaired else 2
    if settings.pairs == OWN_PAIRS:
        step = Work("preference", sources.at_most("preference", "train", settings.batch_size), answers)
    else:
        step = Work("prompts", min(settings.batch_size, params.rollout.prompts), answers, params.rollout.max_new_tokens)
    step = _single_answers(params, sources, step) if needs.unpaired else step
    uses = [ModelUse("policy", sources.parent, "policy", step, (replace(step, stays_whole=True),), settings)]
    reference = sources.parent if params.rounds.reference == "previous" else sources.sft
    # With its adapters off, a LoRA policy is exactly the model that it started from.
    if needs.reference and not (settings.lora.rank and reference == sources.parent):
        uses.append(ModelUse("reference", reference, "policy", step))
    return uses


def ask(params: Params, sources: ModelLocations) -> list[ModelUse]:
    request = read_request(sources.root)
    prompts = sources.at_most("prompts", "train", request.prompts)
    new_tokens = params.ppo.max_new_tokens if params.ppo.environment else params.rollout.max_new_tokens
    samples = Work(_rl_data(params), prompts, params.feedback.samples_per_prompt, new_tokens)
    held = driver_memory.texts("feedback.pairs", prompts * samples.answers)
    sampler = ModelUse("sampler", ModelSource(request.model, request.model), "sampler", samples, held=held)
    return [sampler, *(_reward_models(sources, samples) if request.is_scored else ())]


def _evaluation(
    params: Params, sources: ModelLocations, trained: str, baseline: ModelSource, new_tokens: int, data: str = "prompts"
) -> list[ModelUse]:
    settings = params.evaluate
    prompts = sources.at_most("prompts", "held_out", settings.prompts)
    samples = Work(data, prompts, settings.samples_per_prompt, settings.max_new_tokens or new_tokens)
    # The baseline, the new model and a champion answer.
    held = driver_memory.texts("evaluate.prompts", 3 * prompts * samples.answers)
    uses = [
        ModelUse("sampler", baseline, "sampler", samples, held=held),
        ModelUse("policy", sources.output(trained, sources.sft), "policy", samples),
        ModelUse("reference", baseline, "policy", samples),
        *_reward_models(sources, samples),
    ]
    if settings.judge and kind_of(settings.judge.model) == "model":
        uses.append(ModelUse("judge", ModelSource("evaluate.judge.model", settings.judge.model), "scorer", samples))
    return uses


def evaluate_ppo(params: Params, sources: ModelLocations) -> list[ModelUse]:
    if not sources.runs_ppo:
        return []
    return _evaluation(params, sources, "models/ppo", sources.ppo_baseline, params.ppo.max_new_tokens, _rl_data(params))


def evaluate_dpo(params: Params, sources: ModelLocations) -> list[ModelUse]:
    return _evaluation(params, sources, "models/dpo", sources.sft, params.rollout.max_new_tokens)
