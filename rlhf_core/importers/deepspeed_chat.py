"""Translates the commands of DeepSpeed-Chat's steps: SFT, reward model, DPO and PPO."""

import re
from typing import cast

from ..errors import InputError
from .data_sources import put_deepspeed_chat_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .flags import Value
from .other_jobs import JOB_WORDS, job_words, require_plain_sft

STEP_FOLDER = re.compile(r"(?:^|/)(step_?\d+[_-][\w-]+)(?=/|$)")
#: The flags that show a step. The first that matches wins.
STEP_FLAGS: dict[Stage, tuple[str, ...]] = {
    "ppo": ("actor_model_name_or_path",),
    "dpo": ("beta", "label_smoothing", "offload_reference_model"),
    "reward": ("num_padding_at_beginning",),
}
STEPS = "step1_supervised_finetuning, step2_reward_model_finetuning, step2_dpo_finetuning and step3_rlhf_finetuning"
# Constants of its PPO trainer, which no flag changes.
FIXED_PPO = {"kl_coef": 0.1, "reward_clip": 5.0, "clip": 0.2, "value_clip": 0.2, "gamma": 1.0, "lam": 0.95}
EMA_DECAY = 0.992


def translate(draft: Draft) -> Stage:
    stage, flags = _stage(draft), draft.flags
    draft.put_choice("precision", flags.word("dtype", default="fp16"), PRECISIONS)
    draft.put("seed", flags.integer("seed", default=1234))
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler_type", default="cosine"), SCHEDULES)
    draft.put_warmup_steps(stage, flags.integer("num_warmup_steps", default=100 if stage == "ppo" else 0))
    draft.accept(flags.switch("deepspeed"))
    if stage == "ppo":
        _ppo(draft)
    else:
        _offline(draft, stage)
    put_deepspeed_chat_data(draft, stage)
    return stage


def _stage(draft: Draft) -> Stage:
    """Find which step the script runs, from its folder and its flags, since every step's program is `main.py`."""
    flags, launch = draft.flags, draft.launch
    by_flags = next((stage for stage, names in STEP_FLAGS.items() if flags.has(*names)), None)
    folders = next(filter(None, map(STEP_FOLDER.findall, (launch.entry, launch.folder, draft.origin))), [])
    name = launch.entry if job_words(launch.entry) else "".join(folders[-1:])
    if by_flags == "ppo" and flags.has("reward_model_name_or_path") and not flags.has("critic_model_name_or_path"):
        raise InputError("it has a reward model and no critic, so it is not DeepSpeed-Chat's PPO.")
    if name:
        return _named_stage(name, by_flags)
    if by_flags in (None, "dpo") and any(JOB_WORDS[word] is None for word in job_words(draft.origin)):
        by_flags = None  # other preference losses have a beta too
    if by_flags:
        return by_flags
    require_plain_sft(flags, [draft.origin], f"Write the step's folder before main.py. These are read: {STEPS}.")
    draft.note("Taken for step 1, SFT. If it is step 2, write step2_reward_model_finetuning/main.py in the script.")
    return "sft"


def _named_stage(name: str, by_flags: Stage | None) -> Stage:
    """The step that a folder or program is named after, if the flags agree."""
    stages = {JOB_WORDS[word] for word in job_words(name)}
    if len(stages) != 1 or None in stages:
        raise InputError(f"DeepSpeed-Chat's {name} has no counterpart here. These are read: {STEPS}.")
    stage = cast(Stage, stages.pop())
    if by_flags == "ppo":  # a script may run step 3 from the folder of an earlier one
        return "ppo"
    if by_flags == "dpo" != stage:
        raise InputError(f"it runs {name}, but has the flags of DPO, so its kind of job is unclear.")
    return stage


def _lora_and_rate(draft: Draft, stage: Stage, prefix: str, default_rate: float) -> None:
    flags = draft.flags
    rank, scope = flags.integer(f"{prefix}lora_dim", default=0), flags.items(f"{prefix}lora_module_name")
    # A scope such as `decoder.layers.` is part of every layer's path, and so means all of them.
    whole = any(name.endswith((".", "layers")) for name in scope.value)
    # It scales an adapter by 1 / rank, which is an alpha of 1.
    draft.put_lora(stage, rank, Value(1.0), scope.gives([] if whole else scope.value))
    rate = flags.number(f"{prefix}learning_rate", default=default_rate)
    if rank and flags.has(f"{prefix}lora_learning_rate"):
        draft.drop(rate, "only the adapters are trained, at the LoRA rate")
        rate = flags.number(f"{prefix}lora_learning_rate", default=5e-4)
    elif rank and rate.value != 5e-4:
        draft.note(f"Later DeepSpeed-Chat trains adapters at 5e-4 whatever the rate. Check {stage}.learning_rate.")
    draft.put(f"{stage}.learning_rate", rate)
    draft.put(f"{stage}.weight_decay", flags.number(f"{prefix}weight_decay", default=0))
    if rank and (only := flags.switch("only_optimize_lora")):
        draft.accept(only)
    elif rank:
        draft.note("Without --only_optimize_lora the script also trained embeddings and norms. Here they stay frozen.")


def _offline(draft: Draft, stage: Stage) -> None:
    flags, devices = draft.flags, draft.devices()
    rows, length = flags.count("per_device_train_batch_size", default=16), flags.count("max_seq_len", default=512)
    draft.put_model(stage, "model_name_or_path")
    draft.put("data.max_length", length)
    draft.put(f"{stage}.batch_size", rows * flags.count("gradient_accumulation_steps", default=1) * devices)
    draft.put_epochs(stage, flags.number("num_train_epochs", default=1))
    _lora_and_rate(draft, stage, "", default_rate=5e-5 if stage == "reward" else 1e-3)
    offload = flags.switch("offload")
    tokens = micro_batch_tokens(stage, rows, length)
    draft.put_trained("policy", devices, tokens, flags.switch("gradient_checkpointing"))
    zero = flags.integer("zero_stage", default=0)
    draft.put_sharding("policy", zero, offload, offload)
    if stage == "dpo":
        draft.put_frozen("reference", devices, zero, tokens, flags.switch("offload_reference_model"))
        draft.put("dpo.beta", flags.number("beta", default=0.1))
        draft.put("dpo.label_smoothing", flags.number("label_smoothing", default=0))


def _ppo(draft: Draft) -> None:
    flags, devices = draft.flags, draft.devices()
    draft.put_model("ppo", "actor_model_name_or_path")
    if reward := flags.text("critic_model_name_or_path"):
        draft.put("reward.from", reward)
    for name, value in FIXED_PPO.items():
        draft.put(f"ppo.{name}", value)
    _lora_and_rate(draft, "ppo", "actor_", default_rate=9.65e-6)
    draft.put("ppo.critic_learning_rate", flags.number("critic_learning_rate", default=5e-6))
    critic_rank = flags.integer("critic_lora_dim", default=0)
    if critic_rank.value == draft.settings["ppo.lora.rank"].value:
        draft.accept(critic_rank)
    else:
        draft.drop(critic_rank, "ppo.lora is one setting for policy and critic")
        draft.note("The script's actor and critic differ in LoRA rank. ppo.lora is the actor's.")
    if ema := flags.switch("enable_ema"):
        draft.put("ppo.ema_decay", ema.gives(EMA_DECAY))

    # The first releases called the generation batch `train`, and the training batch `mini_train`.
    sampled = flags.count("per_device_generation_batch_size", "per_device_train_batch_size", default=16)
    trained = flags.count("per_device_training_batch_size", "per_device_mini_train_batch_size", default=16)
    rollout = sampled * flags.count("generation_batches", "generation_batch_numbers", default=1) * devices
    update = trained * flags.count("gradient_accumulation_steps", default=1) * devices
    # Rollouts whose gradients accumulate into one update come from the same weights, so they are one rollout.
    rollout = rollout.gives(max(rollout.value, update.value), update)
    draft.put("ppo.rollout_batch_size", rollout)
    draft.put("ppo.minibatches", rollout // update)
    draft.put("ppo.epochs", flags.count("ppo_epochs", default=1))
    draft.put_ppo_steps(Value(0), flags.number("num_train_epochs", default=1), rollout)
    if flags.has("unsupervised_dataset_name"):
        draft.put("ppo.ptx_coef", flags.number("unsup_coef", default=27.8))
        draft.put("ppo.ptx_batch_size", update)

    prompt = flags.count("max_prompt_seq_len", default=256)
    answer = flags.count("max_answer_seq_len", default=256)
    length = draft.put_ppo_lengths(prompt, answer)
    offload = flags.switch("offload")
    for theirs, role, frozen, frozen_offload in (
        ("actor", "policy", "reference", flags.switch("offload_reference_model")),
        ("critic", "critic", "reward", offload),
    ):
        zero = flags.integer(f"{theirs}_zero_stage", default=0)
        draft.put_trained(role, devices, trained * length, flags.switch(f"{theirs}_gradient_checkpointing"))
        draft.put_sharding(role, zero, offload, offload)
        draft.put_frozen(frozen, devices, zero, sampled * length, frozen_offload)
    draft.put_builtin_sampler(devices, sampled)
    draft.put("placement", "shared")
