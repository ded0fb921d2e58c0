"""Counting the episodes whose environment crashed or hung, and stopping a run that has too many."""

from collections import Counter, deque
from collections.abc import Sequence

from ..errors import RunError
from ..runtime.events import Reporter
from ..trajectories import Transcript

#: The share is taken over the last batch, or over this many episodes if that has fewer.
WINDOW = 64
#: Fewer failures than this may be bad luck, whatever their share.
FEWEST = 4
#: The characters of a turn that a message quotes.
QUOTED = 200


class Failures:
    def __init__(self, most_share: float, report: Reporter) -> None:
        self.most_share, self.report = most_share, report
        self._recent: deque[Transcript] = deque()

    def are_too_many(self, episodes: Sequence[Transcript]) -> bool:
        failed = sum(bool(each.problem) for each in episodes)
        return failed > self.most_share * len(episodes) and (failed >= FEWEST or not self.most_share)

    def _error(self) -> RunError:
        problems = Counter(each.problem for each in self._recent if each.problem)
        ((commonest, times),) = problems.most_common(1)
        example = next(each for each in self._recent if each.problem == commonest)
        turn = f" The last turn of one was: {example.messages[-1]['content'][-QUOTED:]!r}" if example.turns else ""
        return RunError(
            f"{problems.total()} of the last {len(self._recent)} episodes failed, and max_failed_episodes allows "
            f"{self.most_share:.0%}. {times} of them had this cause: {commonest}{turn}"
        )

    def _warn_of(self, episode: Transcript) -> None:
        if episode.problem:
            counted = "Such episodes are not scored. They count as `failed_episodes`, and `rlhf samples` shows them."
            self.report.warn_once(episode.ending, f"{episode.problem} {counted}")
        if episode.tool_error:
            shown = "The model is shown a tool's errors. See `bad_calls`."
            self.report.warn_once("tool error", f"{episode.tool_error} {shown}")
        if episode.left_out is not None:
            self.report.warn_once(
                "left out",
                "An episode was cut off because ppo.max_new_tokens, which counts observations too, had no room for "
                f"this one: {episode.left_out!r}",
            )

    def count(self, batch: Sequence[Transcript]) -> None:
        self._recent = deque([*self._recent, *batch], max(WINDOW, len(batch)))
        if self.are_too_many(self._recent):
            raise self._error()
        for each in batch:
            self._warn_of(each)
