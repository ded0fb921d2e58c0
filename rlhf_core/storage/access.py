"""Checks, before any training starts, that results can be written where they are meant to go."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..errors import InputError, RunError, first_line
from .store import Store


def _reason_for(error: Exception) -> str:
    """Describe a failure in one line. A `Store` wraps an outage in a `RunError`, which only repeats the address."""
    if isinstance(error, RunError) and error.__context__:
        return first_line(error.__context__)
    return first_line(error)


@contextmanager
def probing(destination: str) -> Iterator[str]:
    """Yield a name for a test file. Any failure in the block becomes an `InputError` about `destination`."""
    try:
        yield f".probe-{uuid.uuid4().hex}"
    except InputError:
        raise
    except Exception as error:  # each file system has its own errors, for credentials above all
        message = f"{destination} cannot be written to ({_reason_for(error)})."
        if "s3://" in destination:
            message += " Check that the bucket exists, the endpoint and the credentials."
        raise InputError(message) from None


def probe_store(store: Store) -> None:
    """Check that a file can be written, read and deleted in the store. An outage is not waited out."""
    with probing(f"store: {store.url}") as name:
        test_file = replace(store, patience=0) / name
        test_file.write_text(name)
        test_file.read_text()
        test_file.remove()
        if test_file.exists():  # s3fs does not report a refused deletion
            raise InputError(f"store: {store.url} does not let files be deleted, so checkpoints would pile up there.")
