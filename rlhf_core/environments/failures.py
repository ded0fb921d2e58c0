"""Counts the episodes whose environment or agent crashed or hung, and stops a run that has too many of them."""

from collections import Counter, deque
from collections.abc import Sequence

from ..errors import RunError
from ..runtime.events import Reporter
from ..trajectories import Transcript

#: The share of failures is taken over the last batch, or over this many episodes if the batch is smaller.
WINDOW = 64
#: Fewer failures than this may be bad luck, whatever their share.
FEWEST_FAILURES = 4
#: The error message quotes this many characters of a turn.
QUOTED_CHARACTERS = 200


class FailureCounter:
    """Tracks the recent episodes of a run, and enforces `max_failed_episodes`."""

    def __init__(self, max_share: float, report: Reporter) -> None:
        self.max_share = max_share
        self.report = report
        self._recent: deque[Transcript] = deque()

    def count(self, batch: Sequence[Transcript]) -> None:
        """Record a batch, and warn once about each kind of trouble. Raises `RunError` if too many have failed."""
        self._recent = deque([*self._recent, *batch], maxlen=max(WINDOW, len(batch)))
        if self.are_too_many(self._recent):
            raise self._error()
        for episode in batch:
            self._warn_about(episode)

    def are_too_many(self, episodes: Sequence[Transcript]) -> bool:
        """Return whether too many of these episodes have failed. If the allowed share is 0, one is too many."""
        failed = [episode for episode in episodes if episode.problem]
        if self.max_share and len(failed) < FEWEST_FAILURES:
            return False
        return len(failed) > self.max_share * len(episodes)

    def _error(self) -> RunError:
        """Build the error that stops the run. It gives the two commonest causes, and an example of the first."""
        problems = Counter(episode.problem for episode in self._recent if episode.problem)
        commonest, times = problems.most_common(1)[0]
        message = (
            f"{problems.total()} of the last {len(self._recent)} episodes failed, and max_failed_episodes allows "
            f"{self.max_share:.0%}. {times} of them had this cause: {commonest}"
        )

        example = next(episode for episode in self._recent if episode.problem == commonest)
        if example.turns:
            last_turn = example.messages[-1]["content"]
            message += f" The last turn of one was: {last_turn[-QUOTED_CHARACTERS:]!r}"
        if len(problems) > 1:
            second, times = problems.most_common(2)[1]
            message += f"\n{times} had this cause: {second}"
        return RunError(message)

    def _warn_about(self, episode: Transcript) -> None:
        if episode.problem:
            advice = "Such episodes are not scored. They count as `failed_episodes`, and `rlhf samples` shows them."
            self.report.warn_once(episode.ending, f"{episode.problem} {advice}")
        if episode.tool_error:
            advice = "The model is shown a tool's errors. See `bad_calls`."
            self.report.warn_once("tool error", f"{episode.tool_error} {advice}")
        if episode.left_out is not None:
            self.report.warn_once(
                "left out",
                "An episode was cut off because max_new_tokens, which counts observations too, had no room for "
                f"this one: {episode.left_out!r}",
            )
