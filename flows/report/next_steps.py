"""What happens next in a workspace, and what waits for someone to act."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_core.config.params import Params
from rlhf_core.rounds.history import SFT, last_run, name_of, tag_of
from rlhf_core.rounds.human_review import awaited_verdict
from rlhf_core.stage_inputs.model_locations import SFT_MODEL
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.storage.lineage import RECORD_FILE
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.inputs.judgement_snapshots import why_not_refreshed
from rlhf_core.workspace.rounds.steps import sft_has_changed, too_many_rejections

from ..comparisons import Evaluations
from .people import People, pairs_not_learnt


class Step(NamedTuple):
    text: str
    #: Whether it holds the work up, or puts the results in doubt.
    is_urgent: bool = False


def _why_stopped(root: Path, params: Params) -> str | None:
    """Say why no round would run now. Rejections are counted anew, since a rollback or an edit clears them."""
    if (root / SFT_MODEL / RECORD_FILE).exists() and (reason := sft_has_changed(root)):
        return reason
    if reason := too_many_rejections(root, params):
        return reason
    noted = last_run(root).stopped
    return None if noted and "rounds.stop_after_rejections" in noted else noted


def _rounds(evaluations: Evaluations, params: Params) -> Step:
    root, now = evaluations.root, evaluations.standing
    tag = tag_of(now.next_number)
    if waiting := awaited_verdict(root):
        return Step(waiting, True)
    if reason := _why_stopped(root, params):
        return Step(f"Rounds have stopped. {reason}", True)
    if evaluations.outcomes:
        return Step(f"`rlhf round` runs {tag}, whose candidate has to beat {name_of(now.champion)}.")
    if evaluations.of_stages:
        return Step("`rlhf export` hands a model over. `rlhf round` starts rounds, in which a gate chooses a champion.")
    return Step("`rlhf run` trains and evaluates the models.")


def _retractions(evaluations: Evaluations, people: People) -> Iterator[Step]:
    now = evaluations.standing
    tainted = {model for models in people.retracted.values() for model in models}
    if now.champion != SFT and tag_of(now.champion) in tainted:
        promoted = [number for number, each in evaluations.outcomes.items() if each.promoted and number >= now.first]
        clean = max((number for number in promoted if tag_of(number) not in tainted), default=SFT)
        way_back = f"`rlhf rollback {clean or 'sft'}` goes back to {name_of(clean)}, which has not."
        yield Step(f"The champion has learnt from judgements that are now retracted. {way_back}", True)
    elif folders := sorted(model for model in tainted if model.startswith("models/")):
        yield Step(f"These have learnt from judgements that are now retracted: {', '.join(folders)}.", True)


def _judgements(root: Path, params: Params) -> Iterator[Step]:
    if count := pairs_not_learnt(root, params):
        waiting = f"The reward model has not learnt from {count:,} judged {'pair' if count == 1 else 'pairs'}"
        if reason := why_not_refreshed(root, params):
            yield Step(f"{waiting}: {reason}.")
        else:
            yield Step(f"{waiting} yet. The next round or run trains it on them.")


def _stages(root: Path, metrics: Mapping[str, Any]) -> Iterator[Step]:
    states = freshness(root)
    for stage in STAGES:
        state = Journal(root, stage).progress().get("state")
        if state == "running":
            yield Step(f"The stage {stage} is running. `rlhf status` shows how far it is.")
        elif state in ("failed", "lost") and states.get(stage) != "done":
            yield Step(f"The stage {stage} has failed. `rlhf explain` says why.", True)
    if stale := [stage for stage, state in states.items() if state == "stale" and stage in metrics]:
        changed = f"Inputs have changed since these stages ran: {', '.join(stale)}."
        yield Step(f"{changed} Their earlier results are shown until they run again.")


def next_steps(evaluations: Evaluations, params: Params, metrics: Mapping[str, Any], people: People) -> list[Step]:
    """List what a reader should know or do next, the urgent things first."""
    root = evaluations.root
    steps = [_rounds(evaluations, params), *_retractions(evaluations, people)]
    if made := evaluations.outcomes.get(evaluations.standing.champion):
        steps += [Step(f"The champion's round warned: {warning}", True) for warning in made.warnings]
    steps += [Step(f"RL: {alarm['text']}", True) for alarm in metrics.get("ppo", {}).get("alarms", {}).values()]
    steps += [*_judgements(root, params), *_stages(root, metrics)]
    return sorted(steps, key=lambda step: not step.is_urgent)
