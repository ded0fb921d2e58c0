"""Counting the episodes whose environment crashed or hung, and stopping a run that has too many."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

from ..errors import RunError
from ..modeling.groups import Transcript

#: The share is taken over the last batch, or over this many episodes if that has fewer.
WINDOW = 64
#: Fewer failures than this may be bad luck, whatever their share.
FEWEST = 4


class Failures:
    def __init__(self, most_share: float, warn: Callable[[str], None]) -> None:
        self.most_share, self.warn = most_share, warn
        self._recent: deque[str | None] = deque()
        self._told: set[str] = set()

    def _tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self.warn(text)

    def are_too_many(self, problems: Sequence[str | None]) -> bool:
        failed = sum(map(bool, problems))
        return failed > self.most_share * len(problems) and (failed >= FEWEST or not self.most_share)

    def count(self, batch: Sequence[Transcript]) -> None:
        for each in batch:
            if each.problem:
                counted = (
                    "Such episodes are not scored. They count as `failed_episodes`, and `rlhf samples` shows them."
                )
                self._tell_once(each.ending, f"{each.problem} {counted}")
            if each.tool_error:
                self._tell_once("tool", f"{each.tool_error} The model is shown a tool's errors. See `bad_calls`.")
        self._recent = deque([*self._recent, *(each.problem for each in batch)], max(WINDOW, len(batch)))
        problems = Counter(filter(None, self._recent))
        failed, seen = problems.total(), len(self._recent)
        if self.are_too_many(self._recent):
            ((commonest, times),) = problems.most_common(1)
            raise RunError(
                f"{failed} of the last {seen} episodes failed, and max_failed_episodes allows {self.most_share:.0%}. "
                f"{times} of them had this cause: {commonest}"
            )
