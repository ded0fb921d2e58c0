"""Commits and tags that leave the user's own changes, staged or not, as they are."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import RunError


def git(root: Path, *arguments: str, check: bool = True, index: Path | None = None) -> str:
    environment = {**os.environ, "GIT_LITERAL_PATHSPECS": "1", "GIT_TERMINAL_PROMPT": "0"}
    result = subprocess.run(
        ["git", *arguments],
        cwd=root,
        env=environment | ({"GIT_INDEX_FILE": str(index)} if index else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        # If we are killed it finishes by itself, and leaves no lock behind.
        start_new_session=True,
    )
    if check and result.returncode:
        raise RunError(f"git failed: {' '.join((result.stderr or result.stdout).split())}")
    return result.stdout.strip()


def identity(root: Path) -> list[str]:
    """Return git options that supply an author's name and email, where none is configured."""
    fallbacks = {"user.name": "rlhf", "user.email": "rlhf@localhost"}
    unset = [key for key in fallbacks if not git(root, "config", key, check=False)]
    return [part for key in unset for part in ("-c", f"{key}={fallbacks[key]}")]


def tags(root: Path) -> set[str]:
    return set(git(root, "tag", "--list").splitlines())


def commit_that_added(root: Path, path: str) -> str | None:
    if not git(root, "ls-tree", "HEAD", "--", path, check=False):
        return None
    return git(root, "log", "--max-count=1", "--diff-filter=A", "--no-show-signature", "--format=%H", "--", path)


def untrack(root: Path, paths: Sequence[str], index: Path | None = None) -> None:
    git(root, "rm", "-r", "--cached", "--force", "--quiet", "--ignore-unmatch", "--", *paths, index=index)


def commit_only(root: Path, paths: Sequence[str], dropped: Sequence[str], message: str) -> None:
    """Commit these paths as they are on disk, and untrack `dropped`. A temporary index spares what the user staged."""
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder) / "index"
        if git(root, "rev-parse", "--quiet", "--verify", "HEAD", check=False):
            git(root, "read-tree", "HEAD", index=index)
        untrack(root, [*paths, *dropped], index)
        git(root, "add", "--force", "--", *(path for path in paths if (root / path).exists()), index=index)
        git(root, *identity(root), "commit", "--quiet", "--allow-empty", "--message", message, index=index)
    match_head(root, paths)


def match_head(root: Path, paths: Sequence[str]) -> None:
    """Reset these paths in the user's index to HEAD, so that it shows what `commit_only` committed."""
    git(root, "reset", "--quiet", "HEAD", "--", *paths)
