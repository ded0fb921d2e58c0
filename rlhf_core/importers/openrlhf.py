"""OpenRLHF's `train_sft`, `train_rm`, `train_dpo`, `train_ppo` and `train_ppo_ray`."""

import re

from ..errors import InputError
from .data_sources import put_openrlhf_data
from .draft import PPO_ROLES, PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .flags import Value, to_number
from .openrlhf_flags import DOTTED_PPO, EARLY_PPO, FLAT_PPO, STAGE_DEFAULTS, PpoDefaults
from .openrlhf_parts import put_loss_parts
from .shell_words import open_names

TRAINERS: dict[str, Stage] = {
    "train_sft": "sft",
    "train_rm": "reward",
    "train_dpo": "dpo",
    "train_ppo": "ppo",
    "train_ppo_ray": "ppo",
}
ESTIMATORS = {
    "gae": "ppo",
    "group_norm": "grpo",
    "dr_grpo": "dr_grpo",
    "rloo": "rloo",
    "reinforce": "reinforce++",
    "reinforce_baseline": "reinforce++",
}
THEIR_ROLES = {"policy": "actor", "critic": "critic", "reference": "ref", "reward": "reward"}


def translate(draft: Draft) -> Stage:
    trainer = re.split(r"[./]", draft.launch.entry.removesuffix(".py"))[-1]
    if trainer not in TRAINERS:
        raise InputError(f"OpenRLHF's {trainer} has no counterpart here. These are read: {', '.join(TRAINERS)}.")
    stage, flags = TRAINERS[trainer], draft.flags
    draft.put_model(stage, "pretrain")
    draft.put("seed", flags.integer("seed", default=42))
    if flags.has("param_dtype") or _is_dotted(draft):
        draft.put_choice("precision", flags.word("param_dtype", default="bf16"), PRECISIONS)
    elif bf16 := flags.switch("bf16"):
        draft.put("precision", bf16.gives("bf16"))
    else:
        draft.note("Without --bf16, OpenRLHF trained in fp32 until it gained --param_dtype. precision is `auto`.")
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler", default="cosine"), SCHEDULES)
    draft.put(f"{stage}.warmup", flags.number("lr_warmup_ratio", default=0.03))
    draft.put(f"{stage}.weight_decay", flags.number("l2", default=0))
    draft.put(f"{stage}.max_grad_norm", flags.number("max_norm", default=1))
    draft.put(f"{stage}.balance_coef", flags.number("aux_loss_coef", default=0))
    targets = flags.items("target_modules")
    rank = flags.integer("lora_rank", default=0)
    alpha = flags.number("lora_alpha", default=16)
    draft.put_lora(stage, rank, alpha, targets.gives([name for name in targets.value if name != "all-linear"]))
    draft.put_four_bits(stage, flags.switch("load_in_4bit", "ds.load_in_4bit"))
    if stage == "ppo":
        _ppo(draft, on_ray=trainer == "train_ppo_ray")
    else:
        _offline(draft, stage)
    put_openrlhf_data(draft, stage)
    return stage


def _is_dotted(draft: Draft) -> bool:
    return any("." in flag.spelling for flag in draft.flags.by_name.values())


def _offline(draft: Draft, stage: Stage) -> None:
    flags, defaults, devices = draft.flags, STAGE_DEFAULTS[stage], draft.devices()
    length = flags.count("max_len", default=defaults.max_len)
    tokens = micro_batch_tokens(stage, flags.count("micro_train_batch_size", default=defaults.micro_batch), length)
    zero = flags.integer("zero_stage", default=2)
    draft.put("data.max_length", length)
    draft.put(f"{stage}.learning_rate", flags.number("learning_rate", default=defaults.learning_rate))
    draft.put(f"{stage}.batch_size", flags.count("train_batch_size", default=128))
    draft.put(f"{stage}.epochs", flags.count("max_epochs", default=defaults.epochs))
    draft.put_trained("policy", devices, tokens, flags.switch("gradient_checkpointing"))
    draft.put_sharding("policy", zero, optimizer=flags.switch("adam_offload"))
    if stage != "dpo":
        return
    draft.put_frozen("reference", devices, zero, tokens, flags.switch("ref_offload"))
    ipo, smoothing = flags.switch("ipo"), flags.number("label_smoothing", default=0)
    draft.put("dpo.loss", ipo.gives("ipo" if ipo else "dpo"))
    draft.put("dpo.beta", flags.number("beta", default=0.1))
    draft.put("dpo.nll_coef", flags.number("nll_loss_coef", default=0))
    if ipo:
        draft.drop(smoothing, "IPO ignores it")
    else:
        draft.put("dpo.label_smoothing", smoothing)


def _ppo(draft: Draft, on_ray: bool) -> None:
    flags = draft.flags
    defaults = DOTTED_PPO if _is_dotted(draft) else FLAT_PPO if "cli" in draft.launch.entry else EARLY_PPO
    estimator = flags.word("advantage_estimator", default="gae")
    if estimator.value not in ESTIMATORS:
        raise InputError(f"the advantage estimator is none of {', '.join(ESTIMATORS)}.")
    draft.put_choice("ppo.algorithm", estimator, ESTIMATORS)
    if estimator.value == "reinforce_baseline":
        draft.note(f"{estimator.value} became {ESTIMATORS[estimator.value]}, which normalises advantages differently.")
    has_critic = estimator.value == "gae"
    _ppo_batches(draft, defaults)
    _ppo_loss(draft, defaults, has_critic)
    put_loss_parts(draft, estimator)
    has_reward_model = _ppo_rewards(draft)
    absent = {"critic": not has_critic, "reward": not has_reward_model}
    _ppo_roles(draft, defaults, [role for role in THEIR_ROLES if not absent.get(role)], on_ray)


def _ppo_batches(draft: Draft, defaults: PpoDefaults) -> None:
    flags = draft.flags
    prompts = flags.count("rollout_batch_size", default=defaults.rollout_batch)
    compares_answers = draft.settings["ppo.algorithm"].value in ("grpo", "dr_grpo", "rloo")
    samples = flags.count("n_samples_per_prompt", default=2 if compares_answers else 1)
    train_batch = flags.count("train_batch_size", default=128)
    minibatches = prompts * samples // train_batch
    if minibatches.value > prompts.value:
        draft.note(
            "A prompt's answers are learnt from in one optimiser step, so that step is larger than the script's."
        )
    draft.put("ppo.rollout_batch_size", prompts * samples)
    draft.put("ppo.samples_per_prompt", samples)
    draft.put("ppo.minibatches", minibatches.gives(min(minibatches.value, prompts.value)))
    draft.put("ppo.epochs", flags.count("max_epochs", default=1))
    draft.put_ppo_steps(flags.integer("max_samples", default=0), flags.number("num_episodes", default=1), prompts)
    if flags.has("pretrain_data"):
        draft.put("ppo.ptx_coef", flags.number("ptx_coef", default=0.05))
        draft.put("ppo.ptx_batch_size", train_batch)
    else:
        draft.drop(flags.text("ptx_coef"), "it has no effect without --pretrain_data")


def _ppo_loss(draft: Draft, defaults: PpoDefaults, has_critic: bool) -> None:
    flags = draft.flags
    draft.put("ppo.learning_rate", flags.number("actor_learning_rate", default=1e-6))
    draft.put("ppo.temperature", flags.number("temperature", default=1))
    draft.put("ppo.clip", flags.number("eps_clip", default=0.2))
    draft.put("ppo.gamma", flags.number("gamma", default=1))
    draft.put("ppo.lam", flags.number("lambd", default=defaults.lam))
    draft.put("ppo.kl_coef", flags.number("init_kl_coef", default=defaults.kl_coef))
    draft.put("ppo.kl_horizon", flags.count("kl_horizon", default=10000))
    target = flags.number("kl_target", default=0)
    draft.put("ppo.kl_target", target.gives(target.value or None))
    draft.put("ppo.importance_cap", flags.number("vllm_is_truncated_threshold", default=2))
    if ema := flags.switch("enable_ema"):
        decay = flags.number("ema_beta", default=0.992)
        draft.put("ppo.ema_decay", decay.gives(decay.value, ema))
    rate = flags.number("critic_learning_rate", default=9e-6)
    frozen = flags.integer("freezing_actor_steps", default=0)
    value_clip = flags.number("value_clip", default=defaults.value_clip)
    if has_critic:
        draft.put("ppo.critic_learning_rate", rate)
        draft.put("ppo.critic_warmup_steps", frozen.gives(max(0, frozen.value)))
        draft.put("ppo.value_clip", value_clip)
    else:
        draft.drop(rate.gives(None, frozen, value_clip), "this job has no critic")


def _ppo_rewards(draft: Draft) -> bool:
    """Set the reward sources, normalisation and clip. Returns whether a reward model takes up devices."""
    flags = draft.flags
    remote, models = flags.items("remote_rm_url"), flags.items("reward_pretrain")
    sources = remote.gives([f"{url}:reward_func" if url.endswith(".py") else url for url in remote.value]) or models
    if remote:
        draft.drop(models, "the remote reward replaces it")
    if not all(url.endswith(".py") for url in remote.value):
        draft.note("Reward services are not called as OpenRLHF calls them. Adapt yours before a run.")
    if sources:
        first, *others = sources.value
        draft.put("reward.from", sources.gives(first))
        if others:
            draft.put("scoring.extra", sources.gives([{"source": source, "weight": 1.0} for source in others]))
    else:
        draft.note("The command names no reward, so one is trained from your pairs. Or set reward.from.")
    if normalise := flags.switch("normalize_reward"):
        draft.put("ppo.normalise_reward", normalise)
        draft.note("ppo.normalise_reward uses running statistics; OpenRLHF uses those saved with the reward model.")
    bounds = flags.items("reward_clip_range")
    if bounds and not open_names("".join(bounds.value)):
        low, high = to_number(bounds.value[0], bounds), to_number(bounds.value[-1], bounds)
        if high == -low > 0:
            draft.put("ppo.reward_clip", bounds.gives(high))
        else:
            draft.drop(bounds, "ppo.reward_clip is one bound for both signs")
    return not remote


def _ppo_length(draft: Draft) -> Value[int]:
    flags = draft.flags
    if not _is_dotted(draft) or flags.has("prompt_max_len"):
        prompt, answer = flags.count("prompt_max_len", default=1024), flags.count("generate_max_len", default=1024)
        if not flags.has("max_len") or flags.has("prompt_max_len"):
            return draft.put_ppo_lengths(prompt, answer)
    total = flags.count("max_len", default=2048)
    answer = flags.count("generate_max_len", default=max(1, total.value // 2))
    if not answer.sources or answer.value >= total.value:
        answer = answer.gives(max(1, total.value // 2), total)
        draft.note("OpenRLHF lets an answer take what the prompt leaves. Here each has half: see ppo.max_new_tokens.")
    return draft.put_ppo_lengths(total.gives(total.value - answer.value, answer), answer)


def _ppo_roles(draft: Draft, defaults: PpoDefaults, roles: list[str], on_ray: bool) -> None:
    flags, length = draft.flags, _ppo_length(draft)
    rollout_rows = flags.count("micro_rollout_batch_size", default=defaults.micro_rollout_batch)
    train_rows = flags.count("micro_train_batch_size", default=defaults.micro_train_batch)
    train_tokens, rollout_tokens = train_rows * length, rollout_rows * length
    if dynamic := flags.switch("use_dynamic_batch"):
        train_tokens = flags.count("train_max_tokens_per_gpu", default=16192)
        rollout_tokens = flags.count("rollout_max_tokens_per_gpu", default=train_tokens.value)
        draft.accept(dynamic)
        draft.drop(train_rows.gives(None, rollout_rows), "the dynamic batch's token budget replaces it")
    zero = flags.integer("zero_stage", default=2)
    for role, theirs in THEIR_ROLES.items():
        nodes = flags.count(f"{theirs}_num_nodes", default=1)
        per_node = flags.count(f"{theirs}_num_gpus_per_node", default=defaults.gpus_per_node)
        workers = nodes * per_node if on_ray else draft.devices()
        if role not in roles:
            draft.drop(nodes * per_node, f"this job has no {role} model")
        elif role in ("policy", "critic"):
            draft.put_trained(role, workers, train_tokens, flags.switch("gradient_checkpointing"))
            draft.put_sharding(role, zero, optimizer=flags.switch("adam_offload"))
            draft.put(f"roles.{role}.sleep", flags.switch("deepspeed_enable_sleep"))
        else:
            offload = flags.switch("ref_reward_offload", f"{theirs}_offload")
            draft.put_frozen(role, workers, zero, rollout_tokens, offload)
    engines = flags.integer("vllm_num_engines", default=0)
    has_vllm = bool(engines or open_names(flags.text("vllm_num_engines").value))
    if has_vllm:
        draft.put("roles.sampler.engine", "vllm")
        draft.put("roles.sampler.workers", engines.gives(engines.value or 1))
        draft.put("roles.sampler.tensor_parallel", flags.count("vllm_tensor_parallel_size", default=1))
        share = flags.number("vllm_gpu_memory_utilization", default=defaults.vllm_share)
        draft.put("roles.sampler.memory_share", share.gives(min(share.value, 0.99)))
        draft.put("roles.sampler.sleep", flags.switch("vllm_enable_sleep"))
    else:
        draft.accept(engines)
        draft.put_builtin_sampler(draft.settings["roles.policy.workers"], rollout_rows)
    if on_ray:
        _placement(draft, has_vllm)
    else:
        draft.put("placement", "shared")


def _placement(draft: Draft, has_vllm: bool) -> None:
    flags = draft.flags
    everything = flags.switch("colocate_all_models")
    with_reference, with_reward = flags.switch("colocate_actor_ref"), flags.switch("colocate_critic_reward")
    how = everything.gives(None, with_reference, with_reward)
    if everything and not (has_vllm and flags.switch("async_train")):
        draft.put("placement", how.gives("shared"))
    elif with_reference and with_reward and has_vllm and not everything:
        draft.put("placement", how.gives("paired"))
    else:
        draft.put("placement", how.gives("apart"))
        shares = {
            "critic": "policy" if everything else "critic",
            "reference": "policy" if everything or with_reference else "reference",
            "reward": "policy" if everything else "critic" if with_reward else "reward",
            "sampler": "sampler" if has_vllm else "policy",
        }
        pools = [shares.get(role, role) for role in PPO_ROLES]
        for role, pool in zip(PPO_ROLES, pools, strict=True):
            if pools.count(pool) > 1:
                draft.put(f"roles.{role}.pool", pool)
