"""Keeps the data that an earlier release prepared, where this one would give other tokens.

New tokens make every later stage stale. So a kind of data gets them only when its own inputs change, or when the user
forces `prepare` to run.
"""

import filecmp
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import __version__
from ..config.files import PARAMS_FILE, load_settings
from ..config.later_settings import without_unused
from ..errors import InputError
from ..models.remote_code import consent_to_code
from ..runtime.environment import scratch_folder
from ..runtime.events import Reporter
from ..stages.handover import locked_inputs
from .graph import freshness, input_hashes, locked_outputs, open_repository

SUMMARY = "metrics/prepare.json"
_PREPARED = "data/prepared"
_HOW_TO_ADOPT = "To take the corrections, and retrain, run `dvc repro --force --single-item prepare`."


def _told(kind: str, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    before, after = (
        f"{each['train']:,} + {each['held_out']:,} rows, {each['tokens']:,} tokens" for each in (earlier, now)
    )
    after = "the counts stay the same" if after == before else after
    return (
        f"{_PREPARED}/{kind} stays as an earlier release made it ({before}), so that nothing is retrained. This "
        f"release corrects its tokens or its split ({after}). {_HOW_TO_ADOPT}"
    )


def _same_files(one: Mapping[str, Path], folder: Path) -> bool:
    return all(filecmp.cmp(path, folder / name, shallow=False) for name, path in one.items())


def _files(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in folder.iterdir()}


def corrections(root: Path) -> list[str]:
    """Prepare the data again, outside the workspace, and name each kind that comes out differently."""
    if freshness(root).get("prepare") != "done":
        return []
    from ..datasets.preparation import prepare_data
    from ..stages.prepare import starting_renderer

    settings, earlier = load_settings(root), json.loads((root / SUMMARY).read_bytes())
    consent_to_code(settings.cluster.trust_remote_code)
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as temporary:
        try:
            renderer = starting_renderer(root, settings.params)
            now = prepare_data(root, Path(temporary), settings.params.data, renderer, Reporter())
        except InputError as error:
            return [f"{_PREPARED} stays as it is. Whether this release would change it is not known: {error}"]
        changed = [kind for kind in now if not _same_files(_files(root / _PREPARED / kind), Path(temporary) / kind)]
    return [_told(kind, earlier[kind], now[kind]) for kind in changed]


def _deciding_kinds(kind: Any, summary: Mapping[str, Any]) -> set[str]:
    """The kinds whose data decides this one: itself and, if it has none, each stand-in that was tried."""
    from ..datasets.preparation import STAND_INS

    kinds = [kind, *STAND_INS.get(kind, ())]
    last = summary.get("taken_from", kind) if summary["read"] else kinds[-1]
    return set(kinds[: kinds.index(last) + 1])


def _inputs_of(kinds: set[str], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the stage's inputs that decide how these kinds of data are prepared."""
    params = without_unused(inputs[PARAMS_FILE])
    params["data"]["sources"] = [source for source in params["data"].get("sources") or () if source["kind"] in kinds]
    own = {path: x for path, x in inputs.items() if not path.startswith("data/raw/") or Path(path).name in kinds}
    return own | {PARAMS_FILE: params}


def keep_earlier_tokens(root: Path) -> list[str]:
    """After `prepare` has run, put back from DVC's cache what it changed unasked. Returns a warning for each kind."""
    outputs = locked_outputs(root, "prepare")
    if SUMMARY not in outputs:
        return []
    then, now = locked_inputs(root, "prepare"), input_hashes(root, "prepare")
    if then == now:  # so it was forced, or DVC would have restored it from the cache
        return []
    with open_repository(root) as repository:
        cache = repository.cache.local

    def cached(entry: Mapping[str, Any]) -> Path:
        return Path(cache.oid_to_path(entry["md5"]))

    if not cached(outputs[SUMMARY]).exists():
        return []
    earlier, summary = (json.loads(path.read_bytes()) for path in (cached(outputs[SUMMARY]), root / SUMMARY))
    warnings = []
    for kind in [kind for kind in earlier if f"{_PREPARED}/{kind}" in outputs]:
        release, folder = earlier[kind].get("prepared_by", earlier["version"]), root / _PREPARED / kind
        read = _deciding_kinds(kind, summary[kind])
        listing = cached(outputs[f"{_PREPARED}/{kind}"])
        if release == __version__ or _inputs_of(read, then) != _inputs_of(read, now) or not listing.exists():
            continue
        files = {entry["relpath"]: cached(entry) for entry in json.loads(listing.read_bytes())}
        if all(path.exists() for path in files.values()) and not _same_files(files, folder):
            warnings.append(_told(kind, earlier[kind], summary[kind]))
            summary[kind] = earlier[kind] | {"prepared_by": release}
            for name, path in files.items():
                shutil.copyfile(path, folder / name)
    if warnings:
        (root / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    return warnings
