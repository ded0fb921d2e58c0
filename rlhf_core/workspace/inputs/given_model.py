"""Keeps the id of a model that `sft.from` names, when `sft` runs again only because the data has changed.

A model's id is the hash of its record, and the record lists the stage's inputs. So without this, the very same weights
would count as a new SFT model.
"""

import json
import shutil
from pathlib import Path

from ...stage_inputs.model_locations import SFT_MODEL
from ...storage.lineage import ANCESTORS_FILE, RECORD_FILE, read_record
from ..dvc.objects import cache_path, cached_listing, file_hash
from ..dvc.repository import locked_outputs, open_repository


def keep_record_of_given_model(root: Path) -> None:
    """Put the SFT model's earlier record back, if `sft` has just written the same given model again."""
    folder = root / SFT_MODEL
    earlier_output = locked_outputs(root, "sft").get(SFT_MODEL)  # DVC has not recorded the new run yet
    if not earlier_output:
        return
    given_model = read_record(folder).get("given")
    if not given_model:
        return

    with open_repository(root) as repository:
        earlier_hashes = cached_listing(repository, earlier_output["md5"])
        if earlier_hashes is None:
            return

        earlier_records = {}
        for name in (RECORD_FILE, ANCESTORS_FILE):
            if name in earlier_hashes:
                earlier_records[name] = cache_path(repository, earlier_hashes.pop(name))
        if not all(path.exists() for path in earlier_records.values()):
            return
        earlier_record = json.loads(earlier_records[RECORD_FILE].read_bytes())
        if earlier_record.get("given") != given_model:
            return

        files = [path for path in folder.rglob("*") if path.is_file() and path.name not in earlier_records]
        present_hashes = {str(path.relative_to(folder)): file_hash(repository, path) for path in files}

    if present_hashes == earlier_hashes:
        for name, cached in earlier_records.items():
            shutil.copyfile(cached, folder / name)
