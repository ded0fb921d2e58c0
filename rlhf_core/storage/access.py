"""Finding out before any training that a result could not be stored."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..errors import InputError, RunError, first_line
from .store import Store


@contextmanager
def probing(what: str) -> Iterator[str]:
    """Yield a name for a trial file, and turn any failure inside into an `InputError` about `what`."""
    try:
        yield f".probe-{uuid.uuid4().hex}"
    except InputError:
        raise
    except Exception as error:  # each file system has its own errors, for credentials above all
        reason = str(error).rpartition(" (")[2][:-2] if isinstance(error, RunError) else first_line(error)
        advice = " Check that the bucket exists, the endpoint and the credentials." * ("s3://" in what)
        raise InputError(f"{what} cannot be written to ({reason}).{advice}") from None


def probe_store(store: Store) -> None:
    with probing(f"store: {store.url}") as name:
        trial = replace(store, patience=0) / name
        trial.write_text(name)
        trial.read_text()
        trial.remove()
        if trial.exists():  # s3fs does not report a refused deletion
            raise InputError(f"store: {store.url} does not let files be deleted, so checkpoints would pile up there.")
