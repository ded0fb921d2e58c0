"""The model card for the hub. Unlike a folder's, it shows only what is known to be safe to publish.

Settings and records can hold paths, URLs, commands and annotators' names. So the card takes their numbers, and text
only from the settings that choose among built-in options.
"""

import re
from collections.abc import Mapping
from typing import Any

from rlhf_core.config.ppo import OWN_STARTS
from rlhf_core.storage.lineage import ModelRecord

from ..comparisons import baseline_of
from ..provenance import Usage, card_header, model_record, render_card, starting_model

#: The settings whose text is shown, if it is one word. A user's own function is `file.py:name`, which is not.
_CHOICES = {"algorithm", "averaging", "curriculum", "keep", "kl_penalty", "loss", "precision", "quantize", "schedule"}
_WORD = re.compile(r"[\w.-]+")
#: The parts of a record that hold nothing of the user's.
_PLAIN_PARTS = ("stage", "version", "round", "precision", "sampler", "parents", "raw_data", "libraries")
#: What stands for the name of a model that may be a folder.
_UNNAMED = "a model that is not named here"


def _is_choice(key: str, value: Any) -> bool:
    return key in _CHOICES and isinstance(value, str) and bool(_WORD.fullmatch(value))


def _public_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the numbers, the switches and the built-in choices among nested values."""
    kept: dict[str, Any] = {}
    for key, value in values.items():
        if not _WORD.fullmatch(key):
            continue
        if isinstance(value, Mapping) and key != "template_args":
            kept[key] = _public_values(value)
        elif isinstance(value, bool | int | float) or _is_choice(key, value):
            kept[key] = value
    return kept


def _public_record(record: ModelRecord) -> ModelRecord:
    public = {part: record[part] for part in _PLAIN_PARTS if part in record}
    public["settings"] = _public_values(record["settings"])
    public["inputs"] = {}
    if record.get("judgements"):
        counts = record["judgements"].values()
        public["judgements"] = {"annotators": len(counts), "judgements": sum(counts)}
    return public


def _public_metrics(metrics: Mapping[str, Any], record: ModelRecord) -> Mapping[str, Any]:
    """Return the metrics without what the card would print of them as text."""
    if "baseline" not in metrics:
        return _public_values(metrics)

    baseline = baseline_of(metrics)
    if baseline in OWN_STARTS or f"models/{baseline}" in record["parents"]:
        return metrics
    return {**metrics, "baseline_model": _UNNAMED}


def hub_card(
    records: Mapping[str, ModelRecord], metrics: Mapping[str, Any], usage: Usage, owners_fields: Mapping[str, Any]
) -> str:
    """Return the README.md to upload. `owners_fields` are added to its front matter, such as a licence."""
    record = model_record(records)
    start = starting_model(records)
    header = card_header(record, usage, start) | dict(owners_fields)
    start_name = start.name if start.is_on_hub else _UNNAMED
    public_records = {id_: _public_record(each) for id_, each in records.items()}
    return render_card(header, start_name, public_records, _public_metrics(metrics, record), usage)
