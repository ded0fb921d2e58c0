"""A model's repository on the hub: the checks before an upload, and the upload as one commit."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors, get_token
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import validate_repo_id

from rlhf_core.config.url_keys import redact_url_keys
from rlhf_core.errors import InputError, RlhfError, RunError, first_line
from rlhf_core.workspace.model_hashes import TENSOR_SUFFIXES

from .contents import COMPANION_FILES

#: The files of an earlier model, which a loader could take for part of the new one.
_MODEL_FILES = (
    *(f"*{suffix}" for suffix in TENSOR_SUFFIXES),
    *COMPANION_FILES,
    "*.index.json",
    "config.json",
    "adapter_config.json",
    "adapter.lora",
    "rlhf.json",
    "lineage.json",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
)
#: How the fields of a card begin in which its owner sets the licence and the terms of access.
_OWNERS_FIELDS = ("license", "extra_gated")
#: The files that are uploaded together. The hub keeps each finished batch, whatever becomes of the later ones.
_BATCH_FILES = 5
#: How long the first request waits for the hub.
_TIMEOUT_SECONDS = 30
_LOGIN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to it."


def _repository_id(url: str) -> str:
    """Return the ORG/NAME of hf://ORG/NAME."""
    name = url[len("hf://") :].removesuffix("/")
    if name.count("/") != 1:
        raise InputError("TARGET: name a repository as hf://ORG/NAME, where ORG is your organisation or user name.")
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise InputError(
            "TARGET: ORG and NAME may have letters, digits, `_`, and single `-` and `.` between those. "
            "NAME may have up to 96 characters, and may not end in `.git`."
        ) from None
    return name


def _is_uploaded(addition: CommitOperationAdd, remote: RepoSibling) -> bool:
    """Check whether a file in the repository has the same content as ours."""
    if remote.size != addition.upload_info.size:
        return False
    if remote.lfs:
        return remote.lfs.sha256 == addition.upload_info.sha256.hex()
    with addition.as_file() as file:
        return remote.blob_id == hashlib.sha1(b"blob %d\0" % remote.size + file.read()).hexdigest()


def _versions(files: Mapping[str, Path]) -> list[tuple[int, int]]:
    """Return the size and the time of the last change of each file."""
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files.values()]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


class Repository:
    """The repository to upload to. Making this checks the name, the token and the visibility, and writes nothing."""

    def __init__(self, url: str, is_public: bool) -> None:
        self.name = _repository_id(url)
        self.is_public = is_public
        token = get_token()
        if not token:
            raise InputError(f"There is no token with which to upload to {self.name}. {_LOGIN}")
        self.api = HfApi(token=token)

        with self._explaining_errors():
            #: The repository as it was before the upload. None if there is none yet.
            self.info = self._look_up()
            self._require_write_access()
        self._require_visibility()

    @property
    def page(self) -> str:
        """The address of the repository's page."""
        return redact_url_keys(f"{self.api.endpoint}/{self.name}")

    @property
    def card_fields(self) -> dict[str, Any]:
        """The licence and the terms of access in the repository's present card."""
        if not self.info or not self.info.card_data:
            return {}
        return {key: value for key, value in self.info.card_data.to_dict().items() if key.startswith(_OWNERS_FIELDS)}

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except RlhfError:
            raise
        except Exception as error:  # the hub client raises its own errors, its HTTP library's and the system's
            raise self._explanation(error) from None

    def _explanation(self, error: Exception) -> RlhfError:
        """Make the error to show for one of the hub client's."""
        for cause in _causes(error):
            if not isinstance(cause, errors.HfHubHTTPError):
                continue
            status = cause.response.status_code
            reason = redact_url_keys(cause.server_message or "no reason was given").rstrip(".")
            if status == 401:
                return InputError(f"The hub does not accept your token for {self.name}. {_LOGIN}")
            if status in (402, 403, 404, 409):
                return InputError(f"The hub refused {self.name} ({status}: {reason}). Check the name. {_LOGIN}")
            if status == 412:
                return RunError(f"{self.name} changed during the upload, so nothing was committed. Run this again.")

        reason = redact_url_keys(first_line(error.__cause__ or error)).rstrip(".")
        return RunError(
            f"The upload to {self.page} failed ({reason}). Check the network, and run this command again. "
            "Files that have arrived are not sent again."
        )

    def _look_up(self) -> ModelInfo | None:
        try:
            return self.api.model_info(self.name, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        except errors.RepositoryNotFoundError:
            return None

    def _require_write_access(self) -> None:
        """Refuse a token that cannot write. For a new repository, only creating it can show more than its role."""
        token = self.api.whoami().get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise InputError(f"Your token is read-only, so it cannot upload to {self.name}. {_LOGIN}")
        if self.info:
            self.api.auth_check(self.name, write=True)

    def _require_visibility(self) -> None:
        """Refuse a repository that is not as public or as private as the user expects."""
        if self.info is None:
            return
        if not self.info.private and not self.is_public:
            raise InputError(f"{self.name} is public. Add --public to publish the model there, or choose another name.")
        if self.info.private and self.is_public:
            raise InputError(
                f"{self.name} is private, and making it public would publish its earlier commits too. Leave out "
                "--public, or first make it public in its settings on the hub."
            )

    def _create(self) -> ModelInfo:
        self.api.create_repo(self.name, private=not self.is_public)
        self.info = self.api.model_info(self.name, files_metadata=True)
        self._require_visibility()
        return self.info

    def _require_no_loss(
        self, additions: Sequence[CommitOperationAdd], remote: Mapping[str, RepoSibling], stale: Sequence[str]
    ) -> None:
        """Refuse to delete or change a file. The small ones are compared first, to hash no weights in vain."""
        advice = "Add --overwrite to replace it, or choose another name."
        if stale:
            raise InputError(f"{self.name} already has another model, with the file {stale[0]}. {advice}")
        for addition in sorted(additions, key=lambda each: each.upload_info.size):
            name = addition.path_in_repo
            if name in remote and not _is_uploaded(addition, remote[name]):
                raise InputError(f"{self.name} already has a different {name}. {advice}")

    def _send(self, additions: Sequence[CommitOperationAdd]) -> None:
        """Send the large files to the hub's storage, from which a commit then takes them."""
        for start in range(0, len(additions), _BATCH_FILES):
            batch = additions[start : start + _BATCH_FILES]
            print(f"Uploading files {start + 1} to {start + len(batch)} of {len(additions)}.", flush=True)
            # The repository's own .gitignore could silently drop a shard.
            self.api.preupload_lfs_files(self.name, batch, free_memory=False, gitignore_content="# Nothing")

    def upload(self, files: Mapping[str, Path], message: str, overwrite: bool) -> None:
        """Make these files the repository's model in one commit, so that it never holds a part or a mix of two."""
        with self._explaining_errors():
            versions = _versions(files)
            additions = [CommitOperationAdd(name, file) for name, file in files.items()]
            info = self.info or self._create()

            remote = {file.rfilename: file for file in info.siblings or []}
            others = sorted(remote.keys() - files.keys())
            stale = [name for name in others if any(fnmatchcase(name, pattern) for pattern in _MODEL_FILES)]
            if not overwrite:
                self._require_no_loss(additions, remote, stale)

            self._send(additions)
            if _versions(files) != versions:
                raise RunError("The model was replaced during the upload, so nothing was committed. Run this again.")

            deletions = [CommitOperationDelete(name) for name in stale]
            self.api.create_commit(self.name, [*deletions, *additions], commit_message=message, parent_commit=info.sha)
