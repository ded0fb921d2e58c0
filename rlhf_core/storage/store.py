"""Reads and writes files in the store, which is a folder or an `s3://` address.

The store is how files travel between the driver and workers that share no disk with it.
"""

import errno
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsspec import get_filesystem_class
from fsspec.callbacks import Callback
from fsspec.core import url_to_fs

from ..errors import RunError, first_line
from ..runtime.heartbeat import beat
from ..runtime.process_setup import scratch_folder
from ..runtime.threads import run_in_threads
from .downloads import hold, make_room

#: The activity of a process that is waiting out an outage.
OUTAGE = "waiting for the store"
#: The pause between two tries during an outage.
RETRY_SECONDS = 2.0
#: Files that one process sends or fetches at a time. One connection to S3 is far slower than the network.
TRANSFERS = 4
#: AWS's files of credentials: the variable that names each, and its default path.
_CREDENTIAL_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def _write_to_disk(data: bytes | memoryview, path: Path) -> None:
    """Write a file so that it survives a loss of power."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_outage(error: Exception) -> bool:
    """Return whether an error may pass if one waits. A refusal or a missing file does not."""
    from aiohttp import ClientError
    from botocore import exceptions

    connection_errors = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        ClientError,
        ConnectionError,
        TimeoutError,
    )
    if isinstance(error, connection_errors):
        return True

    # s3fs turns the server's answer into an OSError, and keeps the original as its cause.
    response = getattr(error.__cause__, "response", {})
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status >= 500 or status in (408, 429) or getattr(error, "errno", None) == errno.EBUSY


def _credentials_stamp() -> tuple[int, ...]:
    """Return the time at which each of AWS's files of credentials was last written."""
    times = []
    for variable, default in _CREDENTIAL_FILES.items():
        path = Path(os.environ.get(variable, default)).expanduser()
        if path.is_file():
            times.append(path.stat().st_mtime_ns)
    return tuple(times)


@functools.lru_cache(maxsize=1)
def _reconnect(protocol: str, credentials_stamp: tuple[int, ...]) -> None:
    """Drop the connections that fsspec keeps. Being cached, this runs once for each new stamp."""
    get_filesystem_class(protocol).clear_instance_cache()


def _connect(url: str) -> tuple[Any, str]:
    """Return the file system of a URL, and the path in it. A connection lasts until its credentials are rewritten."""
    if "://" in url:
        protocol = url.partition("://")[0]
        _reconnect(protocol, _credentials_stamp())
    # Other processes write here too, so a listing is never reused.
    return url_to_fs(url, use_listings_cache=False)


def _heartbeat_callback() -> Callback:
    """Return a transfer callback that sends heartbeats, so that a long transfer is not taken for a stall."""
    return Callback(hooks={"beat": lambda *_, **__: beat()})


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _list_sizes(filesystem: Any, path: str) -> dict[str, int]:
    """Return the size of each entry of a folder, by name."""
    sizes = {}
    for entry in filesystem.ls(path, detail=True):
        entry_path = entry["name"].rstrip("/")
        # A file is listed as itself. So is a folder on S3, if a console has made a marker for it.
        if entry_path != path.rstrip("/"):
            name = entry_path.rpartition("/")[2]
            sizes[name] = entry["size"]
    return sizes


def _remove_if_present(filesystem: Any, path: str) -> None:
    if filesystem.exists(path):
        filesystem.rm(path, recursive=True)


@dataclass(frozen=True)
class Store:
    """A file or folder in the store.

    It works much like a `Path`:

        (Store("s3://bucket/store") / "notes.txt").write_text("hello")
    """

    url: str
    #: Seconds for which one operation is tried again during an outage.
    patience: float = 0.0

    def __truediv__(self, name: str) -> "Store":
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        """Whether this is a path on disk, and not a URL."""
        return "://" not in self.url

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Store":
        """The folder that holds this file or folder."""
        return replace(self, url=self.url.rpartition("/")[0])

    def _call(self, operation: Callable[[Any, str], Any]) -> Any:
        """Call `operation` with the fsspec file system and this path in it. An outage is waited out."""
        deadline = time.monotonic() + self.patience
        has_waited = False
        while True:
            try:
                filesystem, path = _connect(self.url)
                result = operation(filesystem, path)
                break
            except Exception as error:
                if self.is_local or not _is_outage(error):
                    raise
                if time.monotonic() >= deadline:
                    raise RunError(f"{self.url} cannot be reached ({first_line(error)}).") from None
            has_waited = True
            beat(OUTAGE)
            time.sleep(RETRY_SECONDS)

        if has_waited:
            beat("using the store")
        return result

    def exists(self) -> bool:
        """Return whether there is such a file or folder."""
        return self._call(lambda filesystem, path: filesystem.exists(path))

    def sizes(self) -> dict[str, int]:
        """Return the size of each file and folder in this folder, by name. It is empty if this is not a folder."""
        try:
            return self._call(_list_sizes)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def children(self) -> list["Store"]:
        """List the files and folders in this folder, sorted by name."""
        return [self / name for name in sorted(self.sizes())]

    def has_files(self) -> bool:
        """Return whether any file lies here, at any depth.

        `exists` cannot tell, because some servers keep emptied folders, and consoles make markers for folders.
        """
        entries = self._call(lambda filesystem, path: filesystem.find(path, detail=True))
        return any(entry["type"] == "file" and not name.endswith("/") for name, entry in entries.items())

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        self._call(_remove_if_present)

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        """Read this file, or the bytes from `start` to `end`."""
        return self._call(lambda filesystem, path: filesystem.cat_file(path, start=start, end=end))

    def read_text(self) -> str:
        """Read this file as UTF-8."""
        return self.read_bytes().decode()

    def write_text(self, text: str) -> None:
        """Write this file as UTF-8."""
        self.write_bytes(text.encode())

    def write_bytes(self, data: bytes | memoryview) -> None:
        """Write this file straight from memory, and verify that the store has all of it."""
        if self.is_local:
            self.write(functools.partial(_write_to_disk, data))
        else:
            self._call(lambda filesystem, path: filesystem.pipe_file(path, bytes(data)))

        size = self._call(lambda filesystem, path: filesystem.size(path))
        if size != len(data):
            raise RunError(f"The store kept {size} of the {len(data)} bytes of {self.url}.")

    def write(self, writer: Callable[[Path], Any]) -> None:
        """Call `writer` with a temporary path, and then put that file here. It appears whole or not at all."""
        folder = Path(self.url).parent if self.is_local else scratch_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
            path = Path(temporary) / self.name
            writer(path)
            if self.is_local:
                path.replace(self.url)
            else:
                self._upload(path)

    def _upload(self, source: Path) -> None:
        self._call(lambda filesystem, path: filesystem.put_file(str(source), path, callback=_heartbeat_callback()))

    @contextmanager
    def local_file(self) -> Iterator[Path]:
        """Yield a path on this machine with the file's content. A download is deleted after the block."""
        if self.is_local:
            yield Path(self.url)
            return
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as temporary:
            download = Path(temporary) / self.name
            self.copy_to(download)
            yield download

    def copy_to(self, target: Path) -> None:
        """Copy this file to a path on this machine."""
        self._call(lambda filesystem, path: filesystem.get_file(path, str(target), callback=_heartbeat_callback()))

    def move_to(self, target: Path) -> None:
        """Move this file to a path on this machine."""
        if self.is_local:
            shutil.move(self.url, target)
        else:
            self.copy_to(target)
            self.remove()

    def duplicate(self, target: "Store") -> None:
        """Copy this file within the store. S3 does that without a download."""
        if self.is_local:
            target.write(functools.partial(shutil.copyfile, self.url))
        else:
            self._call(lambda filesystem, path: filesystem.cp_file(path, target.url))

    def share(self, folder: Path) -> "Store":
        """Make a model's folder readable by the workers, and return what they should call `fetch` on.

        With a local store the workers see this disk, so nothing is copied. Otherwise the folder is uploaded as
        `<digest of its path>-<digest of its content>`, and uploads of its earlier content are deleted.
        """
        if self.is_local:
            return Store(str(folder.resolve()))

        paths = sorted(path for path in folder.iterdir() if path.is_file())
        content = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        path_digest = _digest((self.url, str(folder.resolve())))
        shared = self / f"{path_digest}-{_digest(content)}"

        for earlier in self.children():
            if earlier.name.startswith(path_digest) and earlier != shared:
                earlier.remove()

        uploaded = {file.name for file in shared.children()}
        missing = [path for path in paths if path.name not in uploaded]
        uploads = [functools.partial((shared / path.name)._upload, path) for path in missing]
        run_in_threads(uploads, TRANSFERS)
        return shared

    def fetch(self) -> Path:
        """Return a local path to the folder that `share` returned. A node's workers download it only once."""
        if self.is_local:
            return Path(self.url)

        folder = scratch_folder() / "models" / self.name
        hold(folder)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)

            path_digest = self.name.partition("-")[0]
            earlier_downloads = set(folder.parent.glob(f"{path_digest}-*")) - {folder}
            for earlier in earlier_downloads:
                shutil.rmtree(earlier, ignore_errors=True)

            missing = {name: size for name, size in self.sizes().items() if not (folder / name).exists()}
            if missing:
                make_room(folder.parent, sum(missing.values()))
            downloads = [functools.partial((self / name)._download_into, folder) for name in sorted(missing)]
            run_in_threads(downloads, TRANSFERS)
        return folder

    def _download_into(self, folder: Path) -> None:
        """Download this file into a folder, where it appears whole or not at all."""
        partial = folder / f".partial-{self.name}"
        self.copy_to(partial)
        partial.replace(folder / self.name)
