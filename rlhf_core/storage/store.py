"""The store: how files travel between the driver and workers that share no disk with it. A folder, or `s3://`."""

import errno
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import time
import zlib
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
from ..runtime.threads import side_by_side

#: The activity of a process that is waiting out an outage.
OUTAGE = "waiting for the store"
#: Files that one process sends or fetches at a time. One connection to S3 is far slower than the network.
TRANSFERS = 4


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


def _write_to_disk(data: bytes | memoryview, path: Path) -> None:
    """Write a file so that it survives a loss of power."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_outage(error: Exception) -> bool:
    """Whether an error is a passing outage, and not a refusal or a missing file, which waiting would not cure."""
    from aiohttp import ClientError
    from botocore import exceptions

    lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, ClientError)
    if isinstance(error, (*lost, ConnectionError, TimeoutError)):
        return True
    # s3fs turns the server's answer into an OSError, and keeps the original as its cause.
    status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status >= 500 or status in (408, 429) or getattr(error, "errno", None) == errno.EBUSY


def _credentials_stamp() -> tuple[int, ...]:
    """When each of AWS's files of credentials was last written."""
    names = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    paths = [Path(os.environ.get(variable, default)).expanduser() for variable, default in names.items()]
    return tuple(path.stat().st_mtime_ns for path in paths if path.is_file())


@functools.lru_cache(maxsize=1)
def _reconnect(protocol: str, credentials_stamp: tuple[int, ...]) -> None:
    """Drop the connections that fsspec keeps. Being cached, this runs once for each new stamp."""
    get_filesystem_class(protocol).clear_instance_cache()


def _connect(url: str) -> tuple[Any, str]:
    """Return the file system of a URL, and the path in it. A connection lasts until its credentials are rewritten."""
    if "://" in url:
        _reconnect(url.partition("://")[0], _credentials_stamp())
    # Other processes write here too, so a listing is never reused.
    return url_to_fs(url, use_listings_cache=False)


def _beating() -> Callback:
    """Return a transfer callback that sends heartbeats, so that a long transfer is not taken for a stall."""
    return Callback(hooks={"beat": lambda *_, **__: beat()})


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Store:
    """A place in the store. `store / "name"` is a place below it."""

    url: str
    #: Seconds for which one operation is tried again during an outage.
    patience: float = 0.0

    def __truediv__(self, name: str) -> "Store":
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def _do(self, operation: Callable[[Any, str], Any]) -> Any:
        """Call `operation` with the file system and this place's path in it."""
        deadline, waited = time.monotonic() + self.patience, False
        while True:
            try:
                result = operation(*_connect(self.url))
                break
            except Exception as error:
                if self.is_local or not _is_outage(error):
                    raise
                if time.monotonic() >= deadline:
                    raise RunError(f"{self.url} cannot be reached ({first_line(error)}).") from None
            waited = True
            beat(OUTAGE)
            time.sleep(2)
        if waited:
            beat("using the store")
        return result

    @property
    def parent(self) -> "Store":
        return replace(self, url=self.url.rpartition("/")[0])

    def exists(self) -> bool:
        return self._do(lambda files, path: files.exists(path))

    def sizes(self) -> dict[str, int]:
        """List the files and folders in this place, with each one's size.

        A file has none. S3 may also list a place within itself, as the marker that consoles make for a folder.
        """

        def listed(files: Any, path: str) -> dict[str, int]:
            entries = {entry["name"].rstrip("/"): entry["size"] for entry in files.ls(path, detail=True)}
            entries.pop(path.rstrip("/"), None)
            return {name.rpartition("/")[2]: size for name, size in entries.items()}

        try:
            return self._do(listed)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def children(self) -> list["Store"]:
        return [self / name for name in sorted(self.sizes())]

    def has_files(self) -> bool:
        """Whether any file lies here, at any depth. Some servers keep emptied folders, and consoles make markers."""
        entries = self._do(lambda files, path: files.find(path, detail=True))
        return any(entry["type"] == "file" and not name.endswith("/") for name, entry in entries.items())

    def remove(self) -> None:
        self._do(lambda files, path: files.exists(path) and files.rm(path, recursive=True))

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._do(lambda files, path: files.cat_file(path, start=start, end=end))

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def _upload(self, source: Path) -> None:
        self._do(lambda files, path: files.put_file(str(source), path, callback=_beating()))

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def write_bytes(self, data: bytes | memoryview) -> None:
        """Write this file straight from memory, and verify that the store has all of it."""
        if self.is_local:
            self.write(functools.partial(_write_to_disk, data))
        else:
            self._do(lambda files, path: files.pipe_file(path, bytes(data)))
        if (size := self._do(lambda files, path: files.size(path))) != len(data):
            raise RunError(f"The store kept {size} of the {len(data)} bytes of {self.url}.")

    def write(self, writer: Callable[[Path], Any]) -> None:
        """Have `writer` make this file, which appears whole or not at all."""
        folder = Path(self.url).parent if self.is_local else scratch_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
            path = Path(temporary) / self.name
            writer(path)
            if self.is_local:
                path.replace(self.url)
            else:
                self._upload(path)

    @contextmanager
    def local_file(self) -> Iterator[Path]:
        if self.is_local:
            yield Path(self.url)
            return
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as temporary:
            self.copy_to(Path(temporary) / self.name)
            yield Path(temporary) / self.name

    def copy_to(self, target: Path) -> None:
        self._do(lambda files, path: files.get_file(path, str(target), callback=_beating()))

    def duplicate(self, target: "Store") -> None:
        """Copy this file within the store. S3 does that by itself."""
        if self.is_local:
            target.write(functools.partial(shutil.copyfile, self.url))
        else:
            self._do(lambda files, path: files.cp_file(path, target.url))

    def move_to(self, target: Path) -> None:
        if self.is_local:
            shutil.move(self.url, target)
        else:
            self.copy_to(target)
            self.remove()

    def share(self, folder: Path) -> "Store":
        """Make a model's folder readable by workers. A local store means that they see this disk.

        A copy is named by the folder and by its content. It replaces that of the folder's earlier content.
        """
        if self.is_local:
            return Store(str(folder.resolve()))
        paths = sorted(path for path in folder.iterdir() if path.is_file())
        content = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        origin = _digest((self.url, str(folder.resolve())))
        shared = self / f"{origin}-{_digest(content)}"
        for earlier in self.children():
            if earlier.name.startswith(origin) and earlier != shared:
                earlier.remove()
        present = {file.name for file in shared.children()}
        missing = [path for path in paths if path.name not in present]
        side_by_side([functools.partial((shared / path.name)._upload, path) for path in missing], TRANSFERS)
        return shared

    def fetch(self) -> Path:
        """Return a local path to the folder that `share` returned. A node's workers download it only once."""
        if self.is_local:
            return Path(self.url)
        folder = scratch_folder() / "models" / self.name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for earlier in set(folder.parent.glob(f"{self.name.partition('-')[0]}-*")) - {folder}:
                shutil.rmtree(earlier, ignore_errors=True)
            missing = [file for file in self.children() if not (folder / file.name).exists()]
            side_by_side([functools.partial(file._download_into, folder) for file in missing], TRANSFERS)
        return folder

    def _download_into(self, folder: Path) -> None:
        self.copy_to(partial := folder / f".partial-{self.name}")
        partial.replace(folder / self.name)
