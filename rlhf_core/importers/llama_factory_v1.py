"""Translates LLaMA-Factory's v1 format, which has `model`, `train_dataset` and blocks such as `peft_config`."""

from ..errors import InputError
from .data_sources import put_llama_factory_v1_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .engine_files import EngineOptions, fsdp_as_zero, read_deepspeed, read_engine
from .flags import Flags
from .llama_factory import put_preference_loss, put_quantisation, put_thinking
from .other_jobs import require_plain_sft

COMMANDS: dict[str, Stage] = {"train": "sft", "sft": "sft", "dpo": "dpo", "rm": "reward"}
_DPO_KEYS = ("pref_loss", "pref_beta", "pref_ftx", "simpo_gamma", "dpo_label_smoothing")
_NAME_THE_COMMAND = "Import its command in place of the file: `llamafactory-cli sft FILE`, or `dpo` or `rm`."


def is_v1(flags: Flags) -> bool:
    """Return whether these settings are in the v1 format."""
    return flags.has("train_dataset", "peft_config.name", "dist_config.name") and not flags.has("model_name_or_path")


def translate(draft: Draft) -> Stage:
    """Put the settings of a v1 job into the draft, and return the stage that it trains."""
    flags = draft.flags
    stage = _find_stage(draft)
    engine = _read_engine(draft)
    draft.put_model(stage, "model")
    draft.put("seed", flags.integer("seed", default=42))

    bf16 = flags.switch("bf16", default=True)
    flag_precision = bf16.derive("bf16" if bf16 else "fp32")
    draft.put_choice("precision", engine.precision or flag_precision, PRECISIONS)
    draft.accept(bf16)

    _put_lora(draft, stage)
    put_thinking(draft)
    _put_optimisation(draft, stage)
    _put_batches_and_roles(draft, stage, engine)

    has_pairs = put_llama_factory_v1_data(draft, stage)
    if has_pairs and stage == "sft" and not draft.launch.subcommand:
        raise InputError(f"it does not say which kind of job it is, and its data is pairs. {_NAME_THE_COMMAND}")
    return stage


def _put_optimisation(draft: Draft, stage: Stage) -> None:
    flags = draft.flags
    draft.put(f"{stage}.learning_rate", flags.number("learning_rate", default=1e-4))
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler_config.name", default="constant"), SCHEDULES)
    draft.put(f"{stage}.warmup", 0.0)
    draft.put(f"{stage}.max_grad_norm", flags.number("max_grad_norm", default=1))

    epochs = flags.number("num_train_epochs", default=3)
    steps = flags.integer("max_steps", default=0)
    if steps.value > 0:
        draft.put(f"{stage}.max_steps", steps)
        draft.put(f"{stage}.epochs", steps)  # enough for the steps alone to end the training
        draft.drop(epochs, reason="max_steps overrides it")
    else:
        draft.put_epochs(stage, epochs)


def _put_batches_and_roles(draft: Draft, stage: Stage, engine: EngineOptions) -> None:
    flags = draft.flags
    devices = draft.devices()
    rows = flags.count("micro_batch_size", default=1)
    length = flags.count("cutoff_len", default=2048)
    draft.put("data.max_length", length)
    global_batch = flags.integer("global_batch_size", default=0)
    draft.put(f"{stage}.batch_size", global_batch or rows * devices)

    tokens = micro_batch_tokens(stage, rows, length)
    draft.put_trained("policy", devices, tokens, flags.switch("enable_activation_checkpointing", default=True))
    draft.put_sharding("policy", engine.zero, engine.offload_optimizer, engine.offload_parameters)
    if stage == "dpo":
        draft.put_frozen("reference", devices, engine.zero, tokens, engine.offload_parameters)
        put_preference_loss(draft)


def _find_stage(draft: Draft) -> Stage:
    """Find the kind of job. The command names it, while the settings file only hints at it."""
    flags = draft.flags
    model_class = flags.word("model_class", default="llm")
    draft.accept(model_class)
    if flags.has("stage"):
        raise InputError("it has `stage` beside the keys of LLaMA-Factory's v1 format, which has none.")

    command = draft.launch.subcommand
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


def _put_lora(draft: Draft, stage: Stage) -> None:
    flags = draft.flags
    method = flags.word("peft_config.name", "peft_config", default="")
    if method.value not in ("", "lora"):
        raise InputError(f"peft_config's method {method.value} has no counterpart here. Training is LoRA or full.")

    rank = flags.count("peft_config.r", default=8)
    alpha = flags.number("peft_config.lora_alpha", default=16)
    targets = flags.items("peft_config.target_modules")
    names = [name for name in targets.value if name != "all"]
    effective_rank = rank.value if method else 0

    draft.put_lora(stage, rank.derive(effective_rank, method), alpha, targets.derive(names))
    put_quantisation(draft, stage, "quant_config.quantization_bit", "quant_config.name")


def _read_engine(draft: Draft) -> EngineOptions:
    """Read the launcher's options, and override them with the block `dist_config`."""
    flags = draft.flags
    engine = read_engine(draft)
    backend = flags.word("dist_config.name", default="")
    if backend.value == "deepspeed":
        draft.accept(backend)
        return read_deepspeed(draft, flags.text("dist_config.config_file"), engine)
    if backend.value.startswith("fsdp"):
        return fsdp_as_zero(draft, backend, flags.switch("dist_config.offload_params"), engine)
    return engine
