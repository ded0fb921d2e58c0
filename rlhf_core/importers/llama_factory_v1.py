"""LLaMA-Factory's v1 format, which has `model`, `train_dataset` and blocks such as `peft_config`."""

from dataclasses import replace

from ..errors import InputError
from .data_sources import put_llama_factory_v1_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .engine_files import Engine, read_deepspeed, read_engine
from .flags import Flags
from .llama_factory import put_preference_loss, put_quantisation, put_thinking
from .other_jobs import require_plain_sft

COMMANDS: dict[str, Stage] = {"train": "sft", "sft": "sft", "dpo": "dpo", "rm": "reward"}
_DPO_KEYS = ("pref_loss", "pref_beta", "pref_ftx", "simpo_gamma", "dpo_label_smoothing")
_NAME_THE_COMMAND = "Import its command in place of the file: `llamafactory-cli sft FILE`, or `dpo` or `rm`."


def is_v1(flags: Flags) -> bool:
    return flags.has("train_dataset", "peft_config.name", "dist_config.name") and not flags.has("model_name_or_path")


def translate(draft: Draft) -> Stage:
    stage, flags, engine = _stage(draft), draft.flags, _engine(draft)
    draft.put_model(stage, "model")
    draft.put("seed", flags.integer("seed", default=42))
    bf16 = flags.switch("bf16", default=True)
    draft.put_choice("precision", engine.precision or bf16.gives("bf16" if bf16 else "fp32"), PRECISIONS)
    draft.accept(bf16)
    _lora(draft, stage)
    put_thinking(draft)
    draft.put(f"{stage}.learning_rate", flags.number("learning_rate", default=1e-4))
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler_config.name", default="constant"), SCHEDULES)
    draft.put(f"{stage}.warmup", 0.0)
    draft.put(f"{stage}.max_grad_norm", flags.number("max_grad_norm", default=1))
    epochs, steps = flags.number("num_train_epochs", default=3), flags.integer("max_steps", default=0)
    if steps.value > 0:
        draft.put(f"{stage}.max_steps", steps)
        draft.put(f"{stage}.epochs", steps)  # enough for the steps alone to end the training
        draft.drop(epochs, "max_steps overrides it")
    else:
        draft.put_epochs(stage, epochs)

    devices = draft.devices()
    rows, length = flags.count("micro_batch_size", default=1), flags.count("cutoff_len", default=2048)
    tokens = micro_batch_tokens(stage, rows, length)
    draft.put("data.max_length", length)
    draft.put(f"{stage}.batch_size", flags.integer("global_batch_size", default=0) or rows * devices)
    draft.put_trained("policy", devices, tokens, flags.switch("enable_activation_checkpointing", default=True))
    draft.put_sharding("policy", engine.zero, engine.offload_optimizer, engine.offload_parameters)
    if stage == "dpo":
        draft.put_frozen("reference", devices, engine.zero, tokens, engine.offload_parameters)
        put_preference_loss(draft)
    has_pairs = put_llama_factory_v1_data(draft, stage)
    if has_pairs and stage == "sft" and not draft.launch.subcommand:
        raise InputError(f"it does not say which kind of job it is, and its data is pairs. {_NAME_THE_COMMAND}")
    return stage


def _stage(draft: Draft) -> Stage:
    """Find the kind of job. The command names it, and the file only hints at it."""
    flags, command = draft.flags, draft.launch.subcommand
    model_class = flags.word("model_class", default="llm")
    draft.accept(model_class)
    if flags.has("stage"):
        raise InputError("it has `stage` beside the keys of LLaMA-Factory's v1 format, which has none.")
    if command in COMMANDS:
        return COMMANDS[command]
    if command:
        raise InputError(f"LLaMA-Factory's command {command} has no counterpart here. These do: {', '.join(COMMANDS)}.")
    if model_class.value == "cls":
        return "reward"
    if flags.has(*_DPO_KEYS):
        return "dpo"
    require_plain_sft(flags, (draft.origin, flags.text("train_dataset").value), _NAME_THE_COMMAND)
    draft.note("The file names no kind of job, and was taken for SFT. For DPO, import `llamafactory-cli dpo FILE`.")
    return "sft"


def _lora(draft: Draft, stage: Stage) -> None:
    flags = draft.flags
    method = flags.word("peft_config.name", "peft_config", default="")
    if method.value not in ("", "lora"):
        raise InputError(f"peft_config's method {method.value} has no counterpart here. Training is LoRA or full.")
    rank, targets = flags.count("peft_config.r", default=8), flags.items("peft_config.target_modules")
    names = targets.gives([name for name in targets.value if name != "all"])
    alpha = flags.number("peft_config.lora_alpha", default=16)
    draft.put_lora(stage, rank.gives(rank.value if method else 0, method), alpha, names)
    put_quantisation(draft, stage, "quant_config.quantization_bit", "quant_config.name")


def _engine(draft: Draft) -> Engine:
    flags, engine = draft.flags, read_engine(draft)
    backend = flags.word("dist_config.name", default="")
    if backend.value == "deepspeed":
        draft.accept(backend)
        return read_deepspeed(draft, flags.text("dist_config.config_file"), engine)
    if backend.value.startswith("fsdp"):
        draft.note("FSDP became ZeRO stage 3, which shards the same things.")
        offload = flags.switch("dist_config.offload_params")
        return replace(engine, zero=backend.gives(3), offload_optimizer=offload, offload_parameters=offload)
    return engine
