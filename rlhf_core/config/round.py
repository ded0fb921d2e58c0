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
    format: Literal[1] = 1
    #: Seeds the round's sampling.
    number: int = Field(1, ge=1)
    #: The model that the round samples from and starts from.
    parent: str = "models/sft"
    #: The record id of the SFT model that the parent descends from. None where it is that model.
    sft: str | None = None
    #: The prompts of the rounds since this one are not used again. `used` is their digest, for DVC to see.
    first: int = Field(1, ge=1)
    used: str | None = None


def load_round(root: Path) -> Round:
    stored = read_yaml(root / ROUND_FILE).get("round", {})
    require_format(ROUND_FILE, isinstance(stored, dict) and stored.get("format"), 1)
    migrate_round(stored)
    return validate(Round, stored, ROUND_FILE)
