"""Keeps a model that `sft.from` names the same model, when `sft` runs again only because the data has changed."""

import json
import shutil
from pathlib import Path

from ...stage_inputs.model_locations import SFT_MODEL
from ...storage.lineage import ANCESTORS_FILE, RECORD_FILE, read_record
from ..dvc.repository import locked_outputs, open_repository


def keep_record_of_given_model(root: Path) -> None:
    """After `sft` has run, put its earlier record back if the files are the same. The record is a model's identity."""
    from dvc_data.hashfile.hash import hash_file

    folder, locked = root / SFT_MODEL, locked_outputs(root, "sft").get(SFT_MODEL)
    if not (locked and (given := read_record(folder).get("given"))):
        return
    with open_repository(root) as repository:
        cached = repository.cache.local.oid_to_path
        if not (listing := Path(cached(locked["md5"]))).exists():
            return
        before = {entry["relpath"]: entry["md5"] for entry in json.loads(listing.read_bytes())}
        records = {name: Path(cached(before.pop(name))) for name in (RECORD_FILE, ANCESTORS_FILE) if name in before}
        if (
            not all(map(Path.exists, records.values()))
            or json.loads(records[RECORD_FILE].read_bytes()).get("given") != given
        ):
            return
        files = [path for path in folder.rglob("*") if path.is_file() and path.name not in records]
        # DVC remembers these hashes, and does not compute them again.
        hashes = [hash_file(str(path), repository.fs, "md5", repository.state)[1].value for path in files]
    if {str(path.relative_to(folder)): md5 for path, md5 in zip(files, hashes, strict=True)} == before:
        for name, earlier in records.items():
            shutil.copyfile(earlier, folder / name)
