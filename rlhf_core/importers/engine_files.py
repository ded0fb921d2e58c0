"""Reads ZeRO, offload, precision and process count from DeepSpeed's JSON and Accelerate's flags and YAML."""

import re
from dataclasses import dataclass
from typing import Any

from .draft import Draft
from .files import load_mapping
from .flags import Flags, Value, flags_of_document


@dataclass(frozen=True)
class Engine:
    zero: Value[int]
    offload_optimizer: Value[bool]
    offload_parameters: Value[bool]
    precision: Value[str]
    """Empty if no file or flag sets it."""


def _block(document: dict[Any, Any], key: str) -> dict[Any, Any]:
    block = document.get(key)
    return block if isinstance(block, dict) else {}


def _load(draft: Draft, name: Value[str]) -> dict[Any, Any] | None:
    text = draft.read(name.value) if name else None
    return None if text is None else load_mapping(text, name.value)


def read_deepspeed(draft: Draft, name: Value[str], engine: Engine) -> Engine:
    config = _load(draft, name)
    if config is None:
        file = name.value.rpartition("/")[2].lower()
        if not (stage := re.search(r"(?<![a-z])(?:z|zero|stage)[_-]?([0-3])", file)):
            draft.drop(name, "the file was not found; set roles.policy.zero_stage and offload from it")
            return engine
        draft.note("The DeepSpeed file was not found, so the ZeRO stage and offload are those that its name gives.")
        offload = name.gives(bool(re.search(r"(?<!no)(?<!no[_-])offload", file)))
        return Engine(name.gives(int(stage[1])), offload, offload, engine.precision)
    zero = _block(config, "zero_optimization")
    optimizer = _block(zero, "offload_optimizer").get("device") in ("cpu", "nvme")
    parameters = _block(zero, "offload_param").get("device") in ("cpu", "nvme")
    stage_number = Flags(flags_of_document(zero)).integer("stage", default=0).value
    enabled = [kind for kind in ("bf16", "fp16") if _block(config, kind).get("enabled") is True]
    draft.note("Of the DeepSpeed file, only the ZeRO stage, offload and precision were read.")
    return Engine(
        name.gives(stage_number),
        name.gives(optimizer or zero.get("cpu_offload") is True),
        name.gives(parameters),
        name.gives(enabled[0]) if enabled else engine.precision,
    )


def read_engine(draft: Draft) -> Engine:
    """Read ZeRO, offload and precision. Also sets the draft's device count from Accelerate's file, if no flag does."""
    launcher = draft.launch.launcher
    name = launcher.text("config_file")
    document = _load(draft, name)
    if document is None:
        draft.drop(name, "the file was not found; it may set the number of GPUs, ZeRO and precision")
    else:
        draft.accept(name)
        draft.note("Of Accelerate's file, only the process count, sharding, offload and precision were read.")
    settings = document or {}
    flattened = settings | _block(settings, "deepspeed_config") | _block(settings, "fsdp_config")
    flags = Flags([*flags_of_document(flattened), *launcher.by_name.values()])
    if flags.has("num_processes") and not launcher.has("num_processes"):
        draft.stated_devices = flags.count("num_processes", default=1)
    optimizer, parameters = (flags.word(f"offload_{part}_device", default="none") for part in ("optimizer", "param"))
    engine = Engine(
        flags.integer("zero_stage", default=0),
        optimizer.gives(optimizer.value != "none"),
        parameters.gives(parameters.value != "none"),
        flags.word("mixed_precision", default=""),
    )
    if flags.word("distributed_type", default="").value == "FSDP" or draft.flags.has("fsdp"):
        draft.note("FSDP became ZeRO stage 3, which shards the same things.")
        offload = flags.switch("fsdp_offload_params")
        engine = Engine(draft.flags.items("fsdp").gives(3), offload, offload, engine.precision)
    if file := draft.flags.text("deepspeed") or flags.text("deepspeed_config_file"):
        return read_deepspeed(draft, file, engine)
    return engine
