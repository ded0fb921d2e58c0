"""Finds out which model is the champion, without taking a lock or reading `models/champion`.

A promotion replaces that folder file by file. The record of rounds changes at once, and names the champion's files by
their hash. So a model and its name are always read together.
"""

from dataclasses import dataclass
from pathlib import Path

from ..rounds.history import SFT, Standing, outcome_path, read_standing, tag_of
from ..workspace.git import commit_that_added, git


@dataclass(frozen=True)
class Champion:
    """A model that has been promoted or rolled back to."""

    #: As commands take it: `round-0003` or `sft`.
    name: str
    #: DVC's hash of its folder. The SFT model has none until it is rolled back to.
    md5: str | None


def _champion_of(standing: Standing) -> Champion:
    name = "sft" if standing.champion == SFT else tag_of(standing.champion)
    if standing.model is None:
        return Champion(name, None)
    return Champion(name, standing.model["md5"])


class ChampionReader:
    """Reads a workspace's champion. It asks git only about one that it has not seen committed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._committed: Champion | None = None

    def read(self) -> Champion:
        """Return the champion. A promotion counts once it is committed, since a round killed before that is undone."""
        standing = read_standing(self.root)
        champion = _champion_of(standing)
        if standing.champion == SFT or champion == self._committed:
            return champion

        git(self.root, "rev-parse", "--git-dir")  # raises if git cannot answer, which must not pass for a no
        if not commit_that_added(self.root, outcome_path(standing.champion)):
            return _champion_of(read_standing(self.root, before=standing.champion))
        self._committed = champion
        return champion
