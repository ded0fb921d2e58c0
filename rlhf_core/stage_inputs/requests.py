"""The request of a side job, which is a job that runs as a stage does but is not in `dvc.yaml`.

A job defines its request as a subclass of `JobRequest`. Its `models` function and its `run` both read it:

    request = request_of(locations, MyRequest)      # in `run`, the locations are `context.locations`
"""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, SerializationInfo, field_serializer

from ..config.params import Params
from ..config.yaml_files import write_atomically
from ..errors import InputError, RunError, require_format
from ..models.files import ModelSource
from ..storage.runs import digest_of
from .model_locations import ModelLocations

REQUEST_FILE = "request.json"
FORMAT = 1
#: A file that is larger than these blocks together is told apart by that many, spread evenly over it.
_BLOCKS = 64
_BLOCK_BYTES = 2**16
_AS_IDENTITY = "identity"


def model_fingerprint(folder: Path) -> str:
    """Return a hash that tells a model's files from another's, wherever they lie. It reads 4 MiB of each at most."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        size = path.stat().st_size
        digest.update(json.dumps([path.name, size]).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:24]


class RequestedModel(BaseModel, frozen=True):
    """A model that a request names. A job resumes on the same files, even if they were fetched to another folder."""

    #: What the user called it.
    name: str
    folder: Path
    fingerprint: str

    @classmethod
    def at(cls, name: str, folder: Path) -> Self:
        """Describe the model that is in this folder now."""
        return cls(name=name, folder=folder.resolve(), fingerprint=model_fingerprint(folder))

    @property
    def source(self) -> ModelSource:
        """The model, as a `ModelUse` takes it."""
        return ModelSource(self.name, str(self.folder))

    def require_unchanged(self) -> None:
        """Raise a `RunError` if the files have been replaced since the request, as by a training run."""
        if not self.folder.is_dir() or model_fingerprint(self.folder) != self.fingerprint:
            raise RunError(f"{self.name} has changed since the job was asked for. Run the command again.")

    @field_serializer("folder")
    def _leave_out_of_identity(self, folder: Path, info: SerializationInfo) -> str | None:
        if info.context == _AS_IDENTITY:
            return None
        return str(folder)


class JobRequest(BaseModel, frozen=True, extra="forbid"):
    """What a side job is asked to do. Each job adds its own fields."""

    def identity(self) -> dict[str, Any]:
        """Return the values that decide the job's result, which are all but the models' folders."""
        return self.model_dump(mode="json", context=_AS_IDENTITY)


class StoredRequest(NamedTuple):
    """A request as the job's process finds it."""

    #: The job's own folder. It has the request, the settings, the journal and the outputs.
    home: Path
    body: dict[str, Any]
    #: All that the result depends on. A run resumes only what was made from the same.
    inputs: dict[str, Any]

    @property
    def work_folder(self) -> Path:
        """A local folder for partial results. It outlives a kill, and only a run with the same inputs finds it."""
        return self.home / "work" / digest_of(self.inputs)


def store_request(home: Path, request: JobRequest, inputs: dict[str, Any]) -> None:
    """Write a request into a job's folder."""
    document = {"format": FORMAT, "request": request.model_dump(mode="json"), "inputs": inputs}
    write_atomically(home / REQUEST_FILE, json.dumps(document))


def load_request(home: Path) -> StoredRequest:
    """Read the request in a job's folder."""
    path = home / REQUEST_FILE
    if not path.exists():
        raise InputError(f"{home} holds no request for a job.")
    document = json.loads(path.read_bytes())
    require_format(path, document.get("format"), FORMAT)
    return StoredRequest(home, document["request"], document["inputs"])


class SideJobLocations(ModelLocations):
    """The workspace's models, and the request of the side job that asks for them."""

    def __init__(self, root: Path, params: Params, request: StoredRequest) -> None:
        super().__init__(root, params)
        self.request = request


def stored_request(locations: ModelLocations) -> StoredRequest:
    """Return the request of the side job that has these locations, with the job's folders."""
    assert isinstance(locations, SideJobLocations)
    return locations.request


R = TypeVar("R", bound=JobRequest)


def request_of(locations: ModelLocations, schema: type[R]) -> R:
    """Return the request of the side job that has these locations."""
    return schema.model_validate(stored_request(locations).body)
