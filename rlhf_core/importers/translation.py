"""Translates another tool's launch script into changes to the default settings, and lists what was not carried over."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..config.files import without_unused
from ..config.url_keys import HOLDS_A_KEY, holds_key
from ..errors import InputError
from . import deepspeed_chat, llama_factory, llama_factory_v1, openrlhf, other_jobs
from .credentials import names_a_secret, scrub
from .documents import document_flags
from .draft import Draft, Stage
from .files import Read
from .flags import FLAG, Flag, Flags, Value, spell, split_flags
from .launch import Launch, Tool, count_devices, find_launch
from .openrlhf_flags import FLAT_NAMES
from .reasons import reason_for
from .shell import Script, read_script
from .shell_words import open_names, open_variable, with_placeholders, without_open


def _llama_factory(draft: Draft) -> Stage:
    is_v1 = draft.launch.subcommand not in ("", "train") or llama_factory_v1.is_v1(draft.flags)
    return (llama_factory_v1 if is_v1 else llama_factory).translate(draft)


TRANSLATORS: dict[Tool, Callable[[Draft], Stage]] = {
    "OpenRLHF": openrlhf.translate,
    "LLaMA-Factory": _llama_factory,
    "DeepSpeed-Chat": deepspeed_chat.translate,
}
FENCE = re.compile(r"^\s*```[\w-]*\s*$")
# What documentation writes for a value of the reader's own: `<your model>`, `{wandb_token}`.
BLANK_TO_FILL = re.compile(r"""(?<=[ =])(?:<[A-Za-z][\w./ -]{0,80}(?<! )>|\{\w{1,80}\})(?=[\s"]|$)""")


@dataclass(frozen=True)
class Dropped:
    """A flag that no setting holds. Its value is not kept, since it may be a token."""

    flag: str
    reason: str | None


@dataclass(frozen=True)
class OpenVariable:
    """A shell variable that the script uses and gives no value."""

    name: str
    flags: tuple[str, ...]
    settings: tuple[str, ...]
    """The settings that depend on it. A text setting holds `<NAME>`, and a number the other tool's default."""


@dataclass(frozen=True)
class Translation:
    tool: Tool
    stage: Stage
    changes: dict[str, Any]
    """The changed settings by dotted key, as `build_settings` takes them."""
    dropped: tuple[Dropped, ...]
    variables: tuple[OpenVariable, ...]
    notes: tuple[str, ...]


def translate(
    text: str, *, origin: str = "", read: Read = lambda name: None, gpus: int | None = None, command: int | None = None
) -> Translation:
    """Read a shell script, or LLaMA-Factory's YAML, that was found at `origin`.

    `read` gives the files that it names. `gpus` overrides the launcher's device count, and `command` picks among
    several training commands, counting from 1.
    """
    secrets: set[str] = set()
    try:
        return _translate(_without_paste_damage(text), origin, read, gpus, command, secrets)
    except RecursionError:
        raise InputError("it is nested too deeply to read.") from None
    except InputError as error:
        raise InputError(scrub(with_placeholders(str(error)), secrets)) from None


def _without_paste_damage(text: str) -> str:
    """Strip a BOM, CRs, non-breaking spaces, and Markdown fences with the text outside them. Line numbers stay."""
    lines = [line.rstrip() for line in re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff").replace("\xa0", " "))]
    if any(FENCE.match(line) for line in lines):
        inside = False
        for number, line in enumerate(lines):
            is_fence = bool(FENCE.match(line))
            inside ^= is_fence
            lines[number] = line if inside and not is_fence else ""
    return "\n".join(lines)


def _choose(script: Script, origin: str, wanted: int | None) -> tuple[Launch, list[str]]:
    found = [(launch, each.reached) for each in script.commands if (launch := find_launch(each, origin))]
    if not found:
        for each in script.commands:
            other_jobs.refuse_command_of_other_tools(each.words, each.line)
        raise InputError(
            f"found no training command of {other_jobs.READ_TOOLS}. If this script starts another one, import that."
        )
    number = wanted or next((number for number, (_, reached) in enumerate(found, 1) if reached), 1)
    if not 1 <= number <= len(found):
        raise InputError(f"--command is {number}, but the script's last training command is number {len(found)}.")
    notes = []
    if len(found) > 1:
        lines = ", ".join(str(launch.line) for launch, _ in found)
        notes.append(f"Lines {lines} each start training. This is number {number}; --command N takes another.")
    return found[number - 1][0], notes


def _as_the_script_sees(read: Read, script: Script, launch: Launch) -> Read:
    """Wrap `read` to try the files that the script writes itself, then the folder of its `cd`, then the bare name."""
    return lambda name: script.files.get(name) or read(posixpath.join(launch.folder, name)) or read(name)


def _translate(
    text: str, origin: str, read: Read, gpus: int | None, command: int | None, secrets: set[str]
) -> Translation:
    if not text.strip():
        raise InputError("it is empty.")
    leading: list[str] = []
    if flags := document_flags(text):
        script, launch, notes = Script(), Launch("LLaMA-Factory", ""), list[str]()
    else:
        script = read_script(BLANK_TO_FILL.sub(open_variable("placeholder"), text))
        secrets.update(script.secrets)
        launch, notes = _choose(script, origin, command)
        read = _as_the_script_sees(read, script, launch)
        if launch.tool == "LLaMA-Factory":
            leading, flags = llama_factory.gather_flags(launch.arguments, read)
        else:
            leading, flags = split_flags(launch.arguments)
        if not launch.names_its_tool and not Flags(flags).has("finetuning_type"):
            other_jobs.refuse_keys_of_other_tools(Flags(flags))
    secrets.update(value for flag in flags if names_a_secret(flag.spelling) for value in flag.values)
    secrets.difference_update([secret for secret in secrets if open_names(secret)])
    draft = Draft(
        launch,
        Flags(flags, FLAT_NAMES if launch.tool == "OpenRLHF" else None),
        read,
        stated_devices=count_devices(launch, text),
        given_devices=gpus,
        origin=origin,
        notes=notes,
    )
    other_jobs.refuse_other_objectives(draft.flags)
    stage = TRANSLATORS[launch.tool](draft)
    if gpus and draft.settings["roles.policy.workers"].value != gpus:
        draft.note("--gpus was not used: this command gives each role its own number of GPUs.")
    changes = _changes(draft, secrets)
    dropped = _dropped(draft, script)
    variables = _variables(draft, leading)
    _note_the_rest(draft, script, leading)
    return Translation(launch.tool, stage, changes, dropped, variables, tuple(draft.notes))


def _map_strings(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, clean): _map_strings(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, clean) for item in value]
    return clean(value) if isinstance(value, str) else value


def _changes(draft: Draft, secrets: set[str]) -> dict[str, Any]:
    changes = {}
    for key, setting in draft.settings.items():
        value = _map_strings(setting.value, with_placeholders)
        if holds_key(value):
            raise InputError(f"{spell(setting.sources) or key}: {HOLDS_A_KEY}.")
        changes[key] = _map_strings(value, lambda text: scrub(text, secrets))
        if changes[key] != value:
            draft.note(f"{key} held a token or a password, which was left out.")
    try:
        changes, unused = without_unused(changes)
    except InputError as error:
        named = [key for key in changes if re.search(rf"\b{key}\b", str(error))]
        named = named or [key for key in changes if re.search(rf"\b{key.rpartition('.')[2]}\b", str(error))]
        sources = spell(Value(None).gives(None, *(draft.settings[key] for key in named)).sources)
        raise InputError(f"it gives settings that cannot be used. Check {sources or 'its flags'}.\n{error}") from None
    for key, reason in unused.items():
        draft.drop(draft.settings.pop(key), f"{key} would have no effect, because {reason}")
    return changes


def _all_flags(draft: Draft) -> list[Flag]:
    return [*draft.launch.launcher.by_name.values(), *draft.flags.by_name.values()]


def _dropped(draft: Draft, script: Script) -> tuple[Dropped, ...]:
    carried = draft.understood.union(*(setting.sources for setting in draft.settings.values()))
    dropped = [
        Dropped(flag.spelling, draft.reasons.get(flag) or reason_for(flag.spelling))
        for flag in _all_flags(draft)
        if flag not in carried
    ]
    for command in script.commands:
        if FLAG.fullmatch(command.words[0]):
            reason = f"line {command.line} is not part of the command: a comment or a missing \\ ends that earlier"
            dropped += [Dropped(flag.spelling, reason) for flag in split_flags(command.words)[1]]
    return tuple(dropped)


def _variables(draft: Draft, leading: list[str]) -> tuple[OpenVariable, ...]:
    flags: dict[str, list[str]] = {name: [] for word in leading for name in open_names(word)}
    settings: dict[str, list[str]] = {}
    sources = {flag for setting in draft.settings.values() for flag in setting.sources}
    for flag in dict.fromkeys([*_all_flags(draft), *sorted(sources, key=lambda flag: flag.spelling)]):
        own = open_names("".join(flag.values[: flag.taken]))
        for name in open_names("".join(flag.values)):
            flags.setdefault(name, [])
            if name in own:
                flags[name].append(flag.spelling)
                settings.setdefault(name, []).extend(
                    key for key, setting in draft.settings.items() if flag in setting.sources
                )
    return tuple(
        OpenVariable(name, tuple(dict.fromkeys(spellings)), tuple(dict.fromkeys(settings.get(name, ()))))
        for name, spellings in flags.items()
    )


def _note_the_rest(draft: Draft, script: Script, leading: list[str]) -> None:
    if any(map(without_open, leading)):
        draft.note("Words before the first flag were not understood.")
    for flag in draft.flags.by_name.values():
        if flag.taken is not None and any(map(without_open, flag.values[flag.taken :])):
            draft.note(f"{flag.spelling} is followed by more words than it takes, which were left out.")
    if script.taken_as_unset:
        names = ", ".join(f"${name}" for name in dict.fromkeys(script.taken_as_unset))
        draft.note(f"The script's conditions were read with these unset: {names}. To change that, assign them in it.")
    for name in script.loops:
        draft.note(f"The script loops over ${name}. Its first value was used.")
    if script.exported:
        names = ", ".join(dict.fromkeys(script.exported))
        draft.note(f"Environment variables are not settings. Export these if you need them: {names}.")
