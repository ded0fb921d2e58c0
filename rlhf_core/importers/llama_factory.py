"""LLaMA-Factory: `llamafactory-cli train`, its YAML files, `src/train_bash.py` and the first `src/train_*.py`."""

import re
from typing import Any

from ..errors import InputError
from .data_sources import put_llama_factory_data
from .draft import PRECISIONS, SCHEDULES, Draft, Stage, micro_batch_tokens
from .engine_files import Engine, read_engine
from .files import Read, load_mapping
from .flags import Flag, Value, flags_of_document, split_flags
from .launch import DOCUMENT
from .other_jobs import require_plain_sft
from .shell_words import open_names

STAGES: dict[str, Stage] = {"sft": "sft", "rm": "reward", "dpo": "dpo", "ppo": "ppo"}
LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
OVERRIDE = re.compile(r"([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
FIRST_SCRIPTS = re.compile(r"train_(pt|sft|rm|ppo)\.py$")
# TRL's defaults, which LLaMA-Factory has no flags for.
FIXED_PPO = {"kl_coef": 0.2, "kl_horizon": 10000, "clip": 0.2, "value_clip": 0.2, "lam": 0.95, "reward_clip": None}


def gather_flags(arguments: list[str], read: Read) -> tuple[list[str], list[Flag]]:
    """As `split_flags`, with a leading YAML file and its `key=value` overrides turned into flags."""
    leading, given = split_flags(arguments)
    flags = [flag for each in given for flag in _unpacked(each)]
    if not leading or not (DOCUMENT.fullmatch(leading[0]) or (open_names(leading[0]) and not flags)):
        return leading, flags
    name, *overrides = leading
    text = read(name)
    if text is None:
        raise InputError(f"the settings are in {name}, which was not found. Import that file itself.")
    assigned = [Flag(found[1], [found[2]]) for word in overrides if (found := OVERRIDE.fullmatch(word))]
    others = [word for word in overrides if not OVERRIDE.fullmatch(word)]
    return others, [*flags_of_document(load_mapping(text, name)), *assigned, *flags]


def _unpacked(flag: Flag) -> list[Flag]:
    """A flag, or the flags in a plug-in's block that is its value, as in `--peft_config '{"name": "lora"}'`."""
    if flag.spelling.endswith("_config") and "".join(flag.values).startswith("{"):
        return flags_of_document({flag.spelling: load_mapping(flag.values[0], flag.spelling)})
    return [flag]


def translate(draft: Draft) -> Stage:
    flags, first = draft.flags, FIRST_SCRIPTS.search(draft.launch.entry)
    theirs = flags.word("stage", default=first[1] if first else "sft")
    trains = flags.switch("do_train", default=True)
    if theirs.value not in STAGES:
        known = ", ".join(STAGES)
        raise InputError(f"LLaMA-Factory's stage {theirs.value} has no counterpart here. These do: {known}.")
    only_loads = flags.has("template") and not (draft.launch.entry or flags.has("stage", "dataset", "learning_rate"))
    does_other_work = only_loads or flags.has("do_predict", "do_eval", "export_dir", "infer_backend")
    if not trains or (does_other_work and not trains.sources):
        raise InputError("this LLaMA-Factory job does not train: do_train is not set.")
    if names := open_names(flags.text("stage").value):
        raise InputError(f"the stage depends on ${names[0]}, which has no value. Assign it at the top of the script.")
    if theirs.value == "sft" and not theirs.sources and not draft.launch.names_its_tool:
        require_plain_sft(flags, [draft.launch.entry or draft.origin], "If it is LLaMA-Factory's, give its `stage`.")
    stage = STAGES[theirs.value]
    engine = read_engine(draft)
    draft.accept(trains, theirs)
    draft.put_model(stage, "model_name_or_path")
    draft.put("model.revision", flags.word("model_revision", default="main"))
    draft.put("seed", flags.integer("seed", default=42))
    has_lora = _lora(draft, stage, is_first=bool(first))
    put_quantisation(draft, stage, "quantization_bit", "quantization_method")
    put_thinking(draft)
    _precision(draft, engine, has_lora)
    draft.put(f"{stage}.learning_rate", flags.number("learning_rate", default=5e-5))
    draft.put_choice(f"{stage}.schedule", flags.word("lr_scheduler_type", default="linear"), SCHEDULES)
    draft.put(f"{stage}.weight_decay", flags.number("weight_decay", default=0))
    draft.put(f"{stage}.max_grad_norm", flags.number("max_grad_norm", default=1))
    draft.put(f"{stage}.balance_coef", flags.number("moe_aux_loss_coef", default=0))
    max_steps, warmup = flags.integer("max_steps", default=-1), flags.number("warmup_steps", default=0)
    draft.put(f"{stage}.warmup", flags.number("warmup_ratio", default=0))
    if 0 < warmup.value < 1:
        draft.put(f"{stage}.warmup", warmup)
    elif warmup:
        draft.put_warmup_steps(stage, warmup.gives(int(warmup.value)), max_steps)
    else:
        draft.accept(warmup)
    if stage == "ppo":
        _ppo(draft, engine, max_steps, is_first=bool(first))
    else:
        _offline(draft, stage, engine, max_steps, is_first=bool(first))
    put_llama_factory_data(draft, stage)
    return stage


def _lora(draft: Draft, stage: Stage, is_first: bool) -> bool:
    flags = draft.flags
    method, targets = flags.word("finetuning_type", default="lora"), flags.items("lora_target")
    rank, alpha = flags.count("lora_rank", default=8), flags.number("lora_alpha", default=0)
    is_old = is_first or draft.launch.entry.endswith("train_bash.py")
    names = targets.value or (["q_proj", "v_proj"] if is_first else [])
    if method.value == "lora":
        rank = rank.gives(rank.value, method)
    elif method.value == "full":
        draft.drop(rank, "the script does not turn LoRA on")
        rank = method.gives(0)
    else:
        raise InputError(f"the finetuning_type {method.value} has no counterpart here. These do: lora, full.")
    scale: Value[Any] = alpha.gives(alpha.value or (32.0 if is_old else None))
    draft.put_lora(stage, rank, scale, targets.gives([name for name in names if name != "all"]))
    return bool(rank)


def put_quantisation(draft: Draft, stage: Stage, bits_flag: str, method_flag: str) -> None:
    flags = draft.flags
    bits, method = flags.integer(bits_flag, default=0), flags.word(method_flag, default="bnb")
    code = flags.word("quantization_type", default="nf4")
    if bits.value != 4:
        return
    draft.put_four_bits(stage, bits.gives(True, method, code))
    if method.value not in ("bnb", "bitsandbytes", "auto") or code.value != "nf4":
        draft.note("The script's 4-bit weights are of another format. Here they are bitsandbytes' NF4.")


def put_thinking(draft: Draft) -> None:
    thinking = draft.flags.switch("enable_thinking")
    if thinking.sources and draft.flags.by_name["enable_thinking"].values[:1] not in (["None"], ["null"]):
        draft.put("model.template_args", thinking.gives({"enable_thinking": thinking.value}))


def _precision(draft: Draft, engine: Engine, has_lora: bool) -> None:
    switches = {name: draft.flags.switch(name) for name in ("bf16", "pure_bf16", "fp16")}
    draft.accept(*switches.values())
    if name := next((name for name, switch in switches.items() if switch), None):
        draft.put("precision", switches[name].gives(name.removeprefix("pure_")))
    elif engine.precision and engine.precision.value != "no":
        draft.put_choice("precision", engine.precision, PRECISIONS)
    else:
        # Trained weights are cast to fp32, while frozen ones stay in the checkpoint's half precision.
        draft.put("precision", engine.precision.gives("auto" if has_lora else "fp32"))


def _trained(draft: Draft, role: str, engine: Engine, tokens: Value[int]) -> None:
    """Set a trained role's workers, batch and sharding. Gradient checkpointing defaults to on, as in LLaMA-Factory."""
    off = draft.flags.switch("disable_gradient_checkpointing")
    on = draft.flags.switch("gradient_checkpointing")
    draft.put_trained(role, draft.devices(), tokens, off.gives(bool(on or not off), on))
    draft.put_sharding(role, engine.zero, engine.offload_optimizer, engine.offload_parameters)


def _cutoff(draft: Draft) -> Value[int]:
    return draft.flags.count("cutoff_len", default=1024 if draft.launch.entry.endswith("train_bash.py") else 2048)


def _source_and_target(draft: Draft, is_first: bool) -> tuple[Value[int], Value[int]] | None:
    """The prompt and answer lengths of releases older than `cutoff_len`, or None if the script does not use them."""
    flags = draft.flags
    if flags.has("cutoff_len") or not (is_first or flags.has("max_source_length", "max_target_length")):
        return None
    return flags.count("max_source_length", default=512), flags.count("max_target_length", default=512)


def _offline(draft: Draft, stage: Stage, engine: Engine, max_steps: Value[int], is_first: bool) -> None:
    flags, parts = draft.flags, _source_and_target(draft, is_first)
    length = parts[0] + parts[1] if parts else _cutoff(draft)
    rows = flags.count("per_device_train_batch_size", default=8)
    draft.put("data.max_length", length)
    draft.put(f"{stage}.batch_size", rows * flags.count("gradient_accumulation_steps", default=1) * draft.devices())
    draft.put_epochs(stage, flags.number("num_train_epochs", default=3))
    draft.put(f"{stage}.max_steps", max_steps.gives(max_steps.value if max_steps.value > 0 else None))
    if max_steps.value > 0:
        draft.note(
            f"Training ends at {stage}.max_steps or {stage}.epochs, whichever is first; there, steps alone count."
        )
    tokens = micro_batch_tokens(stage, rows, length)
    _trained(draft, "policy", engine, tokens)
    if stage == "dpo":
        draft.put_frozen("reference", draft.devices(), engine.zero, tokens, engine.offload_parameters)
        put_preference_loss(draft)


def put_preference_loss(draft: Draft) -> None:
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
        draft.drop(smoothing, "only the sigmoid loss uses it")


def _ppo(draft: Draft, engine: Engine, max_steps: Value[int], is_first: bool) -> None:
    flags, devices = draft.flags, draft.devices()
    reward, kind = flags.text("reward_model"), flags.word("reward_model_type", default="lora")
    if reward:
        draft.put("reward.from", reward.gives(reward.value, kind))
    if kind.value == "api":
        draft.note("Reward services are not called as LLaMA-Factory calls them. Adapt yours before a run.")
    elif kind.value == "lora":
        draft.note("The script's reward model is a LoRA adapter on the policy's base. Here it is a model of its own.")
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

    rows, buffer = flags.count("per_device_train_batch_size", default=8), flags.count("ppo_buffer_size", default=1)
    rollout = rows * flags.count("gradient_accumulation_steps", default=1) * buffer * devices
    passes = flags.number("num_train_epochs", default=3)
    draft.put("ppo.rollout_batch_size", rollout)
    draft.put("ppo.minibatches", buffer)
    if max_steps.value > 0:
        draft.put("ppo.steps", max_steps)
        draft.drop(passes, "max_steps overrides it")
    else:
        draft.accept(max_steps)
        draft.put_ppo_steps(flags.integer("max_samples", default=0), passes, rollout)

    prompt, answer = _source_and_target(draft, is_first) or (_cutoff(draft), Value(1024))
    if flags.has("max_new_tokens"):
        answer = flags.count("max_new_tokens", default=answer.value)
    tokens = rows * draft.put_ppo_lengths(prompt, answer)
    for role in ("policy", "critic"):
        _trained(draft, role, engine, tokens)
    frozen = ("reference",) if kind.value == "api" else ("reference", "reward")
    for role in frozen:
        draft.put_frozen(role, devices, engine.zero, tokens, engine.offload_parameters)
    draft.put_builtin_sampler(devices, rows)
    draft.put("placement", "shared")
