"""Refuses, by name, the tools and the kinds of job that would otherwise be mistaken for one that is read."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import InputError
from .flags import FALSE, NULL, Flags, split_flags

READ_TOOLS = "OpenRLHF, LLaMA-Factory or DeepSpeed-Chat"


class OtherTool(NamedTuple):
    #: A pattern for a word of its commands.
    program: str
    #: Flags and keys that none of the tools that are read has.
    keys: str


#: The first that matches names a job, so TRL, whose keys many tools borrow, is last.
OTHER_TOOLS = {
    "axolotl": OtherTool(r"axolotl(\.cli\..*)?", "base_model sequence_len"),
    "ms-swift": OtherTool(
        r"swift|megatron|swift[./]cli[./].*", "rlhf_type train_type tuner_type sft_type model_id_or_path val_dataset"
    ),
    "verl": OtherTool(r"verl[./]trainer[./].*|actor_rollout_ref\..*", "actor_rollout_ref trainer"),
    "torchtune": OtherTool(r"tune", "checkpointer"),
    "ColossalChat": OtherTool(r"colossalai", "plugin"),
    "TRL": OtherTool(
        r"trl|trl[./](scripts|experimental)[./].*|examples/scripts/.*\.py",
        "dataset_name dataset_config dataset_mixer dataset_mixture dataset_train_split dataset_text_field datasets "
        "use_peft lora_r lora_target_modules loss_type max_prompt_length max_completion_length max_seq_length "
        "num_generations reward_funcs reward_model_path",
    ),
}
#: Words in the name of a flag, a program or a folder, and the stage here that each means. None has no counterpart.
JOB_WORDS: dict[str, str | None] = {
    **dict.fromkeys(("sft", "supervised"), "sft"),
    **dict.fromkeys(("rm", "reward"), "reward"),
    "dpo": "dpo",
    **dict.fromkeys(("ppo", "rlhf"), "ppo"),
    **dict.fromkeys(("kto", "orpo", "simpo", "cpo", "ipo", "bco", "xpo", "prm", "gkd", "distill", "distillation")),
    **dict.fromkeys(("grpo", "gspo", "dapo", "rloo", "remax", "reinforce", "raft", "online", "pretraining")),
}
_NOT_SFT = re.compile(
    r"beta|label_smoothing|(.*_)?(kl|pref|teacher|critic|chosen|rejected|desirable|ref_model"
    rf"|{'|'.join(word for word, stage in JOB_WORDS.items() if stage != 'sft')})(_.*)?"
)
#: Options that change what is learnt and have no counterpart, each with what it asks for and its harmless values.
_OTHER_OBJECTIVES = {
    "pretrain_mode": ("training on plain text", ()),
    "margin_loss": ("a reward loss with margins", ()),
    "agent_func_path": ("an agent, which has to be rewritten as a ppo.environment", ()),
    "policy_loss_type": ("another policy loss than PPO's", ("ppo",)),
    "algo": ("another algorithm than PPO", ("ppo",)),
    "cost_model_name_or_path": ("RL under a cost model", ()),
    "use_dft_loss": ("the DFT loss", ()),
    "use_asft_loss": ("the ASFT loss", ()),
    "use_eaft_loss": ("the EAFT loss", ()),
    "pref_bco_weight": ("an added BCO loss", ("0.0",)),
    "ld_alpha": ("the LD-DPO loss", ("1", "1.0")),
    "mtp_config.name": ("multi-token prediction", ()),
}


def _refusal(tool: str, sign: str) -> InputError:
    return InputError(f"found no training command of {READ_TOOLS}. This looks like a job of {tool}, by {sign}.")


def refuse_keys_of_other_tools(flags: Flags) -> None:
    for tool, marks in OTHER_TOOLS.items():
        if flag := flags.find(*marks.keys.split()):
            raise _refusal(tool, f"its `{flag.spelling}`")


def refuse_command_of_other_tools(words: list[str], line: int) -> None:
    for tool, marks in OTHER_TOOLS.items():
        is_program = re.compile(rf"(.*/)?(?:{marks.program})").fullmatch
        if any(is_program(word) for word in words[:256] if len(word) < 256) and "install" not in words[:4]:
            raise _refusal(tool, f"line {line}")
    if any(word.endswith(".py") for word in words):
        refuse_keys_of_other_tools(Flags(split_flags(words)[1]))


def job_words(path: str) -> list[str]:
    """The words of a file's or folder's own name that name a kind of job."""
    return [word for word in re.findall(r"[a-z]+", posixpath.basename(path).lower()) if word in JOB_WORDS]


def require_plain_sft(flags: Flags, names: Iterable[str], remedy: str) -> None:
    """Refuse to take a job that names no kind for SFT, if its flags or these files' names point to another kind."""
    signs = [flag.spelling for name, flag in flags.by_name.items() if _NOT_SFT.fullmatch(name)]
    signs += [word for name in names for word in job_words(name) if JOB_WORDS[word] != "sft"]
    if signs:
        raise InputError(
            f"it does not say which kind of job it is, and `{signs[0]}` points to another than SFT. {remedy}"
        )


def refuse_other_objectives(flags: Flags) -> None:
    for name, flag in flags.by_name.items():
        leaf = name.rpartition(".")[2].removesuffix("_enable")
        what, harmless = _OTHER_OBJECTIVES.get(name) or _OTHER_OBJECTIVES.get(leaf) or (None, ())
        value = flag.values[0] if flag.values else "true"
        if what and value not in NULL and value.lower() not in (*FALSE, *harmless):
            raise InputError(f"{flag.spelling} asks for {what}, which has no counterpart here.")
