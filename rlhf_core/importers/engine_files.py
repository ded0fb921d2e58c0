"""Reads ZeRO, offload, precision and process count from DeepSpeed's JSON and Accelerate's flags and YAML."""

import re
from dataclasses import dataclass
from typing import Any

from .draft import Draft
from .files import load_mapping
from .flags import Flags, Value, flags_of_document


@dataclass(frozen=True)
class EngineOptions:
    """How a job shards, offloads and stores its model."""

    zero: Value[int]
    offload_optimizer: Value[bool]
    offload_parameters: Value[bool]
    #: Empty if no file or flag sets it.
    precision: Value[str]


def read_engine(draft: Draft) -> EngineOptions:
    """Read ZeRO, offload and precision. Also set the draft's device count from Accelerate's file, if no flag does."""
    flags = _accelerate_flags(draft)
    if flags.has("num_processes") and not draft.launch.launcher.has("num_processes"):
        draft.stated_devices = flags.count("num_processes", default=1)

    optimizer_device = flags.word("offload_optimizer_device", default="none")
    parameter_device = flags.word("offload_param_device", default="none")
    engine = EngineOptions(
        zero=flags.integer("zero_stage", default=0),
        offload_optimizer=optimizer_device.derive(optimizer_device.value != "none"),
        offload_parameters=parameter_device.derive(parameter_device.value != "none"),
        precision=flags.word("mixed_precision", default=""),
    )

    if flags.word("distributed_type", default="").value == "FSDP" or draft.flags.has("fsdp"):
        engine = fsdp_as_zero(draft, draft.flags.items("fsdp"), flags.switch("fsdp_offload_params"), engine)

    deepspeed_file = draft.flags.text("deepspeed") or flags.text("deepspeed_config_file")
    if deepspeed_file:
        return read_deepspeed(draft, deepspeed_file, engine)
    return engine


def fsdp_as_zero(draft: Draft, fsdp: Value[Any], offload: Value[bool], engine: EngineOptions) -> EngineOptions:
    """Return the ZeRO options that match FSDP. `fsdp` is the value that turned FSDP on."""
    draft.note("FSDP became ZeRO stage 3, which shards the same things.")
    return EngineOptions(fsdp.derive(3), offload, offload, engine.precision)


def read_deepspeed(draft: Draft, name: Value[str], engine: EngineOptions) -> EngineOptions:
    """Return `engine`, overridden by what DeepSpeed's JSON file says."""
    config = _load(draft, name)
    if config is None:
        return _guess_from_file_name(draft, name, engine)

    zero = _block(config, "zero_optimization")
    stage = Flags(flags_of_document(zero)).integer("stage", default=0).value
    offloads_optimizer = _offloads(zero, "offload_optimizer") or zero.get("cpu_offload") is True
    offloads_parameters = _offloads(zero, "offload_param")

    precision = engine.precision
    if _block(config, "bf16").get("enabled") is True:
        precision = name.derive("bf16")
    elif _block(config, "fp16").get("enabled") is True:
        precision = name.derive("fp16")

    draft.note("Of the DeepSpeed file, only the ZeRO stage, offload and precision were read.")
    return EngineOptions(
        name.derive(stage), name.derive(offloads_optimizer), name.derive(offloads_parameters), precision
    )


def _guess_from_file_name(draft: Draft, name: Value[str], engine: EngineOptions) -> EngineOptions:
    """Read the options from the name of a missing DeepSpeed file, such as `ds_z3_offload_config.json`."""
    file_name = name.value.rpartition("/")[2].lower()
    stage = re.search(r"(?<![a-z])(?:z|zero|stage)[_-]?([0-3])", file_name)
    if not stage:
        draft.drop(name, reason="the file was not found; set roles.policy.zero_stage and offload from it")
        return engine

    draft.note("The DeepSpeed file was not found, so the ZeRO stage and offload are those that its name gives.")
    mentions_offload = re.search(r"(?<!no)(?<!no[_-])offload", file_name)
    offload = name.derive(bool(mentions_offload))
    return EngineOptions(name.derive(int(stage[1])), offload, offload, engine.precision)


def _accelerate_flags(draft: Draft) -> Flags:
    """Return the keys of Accelerate's YAML file together with the launcher's flags, which override them."""
    launcher = draft.launch.launcher
    name = launcher.text("config_file")
    document = _load(draft, name)
    if document is None:
        draft.drop(name, reason="the file was not found; it may set the number of GPUs, ZeRO and precision")
        document = {}
    else:
        draft.accept(name)
        draft.note("Of Accelerate's file, only the process count, sharding, offload and precision were read.")

    flattened = document | _block(document, "deepspeed_config") | _block(document, "fsdp_config")
    return Flags([*flags_of_document(flattened), *launcher.by_name.values()])


def _load(draft: Draft, name: Value[str]) -> dict[Any, Any] | None:
    """Parse the file that a flag names. Return None if there is no such flag or file."""
    if not name:
        return None
    text = draft.read(name.value)
    if text is None:
        return None
    return load_mapping(text, name.value)


def _block(document: dict[Any, Any], key: str) -> dict[Any, Any]:
    """Return a nested block, or an empty one if the key is missing or holds something else."""
    block = document.get(key)
    if isinstance(block, dict):
        return block
    return {}


def _offloads(zero: dict[Any, Any], key: str) -> bool:
    return _block(zero, key).get("device") in ("cpu", "nvme")
