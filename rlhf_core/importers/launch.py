"""Recognises a command that starts training, and finds its tool and its number of devices."""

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
DEVICE_LIST = re.compile(r"(?:\d+|GPU-[\w-]+)(?:,\s*(?:\d+|GPU-[\w-]+))*,?")
SLURM_GPUS = re.compile(r"^#SBATCH\s+--(?:gres[= ]gpu|gpus-per-node)[=: ](?:[\w-]+:)?([1-9]\d{0,3})\b", re.MULTILINE)
SLURM_NODES = re.compile(r"^#SBATCH\s+(?:--nodes[= ]|-N ?)([1-9]\d{0,4})\b", re.MULTILINE)


@dataclass
class Launch:
    """A training command, split into its launcher (such as `torchrun`), its program and the program's arguments."""

    tool: Tool
    #: The program: a module, a Python file or a command. Empty if a settings file is imported by itself.
    entry: str
    line: int = 1
    arguments: list[str] = field(default_factory=list)
    #: The flags of `deepspeed`, `torchrun`, `ray job submit` and the like.
    launcher: Flags = field(default_factory=lambda: Flags([]))
    environment: dict[str, str] = field(default_factory=dict)
    #: Where the script's last `cd` went.
    folder: str = ""
    #: The word after `llamafactory-cli`, or the name of the trainer that is started in its place.
    subcommand: str = ""

    @property
    def names_its_tool(self) -> bool:
        """Return whether the program is certainly the tool's own, and was not only recognised by its flags."""
        return bool(self.subcommand) or "openrlhf" in self.entry or "llamafactory" in self.entry


def find_launch(command: Command, origin: str) -> Launch | None:
    """Return the training that a command starts, behind any number of launchers. `origin` is the script's path."""
    for position, entry in enumerate(command.words[:256]):
        is_program = entry.endswith((".py", *FACTORY_COMMANDS)) or MODULE.fullmatch(entry)
        if not is_program:
            continue
        tool = _recognise_tool(entry, command.words[position + 1 :], f"{origin}/{command.folder}")
        if tool:
            return _split_command(command, position, tool)
    return None


def _recognise_tool(entry: str, arguments: list[str], place: str) -> Tool | None:
    """Return the tool whose training this program runs, judging by its name and then by its flags."""
    leading, flag_list = split_flags(arguments)
    flags = Flags(flag_list)
    file_name = entry.rpartition("/")[2]
    first_argument = leading[0] if leading else ""

    if file_name in FACTORY_COMMANDS:
        return "LLaMA-Factory" if first_argument in FACTORY_TRAININGS else None
    if not entry.endswith(".py") and not MODULE.fullmatch(entry):
        return None
    if FACTORY_TRAINER.search(entry):
        return "LLaMA-Factory"

    if re.search(r"openrlhf[./]cli[./]train_", entry):
        return "OpenRLHF"
    if flags.has(*OPENRLHF_FLAGS):
        return "OpenRLHF" if "train" in file_name else None

    has_model = flags.has("model_name_or_path")
    if flags.has("actor_model_name_or_path"):
        return "DeepSpeed-Chat"
    if entry.endswith("main.py") and CHAT_STEP.search(f"{place}/{entry}"):
        return "DeepSpeed-Chat"
    if has_model and flags.has(*CHAT_FLAGS) and "eval" not in file_name:
        return "DeepSpeed-Chat"

    if FACTORY_SCRIPTS.search(entry) and (has_model or DOCUMENT.fullmatch(first_argument)):
        return "LLaMA-Factory"
    if has_model and flags.has("do_train") and flags.has(*FACTORY_FLAGS):
        return "LLaMA-Factory"
    return None


def _split_command(command: Command, position: int, tool: Tool) -> Launch:
    """Split a command around the program, which is its word at `position`."""
    launcher_words = command.words[:position]
    entry = command.words[position]
    arguments = command.words[position + 1 :]

    environment = dict(command.environment)
    for word in launcher_words:
        assignment = ASSIGNMENT.fullmatch(word)
        if assignment:
            name, _, value = assignment.groups()
            environment[name] = value

    _, flags = split_flags(launcher_words)
    launcher_flags = []
    for flag in flags:
        if flag.spelling not in ("-m", "-u", "--module"):
            launcher_flags.append(Flag(flag.spelling, flag.values[:1]))  # any further words are the next launcher

    subcommand = ""
    trainer = FACTORY_TRAINER.search(entry)
    if entry.endswith(FACTORY_COMMANDS):
        subcommand = arguments.pop(0)
    elif trainer:
        subcommand = trainer[1]
    return Launch(tool, entry, command.line, arguments, Flags(launcher_flags), environment, command.folder, subcommand)


def count_devices(launch: Launch, text: str) -> Value[int] | None:
    """Count the training processes over all nodes, or return None if the script, `text`, does not say."""
    launcher = launch.launcher
    total = _read_count(launcher, "num_processes") or _count_listed(launcher.text("include", "i"))
    if total:
        return total

    environment = Flags(Flag(name, [value]) for name, value in launch.environment.items())
    per_node = (
        _read_count(launcher, "num_gpus", "nproc_per_node", "num_accelerators")
        or _read_count(environment, "NPROC_PER_NODE")
        or _count_listed(environment.text("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"))
        or _read_sbatch_count(SLURM_GPUS, text)
    )

    nodes = _read_count(launcher, "num_nodes", "nnodes") or _read_count(environment, "NNODES")
    nodes_are_a_variable = open_names(launcher.text("num_nodes", "nnodes").value)
    if not nodes or nodes_are_a_variable:
        nodes = _read_sbatch_count(SLURM_NODES, text) or nodes

    if per_node and nodes:
        return per_node * nodes
    return per_node


def _read_count(flags: Flags, *names: str) -> Value[int] | None:
    """Read a device or node count. It is None if absent or left to the machine (`-1`, `auto`), and 1 if a variable."""
    text = flags.text(*names)
    if open_names(text.value):
        return text.derive(1)

    count = re.fullmatch(r"(?:\d+:)?([1-9]\d{0,5})", text.value)  # of torchrun's `min:max`, the maximum
    if not count:
        return None
    return text.derive(int(count[1]))


def _read_sbatch_count(pattern: re.Pattern[str], text: str) -> Value[int] | None:
    count = pattern.search(text)
    if not count:
        return None
    return Value(int(count[1]))


def _count_listed(devices: Value[str]) -> Value[int] | None:
    """Count the devices in `0,1,2` or DeepSpeed's `host:0,1@other:0,1`. Return None for any other text."""
    count = 0
    for host in devices.value.split("@"):
        device_list = host.rpartition(":")[2]
        if not DEVICE_LIST.fullmatch(device_list):
            return None
        count += len(device_list.rstrip(",").split(","))
    return devices.derive(count)
