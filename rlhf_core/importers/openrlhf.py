"""Translates OpenRLHF's `train_sft`, `train_rm`, `train_dpo`, `train_ppo` and `train_ppo_ray`.

Later releases write dotted flags (`--train.batch_size`) where earlier ones wrote flat ones (`--train_batch_size`).
`FLAT_NAMES` maps the former to the latter, so the code here knows only the flat names.
"""

import re
from dataclasses import dataclass, replace

from ..errors import InputError
from .data_sources import put_openrlhf_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .flags import Value, to_number
from .shell_words import open_names

TRAINERS: dict[str, Stage] = {
    "train_sft": "sft",
    "train_rm": "reward",
    "train_dpo": "dpo",
    "train_ppo": "ppo",
    "train_ppo_ray": "ppo",
}
#: OpenRLHF's advantage estimators, and our algorithm for each.
ESTIMATORS = {
    "gae": "ppo",
    "group_norm": "grpo",
    "dr_grpo": "dr_grpo",
    "rloo": "rloo",
    "reinforce": "reinforce++",
    "reinforce_baseline": "reinforce++",
}
#: Our roles, and the prefix of OpenRLHF's flags for each.
ROLE_PREFIXES = {"policy": "actor", "critic": "critic", "reference": "ref", "reward": "reward"}

#: By block, the flags whose flat name is the last part of their dotted name.
_SAME_LAST_PART = {
    "ds": "zero_stage param_dtype adam_offload",
    "data": "max_len max_samples dataset dataset_probs dataset_split prompt_split input_key output_key label_key "
    "prompt_key chosen_key rejected_key",
    "model": "beta label_smoothing nll_loss_coef aux_loss_coef",
    "actor": "eps_clip eps_clip_low_high policy_loss_type aux_loss_coef lr_scheduler lr_warmup_ratio max_norm",
    "critic": "value_clip",
    "train": "seed max_epochs num_episodes enable_ema ema_beta colocate_actor_ref colocate_critic_reward",
    "rollout": "n_samples_per_prompt temperature",
    "algo.advantage": "gamma lambd",
}
_RENAMED = {
    "adam.weight_decay": "l2",
    "actor.adam.weight_decay": "l2",
    "vllm.num_engines": "vllm_num_engines",
    "vllm.tensor_parallel_size": "vllm_tensor_parallel_size",
    "vllm.enable_sleep": "vllm_enable_sleep",
    "vllm.gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "model.model_name_or_path": "pretrain",
    "actor.model_name_or_path": "pretrain",
    "critic.model_name_or_path": "critic_pretrain",
    "ref.model_name_or_path": "ref_pretrain",
    "reward.model_name_or_path": "reward_pretrain",
    "reward.remote_url": "remote_rm_url",
    "reward.normalize_enable": "normalize_reward",
    "reward.clip_range": "reward_clip_range",
    "reward.offload": "reward_offload",
    "ref.offload": "ref_offload",
    "adam.lr": "learning_rate",
    "actor.adam.lr": "actor_learning_rate",
    "critic.adam.lr": "critic_learning_rate",
    "critic.freezing_steps": "freezing_actor_steps",
    "model.gradient_checkpointing_enable": "gradient_checkpointing",
    "actor.gradient_checkpointing_enable": "gradient_checkpointing",
    "model.ipo_enable": "ipo",
    "ds.enable_sleep": "deepspeed_enable_sleep",
    "ds.lora.rank": "lora_rank",
    "ds.lora.alpha": "lora_alpha",
    "ds.lora.target_modules": "target_modules",
    "train.batch_size": "train_batch_size",
    "train.micro_batch_size": "micro_train_batch_size",
    "train.colocate_all": "colocate_all_models",
    "train.async_enable": "async_train",
    "train.dynamic_batch_enable": "use_dynamic_batch",
    "train.max_tokens_per_gpu": "train_max_tokens_per_gpu",
    "rollout.max_tokens_per_gpu": "rollout_max_tokens_per_gpu",
    "rollout.batch_size": "rollout_batch_size",
    "rollout.micro_batch_size": "micro_rollout_batch_size",
    "rollout.max_new_tokens": "generate_max_len",
    "algo.advantage.estimator": "advantage_estimator",
    "actor.entropy_coef": "entropy_loss_coef",
    "algo.dynamic_filtering_enable": "dynamic_filtering",
    "eval.steps": "eval_steps",
    "algo.kl.init_coef": "init_kl_coef",
    "algo.kl.target": "kl_target",
    "algo.kl.horizon": "kl_horizon",
    "data.prompt_dataset": "prompt_data",
    "data.prompt_probs": "prompt_data_probs",
}


def _flat_names() -> dict[str, str]:
    flat_names = dict(_RENAMED)
    for block, names in _SAME_LAST_PART.items():
        for name in names.split():
            flat_names[f"{block}.{name}"] = name
    for prefix in ROLE_PREFIXES.values():
        flat_names[f"{prefix}.num_nodes"] = f"{prefix}_num_nodes"
        flat_names[f"{prefix}.num_gpus_per_node"] = f"{prefix}_num_gpus_per_node"
    return flat_names


FLAT_NAMES = _flat_names()


@dataclass(frozen=True)
class StageDefaults:
    """OpenRLHF's defaults that differ between SFT, the reward model and DPO."""

    learning_rate: float
    epochs: int
    micro_batch: int
    max_len: int


@dataclass(frozen=True)
class PpoDefaults:
    """The PPO defaults that differ between releases. A script names no release, but its form narrows it down."""

    gpus_per_node: int = 8
    rollout_batch: int = 1024
    micro_train_batch: int = 4
    micro_rollout_batch: int = 8
    kl_coef: float = 0.01
    lam: float = 1.0
    value_clip: float = 0.5
    vllm_share: float = 0.95


STAGE_DEFAULTS = {
    "sft": StageDefaults(learning_rate=5e-6, epochs=2, micro_batch=8, max_len=2048),
    "reward": StageDefaults(learning_rate=9e-6, epochs=1, micro_batch=1, max_len=512),
    "dpo": StageDefaults(learning_rate=1e-5, epochs=1, micro_batch=8, max_len=512),
}
FLAT_PPO = PpoDefaults()
DOTTED_PPO = replace(FLAT_PPO, micro_train_batch=1, micro_rollout_batch=1)
# Before the trainers moved from `examples/` to `openrlhf.cli`.
EARLY_PPO = replace(
    FLAT_PPO, gpus_per_node=1, rollout_batch=512, kl_coef=0.02, lam=0.95, value_clip=0.2, vllm_share=0.9
)


def translate(draft: Draft) -> Stage:
    """Put the settings of an OpenRLHF command into the draft, and return the stage that it trains."""
    trainer = re.split(r"[./]", draft.launch.entry.removesuffix(".py"))[-1]
    if trainer not in TRAINERS:
        raise InputError(f"OpenRLHF's {trainer} has no counterpart here. These are read: {', '.join(TRAINERS)}.")
    stage = TRAINERS[trainer]

    draft.put_model(stage, "pretrain")
    draft.put("seed", draft.flags.integer("seed", default=42))
    _put_precision(draft)
    _put_optimisation(draft, stage)

    if stage == "ppo":
        _put_ppo(draft, on_ray=trainer == "train_ppo_ray")
    else:
        _put_offline_training(draft, stage)
    put_openrlhf_data(draft, stage)
    return stage


def _has_dotted_flags(draft: Draft) -> bool:
    return any("." in flag.spelling for flag in draft.flags.by_name.values())


def _read_range(draft: Draft, name: str) -> Value[tuple[float, float]] | None:
    """Read a flag that gives a low and a high number. Return None if it is absent or holds an open variable."""
    words = draft.flags.items(name)
    if not words or open_names("".join(words.value)):
        return None
    low = to_number(words.value[0], words)
    high = to_number(words.value[-1], words)
    return words.derive((low, high))


def _put_precision(draft: Draft) -> None:
    flags = draft.flags
    if flags.has("param_dtype") or _has_dotted_flags(draft):
        draft.put_choice("precision", flags.word("param_dtype", default="bf16"), PRECISIONS)
        return

    bf16 = flags.switch("bf16")
    if bf16:
        draft.put("precision", bf16.derive("bf16"))
    else:
        draft.note("Without --bf16, OpenRLHF trained in fp32 until it gained --param_dtype. precision is `auto`.")


def _put_optimisation(draft: Draft, stage: Stage) -> None:
    """Set the schedule, the regularisation and LoRA, whose flags all trainers share."""
    flags = draft.flags
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler", default="cosine"), SCHEDULES)
    draft.put(f"{stage}.warmup", flags.number("lr_warmup_ratio", default=0.03))
    draft.put(f"{stage}.weight_decay", flags.number("l2", default=0))
    draft.put(f"{stage}.max_grad_norm", flags.number("max_norm", default=1))
    draft.put(f"{stage}.balance_coef", flags.number("aux_loss_coef", default=0))

    rank = flags.integer("lora_rank", default=0)
    alpha = flags.number("lora_alpha", default=16)
    targets = flags.items("target_modules")
    names = [name for name in targets.value if name != "all-linear"]
    draft.put_lora(stage, rank, alpha, targets.derive(names))
    draft.put_four_bits(stage, flags.switch("load_in_4bit", "ds.load_in_4bit"))


# SFT, the reward model and DPO


def _put_offline_training(draft: Draft, stage: Stage) -> None:
    flags = draft.flags
    defaults = STAGE_DEFAULTS[stage]
    devices = draft.devices()
    length = flags.count("max_len", default=defaults.max_len)
    rows = flags.count("micro_train_batch_size", default=defaults.micro_batch)
    zero = flags.integer("zero_stage", default=2)

    draft.put("data.max_length", length)
    draft.put(f"{stage}.learning_rate", flags.number("learning_rate", default=defaults.learning_rate))
    draft.put(f"{stage}.batch_size", flags.count("train_batch_size", default=128))
    draft.put(f"{stage}.epochs", flags.count("max_epochs", default=defaults.epochs))

    tokens = micro_batch_tokens(stage, rows, length)
    draft.put_trained("policy", devices, tokens, flags.switch("gradient_checkpointing"))
    draft.put_sharding("policy", zero, optimizer=flags.switch("adam_offload"))
    if stage == "dpo":
        draft.put_frozen("reference", devices, zero, tokens, flags.switch("ref_offload"))
        _put_preference_loss(draft)


def _put_preference_loss(draft: Draft) -> None:
    flags = draft.flags
    ipo = flags.switch("ipo")
    smoothing = flags.number("label_smoothing", default=0)
    draft.put("dpo.loss", ipo.derive("ipo" if ipo else "dpo"))
    draft.put("dpo.beta", flags.number("beta", default=0.1))
    draft.put("dpo.nll_coef", flags.number("nll_loss_coef", default=0))
    if ipo:
        draft.drop(smoothing, reason="IPO ignores it")
    else:
        draft.put("dpo.label_smoothing", smoothing)


# RL: what is computed


def _put_ppo(draft: Draft, on_ray: bool) -> None:
    if _has_dotted_flags(draft):
        defaults = DOTTED_PPO
    elif "cli" in draft.launch.entry:
        defaults = FLAT_PPO
    else:
        defaults = EARLY_PPO

    estimator = draft.flags.word("advantage_estimator", default="gae")
    if estimator.value not in ESTIMATORS:
        raise InputError(f"the advantage estimator is none of {', '.join(ESTIMATORS)}.")
    draft.put_choice("ppo.algorithm", estimator, ESTIMATORS)
    if estimator.value == "reinforce_baseline":
        draft.note(f"{estimator.value} became {ESTIMATORS[estimator.value]}, which normalises advantages differently.")
    has_critic = estimator.value == "gae"

    _put_ppo_batches(draft, defaults)
    _put_ppo_loss(draft, defaults)
    _put_critic(draft, defaults, has_critic)
    _put_loss_variants(draft, estimator)
    _put_sampling_options(draft)
    has_reward_model = _put_reward_sources(draft)
    _put_reward_shaping(draft)

    roles = ["policy", "reference"]
    if has_critic:
        roles.append("critic")
    if has_reward_model:
        roles.append("reward")
    _put_ppo_layout(draft, defaults, roles, on_ray)


def _put_ppo_batches(draft: Draft, defaults: PpoDefaults) -> None:
    flags = draft.flags
    prompts = flags.count("rollout_batch_size", default=defaults.rollout_batch)
    compares_answers = draft.settings["ppo.algorithm"].value in ("grpo", "dr_grpo", "rloo")
    samples = flags.count("n_samples_per_prompt", default=2 if compares_answers else 1)
    train_batch = flags.count("train_batch_size", default=128)

    answers = prompts * samples
    minibatches = answers // train_batch
    if minibatches.value > prompts.value:
        minibatches = minibatches.derive(prompts.value)
        draft.note(
            "A prompt's answers are learnt from in one optimiser step, so that step is larger than the script's."
        )
    draft.put("ppo.rollout_batch_size", answers)
    draft.put("ppo.samples_per_prompt", samples)
    draft.put("ppo.minibatches", minibatches)
    draft.put("ppo.epochs", flags.count("max_epochs", default=1))

    total_prompts = flags.integer("max_samples", default=0)
    passes = flags.number("num_episodes", default=1)
    draft.put_ppo_steps(total_prompts, passes, prompts)

    if flags.has("pretrain_data"):
        draft.put("ppo.ptx_coef", flags.number("ptx_coef", default=0.05))
        draft.put("ppo.ptx_batch_size", train_batch)
    else:
        draft.drop(flags.text("ptx_coef"), reason="it has no effect without --pretrain_data")


def _put_ppo_loss(draft: Draft, defaults: PpoDefaults) -> None:
    flags = draft.flags
    draft.put("ppo.learning_rate", flags.number("actor_learning_rate", default=1e-6))
    draft.put("ppo.temperature", flags.number("temperature", default=1))
    draft.put("ppo.clip", flags.number("eps_clip", default=0.2))
    draft.put("ppo.gamma", flags.number("gamma", default=1))
    draft.put("ppo.lam", flags.number("lambd", default=defaults.lam))

    draft.put("ppo.kl_coef", flags.number("init_kl_coef", default=defaults.kl_coef))
    draft.put("ppo.kl_horizon", flags.count("kl_horizon", default=10000))
    kl_target = flags.number("kl_target", default=0)
    draft.put("ppo.kl_target", kl_target.derive(kl_target.value or None))
    draft.put("ppo.importance_cap", flags.number("vllm_is_truncated_threshold", default=2))

    ema = flags.switch("enable_ema")
    if ema:
        decay = flags.number("ema_beta", default=0.992)
        draft.put("ppo.ema_decay", decay.derive(decay.value, ema))


def _put_critic(draft: Draft, defaults: PpoDefaults, has_critic: bool) -> None:
    flags = draft.flags
    rate = flags.number("critic_learning_rate", default=9e-6)
    warmup_steps = flags.integer("freezing_actor_steps", default=0)
    value_clip = flags.number("value_clip", default=defaults.value_clip)
    if not has_critic:
        draft.drop(rate, warmup_steps, value_clip, reason="this job has no critic")
        return

    draft.put("ppo.critic_learning_rate", rate)
    draft.put("ppo.critic_warmup_steps", warmup_steps.derive(max(0, warmup_steps.value)))
    draft.put("ppo.value_clip", value_clip)


def _put_loss_variants(draft: Draft, estimator: Value[str]) -> None:
    """Set what GRPO's successors change in the loss: GSPO's ratio, separate clip bounds, and the entropy bonus."""
    flags = draft.flags
    loss = flags.word("policy_loss_type", default="ppo")
    if loss.value == "gspo" and estimator.value == "group_norm":
        draft.put("ppo.algorithm", loss.derive("gspo", estimator))
    elif loss.value == "ppo":
        draft.accept(loss)
    else:
        draft.drop(loss, reason="GSPO's loss goes with the estimator group_norm")

    # In OpenRLHF an algorithm brings no clip bounds of its own, so ours must not apply.
    if draft.settings["ppo.algorithm"].value in ("gspo", "dr_grpo"):
        draft.put("ppo.clip_low", draft.settings["ppo.clip"])
        draft.put("ppo.clip_high", draft.settings["ppo.clip"])

    bounds = _read_range(draft, "eps_clip_low_high")
    if bounds:
        low, high = bounds.value
        draft.put("ppo.clip_low", bounds.derive(low))
        draft.put("ppo.clip_high", bounds.derive(high))

    entropy_coef = flags.number("entropy_loss_coef", default=0)
    if entropy_coef:
        draft.put("ppo.entropy_coef", entropy_coef)
    else:
        draft.accept(entropy_coef)


def _put_sampling_options(draft: Draft) -> None:
    """Set dynamic sampling, sampling ahead of learning, and validation."""
    flags = draft.flags
    filtering = flags.switch("dynamic_filtering")
    if filtering and draft.settings["ppo.samples_per_prompt"].value > 1:
        draft.put("ppo.max_resamples", filtering.derive(3))
        draft.note("Groups with equal rewards are replaced from at most 3 more batches: see ppo.max_resamples.")

    is_async = flags.switch("async_train")
    if is_async:
        draft.put("ppo.max_staleness", is_async.derive(1))

    eval_steps = flags.integer("eval_steps", default=-1)
    if eval_steps.value > 0:
        draft.put("ppo.validate_every", eval_steps)


def _put_reward_sources(draft: Draft) -> bool:
    """Set the rewards, and return whether a reward model takes up devices."""
    remote = draft.flags.items("remote_rm_url")
    models = draft.flags.items("reward_pretrain")

    sources = models
    if remote:
        draft.drop(models, reason="the remote reward replaces it")
        names = []
        for url in remote.value:
            if url.endswith(".py"):
                names.append(f"{url}:reward_func")
            else:
                names.append(url)
                draft.note("Reward services are not called as OpenRLHF calls them. Adapt yours before a run.")
        sources = remote.derive(names)

    if sources:
        first, *others = sources.value
        draft.put("reward.from", sources.derive(first))
        if others:
            extra = [{"source": source, "weight": 1.0} for source in others]
            draft.put("scoring.extra", sources.derive(extra))
    else:
        draft.note("The command names no reward, so one is trained from your pairs. Or set reward.from.")
    return not remote


def _put_reward_shaping(draft: Draft) -> None:
    normalise = draft.flags.switch("normalize_reward")
    if normalise:
        draft.put("ppo.normalise_reward", normalise)
        draft.note("ppo.normalise_reward uses running statistics; OpenRLHF uses those saved with the reward model.")

    bounds = _read_range(draft, "reward_clip_range")
    if not bounds:
        return
    low, high = bounds.value
    if high > 0 and low == -high:
        draft.put("ppo.reward_clip", bounds.derive(high))
    else:
        draft.drop(bounds, reason="ppo.reward_clip is one bound for both signs")


def _put_ppo_lengths(draft: Draft) -> Value[int]:
    """Set the prompt and answer lengths, and return their sum. OpenRLHF gives either the two parts or a total."""
    flags = draft.flags
    gives_total = _has_dotted_flags(draft) or flags.has("max_len")
    if flags.has("prompt_max_len") or not gives_total:
        prompt = flags.count("prompt_max_len", default=1024)
        answer = flags.count("generate_max_len", default=1024)
        return draft.put_ppo_lengths(prompt, answer)

    total = flags.count("max_len", default=2048)
    half = max(1, total.value // 2)
    answer = flags.count("generate_max_len", default=half)
    if not flags.has("generate_max_len") or answer.value >= total.value:
        answer = answer.derive(half, total)
        draft.note("OpenRLHF lets an answer take what the prompt leaves. Here each has half: see ppo.max_new_tokens.")

    prompt = total.derive(total.value - answer.value, answer)
    return draft.put_ppo_lengths(prompt, answer)


# RL: where it runs


def _put_ppo_layout(draft: Draft, defaults: PpoDefaults, roles: list[str], on_ray: bool) -> None:
    """Set the workers, micro-batches and sharding of the models in `roles`, then the sampler and the placement."""
    flags = draft.flags
    length = _put_ppo_lengths(draft)
    rollout_rows = flags.count("micro_rollout_batch_size", default=defaults.micro_rollout_batch)
    train_rows = flags.count("micro_train_batch_size", default=defaults.micro_train_batch)

    dynamic_batch = flags.switch("use_dynamic_batch")
    if dynamic_batch:
        train_tokens = flags.count("train_max_tokens_per_gpu", default=16192)
        rollout_tokens = flags.count("rollout_max_tokens_per_gpu", default=train_tokens.value)
        draft.accept(dynamic_batch)
        draft.drop(train_rows, rollout_rows, reason="the dynamic batch's token budget replaces it")
    else:
        train_tokens = train_rows * length
        rollout_tokens = rollout_rows * length

    zero = flags.integer("zero_stage", default=2)
    for role, prefix in ROLE_PREFIXES.items():
        nodes = flags.count(f"{prefix}_num_nodes", default=1)
        gpus_per_node = flags.count(f"{prefix}_num_gpus_per_node", default=defaults.gpus_per_node)
        workers = nodes * gpus_per_node if on_ray else draft.devices()

        if role not in roles:
            draft.drop(nodes, gpus_per_node, reason=f"this job has no {role} model")
        elif role in ("policy", "critic"):
            draft.put_trained(role, workers, train_tokens, flags.switch("gradient_checkpointing"))
            draft.put_sharding(role, zero, optimizer=flags.switch("adam_offload"))
            draft.put(f"roles.{role}.sleep", flags.switch("deepspeed_enable_sleep"))
        else:
            offload = flags.switch("ref_reward_offload", f"{prefix}_offload")
            draft.put_frozen(role, workers, zero, rollout_tokens, offload)

    has_vllm = _put_sampler(draft, defaults, rollout_rows)
    if on_ray:
        _put_placement(draft, has_vllm)
    else:
        draft.put("placement", "shared")


def _put_sampler(draft: Draft, defaults: PpoDefaults, rollout_rows: Value[int]) -> bool:
    """Set up the sampler, and return whether it is vLLM."""
    flags = draft.flags
    engines = flags.integer("vllm_num_engines", default=0)
    is_a_variable = open_names(flags.text("vllm_num_engines").value)
    if not engines and not is_a_variable:
        draft.accept(engines)
        draft.put_builtin_sampler(draft.settings["roles.policy.workers"], rollout_rows)
        return False

    draft.put("roles.sampler.engine", "vllm")
    draft.put("roles.sampler.workers", engines.derive(engines.value or 1))
    draft.put("roles.sampler.tensor_parallel", flags.count("vllm_tensor_parallel_size", default=1))
    share = flags.number("vllm_gpu_memory_utilization", default=defaults.vllm_share)
    draft.put("roles.sampler.memory_share", share.derive(min(share.value, 0.99)))
    draft.put("roles.sampler.sleep", flags.switch("vllm_enable_sleep"))
    return True


def _put_placement(draft: Draft, has_vllm: bool) -> None:
    """Translate the `--colocate_*` flags into a placement or, where none matches, into named pools."""
    flags = draft.flags
    all_models = flags.switch("colocate_all_models")
    actor_with_ref = flags.switch("colocate_actor_ref")
    critic_with_reward = flags.switch("colocate_critic_reward")
    colocation = all_models.derive(None, actor_with_ref, critic_with_reward)

    vllm_runs_apart = has_vllm and flags.switch("async_train")
    if all_models and not vllm_runs_apart:
        draft.put("placement", colocation.derive("shared"))
        return
    if actor_with_ref and critic_with_reward and has_vllm and not all_models:
        draft.put("placement", colocation.derive("paired"))
        return

    draft.put("placement", colocation.derive("apart"))
    pool_of = {role: role for role in (*ROLE_PREFIXES, "sampler")}
    if actor_with_ref:
        pool_of["reference"] = "policy"
    if critic_with_reward:
        pool_of["reward"] = "critic"
    if all_models:
        pool_of.update(critic="policy", reference="policy", reward="policy")
    if not has_vllm:
        pool_of["sampler"] = "policy"

    pools = list(pool_of.values())
    for role, pool in pool_of.items():
        if pools.count(pool) > 1:
            draft.put(f"roles.{role}.pool", pool)
