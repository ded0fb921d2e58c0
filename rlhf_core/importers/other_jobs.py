"""Refuses the tools and kinds of job that `rlhf import` does not support, but could mistake for one that it does."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import InputError
from .flags import FALSE, NULL, Flags, split_flags

READ_TOOLS = "OpenRLHF, LLaMA-Factory or DeepSpeed-Chat"


class OtherTool(NamedTuple):
    """How to recognise a job of an unsupported tool."""

    #: A pattern for a word of its commands.
    program: str
    #: Its flags and keys that no supported tool has, separated by spaces.
    keys: str


#: The first match wins, so TRL, whose keys many tools borrow, is last.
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
#: Words that name a kind of job which has no counterpart here.
_UNSUPPORTED_JOBS = (
    "kto orpo simpo cpo ipo bco xpo prm gkd distill distillation grpo gspo dapo rloo remax reinforce raft online "
    "pretraining"
)
#: Words in the name of a flag, a program or a folder, and the stage that each means. None is an unsupported job.
JOB_WORDS: dict[str, str | None] = {
    "sft": "sft",
    "supervised": "sft",
    "rm": "reward",
    "reward": "reward",
    "dpo": "dpo",
    "ppo": "ppo",
    "rlhf": "ppo",
    **dict.fromkeys(_UNSUPPORTED_JOBS.split()),
}
_NON_SFT_WORDS = "|".join(word for word, stage in JOB_WORDS.items() if stage != "sft")
#: Matches the name of a flag that an SFT job would not have.
_NON_SFT_FLAG = re.compile(
    rf"beta|label_smoothing|(.*_)?(kl|pref|teacher|critic|chosen|rejected|desirable|ref_model|{_NON_SFT_WORDS})(_.*)?"
)
#: Options that change what is learnt and have no counterpart, each with what it asks for and its harmless values.
_OTHER_OBJECTIVES = {
    "pretrain_mode": ("training on plain text", ()),
    "margin_loss": ("a reward loss with margins", ()),
    "agent_func_path": ("an agent in OpenRLHF's own interface", ()),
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
#: What to do instead, for those options whose job can be set up by hand.
_ADVICE = {
    "agent_func_path": " Import the job without it. Then name a program that calls the OpenAI or Anthropic API in "
    "ppo.agent, which trains it unchanged, or a class with `reset` and `step` in ppo.environment.",
}


def _other_tool_error(tool: str, evidence: str) -> InputError:
    return InputError(f"found no training command of {READ_TOOLS}. This looks like a job of {tool}, by {evidence}.")


def refuse_keys_of_other_tools(flags: Flags) -> None:
    """Raise an `InputError` if a flag or key belongs to an unsupported tool."""
    for name, tool in OTHER_TOOLS.items():
        flag = flags.find(*tool.keys.split())
        if flag:
            raise _other_tool_error(name, f"its `{flag.spelling}`")


def refuse_command_of_other_tools(words: list[str], line: int) -> None:
    """Raise an `InputError` if a command runs an unsupported tool. Installing one is fine."""
    if "install" not in words[:4]:
        short_words = [word for word in words[:256] if len(word) < 256]
        for name, tool in OTHER_TOOLS.items():
            program = re.compile(rf"(.*/)?(?:{tool.program})")
            if any(program.fullmatch(word) for word in short_words):
                raise _other_tool_error(name, f"line {line}")

    if any(word.endswith(".py") for word in words):
        _, flags = split_flags(words)
        refuse_keys_of_other_tools(Flags(flags))


def job_words(path: str) -> list[str]:
    """Return the words of a path's last part that name a kind of job: `a/train_dpo.sh` gives `["dpo"]`."""
    words = re.findall(r"[a-z]+", posixpath.basename(path).lower())
    return [word for word in words if word in JOB_WORDS]


def require_plain_sft(flags: Flags, paths: Iterable[str], remedy: str) -> None:
    """Check that a job which states no kind can be taken for SFT: no flag or file name may suggest another kind."""
    signs = [flag.spelling for name, flag in flags.by_name.items() if _NON_SFT_FLAG.fullmatch(name)]
    for path in paths:
        signs += [word for word in job_words(path) if JOB_WORDS[word] != "sft"]

    if signs:
        raise InputError(
            f"it does not say which kind of job it is, and `{signs[0]}` points to another than SFT. {remedy}"
        )


def refuse_other_objectives(flags: Flags) -> None:
    """Raise an `InputError` if a flag turns on a training objective that has no counterpart here."""
    for name, flag in flags.by_name.items():
        last_part = name.rpartition(".")[2].removesuffix("_enable")
        objective = _OTHER_OBJECTIVES.get(name) or _OTHER_OBJECTIVES.get(last_part)
        if not objective:
            continue

        description, harmless_values = objective
        value = flag.first_value(default="true")
        is_off = value in NULL or value.lower() in FALSE or value.lower() in harmless_values
        if not is_off:
            advice = _ADVICE.get(last_part, "")
            raise InputError(f"{flag.spelling} asks for {description}, which has no counterpart here.{advice}")
