"""Translates LLaMA-Factory's jobs.

Three generations of its commands are read, and some defaults differ between them: the first `src/train_sft.py` and
its siblings, then `src/train_bash.py`, and now `llamafactory-cli train` with its YAML files.
"""

import re

from ..errors import InputError
from .data_sources import put_llama_factory_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .engine_files import EngineOptions, read_engine
from .files import Read, load_mapping
from .flags import NULL, Flag, Value, flags_of_document, positive_or_none, split_flags
from .launch import DOCUMENT
from .other_jobs import require_plain_sft
from .shell_words import open_names

STAGES: dict[str, Stage] = {"sft": "sft", "rm": "reward", "dpo": "dpo", "ppo": "ppo"}
LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
OVERRIDE = re.compile(r"([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
FIRST_SCRIPTS = re.compile(r"train_(pt|sft|rm|ppo)\.py$")
#: TRL's defaults, which LLaMA-Factory has no flags for.
FIXED_PPO = {"kl_coef": 0.2, "kl_horizon": 10000, "clip": 0.2, "value_clip": 0.2, "lam": 0.95, "reward_clip": None}


def gather_flags(arguments: list[str], read: Read) -> tuple[list[str], list[Flag]]:
    """Split arguments as `split_flags` does, and also turn a leading YAML file and its `key=value` words into flags."""
    leading, packed_flags = split_flags(arguments)
    command_flags = []
    for flag in packed_flags:
        command_flags += _unpack(flag)
    if not leading:
        return leading, command_flags

    name, *overrides = leading
    is_settings_file = DOCUMENT.fullmatch(name) or (open_names(name) and not command_flags)
    if not is_settings_file:
        return leading, command_flags

    text = read(name)
    if text is None:
        raise InputError(f"the settings are in {name}, which was not found. Import that file itself.")

    flags = flags_of_document(load_mapping(text, name))
    other_words = []
    for word in overrides:
        override = OVERRIDE.fullmatch(word)
        if override:
            key, value = override.groups()
            flags.append(Flag(key, [value]))
        else:
            other_words.append(word)
    return other_words, flags + command_flags


def _unpack(flag: Flag) -> list[Flag]:
    """Return the flags in a plug-in's block, as in `--peft_config '{"name": "lora"}'`. Any other flag is kept."""
    if flag.spelling.endswith("_config") and "".join(flag.values).startswith("{"):
        block = load_mapping(flag.values[0], flag.spelling)
        return flags_of_document({flag.spelling: block})
    return [flag]


def translate(draft: Draft) -> Stage:
    """Put the settings of a LLaMA-Factory job into the draft, and return the stage that it trains."""
    flags = draft.flags
    stage = _find_stage(draft)
    engine = read_engine(draft)

    draft.put_model(stage, "model_name_or_path")
    draft.put("model.revision", flags.word("model_revision", default="main"))
    draft.put("seed", flags.integer("seed", default=42))
    has_lora = _put_lora(draft, stage)
    put_quantisation(draft, stage, "quantization_bit", "quantization_method")
    put_thinking(draft)
    _put_precision(draft, engine, has_lora)

    draft.put(f"{stage}.learning_rate", flags.number("learning_rate", default=5e-5))
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler_type", default="linear"), SCHEDULES)
    draft.put(f"{stage}.weight_decay", flags.number("weight_decay", default=0))
    draft.put(f"{stage}.max_grad_norm", flags.number("max_grad_norm", default=1))
    draft.put(f"{stage}.balance_coef", flags.number("moe_aux_loss_coef", default=0))
    max_steps = flags.integer("max_steps", default=-1)
    _put_warmup(draft, stage, max_steps)

    if stage == "ppo":
        _put_ppo(draft, engine, max_steps)
    else:
        _put_offline_training(draft, stage, engine, max_steps)
    put_llama_factory_data(draft, stage)
    return stage


def _is_first_generation(draft: Draft) -> bool:
    return bool(FIRST_SCRIPTS.search(draft.launch.entry))


def _is_train_bash(draft: Draft) -> bool:
    return draft.launch.entry.endswith("train_bash.py")


def _find_stage(draft: Draft) -> Stage:
    """Return the stage that the job trains. Refuse a job that does not train, or whose stage is unclear."""
    flags = draft.flags
    entry = draft.launch.entry
    first_script = FIRST_SCRIPTS.search(entry)
    default_stage = first_script[1] if first_script else "sft"
    their_stage = flags.word("stage", default=default_stage)
    if their_stage.value not in STAGES:
        known = ", ".join(STAGES)
        raise InputError(f"LLaMA-Factory's stage {their_stage.value} has no counterpart here. These do: {known}.")

    do_train = flags.switch("do_train", default=True)
    only_loads_model = flags.has("template") and not entry and not flags.has("stage", "dataset", "learning_rate")
    does_other_work = only_loads_model or flags.has("do_predict", "do_eval", "export_dir", "infer_backend")
    if not do_train or (does_other_work and not flags.has("do_train")):
        raise InputError("this LLaMA-Factory job does not train: do_train is not set.")

    variables = open_names(flags.text("stage").value)
    if variables:
        raise InputError(
            f"the stage depends on ${variables[0]}, which has no value. Assign it at the top of the script."
        )
    if their_stage.value == "sft" and not flags.has("stage") and not draft.launch.names_its_tool:
        require_plain_sft(flags, [entry or draft.origin], "If it is LLaMA-Factory's, give its `stage`.")

    draft.accept(do_train, their_stage)
    return STAGES[their_stage.value]


def _put_lora(draft: Draft, stage: Stage) -> bool:
    """Set the LoRA settings, and return whether LoRA is on."""
    flags = draft.flags
    method = flags.word("finetuning_type", default="lora")
    rank = flags.count("lora_rank", default=8)
    alpha: Value[float | None] = flags.number("lora_alpha", default=0)
    targets = flags.items("lora_target")

    if method.value == "lora":
        rank = rank.derive(rank.value, method)
    elif method.value == "full":
        draft.drop(rank, reason="the script does not turn LoRA on")
        rank = method.derive(0)
    else:
        raise InputError(f"the finetuning_type {method.value} has no counterpart here. These do: lora, full.")

    if not alpha:
        is_old = _is_first_generation(draft) or _is_train_bash(draft)
        alpha = alpha.derive(32.0 if is_old else None)

    names = [name for name in targets.value if name != "all"]
    if not targets and _is_first_generation(draft):
        names = ["q_proj", "v_proj"]

    draft.put_lora(stage, rank, alpha, targets.derive(names))
    return bool(rank)


def put_quantisation(draft: Draft, stage: Stage, bits_flag: str, method_flag: str) -> None:
    """Turn QLoRA on if the flag named `bits_flag` asks for 4-bit weights."""
    flags = draft.flags
    bits = flags.integer(bits_flag, default=0)
    method = flags.word(method_flag, default="bnb")
    data_type = flags.word("quantization_type", default="nf4")
    if bits.value != 4:
        return

    draft.put_four_bits(stage, bits.derive(True, method, data_type))
    if method.value not in ("bnb", "bitsandbytes", "auto") or data_type.value != "nf4":
        draft.note("The script's 4-bit weights are of another format. Here they are bitsandbytes' NF4.")


def put_thinking(draft: Draft) -> None:
    """Pass `enable_thinking` on to the chat template, unless it is absent or null."""
    thinking = draft.flags.switch("enable_thinking")
    flag = draft.flags.find("enable_thinking")
    if flag and flag.first_value() not in NULL:
        draft.put("model.template_args", thinking.derive({"enable_thinking": thinking.value}))


def _put_precision(draft: Draft, engine: EngineOptions, has_lora: bool) -> None:
    bf16 = draft.flags.switch("bf16")
    pure_bf16 = draft.flags.switch("pure_bf16")
    fp16 = draft.flags.switch("fp16")
    draft.accept(bf16, pure_bf16, fp16)

    if bf16:
        draft.put("precision", bf16.derive("bf16"))
    elif pure_bf16:
        draft.put("precision", pure_bf16.derive("bf16"))
    elif fp16:
        draft.put("precision", fp16.derive("fp16"))
    elif engine.precision and engine.precision.value != "no":
        draft.put_choice("precision", engine.precision, PRECISIONS)
    elif has_lora:
        # LLaMA-Factory casts trained weights to fp32, while frozen ones stay in the checkpoint's half precision.
        draft.put("precision", engine.precision.derive("auto"))
    else:
        draft.put("precision", engine.precision.derive("fp32"))


def _put_warmup(draft: Draft, stage: Stage, max_steps: Value[int]) -> None:
    """Set the warm-up. `warmup_steps` overrides `warmup_ratio`, and below 1 it is itself a ratio."""
    steps = draft.flags.number("warmup_steps", default=0)
    draft.put(f"{stage}.warmup", draft.flags.number("warmup_ratio", default=0))
    if 0 < steps.value < 1:
        draft.put(f"{stage}.warmup", steps)
    elif steps:
        draft.put_warmup_steps(stage, steps.derive(int(steps.value)), max_steps)
    else:
        draft.accept(steps)


def _put_trained_role(draft: Draft, role: str, engine: EngineOptions, tokens: Value[int]) -> None:
    """Set a trained role's workers, batch and sharding. Gradient checkpointing defaults to on, as in LLaMA-Factory."""
    disabled = draft.flags.switch("disable_gradient_checkpointing")
    enabled = draft.flags.switch("gradient_checkpointing")
    checkpointing = enabled.derive(enabled.value or not disabled.value, disabled)
    draft.put_trained(role, draft.devices(), tokens, checkpointing)
    draft.put_sharding(role, engine.zero, engine.offload_optimizer, engine.offload_parameters)


def _cutoff_length(draft: Draft) -> Value[int]:
    default = 1024 if _is_train_bash(draft) else 2048
    return draft.flags.count("cutoff_len", default=default)


def _separate_lengths(draft: Draft) -> tuple[Value[int], Value[int]] | None:
    """Return the prompt and answer lengths of releases older than `cutoff_len`, or None if the script is newer."""
    flags = draft.flags
    if flags.has("cutoff_len"):
        return None
    if not _is_first_generation(draft) and not flags.has("max_source_length", "max_target_length"):
        return None

    prompt = flags.count("max_source_length", default=512)
    answer = flags.count("max_target_length", default=512)
    return prompt, answer


def _put_offline_training(draft: Draft, stage: Stage, engine: EngineOptions, max_steps: Value[int]) -> None:
    """Set the batches, the run's length and the layout of SFT, a reward model or DPO."""
    flags = draft.flags
    lengths = _separate_lengths(draft)
    if lengths:
        prompt, answer = lengths
        length = prompt + answer
    else:
        length = _cutoff_length(draft)
    draft.put("data.max_length", length)

    rows = flags.count("per_device_train_batch_size", default=8)
    accumulation = flags.count("gradient_accumulation_steps", default=1)
    devices = draft.devices()
    draft.put(f"{stage}.batch_size", rows * accumulation * devices)

    draft.put_epochs(stage, flags.number("num_train_epochs", default=3))
    draft.put(f"{stage}.max_steps", positive_or_none(max_steps))
    if max_steps.value > 0:
        draft.note(
            f"Training ends at {stage}.max_steps or {stage}.epochs, whichever is first; there, steps alone count."
        )

    tokens = micro_batch_tokens(stage, rows, length)
    _put_trained_role(draft, "policy", engine, tokens)
    if stage == "dpo":
        draft.put_frozen("reference", devices, engine.zero, tokens, engine.offload_parameters)
        put_preference_loss(draft)


def put_preference_loss(draft: Draft) -> None:
    """Set `dpo.loss` and its constants."""
    flags = draft.flags
    loss = flags.word("pref_loss", "dpo_loss", default="sigmoid")
    if loss.value not in LOSSES:
        raise InputError(f"LLaMA-Factory's loss {loss.value} has no counterpart here. These do: {', '.join(LOSSES)}.")

    draft.put_choice("dpo.loss", loss, LOSSES)
    draft.put("dpo.beta", flags.number("pref_beta", "dpo_beta", default=0.1))
    draft.put("dpo.nll_coef", flags.number("pref_ftx", "dpo_ftx", default=0))
    draft.put("dpo.margin", flags.number("simpo_gamma", default=0.5))

    smoothing = flags.number("dpo_label_smoothing", default=0)
    if loss.value == "sigmoid":
        draft.put("dpo.label_smoothing", smoothing)
    else:
        draft.drop(smoothing, reason="only the sigmoid loss uses it")


def _put_ppo(draft: Draft, engine: EngineOptions, max_steps: Value[int]) -> None:
    flags = draft.flags
    devices = draft.devices()
    has_reward_model = _put_ppo_reward(draft)
    _put_ppo_loss(draft)

    rows = flags.count("per_device_train_batch_size", default=8)
    _put_ppo_batches(draft, rows * devices, max_steps)

    prompt, answer = _separate_lengths(draft) or (_cutoff_length(draft), Value(1024))
    if flags.has("max_new_tokens"):
        answer = flags.count("max_new_tokens", default=answer.value)
    length = draft.put_ppo_lengths(prompt, answer)

    tokens = rows * length
    _put_trained_role(draft, "policy", engine, tokens)
    _put_trained_role(draft, "critic", engine, tokens)
    draft.put_frozen("reference", devices, engine.zero, tokens, engine.offload_parameters)
    if has_reward_model:
        draft.put_frozen("reward", devices, engine.zero, tokens, engine.offload_parameters)
    draft.put_builtin_sampler(devices, rows)
    draft.put("placement", "shared")


def _put_ppo_reward(draft: Draft) -> bool:
    """Set the reward, and return whether it is a model that takes up devices."""
    reward = draft.flags.text("reward_model")
    kind = draft.flags.word("reward_model_type", default="lora")
    if reward:
        draft.put("reward.from", reward.derive(reward.value, kind))

    if kind.value == "api":
        draft.note("Reward services are not called as LLaMA-Factory calls them. Adapt yours before a run.")
    elif kind.value == "lora":
        draft.note("The script's reward model is a LoRA adapter on the policy's base. Here it is a model of its own.")
    return kind.value != "api"


def _put_ppo_loss(draft: Draft) -> None:
    flags = draft.flags
    draft.note(
        "LLaMA-Factory's critic is a head on the policy. Here it is a model of its own, which takes more memory."
    )
    for name, value in FIXED_PPO.items():
        draft.put(f"ppo.{name}", value)
    draft.put("ppo.critic_learning_rate", draft.settings["ppo.learning_rate"])
    draft.put("ppo.kl_target", flags.number("ppo_target", default=6))
    draft.put("ppo.epochs", flags.count("ppo_epochs", default=4))
    draft.put("ppo.normalise_reward", flags.switch("ppo_score_norm"))
    draft.put("ppo.temperature", flags.number("temperature", default=0.95))


def _put_ppo_batches(draft: Draft, rows_on_all_devices: Value[int], max_steps: Value[int]) -> None:
    flags = draft.flags
    minibatches = flags.count("ppo_buffer_size", default=1)
    accumulation = flags.count("gradient_accumulation_steps", default=1)
    rollout = rows_on_all_devices * accumulation * minibatches
    draft.put("ppo.rollout_batch_size", rollout)
    draft.put("ppo.minibatches", minibatches)

    passes = flags.number("num_train_epochs", default=3)
    if max_steps.value > 0:
        draft.put("ppo.steps", max_steps)
        draft.drop(passes, reason="max_steps overrides it")
    else:
        draft.accept(max_steps)
        draft.put_ppo_steps(flags.integer("max_samples", default=0), passes, rollout)
