"""Translates another tool's launch script into changes to the default settings, and lists what was not carried over."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..config.files import without_unused
from ..config.url_keys import HOLDS_A_KEY, has_url_key
from ..errors import InputError
from . import deepspeed_chat, llama_factory, llama_factory_v1, openrlhf, other_jobs
from .credentials import names_a_secret, scrub
from .documents import document_flags
from .draft import Draft, Stage
from .files import Read
from .flags import Flag, Flags, sources_of, spell, split_flags
from .launch import Launch, Tool, count_devices, find_launch
from .leftovers import DroppedFlag, OpenVariable, dropped_flags, note_ignored_parts, open_variables
from .shell import Script, read_script
from .shell_words import PLACEHOLDER, open_names, open_variable, with_placeholders

FENCE = re.compile(r"^\s*```[\w-]*\s*$")
#: What documentation writes for a value of the reader's own: `<your model>`, `{wandb_token}`.
BLANK_TO_FILL = re.compile(r"""(?<=[ =])(?:<[A-Za-z][\w./ -]{0,80}(?<! )>|\{\w{1,80}\})(?=[\s"]|$)""")


@dataclass(frozen=True)
class Translation:
    """The result of importing one training command."""

    tool: Tool
    stage: Stage
    #: The changed settings by dotted key, as `build_settings` takes them.
    changes: dict[str, Any]
    dropped: tuple[DroppedFlag, ...]
    variables: tuple[OpenVariable, ...]
    #: What the user should check.
    notes: tuple[str, ...]


def translate(
    text: str, *, origin: str = "", read: Read = lambda name: None, gpus: int | None = None, command: int | None = None
) -> Translation:
    """Translate a shell script, or LLaMA-Factory's YAML, that was found at the path `origin`.

    `read` gives the files that it names. `gpus` overrides the launcher's device count, and `command` picks among
    several training commands, counting from 1.
    """
    secrets: set[str] = set()  # filled while the script is read, so that they can be scrubbed from an error too
    try:
        return _translate(_repair_pasted_text(text), origin, read, gpus, command, secrets)
    except RecursionError:
        raise InputError("it is nested too deeply to read.") from None
    except InputError as error:
        message = with_placeholders(str(error))
        raise InputError(scrub(message, secrets)) from None


def _translate(
    text: str, origin: str, read: Read, gpus: int | None, command: int | None, secrets: set[str]
) -> Translation:
    if not text.strip():
        raise InputError("it is empty.")

    flags = document_flags(text)
    if flags:  # a settings file, with no script around it
        script = Script()
        launch = Launch("LLaMA-Factory", entry="")
        leading_words: list[str] = []
        notes: list[str] = []
    else:
        script = read_script(BLANK_TO_FILL.sub(open_variable(PLACEHOLDER), text))
        secrets.update(script.secrets)
        launch, notes = _choose_launch(script, origin, command)
        read = _reader_inside(script, launch, read)
        leading_words, flags = _read_arguments(launch, read)
    _collect_secrets(flags, secrets)

    aliases = openrlhf.FLAT_NAMES if launch.tool == "OpenRLHF" else None
    draft = Draft(
        launch,
        Flags(flags, aliases),
        read,
        stated_devices=count_devices(launch, text),
        given_devices=gpus,
        origin=origin,
        notes=notes,
    )
    other_jobs.refuse_other_objectives(draft.flags)
    stage = _run_translator(draft)
    if gpus and draft.settings["roles.policy.workers"].value != gpus:
        draft.note("--gpus was not used: this command gives each role its own number of GPUs.")

    changes = _clean_values(draft, secrets)
    changes = _validate_and_drop_unused(draft, changes)
    dropped = dropped_flags(draft, script)
    variables = open_variables(draft, leading_words)
    note_ignored_parts(draft, script, leading_words)
    return Translation(launch.tool, stage, changes, dropped, variables, tuple(draft.notes))


def _repair_pasted_text(text: str) -> str:
    """Strip a BOM, CRs, non-breaking spaces, and Markdown fences with the text outside them. Line numbers stay."""
    text = text.removeprefix("\ufeff").replace("\xa0", " ")
    lines = [line.rstrip() for line in re.split(r"\r\n|\r|\n", text)]
    if not any(FENCE.match(line) for line in lines):
        return "\n".join(lines)

    code_lines = []
    in_code = False
    for line in lines:
        if FENCE.match(line):
            in_code = not in_code
            code_lines.append("")
        elif in_code:
            code_lines.append(line)
        else:
            code_lines.append("")
    return "\n".join(code_lines)


def _choose_launch(script: Script, origin: str, wanted: int | None) -> tuple[Launch, list[str]]:
    """Return the training command numbered `wanted`, or else the first that the script reaches, and any notes."""
    launches = []
    first_reached = None
    for command in script.commands:
        launch = find_launch(command, origin)
        if launch:
            launches.append(launch)
            if command.reached and first_reached is None:
                first_reached = len(launches)

    if not launches:
        for command in script.commands:
            other_jobs.refuse_command_of_other_tools(command.words, command.line)
        raise InputError(
            f"found no training command of {other_jobs.READ_TOOLS}. If this script starts another one, import that."
        )

    number = wanted or first_reached or 1
    if not 1 <= number <= len(launches):
        raise InputError(f"--command is {number}, but the script's last training command is number {len(launches)}.")

    notes = []
    if len(launches) > 1:
        lines = ", ".join(str(launch.line) for launch in launches)
        notes.append(f"Lines {lines} each start training. This is number {number}; --command N takes another.")
    return launches[number - 1], notes


def _reader_inside(script: Script, launch: Launch, read: Read) -> Read:
    """Wrap `read` to try the files that the script writes itself, then the folder of its `cd`, then the bare name."""

    def read_inside(name: str) -> str | None:
        return script.files.get(name) or read(posixpath.join(launch.folder, name)) or read(name)

    return read_inside


def _read_arguments(launch: Launch, read: Read) -> tuple[list[str], list[Flag]]:
    """Return the words before the program's first flag, and its flags. Refuse the flags of an unsupported tool."""
    if launch.tool == "LLaMA-Factory":
        leading_words, flag_list = llama_factory.gather_flags(launch.arguments, read)
    else:
        leading_words, flag_list = split_flags(launch.arguments)

    flags = Flags(flag_list)
    if not launch.names_its_tool and not flags.has("finetuning_type"):
        other_jobs.refuse_keys_of_other_tools(flags)
    return leading_words, flag_list


def _collect_secrets(flags: list[Flag], secrets: set[str]) -> None:
    """Add the values of flags that are named like a secret. A value with an open variable is not a secret."""
    for flag in flags:
        if names_a_secret(flag.spelling):
            secrets.update(flag.values)

    unset = [secret for secret in secrets if open_names(secret)]
    secrets.difference_update(unset)


def _run_translator(draft: Draft) -> Stage:
    if draft.launch.tool == "OpenRLHF":
        return openrlhf.translate(draft)
    if draft.launch.tool == "DeepSpeed-Chat":
        return deepspeed_chat.translate(draft)

    has_v1_command = draft.launch.subcommand not in ("", "train")
    if has_v1_command or llama_factory_v1.is_v1(draft.flags):
        return llama_factory_v1.translate(draft)
    return llama_factory.translate(draft)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a function to every string in nested lists and mappings."""
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, str):
        return change(value)
    return value


def _clean_values(draft: Draft, secrets: set[str]) -> dict[str, Any]:
    """Return the draft's settings as plain values, with open variables as `<NAME>` and with secrets removed."""
    changes = {}
    for key, setting in draft.settings.items():
        value = _map_strings(setting.value, with_placeholders)
        if has_url_key(value):
            raise InputError(f"{spell(setting.sources) or key}: {HOLDS_A_KEY}.")

        changes[key] = _map_strings(value, lambda text: scrub(text, secrets))
        if changes[key] != value:
            draft.note(f"{key} held a token or a password, which was left out.")
    return changes


def _validate_and_drop_unused(draft: Draft, changes: dict[str, Any]) -> dict[str, Any]:
    """Validate the changes, and drop those that would have no effect, from the draft too."""
    try:
        effective, reasons = without_unused(changes)
    except InputError as error:
        suspects = spell(_flags_behind(str(error), draft)) or "its flags"
        raise InputError(f"it gives settings that cannot be used. Check {suspects}.\n{error}") from None

    for key, reason in reasons.items():
        setting = draft.settings.pop(key)
        draft.drop(setting, reason=f"{key} would have no effect, because {reason}")
    return effective


def _flags_behind(message: str, draft: Draft) -> set[Flag]:
    """Return the flags of the settings that an error message names, by their full keys or else by their last parts."""
    keys = [key for key in draft.settings if re.search(rf"\b{key}\b", message)]
    if not keys:
        keys = [key for key in draft.settings if re.search(rf"\b{key.rpartition('.')[2]}\b", message)]
    return sources_of(draft.settings[key] for key in keys)
