"""The datasets that a script names, as `data.sources`."""

import posixpath
import re
from typing import Any

from .draft import Draft, Stage
from .files import load_mapping
from .flags import Value, to_number
from .shell_words import open_names

KINDS = {"sft": "sft", "reward": "preference", "dpo": "preference", "ppo": "prompts"}
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
LOCAL_NAME = re.compile(r"(?:data|datasets?)/.*|.*\.(?:jsonl?|csv|tsv|txt|parquet|arrow|xlsx|gz)", re.IGNORECASE)
FACTORY_COLUMNS = {"response": "answer"} | {
    name: name for name in ("history", "system", "messages", "tools", "chosen", "rejected")
}

Sources = Value[list[dict[str, Any]]]


def _path(draft: Draft, name: str) -> str:
    """Turn a dataset's name into a path. `a/b` may be a folder, but is taken for the hub unless it looks local."""
    if HUB_NAME.fullmatch(name) and not LOCAL_NAME.fullmatch(name):
        draft.note(
            "A dataset named like org/name was taken for one on the hub. If it is a folder, remove hf://datasets/."
        )
        return f"hf://datasets/{name}"
    return name


def _with(sources: Sources, key: str, value: Value[Any]) -> Sources:
    if not (sources and value):
        return sources
    return sources.gives([source | {key: value.value} for source in sources.value], value)


def _weighted(draft: Draft, sources: Sources, weights: Value[list[str]]) -> Sources:
    if not weights or open_names("".join(weights.value)) or len(weights.value) != len(sources.value):
        draft.drop(weights, "it does not give one number for each dataset")
        return sources
    numbers = [to_number(weight, weights) for weight in weights.value]
    weighted = [source | {"weight": weight} for source, weight in zip(sources.value, numbers, strict=True) if weight]
    return sources.gives(weighted if len(numbers) > 1 else sources.value, weights)


def _put(draft: Draft, stage: Stage, sources: Sources) -> None:
    if sources:
        draft.put("data.sources", sources)
    if not any(source["kind"] == KINDS[stage] for source in sources.value):
        draft.note(f"No dataset was carried over. Put your files in data/raw/{KINDS[stage]}/.")


def _put_cap(draft: Draft, cap: Value[int]) -> None:
    draft.put("data.max_samples", cap.gives(cap.value if cap.value > 0 else None))


def _openrlhf_sources(draft: Draft, kind: str, flag: str, *split_flags: str) -> Sources:
    names, found = draft.flags.items(flag), []
    for name in names.value:
        # `name@folder` is a folder of the dataset.
        dataset, _, folder = (name, "", "") if "://" in name else name.partition("@")
        found.append({"kind": kind, "path": _path(draft, dataset) + (f"/{folder}" if folder else "")})
    sources = _weighted(draft, names.gives(found), draft.flags.items(f"{flag}_probs"))
    return _with(sources, "split", draft.flags.text(*split_flags))


def put_openrlhf_data(draft: Draft, stage: Stage) -> None:
    flags = draft.flags
    if stage == "ppo":
        sources = _openrlhf_sources(draft, "prompts", "prompt_data", "prompt_split")
        keys = {"prompt": "input_key", "answer": "label_key"}
    else:
        sources = _openrlhf_sources(draft, KINDS[stage], "dataset", "dataset_split", "train_split")
        if not flags.has("eval_dataset", "eval.dataset"):
            sources = _with(sources, "held_out_split", flags.text("eval_split"))
        if stage != "sft":
            keys = {"prompt": "prompt_key", "chosen": "chosen_key", "rejected": "rejected_key"}
        elif flags.has("output_key"):
            keys = {"prompt": "input_key", "answer": "output_key"}
        else:
            keys = {"messages": "input_key"}
    columns: Value[dict[str, str]] = Value({})
    for ours, theirs in keys.items():
        if column := flags.text(theirs):
            columns = columns.gives(columns.value | {ours: column.value}, column)
    sources = _with(sources, "columns", columns)
    if stage == "ppo":
        sources += _openrlhf_sources(draft, "pretrain", "pretrain_data", "pretrain_split")
    _put(draft, stage, sources)
    _put_cap(draft, flags.integer("max_samples", default=0))


def put_deepspeed_chat_data(draft: Draft, stage: Stage) -> None:
    flags, names = draft.flags, draft.flags.items("data_path")
    paths = ["data/train.json" if name == "local/jsonfile" else _path(draft, name) for name in names.value]
    sources: Sources = names.gives([{"kind": KINDS[stage], "path": path} for path in paths])
    if text := flags.text("unsupervised_dataset_name"):
        path = f"hf://datasets/{text.value}" if re.fullmatch(r"[\w-]+", text.value) else _path(draft, text.value)
        pretrain: Sources = text.gives([{"kind": "pretrain", "path": path}])
        sources += _with(pretrain, "subset", flags.text("unsupervised_dataset_config_name"))
    _put(draft, stage, sources)


def _factory_source(kind: str, folder: str, entry: Any) -> dict[str, Any] | None:
    """Convert an entry of `dataset_info.json` to a source. None if it is neither a file nor on the Hugging Face hub."""
    if not isinstance(entry, dict):
        return None
    texts = {key: value for key, value in entry.items() if isinstance(value, str) and value}
    source: dict[str, Any] = {"kind": kind}
    if "hf_hub_url" in texts:
        source["path"] = posixpath.join(f"hf://datasets/{texts['hf_hub_url']}", texts.get("folder", "")).rstrip("/")
    elif "file_name" in texts:
        source["path"] = posixpath.join(folder, texts["file_name"])
    else:
        return None
    source |= {key: texts[key] for key in ("subset", "split") if key in texts}
    named = entry["columns"] if isinstance(entry.get("columns"), dict) else {}
    theirs = {key: value for key, value in named.items() if isinstance(value, str) and value}
    columns: dict[str, Any] = {ours: theirs[key] for key, ours in FACTORY_COLUMNS.items() if key in theirs}
    if "prompt" in theirs:
        columns["prompt"] = [theirs[key] for key in ("prompt", "query") if key in theirs]
    if kind == "preference" and "messages" in columns:
        columns["prompt"] = [columns.pop("messages")]
    return source | {"columns": columns} if columns else source


def put_llama_factory_data(draft: Draft, stage: Stage) -> None:
    flags = draft.flags
    names, folder = flags.items("dataset"), flags.word("dataset_dir", default="data")
    index_name = posixpath.join(folder.value, "dataset_info.json")
    index_text = draft.read(index_name) if names else None
    index = {} if index_text is None else load_mapping(index_text, index_name)
    found = [source for name in names.value if (source := _factory_source(KINDS[stage], folder.value, index.get(name)))]
    sources: Sources = Value([])
    if len(found) == len(names.value):
        sources = _weighted(draft, names.gives(found, folder), flags.items("interleave_probs"))
    else:
        lack = "was not found" if index_text is None else "has no file or hub dataset for one of them"
        draft.drop(names.gives(None, folder), f"datasets are named in dataset_info.json, which {lack}")
    cap = flags.integer("max_samples", default=0)
    if len(sources.value) > 1:
        sources = _with(sources, "max_samples", cap)
    else:
        _put_cap(draft, cap.gives(cap.value * max(1, len(names.value))))
    _put(draft, stage, sources)
    held_out = flags.number("val_size", "dev_ratio", default=0)
    if held_out.sources and 0 <= held_out.value < 1 and not open_names(flags.text("val_size", "dev_ratio").value):
        draft.put("data.held_out", held_out)
    else:
        draft.drop(held_out, "data.held_out is a share of the rows")


def put_llama_factory_v1_data(draft: Draft, stage: Stage) -> bool:
    """Set the sources from `train_dataset`: a dataset, or a YAML list of them. Returns whether any has pairs."""
    name = draft.flags.text("train_dataset")
    if not name.value.endswith((".yaml", ".yml")):
        _put(draft, stage, name.gives([{"kind": KINDS[stage], "path": _path(draft, name.value)}] if name else []))
        return False
    text = draft.read(name.value)
    listed = load_mapping(text, name.value).values() if text else ()
    entries = [entry for entry in listed if isinstance(entry, dict) and isinstance(entry.get("path"), str)]
    sources = []
    for entry in entries:
        path = entry["path"] if entry.get("source") == "local" else _path(draft, entry["path"])
        options = {"split": entry.get("split"), "max_samples": entry.get("size")}
        sources.append({"kind": KINDS[stage], "path": path} | {key: value for key, value in options.items() if value})
    if any("weight" in entry for entry in entries):
        draft.note("The datasets' weights, which repeat rows there, were left out. Here `weight` is a source's share.")
    draft.drop(name, "the file was not found, or lists no dataset")
    _put(draft, stage, name.gives(sources))
    return any(entry.get("converter") == "pair" for entry in entries)
