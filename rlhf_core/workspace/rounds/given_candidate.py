"""Takes in a model that exists as a round's candidate, for `rlhf round --candidate`.

The model is copied to `models/candidate`, which DVC tracks and no stage reads or writes. A note remembers it until
the round is committed, so that a plain `rlhf round` finishes a round that was killed or that waits for people.
"""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ...config.yaml_files import read_yaml, write_atomically
from ...datasets.render.renderer import Renderer, load_tokenizer, same_tokens
from ...errors import InputError, require_format
from ...models.files import ModelSource, find_model, is_hub_name, local_path
from ...models.given_models import architecture_differences, require_language_model
from ...rounds.history import GIVEN, Pointer, read_standing
from ...runtime.threads import run_in_threads
from ...stage_inputs.model_locations import SFT_MODEL
from ...storage.journal import FOLDER
from ...storage.lineage import read_record, write_lineage
from ...storage.store import TRANSFERS
from ..dvc import versioning
from ..dvc.repository import open_repository
from ..dvc.weight_links import share_weights
from ..model_hashes import model_files, model_hash

CANDIDATE = f"models/{GIVEN}"
NOTE = f"{FOLDER}/candidate.json"
_COPY = f"{FOLDER}/candidate-copy"
_REMEDY = "`rlhf compare` takes any model. To go on from this one, name it in sft.from and run `rlhf round --new-line`."


class GivenCandidate(BaseModel, frozen=True):
    """The model that the present round puts to the gate."""

    format: Literal[1] = 1
    round: int
    #: What the user called it.
    name: str
    #: The hash of the files that it was copied from.
    source_hash: str
    model: Pointer


def pending_candidate(root: Path) -> GivenCandidate | None:
    """Return the candidate that was given for the present round, if one was."""
    if not (root / NOTE).exists():
        return None
    stored = json.loads((root / NOTE).read_bytes())
    require_format(NOTE, stored.get("format"), 1)
    candidate = GivenCandidate.model_validate(stored)
    if candidate.round != read_standing(root).next_number:
        return None
    return candidate


def forget_candidate(root: Path) -> None:
    """Let the next round train its own candidate."""
    (root / NOTE).unlink(missing_ok=True)


def require_same_kind(root: Path, name: str, folder: Path) -> None:
    """Refuse a model that could not stand in for the SFT model.

    The gate measures the KL between the two, and later rounds train the champion on tokens that were prepared once.
    """
    find_model(root, ModelSource("--candidate", str(folder)))
    require_language_model(folder, name)

    differing = architecture_differences(folder, root / SFT_MODEL)
    if differing:
        keys = ", ".join(differing)
        raise InputError(f"{name} cannot be a candidate: its config differs from the SFT model's in {keys}. {_REMEDY}")
    if load_tokenizer(folder).get_vocab() != load_tokenizer(root / SFT_MODEL).get_vocab():
        raise InputError(f"{name} cannot be a candidate: its tokenizer is not the SFT model's. {_REMEDY}")


def has_other_template(root: Path, folder: Path) -> bool:
    """Return whether a model's chat template differs from the one that the workspace renders its prompts with."""
    return not same_tokens(load_tokenizer(folder), load_tokenizer(root / SFT_MODEL))


def _copy_model(root: Path, name: str, source: Path, source_hash: str) -> None:
    """Copy a model into place. One that no stage made gets a record, because a champion needs an id."""
    copy = root / _COPY
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir(parents=True)
    run_in_threads([partial(shutil.copyfile, file, copy / file.name) for file in model_files(source)], TRANSFERS)

    if has_other_template(root, copy):  # the champion has to be served as the gate has seen it
        from ...training.export import write_generation_files  # it imports torch

        (copy / "chat_template.jinja").unlink(missing_ok=True)
        write_generation_files(copy, Renderer(load_tokenizer(root / SFT_MODEL)))
    if not read_record(copy):
        details = {"stage": GIVEN, "origin": name, "is_on_hub": is_hub_name(name) and not local_path(root, name)}
        write_lineage(root, copy, {"files": source_hash}, details)

    shutil.rmtree(root / CANDIDATE, ignore_errors=True)
    copy.rename(root / CANDIDATE)


def _track_candidate(root: Path) -> Pointer:
    with open_repository(root) as repository:
        repository.scm_context.quiet = True
        repository.add([str(root / CANDIDATE)], relink=False)
    share_weights(root)
    (output,) = read_yaml(root / f"{CANDIDATE}.dvc")["outs"]
    return {key: value for key, value in output.items() if key != "path"}


def take_in(root: Path, name: str, folder: Path) -> GivenCandidate:
    """Make the model in `folder` the present round's candidate. If it is that already, nothing is copied."""
    source_hash = model_hash(root, name, folder)
    earlier = pending_candidate(root)
    if earlier and earlier.source_hash == source_hash:
        versioning.track_model(root, CANDIDATE, earlier.model)
        return earlier

    forget_candidate(root)
    _copy_model(root, name, folder, source_hash)
    number = read_standing(root).next_number
    candidate = GivenCandidate(round=number, name=name, source_hash=source_hash, model=_track_candidate(root))
    write_atomically(root / NOTE, candidate.model_dump_json())
    return candidate
