"""Describes a model's lineage: as text for `rlhf lineage`, and as the model card of `rlhf export`."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_core.errors import InputError
from rlhf_core.rounds.evaluations import algorithm_of
from rlhf_core.rounds.history import tag_of
from rlhf_core.storage.lineage import RECORD_FILE, ModelRecord, read_ancestors, read_record, record_id

from .comparisons import COLUMNS, baseline_of, format_columns, stored_gain
from .display import as_code_block

LINE_WIDTH = 120


class Usage(NamedTuple):
    """How to load an exported model: the library, and a sentence for the model card."""

    library: str
    text: str


def read_lineage(folder: Path) -> dict[str, ModelRecord]:
    """Return the lineage records of a model and its ancestors by id. Each comes before those that it was made from."""
    model_record = read_record(folder)
    if not model_record:
        raise InputError(f"{folder} has no {RECORD_FILE}, so no stage made it and its lineage is not known.")

    records = {record_id(folder): model_record, **read_ancestors(folder)}
    parents = {id_: record["parents"].values() for id_, record in records.items()}
    oldest_first = list(TopologicalSorter(parents).static_order())
    return {id_: records[id_] for id_ in reversed(oldest_first)}


def _model_record(records: Mapping[str, ModelRecord]) -> ModelRecord:
    """Return the record of the model whose lineage this is."""
    return next(iter(records.values()))


def _assignments(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Flatten nested values into items such as `ppo.steps=4`."""
    items = []
    for key, value in values.items():
        if isinstance(value, Mapping):
            items += _assignments(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            items.append(f"{prefix}{key}={value}")
        else:
            items.append(f"{prefix}{key}={json.dumps(value)}")
    return items


def _record_title(record: ModelRecord) -> str:
    """Return a title for a model, such as `ppo (grpo) of round-0002`."""
    title = record["stage"]
    algorithm = algorithm_of(record)
    if algorithm != record["stage"]:
        title += f" ({algorithm})"
    if record.get("round"):
        title += f" of {tag_of(record['round'])}"
    return title


def _record_sections(record: ModelRecord, records: Mapping[str, ModelRecord]) -> dict[str, list[str]]:
    """Return the items to show of one record, by their label."""
    computed: dict[str, Any] = {
        key: record[key] for key in ("given", "origin", "precision", "sampler") if key in record
    }
    policy = record.get("roles", {}).get("policy")
    if policy:
        computed["workers"] = policy["workers"]
        computed["zero_stage"] = policy["zero_stage"]

    return {
        "made from": [f"{_record_title(records[parent])} [{parent}]" for parent in record["parents"].values()],
        "sources": _assignments(record.get("sources", {})),
        "raw data": _assignments(record["raw_data"]),
        "judged by": _assignments(record.get("judgements", {})),
        "inputs": _assignments(record["inputs"]),
        "settings": _assignments(record["settings"]),
        "computed": _assignments(computed),
        "versions": _assignments({"rlhf-flows": record["version"], **record["libraries"]}),
    }


def lineage_lines(records: Mapping[str, ModelRecord]) -> Iterator[str]:
    """Yield the lines that describe a lineage, with a paragraph for each record."""
    for id_, record in records.items():
        yield f"{_record_title(record)} [{id_}]"
        for label, items in _record_sections(record, records).items():
            heading = f"  {label:<11}"
            yield from textwrap.wrap(
                ", ".join(items),
                LINE_WIDTH,
                initial_indent=heading,
                subsequent_indent=" " * len(heading),
                break_long_words=False,
                break_on_hyphens=False,
            )
        yield ""


def _baseline_title(records: Mapping[str, ModelRecord], metrics: Mapping[str, Any]) -> str:
    """Return a title for an evaluation's baseline. If that is not the SFT model, it is the model that RL began with."""
    baseline = baseline_of(metrics)
    if baseline == "sft":
        return "SFT"
    baseline_id = _model_record(records)["parents"].get(f"models/{baseline}")
    if baseline_id is None:  # no stage made it
        return f"Its start, {baseline}"
    return f"Its start, {_record_title(records[baseline_id])}"


def _table_row(title: str, cells: list[str]) -> str:
    return f"| {title} | {' | '.join(cells)} |"


def _results_lines(records: Mapping[str, ModelRecord], metrics: Mapping[str, Any]) -> list[str]:
    """Return the Markdown of a model card's results."""
    if not metrics:
        return ["No evaluation of this very model is on record."]
    if "baseline" not in metrics:
        return [as_code_block("\n".join(_assignments(metrics)))]

    lines = [
        f"Both models answered the same {metrics['prompts']} held-out prompts, and one reward scored them: the one "
        "that training optimised. These figures cannot be compared with those on another card.\n",
        _table_row("Model", list(COLUMNS)),
        "|---|" + "---:|" * len(COLUMNS),
        _table_row(_baseline_title(records, metrics), format_columns(metrics["baseline"])),
        _table_row("This model", format_columns(metrics)),
    ]
    gain = stored_gain(metrics, metrics["baseline"])
    if gain:
        lines.append(f"\nThis model's gain over the other is {gain.text}.")
    return lines


def _first_model(records: Mapping[str, ModelRecord]) -> tuple[str, bool]:
    """Return the name of the model that a lineage begins with, and whether the hub knows it by that name."""
    for record in records.values():
        if "origin" in record:  # a round's candidate that no stage made
            return record["origin"], record["is_on_hub"]

    sft_record = next(ancestor for ancestor in records.values() if ancestor["stage"] == "sft")
    name = sft_record.get("given") or sft_record["settings"]["model"]["name"]
    return name, not sft_record["inputs"]["data/links/model"].endswith(".dir")


def model_card(records: Mapping[str, ModelRecord], metrics: Mapping[str, Any], usage: Usage) -> str:
    """Return the README.md of an exported model, with the header that the Hugging Face hub reads."""
    record = _model_record(records)
    base_model, is_base_on_hub = _first_model(records)

    if record["stage"] == "reward":
        kind = "Reward model"
        task = "text-classification"
    else:
        kind = "Language model"
        task = "text-generation"

    header = {"library_name": usage.library, "pipeline_tag": task, "tags": ["rlhf", algorithm_of(record)]}
    if is_base_on_hub:  # the hub could not follow a folder's name
        header["base_model"] = base_model
    header_lines = [f"{key}: {json.dumps(value)}" for key, value in header.items()]

    lines = [
        "---",
        *header_lines,
        "---\n",
        f"# {kind}: {_record_title(record)}\n",
        f"Trained with rlhf-flows {record['version']}, starting from:\n",
        as_code_block(base_model) + "\n",
        usage.text,
        "The terms of the starting model and of the training data still apply.\n",
        "## Results\n",
        *_results_lines(records, metrics),
        "\n## How it was made\n",
        as_code_block("\n".join(lineage_lines(records))),
    ]
    return "\n".join(lines).rstrip() + "\n"
