"""Runs git. Its commits leave the user's own changes, staged or not, as they are."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import RunError

#: The author of a commit on a machine where git has none configured.
_FALLBACK_AUTHOR = {"user.name": "rlhf", "user.email": "rlhf@localhost"}


def git(root: Path, *arguments: str, check: bool = True, index: Path | None = None) -> str:
    """Run a git command in the workspace, and return its output.

    With `check`, a failure raises `RunError`. `index` is an index file to use in place of the user's.
    """
    environment = {**os.environ, "GIT_LITERAL_PATHSPECS": "1", "GIT_TERMINAL_PROMPT": "0"}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)

    result = subprocess.run(
        ["git", *arguments],
        cwd=root,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        # If we are killed it finishes by itself, and leaves no lock behind.
        start_new_session=True,
    )
    if check and result.returncode:
        output = result.stderr or result.stdout
        raise RunError(f"git failed: {' '.join(output.split())}")
    return result.stdout.strip()


def head_commit(root: Path) -> str | None:
    """Return the hash of the present commit, or None before the first one."""
    return git(root, "rev-parse", "--quiet", "--verify", "HEAD", check=False) or None


def author_options(root: Path) -> list[str]:
    """Return git options that supply an author's name and email, where none is configured."""
    options = []
    for key, fallback in _FALLBACK_AUTHOR.items():
        if not git(root, "config", key, check=False):
            options += ["-c", f"{key}={fallback}"]
    return options


def tags(root: Path) -> set[str]:
    """Return the names of all tags."""
    return set(git(root, "tag", "--list").splitlines())


def commit_that_added(root: Path, path: str) -> str | None:
    """Return the hash of the latest commit that added a file, or None if HEAD does not have the file."""
    if not git(root, "ls-tree", "HEAD", "--", path, check=False):
        return None
    return git(root, "log", "--max-count=1", "--diff-filter=A", "--no-show-signature", "--format=%H", "--", path)


def untrack(root: Path, paths: Sequence[str], index: Path | None = None) -> None:
    """Remove these paths from git's index, and leave them on disk."""
    git(root, "rm", "-r", "--cached", "--force", "--quiet", "--ignore-unmatch", "--", *paths, index=index)


def commit_only(root: Path, paths: Sequence[str], dropped: Sequence[str], message: str) -> None:
    """Commit these paths as they are on disk, and untrack `dropped`.

    The commit is built in a temporary index, so whatever the user has staged stays staged and is not committed.
    """
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder) / "index"
        if head_commit(root):
            git(root, "read-tree", "HEAD", index=index)

        untrack(root, [*paths, *dropped], index)
        existing = [path for path in paths if (root / path).exists()]
        git(root, "add", "--force", "--", *existing, index=index)
        git(root, *author_options(root), "commit", "--quiet", "--allow-empty", "--message", message, index=index)
    match_head(root, paths)


def match_head(root: Path, paths: Sequence[str]) -> None:
    """Reset these paths in the user's index to HEAD, so that it shows what `commit_only` committed."""
    git(root, "reset", "--quiet", "HEAD", "--", *paths)
