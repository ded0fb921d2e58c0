"""Translates the datasets that each tool's script names into `data.sources`."""

import posixpath
import re
from typing import Any

from .draft import Draft, Stage
from .files import load_mapping
from .flags import Value, positive_or_none, to_number
from .shell_words import open_names

#: The kind of data that each stage trains on.
KINDS = {"sft": "sft", "reward": "preference", "dpo": "preference", "ppo": "prompts"}
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
LOCAL_NAME = re.compile(r"(?:data|datasets?)/.*|.*\.(?:jsonl?|csv|tsv|txt|parquet|arrow|xlsx|gz)", re.IGNORECASE)
#: LLaMA-Factory's names of columns, and ours for each.
FACTORY_COLUMNS = {
    "response": "answer",
    "history": "history",
    "system": "system",
    "messages": "messages",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
}

Sources = Value[list[dict[str, Any]]]


def _dataset_path(draft: Draft, name: str) -> str:
    """Turn a dataset's name into a path. `a/b` may be a folder, but is taken for the hub unless it looks local."""
    if not HUB_NAME.fullmatch(name) or LOCAL_NAME.fullmatch(name):
        return name
    draft.note("A dataset named like org/name was taken for one on the hub. If it is a folder, remove hf://datasets/.")
    return f"hf://datasets/{name}"


def _with_option(sources: Sources, key: str, option: Value[Any]) -> Sources:
    """Add an option to every source, unless the option is empty."""
    if not sources or not option:
        return sources
    changed = [source | {key: option.value} for source in sources.value]
    return sources.derive(changed, option)


def _with_weights(draft: Draft, sources: Sources, weights: Value[list[str]]) -> Sources:
    """Give each source its weight, and leave out those of weight 0. A single source needs no weight."""
    if not weights or open_names("".join(weights.value)) or len(weights.value) != len(sources.value):
        draft.drop(weights, reason="it does not give one number for each dataset")
        return sources

    numbers = [to_number(weight, weights) for weight in weights.value]
    if len(numbers) == 1:
        return sources.derive(sources.value, weights)

    weighted = []
    for source, weight in zip(sources.value, numbers, strict=True):
        if weight:
            weighted.append(source | {"weight": weight})
    return sources.derive(weighted, weights)


def _put_sources(draft: Draft, stage: Stage, sources: Sources) -> None:
    if sources:
        draft.put("data.sources", sources)
    if not any(source["kind"] == KINDS[stage] for source in sources.value):
        draft.note(f"No dataset was carried over. Put your files in data/raw/{KINDS[stage]}/.")


# OpenRLHF


def put_openrlhf_data(draft: Draft, stage: Stage) -> None:
    """Set the sources, their columns and the row limit from OpenRLHF's flags."""
    flags = draft.flags
    if stage == "ppo":
        sources = _openrlhf_sources(draft, "prompts", "prompt_data", "prompt_split")
    else:
        sources = _openrlhf_sources(draft, KINDS[stage], "dataset", "dataset_split", "train_split")
        if not flags.has("eval_dataset", "eval.dataset"):
            sources = _with_option(sources, "held_out_split", flags.text("eval_split"))

    sources = _with_option(sources, "columns", _openrlhf_columns(draft, stage))
    if stage == "ppo":
        sources += _openrlhf_sources(draft, "pretrain", "pretrain_data", "pretrain_split")

    _put_sources(draft, stage, sources)
    draft.put("data.max_samples", positive_or_none(flags.integer("max_samples", default=0)))


def _openrlhf_sources(draft: Draft, kind: str, flag: str, *split_flags: str) -> Sources:
    """Return the weighted sources that one flag lists."""
    names = draft.flags.items(flag)
    listed = [{"kind": kind, "path": _openrlhf_path(draft, name)} for name in names.value]
    sources = _with_weights(draft, names.derive(listed), draft.flags.items(f"{flag}_probs"))
    return _with_option(sources, "split", draft.flags.text(*split_flags))


def _openrlhf_path(draft: Draft, name: str) -> str:
    """Turn a dataset's name into a path. Except in a URL, `name@folder` is a folder of the dataset."""
    if "://" in name:
        return name

    dataset, _, folder = name.partition("@")
    path = _dataset_path(draft, dataset)
    if folder:
        return f"{path}/{folder}"
    return path


def _openrlhf_columns(draft: Draft, stage: Stage) -> Value[dict[str, str]]:
    """Return the `columns` block that flags such as `--input_key` give."""
    if stage == "ppo":
        flag_names = {"prompt": "input_key", "answer": "label_key"}
    elif stage != "sft":
        flag_names = {"prompt": "prompt_key", "chosen": "chosen_key", "rejected": "rejected_key"}
    elif draft.flags.has("output_key"):
        flag_names = {"prompt": "input_key", "answer": "output_key"}
    else:
        flag_names = {"messages": "input_key"}

    columns: Value[dict[str, str]] = Value({})
    for role, flag_name in flag_names.items():
        column = draft.flags.text(flag_name)
        if column:
            columns = columns.derive(columns.value | {role: column.value}, column)
    return columns


# DeepSpeed-Chat


def put_deepspeed_chat_data(draft: Draft, stage: Stage) -> None:
    """Set the sources from DeepSpeed-Chat's `--data_path` and its unsupervised dataset."""
    flags = draft.flags
    names = flags.items("data_path")
    listed = []
    for name in names.value:
        if name == "local/jsonfile":  # its name for this one file
            name = "data/train.json"
        listed.append({"kind": KINDS[stage], "path": _dataset_path(draft, name)})
    sources: Sources = names.derive(listed)

    unsupervised = flags.text("unsupervised_dataset_name")
    if unsupervised:
        if re.fullmatch(r"[\w-]+", unsupervised.value):  # a hub dataset with no owner, such as wikitext
            path = f"hf://datasets/{unsupervised.value}"
        else:
            path = _dataset_path(draft, unsupervised.value)
        pretrain: Sources = unsupervised.derive([{"kind": "pretrain", "path": path}])
        sources += _with_option(pretrain, "subset", flags.text("unsupervised_dataset_config_name"))

    _put_sources(draft, stage, sources)


# LLaMA-Factory


def put_llama_factory_data(draft: Draft, stage: Stage) -> None:
    """Set the sources, the row limit and the held-out share from LLaMA-Factory's flags and `dataset_info.json`."""
    flags = draft.flags
    names = flags.items("dataset")
    sources = _factory_sources(draft, stage, names)

    rows_per_dataset = flags.integer("max_samples", default=0)
    if len(sources.value) > 1:
        sources = _with_option(sources, "max_samples", rows_per_dataset)
    else:
        rows = rows_per_dataset * Value(max(1, len(names.value)))
        draft.put("data.max_samples", positive_or_none(rows))
    _put_sources(draft, stage, sources)

    held_out = flags.number("val_size", "dev_ratio", default=0)
    is_known = held_out.sources and not open_names(flags.text("val_size", "dev_ratio").value)
    if is_known and 0 <= held_out.value < 1:
        draft.put("data.held_out", held_out)
    else:
        draft.drop(held_out, reason="data.held_out is a share of the rows")


def _factory_sources(draft: Draft, stage: Stage, names: Value[list[str]]) -> Sources:
    """Look the datasets up in `dataset_info.json`. If any of them cannot be carried over, none is."""
    folder = draft.flags.word("dataset_dir", default="data")
    index_name = posixpath.join(folder.value, "dataset_info.json")
    index_text = draft.read(index_name) if names else None
    if index_text is None:
        index = {}
        problem = "was not found"
    else:
        index = load_mapping(index_text, index_name)
        problem = "has no file or hub dataset for one of them"

    listed = []
    for name in names.value:
        source = _factory_source(KINDS[stage], folder.value, index.get(name))
        if source is None:
            draft.drop(names, folder, reason=f"datasets are named in dataset_info.json, which {problem}")
            return Value([])
        listed.append(source)
    return _with_weights(draft, names.derive(listed, folder), draft.flags.items("interleave_probs"))


def _string_values(block: Any) -> dict[str, str]:
    """Return the entries of a JSON block whose values are non-empty strings. Anything but a block has none."""
    if not isinstance(block, dict):
        return {}
    return {key: value for key, value in block.items() if isinstance(value, str) and value}


def _factory_source(kind: str, folder: str, entry: Any) -> dict[str, Any] | None:
    """Convert an entry of `dataset_info.json` to a source. Return None unless it is a file or on Hugging Face's hub."""
    options = _string_values(entry)
    if "hf_hub_url" in options:
        path = posixpath.join(f"hf://datasets/{options['hf_hub_url']}", options.get("folder", "")).rstrip("/")
    elif "file_name" in options:
        path = posixpath.join(folder, options["file_name"])
    else:
        return None

    source: dict[str, Any] = {"kind": kind, "path": path}
    for key in ("subset", "split"):
        if key in options:
            source[key] = options[key]

    columns = _factory_columns(kind, _string_values(entry.get("columns")))
    if columns:
        source["columns"] = columns
    return source


def _factory_columns(kind: str, their_columns: dict[str, str]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for their_role, our_role in FACTORY_COLUMNS.items():
        if their_role in their_columns:
            columns[our_role] = their_columns[their_role]

    if "prompt" in their_columns:
        columns["prompt"] = [their_columns["prompt"]]
        if "query" in their_columns:
            columns["prompt"].append(their_columns["query"])
    if kind == "preference" and "messages" in columns:
        columns["prompt"] = [columns.pop("messages")]
    return columns


def put_llama_factory_v1_data(draft: Draft, stage: Stage) -> bool:
    """Set the sources from `train_dataset`: a dataset, or a YAML list of them. Return whether any has pairs."""
    name = draft.flags.text("train_dataset")
    if not name.value.endswith((".yaml", ".yml")):
        sources = []
        if name:
            sources.append({"kind": KINDS[stage], "path": _dataset_path(draft, name.value)})
        _put_sources(draft, stage, name.derive(sources))
        return False

    entries = []
    text = draft.read(name.value)
    if text:
        for entry in load_mapping(text, name.value).values():
            if isinstance(entry, dict) and isinstance(entry.get("path"), str):
                entries.append(entry)

    sources = [_factory_v1_source(draft, KINDS[stage], entry) for entry in entries]
    if any("weight" in entry for entry in entries):
        draft.note("The datasets' weights, which repeat rows there, were left out. Here `weight` is a source's share.")
    if not sources:
        draft.drop(name, reason="the file was not found, or lists no dataset")
    _put_sources(draft, stage, name.derive(sources))
    return any(entry.get("converter") == "pair" for entry in entries)


def _factory_v1_source(draft: Draft, kind: str, entry: dict[str, Any]) -> dict[str, Any]:
    path = entry["path"]
    if entry.get("source") != "local":
        path = _dataset_path(draft, path)

    source = {"kind": kind, "path": path}
    if entry.get("split"):
        source["split"] = entry["split"]
    if entry.get("size"):
        source["max_samples"] = entry["size"]
    return source
