"""Finds the commands that start training, their tool and their device count."""

import re
from dataclasses import dataclass, field
from typing import Literal

from .flags import Flag, Flags, Value, split_flags
from .shell import Command
from .shell_syntax import ASSIGNMENT
from .shell_words import open_names

Tool = Literal["OpenRLHF", "LLaMA-Factory", "DeepSpeed-Chat"]

MODULE = re.compile(r"(?:openrlhf|llamafactory)\.[\w.]+")
FACTORY_COMMANDS = ("llamafactory-cli", "lmf", "llamafactory.cli")
FACTORY_TRAININGS = ("train", "sft", "dpo", "rm", "pt", "ppo", "kto")
FACTORY_TRAINER = re.compile(r"llamafactory[./]v1[./]trainers[./](\w+)_trainer")
FACTORY_SCRIPTS = re.compile(r"(?:^|/)(?:train_(?:bash|pt|sft|rm|ppo)|src/train|llamafactory/launcher)\.py$")
FACTORY_FLAGS = ("finetuning_type", "stage", "cutoff_len", "lora_target")
OPENRLHF_FLAGS = ("pretrain", "actor.model_name_or_path", "model.model_name_or_path")
CHAT_FLAGS = ("zero_stage", "data_split", "lora_dim", "num_padding_at_beginning")
CHAT_STEP = re.compile(r"step[123]_(?:supervised|reward|rlhf|dpo)")
DOCUMENT = re.compile(r".*\.(?:ya?ml|json)")
SLURM_GPUS = re.compile(r"^#SBATCH\s+--(?:gres[= ]gpu|gpus-per-node)[=: ](?:[\w-]+:)?([1-9]\d{0,3})\b", re.MULTILINE)
SLURM_NODES = re.compile(r"^#SBATCH\s+(?:--nodes[= ]|-N ?)([1-9]\d{0,4})\b", re.MULTILINE)


@dataclass
class Launch:
    tool: Tool
    entry: str
    """The module or Python file."""
    line: int = 1
    arguments: list[str] = field(default_factory=list)
    launcher: Flags = field(default_factory=lambda: Flags([]))
    """The flags of `deepspeed`, `torchrun`, `ray job submit` and the like."""
    environment: dict[str, str] = field(default_factory=dict)
    folder: str = ""
    subcommand: str = ""
    """The word after `llamafactory-cli`, or the name of the trainer that is started in its place."""

    @property
    def names_its_tool(self) -> bool:
        """Whether the program is certainly the tool's own, and not recognised by its flags."""
        return bool(self.subcommand) or "openrlhf" in self.entry or "llamafactory" in self.entry


def _tool(entry: str, arguments: list[str], place: str) -> Tool | None:
    leading, found = split_flags(arguments)
    flags = Flags(found)
    if entry.rpartition("/")[2] in FACTORY_COMMANDS:
        return "LLaMA-Factory" if leading and leading[0] in FACTORY_TRAININGS else None
    if not (entry.endswith(".py") or MODULE.fullmatch(entry)):
        return None
    if FACTORY_TRAINER.search(entry):
        return "LLaMA-Factory"
    if re.search(r"openrlhf[./]cli[./]train_", entry):
        return "OpenRLHF"
    if flags.has(*OPENRLHF_FLAGS):
        return "OpenRLHF" if "train" in entry.rpartition("/")[2] else None
    if flags.has("actor_model_name_or_path") or (entry.endswith("main.py") and CHAT_STEP.search(f"{place}/{entry}")):
        return "DeepSpeed-Chat"
    if flags.has("model_name_or_path") and flags.has(*CHAT_FLAGS) and "eval" not in entry.rpartition("/")[2]:
        return "DeepSpeed-Chat"
    if FACTORY_SCRIPTS.search(entry) and (flags.has("model_name_or_path") or DOCUMENT.fullmatch("".join(leading[:1]))):
        return "LLaMA-Factory"
    if flags.has("model_name_or_path") and flags.has("do_train") and flags.has(*FACTORY_FLAGS):
        return "LLaMA-Factory"
    return None


def find_launch(command: Command, origin: str) -> Launch | None:
    """The training that a command starts, behind any number of launchers. `origin` is the script's own path."""
    for at, entry in enumerate(command.words[:256]):
        is_program = entry.endswith((".py", *FACTORY_COMMANDS)) or MODULE.fullmatch(entry)
        if is_program and (tool := _tool(entry, command.words[at + 1 :], f"{origin}/{command.folder}")):
            before = command.words[:at]
            assigned = {found[1]: found[3] for word in before if (found := ASSIGNMENT.fullmatch(word))}
            launcher = [flag for flag in split_flags(before)[1] if flag.spelling not in ("-m", "-u", "--module")]
            for flag in launcher:
                flag.values = flag.values[:1]  # What follows is the next launcher.
            arguments, trainer = command.words[at + 1 :], FACTORY_TRAINER.search(entry)
            subcommand = arguments.pop(0) if entry.endswith(FACTORY_COMMANDS) else trainer[1] if trainer else ""
            environment = command.environment | assigned
            return Launch(
                tool, entry, command.line, arguments, Flags(launcher), environment, command.folder, subcommand
            )
    return None


def _counted(flags: Flags, *names: str) -> Value[int] | None:
    """Read a device or node count. None if it is absent or left to the machine (`-1`, `auto`); 1 if a variable."""
    text = flags.text(*names)
    if open_names(text.value):
        return text.gives(1)
    found = re.fullmatch(r"(?:\d+:)?([1-9]\d{0,5})", text.value)
    return text.gives(int(found[1])) if found else None


def _listed(devices: Value[str]) -> Value[int] | None:
    """Count the devices in `0,1,2` or DeepSpeed's `host:0,1@other:0,1`. None for any other text."""
    lists = [part.rpartition(":")[2] for part in devices.value.split("@")]
    if not all(re.fullmatch(r"(?:\d+|GPU-[\w-]+)(?:,\s*(?:\d+|GPU-[\w-]+))*,?", part) for part in lists):
        return None
    return devices.gives(sum(len(part.rstrip(",").split(",")) for part in lists))


def count_devices(launch: Launch, text: str) -> Value[int] | None:
    """Count the training processes over all nodes, or return None if the script does not say."""
    launcher = launch.launcher
    environment = Flags(Flag(name, [value]) for name, value in launch.environment.items())
    if total := _counted(launcher, "num_processes") or _listed(launcher.text("include", "i")):
        return total
    slurm_gpus, slurm_nodes = SLURM_GPUS.search(text), SLURM_NODES.search(text)
    per_node = (
        _counted(launcher, "num_gpus", "nproc_per_node", "num_accelerators")
        or _counted(environment, "NPROC_PER_NODE")
        or _listed(environment.text("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"))
        or (Value(int(slurm_gpus[1])) if slurm_gpus else None)
    )
    nodes = _counted(launcher, "num_nodes", "nnodes") or _counted(environment, "NNODES")
    if slurm_nodes and (not nodes or open_names(launcher.text("num_nodes", "nnodes").value)):
        nodes = Value(int(slurm_nodes[1]))
    return per_node * (nodes or Value(1)) if per_node else None
