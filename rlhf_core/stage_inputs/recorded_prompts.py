"""The snapshot of the recorded conversations that the present round takes as prompts.

Only the round's own stage may become stale when it changes, so no stage names it as a dependency. Its digest stands in
what that stage depends on already: `data/round.yaml` for `rollout`, and the snapshot of the round for `ppo`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..config.round import ROUND_FILE, load_round
from ..config.tasks import UNNAMED
from ..config.yaml_files import read_yaml, write_yaml
from ..feedback.events import digest
from .snapshots import PPO_ROUND, read_snapshot, write_snapshot

RECORDED_PROMPTS = "data/links/recorded_prompts"
#: The stage that a round's candidate comes from.
Candidate = Literal["dpo", "ppo"]


@dataclass(frozen=True)
class RecordedPrompts:
    """Recorded prompts, each named by the id of a reply to it, and the task that they join."""

    task: str = UNNAMED
    reply_ids: tuple[str, ...] = ()


NO_RECORDED_PROMPTS = RecordedPrompts()


def read_recorded_prompts(root: Path, candidate: Candidate) -> RecordedPrompts:
    """Return the recorded prompts of the present round, or none if its candidate comes from the other stage."""
    items = read_snapshot(root, RECORDED_PROMPTS)
    if not items or not _digest_in_inputs(root, candidate):
        return NO_RECORDED_PROMPTS
    return RecordedPrompts(items[0].removeprefix("task="), tuple(items[1:]))


def _digest_in_inputs(root: Path, candidate: Candidate) -> str | None:
    if candidate == "dpo":
        return load_round(root).recorded
    return next(iter(read_snapshot(root, PPO_ROUND)[2:]), None)


def write_recorded_prompts(root: Path, candidate: Candidate, prompts: RecordedPrompts) -> None:
    """Write the snapshot, and put its digest into the inputs of the candidate's stage alone."""
    items = []
    if prompts.reply_ids:
        items = [f"task={prompts.task}", *prompts.reply_ids]

    document = read_yaml(root / ROUND_FILE)
    document["round"].pop("recorded", None)
    ppo_round = read_snapshot(root, PPO_ROUND)[:2]
    if items and candidate == "dpo":
        document["round"]["recorded"] = digest(items)
    elif items:
        ppo_round.append(digest(items))

    # The digests come first: after a kill, the stage is stale and the snapshot is mended by the next run.
    write_yaml(root / ROUND_FILE, document)
    write_snapshot(root, PPO_ROUND, ppo_round)
    write_snapshot(root, RECORDED_PROMPTS, items)
