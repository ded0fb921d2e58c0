"""A model's lineage for people: as text for the terminal, and as a model card."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_core.errors import InputError
from rlhf_core.rounds.evaluations import algorithm_of
from rlhf_core.rounds.history import tag_of
from rlhf_core.storage.lineage import RECORD_FILE, Record, read_ancestors, read_record, record_id

from .comparisons import COLUMNS, baseline_of, figures_of, stored_gain
from .display import as_text


def trace(folder: Path) -> dict[str, Record]:
    """Return the lineage records of a model and its ancestors by id, each before those that it was made from."""
    if not (own := read_record(folder)):
        raise InputError(f"{folder} has no {RECORD_FILE}, so no stage made it and its lineage is not known.")
    records = {record_id(folder): own, **read_ancestors(folder)}
    sorter = TopologicalSorter({name: record["parents"].values() for name, record in records.items()})
    return {name: records[name] for name in reversed(list(sorter.static_order()))}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value)}"


def _title(record: Record) -> str:
    number = record.get("round")
    stage, algorithm = record["stage"], algorithm_of(record)
    title = stage if algorithm == stage else f"{stage} ({algorithm})"
    return f"{title} of {tag_of(number)}" if number else title


def lineage_lines(records: Mapping[str, Record]) -> Iterator[str]:
    for name, record in records.items():
        computed = {key: record[key] for key in ("given", "precision", "sampler") if key in record}
        policy = record.get("roles", {}).get("policy", {})
        parts = {
            "made from": [f"{_title(records[parent])} [{parent}]" for parent in record["parents"].values()],
            "sources": list(_flat(record.get("sources", {}))),
            "raw data": list(_flat(record["raw_data"])),
            "judged by": list(_flat(record.get("judgements", {}))),
            "inputs": list(_flat(record["inputs"])),
            "settings": list(_flat(record["settings"])),
            "computed": list(_flat(computed | {key: policy[key] for key in ("workers", "zero_stage") if policy})),
            "versions": list(_flat({"rlhf-flows": record["version"], **record["libraries"]})),
        }
        yield f"{_title(record)} [{name}]"
        for label, items in parts.items():
            first = f"  {label:<11}"
            yield from textwrap.wrap(
                ", ".join(items),
                120,
                initial_indent=first,
                subsequent_indent=" " * len(first),
                break_long_words=False,
                break_on_hyphens=False,
            )
        yield ""


def _baseline_title(records: Mapping[str, Record], metrics: Mapping[str, Any]) -> str:
    """Name the model that an evaluation compared with. If it is not the SFT model, RL began with it."""
    if baseline_of(metrics) == "sft":
        return "SFT"
    parents = next(iter(records.values()))["parents"]
    return f"Its start, {_title(records[parents[f'models/{baseline_of(metrics)}']])}"


def _results(records: Mapping[str, Record], metrics: Mapping[str, Any]) -> Iterator[str]:
    if "baseline" not in metrics:
        yield as_text("\n".join(_flat(metrics))) if metrics else "No evaluation of this very model is on record."
        return
    yield (
        f"Both models answered the same {metrics['prompts']} held-out prompts, and one reward scored them: the one "
        "that training optimised. These figures cannot be compared with those on another card.\n"
    )
    yield f"| Model | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}"
    for name, row in ((_baseline_title(records, metrics), metrics["baseline"]), ("This model", metrics)):
        yield f"| {name} | {' | '.join(figures_of(row))} |"
    if gain := stored_gain(metrics, metrics["baseline"]):
        yield f"\nThis model's gain over the other is {gain.text}."


class Usage(NamedTuple):
    """How exported files are loaded."""

    library: str
    text: str


def model_card(records: Mapping[str, Record], metrics: Mapping[str, Any], usage: Usage) -> str:
    own = next(iter(records.values()))
    sft = next(record for record in records.values() if record["stage"] == "sft")
    base = sft.get("given") or sft["settings"]["model"]["name"]
    is_scorer = own["stage"] == "reward"
    header = {
        "library_name": usage.library,
        "pipeline_tag": "text-classification" if is_scorer else "text-generation",
        "tags": ["rlhf", algorithm_of(own)],
    }
    # A folder is no name that the hub could follow.
    if not sft["inputs"]["data/links/model"].endswith(".dir"):
        header["base_model"] = base
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---\n",
        f"# {'Reward model' if is_scorer else 'Language model'}: {_title(own)}\n",
        f"Trained with rlhf-flows {own['version']}, starting from:\n",
        as_text(base) + "\n",
        usage.text,
        "The terms of the starting model and of the training data still apply.\n",
        "## Results\n",
        *_results(records, metrics),
        "\n## How it was made\n",
        as_text("\n".join(lineage_lines(records))),
    ]
    return "\n".join(lines).rstrip() + "\n"
