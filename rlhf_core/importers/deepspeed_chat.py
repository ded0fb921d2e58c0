"""Translates the commands of DeepSpeed-Chat's steps: SFT, reward model, DPO and PPO."""

import re
from typing import cast

from ..errors import InputError
from .data_sources import put_deepspeed_chat_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .flags import Flags, Value
from .other_jobs import JOB_WORDS, job_words, require_plain_sft

STEP_FOLDER = re.compile(r"(?:^|/)(step_?\d+[_-][\w-]+)(?=/|$)")
#: The flags that show a step. The first that matches wins.
STEP_FLAGS: dict[Stage, tuple[str, ...]] = {
    "ppo": ("actor_model_name_or_path",),
    "dpo": ("beta", "label_smoothing", "offload_reference_model"),
    "reward": ("num_padding_at_beginning",),
}
STEPS = "step1_supervised_finetuning, step2_reward_model_finetuning, step2_dpo_finetuning and step3_rlhf_finetuning"
#: Constants of its PPO trainer, which no flag changes.
FIXED_PPO = {"kl_coef": 0.1, "reward_clip": 5.0, "clip": 0.2, "value_clip": 0.2, "gamma": 1.0, "lam": 0.95}
EMA_DECAY = 0.992
DEFAULT_LORA_RATE = 5e-4


def translate(draft: Draft) -> Stage:
    """Put the settings of a DeepSpeed-Chat command into the draft, and return the stage that it trains."""
    stage = _find_stage(draft)
    flags = draft.flags
    draft.put_choice("precision", flags.word("dtype", default="fp16"), PRECISIONS)
    draft.put("seed", flags.integer("seed", default=1234))
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler_type", default="cosine"), SCHEDULES)
    default_warmup = 100 if stage == "ppo" else 0
    draft.put_warmup_steps(stage, flags.integer("num_warmup_steps", default=default_warmup))
    draft.accept(flags.switch("deepspeed"))

    if stage == "ppo":
        _put_ppo(draft)
    else:
        _put_offline_training(draft, stage)
    put_deepspeed_chat_data(draft, stage)
    return stage


def _find_stage(draft: Draft) -> Stage:
    """Find which step the script runs, from its folder and its flags, since every step's program is `main.py`."""
    flags = draft.flags
    by_flags = _stage_by_flags(flags)
    if by_flags == "ppo" and flags.has("reward_model_name_or_path") and not flags.has("critic_model_name_or_path"):
        raise InputError("it has a reward model and no critic, so it is not DeepSpeed-Chat's PPO.")

    name = _step_name(draft)
    if name:
        return _stage_by_name(name, by_flags)

    is_named_after_other_job = any(JOB_WORDS[word] is None for word in job_words(draft.origin))
    if by_flags == "dpo" and is_named_after_other_job:
        by_flags = None  # other preference losses have a beta too
    if by_flags:
        return by_flags

    require_plain_sft(flags, [draft.origin], f"Write the step's folder before main.py. These are read: {STEPS}.")
    draft.note("Taken for step 1, SFT. If it is step 2, write step2_reward_model_finetuning/main.py in the script.")
    return "sft"


def _stage_by_flags(flags: Flags) -> Stage | None:
    for stage, names in STEP_FLAGS.items():
        if flags.has(*names):
            return stage
    return None


def _step_name(draft: Draft) -> str:
    """Return the program if its name shows a kind of job, or else the nearest step folder. Empty if neither exists."""
    launch = draft.launch
    if job_words(launch.entry):
        return launch.entry

    for path in (launch.entry, launch.folder, draft.origin):
        folders = STEP_FOLDER.findall(path)
        if folders:
            return folders[-1]
    return ""


def _stage_by_name(name: str, by_flags: Stage | None) -> Stage:
    """Return the step that a folder or program is named after, if the flags agree."""
    stages = {JOB_WORDS[word] for word in job_words(name)}
    if len(stages) != 1 or None in stages:
        raise InputError(f"DeepSpeed-Chat's {name} has no counterpart here. These are read: {STEPS}.")
    stage = cast(Stage, stages.pop())

    if by_flags == "ppo":  # a script may run step 3 from the folder of an earlier one
        return "ppo"
    if by_flags == "dpo" and stage != "dpo":
        raise InputError(f"it runs {name}, but has the flags of DPO, so its kind of job is unclear.")
    return stage


def _put_lora_and_rate(draft: Draft, stage: Stage, prefix: str, default_rate: float) -> None:
    """Set LoRA, the learning rate and the weight decay. In PPO the flags' names begin with `prefix`."""
    flags = draft.flags
    rank = flags.integer(f"{prefix}lora_dim", default=0)
    targets = flags.items(f"{prefix}lora_module_name")
    # A name such as `decoder.layers.` is part of every layer's path, and so means all of them.
    if any(name.endswith((".", "layers")) for name in targets.value):
        targets = targets.derive([])
    # It scales an adapter by 1 / rank, which is an alpha of 1.
    draft.put_lora(stage, rank, Value(1.0), targets)

    rate = flags.number(f"{prefix}learning_rate", default=default_rate)
    if rank and flags.has(f"{prefix}lora_learning_rate"):
        draft.drop(rate, reason="only the adapters are trained, at the LoRA rate")
        rate = flags.number(f"{prefix}lora_learning_rate", default=DEFAULT_LORA_RATE)
    elif rank and rate.value != DEFAULT_LORA_RATE:
        draft.note(f"Later DeepSpeed-Chat trains adapters at 5e-4 whatever the rate. Check {stage}.learning_rate.")
    draft.put(f"{stage}.learning_rate", rate)
    draft.put(f"{stage}.weight_decay", flags.number(f"{prefix}weight_decay", default=0))

    if not rank:
        return
    only_adapters = flags.switch("only_optimize_lora")
    if only_adapters:
        draft.accept(only_adapters)
    else:
        draft.note("Without --only_optimize_lora the script also trained embeddings and norms. Here they stay frozen.")


def _put_offline_training(draft: Draft, stage: Stage) -> None:
    """Set the model, the batches and the layout of SFT, a reward model or DPO."""
    flags = draft.flags
    devices = draft.devices()
    rows = flags.count("per_device_train_batch_size", default=16)
    length = flags.count("max_seq_len", default=512)
    draft.put_model(stage, "model_name_or_path")
    draft.put("data.max_length", length)

    accumulation = flags.count("gradient_accumulation_steps", default=1)
    draft.put(f"{stage}.batch_size", rows * accumulation * devices)
    draft.put_epochs(stage, flags.number("num_train_epochs", default=1))
    default_rate = 5e-5 if stage == "reward" else 1e-3
    _put_lora_and_rate(draft, stage, "", default_rate)

    tokens = micro_batch_tokens(stage, rows, length)
    zero = flags.integer("zero_stage", default=0)
    offload = flags.switch("offload")
    draft.put_trained("policy", devices, tokens, flags.switch("gradient_checkpointing"))
    draft.put_sharding("policy", zero, optimizer=offload, parameters=offload)

    if stage == "dpo":
        draft.put_frozen("reference", devices, zero, tokens, flags.switch("offload_reference_model"))
        draft.put("dpo.beta", flags.number("beta", default=0.1))
        draft.put("dpo.label_smoothing", flags.number("label_smoothing", default=0))


def _put_ppo(draft: Draft) -> None:
    flags = draft.flags
    devices = draft.devices()
    _put_ppo_models(draft)

    # The first releases called the generation batch `train`, and the training batch `mini_train`.
    sampled_rows = flags.count("per_device_generation_batch_size", "per_device_train_batch_size", default=16)
    trained_rows = flags.count("per_device_training_batch_size", "per_device_mini_train_batch_size", default=16)
    _put_ppo_batches(draft, sampled_rows * devices, trained_rows * devices)

    prompt = flags.count("max_prompt_seq_len", default=256)
    answer = flags.count("max_answer_seq_len", default=256)
    length = draft.put_ppo_lengths(prompt, answer)

    # Each frozen model is sharded like the trained model that it belongs to.
    offload = flags.switch("offload")
    for prefix, trained_role, frozen_role, frozen_offload in (
        ("actor", "policy", "reference", flags.switch("offload_reference_model")),
        ("critic", "critic", "reward", offload),
    ):
        zero = flags.integer(f"{prefix}_zero_stage", default=0)
        checkpointing = flags.switch(f"{prefix}_gradient_checkpointing")
        draft.put_trained(trained_role, devices, trained_rows * length, checkpointing)
        draft.put_sharding(trained_role, zero, optimizer=offload, parameters=offload)
        draft.put_frozen(frozen_role, devices, zero, sampled_rows * length, frozen_offload)

    draft.put_builtin_sampler(devices, sampled_rows)
    draft.put("placement", "shared")


def _put_ppo_models(draft: Draft) -> None:
    """Set the policy, the reward model and the critic, and how they are trained."""
    flags = draft.flags
    draft.put_model("ppo", "actor_model_name_or_path")
    reward_model = flags.text("critic_model_name_or_path")
    if reward_model:
        draft.put("reward.from", reward_model)

    for name, value in FIXED_PPO.items():
        draft.put(f"ppo.{name}", value)
    _put_lora_and_rate(draft, "ppo", "actor_", default_rate=9.65e-6)
    draft.put("ppo.critic_learning_rate", flags.number("critic_learning_rate", default=5e-6))

    critic_rank = flags.integer("critic_lora_dim", default=0)
    if critic_rank.value == draft.settings["ppo.lora.rank"].value:
        draft.accept(critic_rank)
    else:
        draft.drop(critic_rank, reason="ppo.lora is one setting for policy and critic")
        draft.note("The script's actor and critic differ in LoRA rank. ppo.lora is the actor's.")

    ema = flags.switch("enable_ema")
    if ema:
        draft.put("ppo.ema_decay", ema.derive(EMA_DECAY))


def _put_ppo_batches(draft: Draft, sampled_rows: Value[int], trained_rows: Value[int]) -> None:
    """Set the batch sizes and the run's length, from the rows that all devices sample and train on at a time."""
    flags = draft.flags
    rollout = sampled_rows * flags.count("generation_batches", "generation_batch_numbers", default=1)
    update = trained_rows * flags.count("gradient_accumulation_steps", default=1)
    # Rollouts whose gradients accumulate into one update come from the same weights, so they are one rollout.
    rollout = rollout.derive(max(rollout.value, update.value), update)

    draft.put("ppo.rollout_batch_size", rollout)
    draft.put("ppo.minibatches", rollout // update)
    draft.put("ppo.epochs", flags.count("ppo_epochs", default=1))
    draft.put_ppo_steps(Value(0), flags.number("num_train_epochs", default=1), rollout)
    if flags.has("unsupervised_dataset_name"):
        draft.put("ppo.ptx_coef", flags.number("unsup_coef", default=27.8))
        draft.put("ppo.ptx_batch_size", update)
