"""OpenRLHF's dotted flags under their flat names, and its defaults."""

from dataclasses import dataclass, replace

_ROLES = ("actor", "critic", "ref", "reward")
_OPTIMISER = {
    "adam.weight_decay": "l2",
    "lr_scheduler": "lr_scheduler",
    "lr_warmup_ratio": "lr_warmup_ratio",
    "max_norm": "max_norm",
}
_SAME_LEAF = {
    "ds": "zero_stage param_dtype adam_offload",
    "data": "max_len max_samples dataset dataset_probs dataset_split prompt_split input_key output_key label_key "
    "prompt_key chosen_key rejected_key",
    "model": "beta label_smoothing nll_loss_coef aux_loss_coef",
    "actor": "eps_clip eps_clip_low_high policy_loss_type aux_loss_coef",
    "critic": "value_clip",
    "train": "seed max_epochs num_episodes enable_ema ema_beta colocate_actor_ref colocate_critic_reward",
    "rollout": "n_samples_per_prompt temperature",
    "algo.advantage": "gamma lambd",
}

FLAT_NAMES = {
    **{f"{block}.{leaf}": leaf for block, leaves in _SAME_LEAF.items() for leaf in leaves.split()},
    **{f"{role}.{leaf}": f"{role}_{leaf}" for role in _ROLES for leaf in ("num_nodes", "num_gpus_per_node")},
    **{prefix + dotted: flat for prefix in ("", "actor.") for dotted, flat in _OPTIMISER.items()},
    **{f"vllm.{leaf}": f"vllm_{leaf}" for leaf in ("num_engines", "tensor_parallel_size", "enable_sleep")},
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


@dataclass(frozen=True)
class StageDefaults:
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
