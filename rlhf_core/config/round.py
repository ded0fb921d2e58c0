"""`data/round.yaml`: which round of DPO the `rollout` and `dpo` stages work on."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from ..errors import require_format
from .files import validate
from .migrations import migrate_round
from .section import Section
from .yaml_files import read_yaml

ROUND_FILE = "data/round.yaml"


class Round(Section):
    """The `round` block of `data/round.yaml`."""

    format: Literal[1] = 1
    #: Seeds the round's sampling.
    number: int = Field(1, ge=1)
    #: The model that the round samples from and starts from.
    parent: str = "models/sft"
    #: The record id of the SFT model that the parent descends from. None if the parent is the SFT model itself.
    sft: str | None = None
    #: Prompts that were used in this round or a later one are not used again.
    first: int = Field(1, ge=1)
    #: The digest of those used prompts, so that DVC sees them change.
    used: str | None = None
    #: The digest of the recorded prompts that the round takes, if it takes any.
    recorded: str | None = None


def load_round(root: Path) -> Round:
    """Read and validate the workspace's current round."""
    stored = read_yaml(root / ROUND_FILE).get("round", {})
    if isinstance(stored, dict):
        require_format(ROUND_FILE, stored.get("format"), 1)
    migrate_round(stored)
    return validate(Round, stored, ROUND_FILE)
