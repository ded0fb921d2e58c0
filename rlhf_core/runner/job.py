"""One run of a stage, as the command line describes it to the supervisor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: DVC's hash of each of a stage's dependencies, by path. A settings file has its values in place of a hash.
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A stage to run in a workspace."""

    root: Path
    stage: str
    outputs: Sequence[str]
    #: Returns the stage's inputs as they are at the time of the call.
    input_hashes: Callable[[], Inputs]
    #: This stage and those that are known to follow it. It is None under plain DVC, which does not say.
    planned: Collection[str] | None
    #: Whether DVC has started the stage, and will record its outputs.
    is_under_dvc: bool = False
    #: Whether DVC was told to run it with `--force`.
    is_forced: bool = False
