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


class StartingModel(NamedTuple):
    """A model that training began with."""

    name: str
    #: Whether the Hugging Face hub is known to have it under this name.
    is_on_hub: bool


class Usage(NamedTuple):
    """How to load an exported model: the library, a sentence for the model card, and what an adapter applies to."""

    library: str
    text: str
    adapter_base: StartingModel | None = None


def read_lineage(folder: Path) -> dict[str, ModelRecord]:
    """Return the lineage records of a model and its ancestors by id. Each comes before those that it was made from."""
    record = read_record(folder)
    if not record:
        raise InputError(f"{folder} has no {RECORD_FILE}, so no stage made it and its lineage is not known.")

    records = {record_id(folder): record, **read_ancestors(folder)}
    parents = {id_: record["parents"].values() for id_, record in records.items()}
    oldest_first = list(TopologicalSorter(parents).static_order())
    return {id_: records[id_] for id_ in reversed(oldest_first)}


def model_record(records: Mapping[str, ModelRecord]) -> ModelRecord:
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
        "recorded": _assignments(record.get("recorded", {})),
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
    baseline_id = model_record(records)["parents"].get(f"models/{baseline}")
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


def _trained_from(record: ModelRecord, records: Mapping[str, ModelRecord]) -> ModelRecord | None:
    """Return the record of the model whose weights a stage began with. The SFT model may be only its reference."""
    policies = {}
    for folder, parent in record["parents"].items():
        if records[parent]["stage"] not in ("reward", "rollout"):
            policies[folder] = records[parent]

    sft_model = policies.pop("models/sft", None)
    return next(iter(policies.values()), sft_model)


def _first_model(record: ModelRecord, records: Mapping[str, ModelRecord]) -> StartingModel:
    """Follow a model's weights back to the model that no stage made."""
    if "origin" in record:  # a round's candidate
        return StartingModel(record["origin"], record["is_on_hub"])

    settings = record["settings"]
    if record["stage"] == "sft":
        name = record.get("given") or settings["model"]["name"]
        return StartingModel(name, not record["inputs"]["data/links/model"].endswith(".dir"))
    if record["stage"] == "reward" and settings.get("reward", {}).get("from"):
        name = settings["reward"]["from"]
        return StartingModel(name, record.get("sources", {}).get("reward", "").startswith(f"{name}@"))

    parent = _trained_from(record, records)
    if parent is None:  # the record does not say whether this name meant a folder
        return StartingModel(settings["ppo"]["start"], is_on_hub=False)
    return _first_model(parent, records)


def starting_model(records: Mapping[str, ModelRecord]) -> StartingModel:
    """Return the model that a lineage begins with."""
    return _first_model(model_record(records), records)


def card_header(record: ModelRecord, usage: Usage, start: StartingModel) -> dict[str, Any]:
    """Return a model card's front matter, which the Hugging Face hub reads."""
    task = "text-classification" if record["stage"] == "reward" else "text-generation"
    header = {"library_name": usage.library, "pipeline_tag": task, "tags": ["rlhf", algorithm_of(record)]}

    # The hub could not follow a folder's name. It takes an adapter to apply to the model that is named here.
    base = usage.adapter_base or start
    if base.is_on_hub:
        header["base_model"] = base.name
    return header


def render_card(
    header: Mapping[str, Any], start: str, records: Mapping[str, ModelRecord], metrics: Mapping[str, Any], usage: Usage
) -> str:
    """Return the Markdown of a model card that shows all of these records."""
    record = model_record(records)
    kind = "Reward model" if record["stage"] == "reward" else "Language model"
    header_lines = [f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in header.items()]

    lines = [
        "---",
        *header_lines,
        "---\n",
        f"# {kind}: {_record_title(record)}\n",
        f"Trained with rlhf-flows {record['version']}, starting from:\n",
        as_code_block(start) + "\n",
        usage.text,
        "The terms of the starting model and of the training data still apply.\n",
        "## Results\n",
        *_results_lines(records, metrics),
        "\n## How it was made\n",
        as_code_block("\n".join(lineage_lines(records))),
    ]
    return "\n".join(lines).rstrip() + "\n"


def model_card(records: Mapping[str, ModelRecord], metrics: Mapping[str, Any], usage: Usage) -> str:
    """Return the README.md of a model that is exported to a folder."""
    start = starting_model(records)
    header = card_header(model_record(records), usage, start)
    return render_card(header, start.name, records, metrics, usage)
