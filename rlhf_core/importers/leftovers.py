"""Lists what a translation leaves for the user: dropped flags, variables with no value, and things to check."""

import re
from dataclasses import dataclass
from typing import TypeVar

from .credentials import names_a_secret
from .draft import Draft
from .flags import FLAG, Flag, flag_name, sources_of, split_flags
from .shell import Script
from .shell_words import open_names, without_open

T = TypeVar("T")

#: Why common flags have no setting. A pattern matches a flag's whole name, or its last dotted parts. The first wins.
REASONS = {
    r".*(wandb|swanlab|tensorboard).*|logger\..*|report_to|run_name|log(ging)?_.*|plot_loss|perf|print_.*": (
        "metrics are recorded in the workspace, and where `tracking` in cluster.yaml says"
    ),
    r"trust_remote_code": "consent is yours to give: set trust_remote_code in cluster.yaml if the model needs it",
    r"save_path|output_dir|overwrite_output_dir|save_(hf.*|only_model|safetensors|value_network)": (
        "results go to models/"
    ),
    r"ckpt\..*|.*ckpt.*|save_.*|load_checkpoint|resume_from_checkpoint": "checkpoints are kept and resumed for you",
    r"eval[._].*|evaluation_strategy|do_eval|per_device_eval_batch_size|load_best_model_at_end": (
        "evaluation uses the held-out share of the data, data.held_out"
    ),
    r"flash_attn|attn_implementation|packing_samples|(neat_)?packing": "packing and kernel are chosen for you",
    r"load_in_8bit|.*quantization.*|double_quant.*|quant_config\..*": "lora.quantize has one format, 4-bit NF4",
    r"checkpoint_dir|adapter_name_or_path": "merge this adapter into its base model, and name the result in sft.from",
    r"critic_pretrain": "the critic has no setting for a starting model",
    r"ref_pretrain|ref_model.*": "the reference is the model in sft.from",
    r"(actor_|critic_)?(lora[._])?dropout|disable_(actor_|critic_)?dropout": "there is no dropout setting",
    r"top_[pk]|repetition_penalty|do_sample": "answers are sampled from the whole distribution, at ppo.temperature",
    r"template|prompt_template|(apply|tokenizer)_chat_template|input_template": (
        "the model's chat template is used, or the file in model.chat_template"
    ),
    r"grad_accum_dtype|zpg|overlap_comm|deepcompile|actor_init_on_gpu|.*reentrant|disable_trace_cache": (
        "DeepSpeed's tuning is chosen for you"
    ),
    r"(vllm_)?sync_(backend|with_ray)|enforce_eager|enable_prefix_caching": "vLLM's tuning is chosen for you",
    r"enable_vllm_is_correction|is_correction_.*": "the correction is always on, capped by ppo.importance_cap",
    r"ring_.*|ds[._]tensor_parallel_size": "training is data-parallel only, so each device holds whole sequences",
    r"async_.*": "ppo.max_staleness sets how far sampling runs ahead",
    r"(use_)?kl[._](loss|use_loss|estimator)": "there is no choice of KL estimator; ppo.kl_coef weighs it",
    r"enable_hybrid_engine|inference_tp_size|tp_gather_partition_size|unpin_actor_parameters|release_inference_cache": (
        "there is no hybrid engine; roles.sampler says how answers are sampled"
    ),
    r"adam[._](betas?\d?|eps(ilon)?)|optim|muon\..*": "the optimiser is AdamW, with no setting for its constants",
    r"critic\.(adam\..*|lr_.*|max_norm)|critic_(weight_decay|lora_.*)": "the critic shares the policy's setting",
    r"num_padding_at_beginning": "batches have no padding",
    r"data_split": "each stage has data of its own, and none is shared out between them",
    r"overwrite_cache|(preprocessing|dataloader)_.*|data_output_path|tokenized_path": "the prepare stage does this",
    r"address": "this is Ray's job server; for an existing cluster, set ray_address to the head's host:port",
    r"runtime_env(_json)?|working_dir|no_wait|master_(addr|port)|main_process_.*|(node|local|machine)_rank|rdzv_.*"
    r"|standalone|multi_gpu|use_deepspeed|ddp_.*": "workers are started for you",
    r"hostfile": "count its slots, and import again with --gpus N",
}


@dataclass(frozen=True)
class DroppedFlag:
    """A flag that no setting holds. Its value is not kept, since it may be a token."""

    flag: str
    reason: str | None


@dataclass(frozen=True)
class OpenVariable:
    """A shell variable that the script uses but never sets."""

    name: str
    #: The flags whose value holds it.
    flags: tuple[str, ...]
    #: The settings that depend on it. A text setting holds `<NAME>`, and a number the other tool's default.
    settings: tuple[str, ...]


def dropped_flags(draft: Draft, script: Script) -> tuple[DroppedFlag, ...]:
    """Return the flags that were not carried over, each with the reason if one is known."""
    carried_over = draft.accepted | sources_of(draft.settings.values())
    dropped = []
    for flag in _all_flags(draft):
        if flag not in carried_over:
            reason = draft.drop_reasons.get(flag) or _common_reason(flag)
            dropped.append(DroppedFlag(flag.spelling, reason))

    # A "command" that begins with a flag is the cut-off end of the command before it.
    for command in script.commands:
        if FLAG.fullmatch(command.words[0]):
            reason = f"line {command.line} is not part of the command: a comment or a missing \\ ends that earlier"
            _, flags = split_flags(command.words)
            dropped += [DroppedFlag(flag.spelling, reason) for flag in flags]
    return tuple(dropped)


def open_variables(draft: Draft, leading_words: list[str]) -> tuple[OpenVariable, ...]:
    """Return the open variables in the command, in order, each with the flags and settings that depend on it."""
    flags_by_variable: dict[str, list[Flag]] = {}
    for word in leading_words:
        for name in open_names(word):
            flags_by_variable.setdefault(name, [])

    # Settings can also come from the environment and from Accelerate's file, whose keys are not in the command.
    setting_flags = sorted(sources_of(draft.settings.values()), key=lambda flag: flag.spelling)
    for flag in _unique(_all_flags(draft) + setting_flags):
        names_in_value = open_names("".join(flag.values[: flag.taken]))
        for name in open_names("".join(flag.values)):
            flags_by_variable.setdefault(name, [])
            if name in names_in_value:
                flags_by_variable[name].append(flag)

    variables = []
    for name, flags in flags_by_variable.items():
        keys = []
        for flag in flags:
            keys += [key for key, setting in draft.settings.items() if flag in setting.sources]
        spellings = [flag.spelling for flag in flags]
        variables.append(OpenVariable(name, _unique(spellings), _unique(keys)))
    return tuple(variables)


def note_ignored_parts(draft: Draft, script: Script, leading_words: list[str]) -> None:
    """Add a note for each other part of the script that was ignored or guessed at."""
    if any(without_open(word) for word in leading_words):
        draft.note("Words before the first flag were not understood.")

    for flag in draft.flags.by_name.values():
        if flag.taken is None:
            continue
        extra_words = flag.values[flag.taken :]
        if any(without_open(word) for word in extra_words):
            draft.note(f"{flag.spelling} is followed by more words than it takes, which were left out.")

    if script.taken_as_unset:
        names = ", ".join(f"${name}" for name in _unique(script.taken_as_unset))
        draft.note(f"The script's conditions were read with these unset: {names}. To change that, assign them in it.")
    for name in script.loops:
        draft.note(f"The script loops over ${name}. Its first value was used.")
    if script.exported:
        names = ", ".join(_unique(script.exported))
        draft.note(f"Environment variables are not settings. Export these if you need them: {names}.")


def _unique(items: list[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def _all_flags(draft: Draft) -> list[Flag]:
    return [*draft.launch.launcher.by_name.values(), *draft.flags.by_name.values()]


def _common_reason(flag: Flag) -> str | None:
    name = flag_name(flag.spelling)
    if names_a_secret(name):
        return "tokens are never stored; keep yours in the environment"

    for pattern, reason in REASONS.items():
        if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name):
            return reason
    return None
