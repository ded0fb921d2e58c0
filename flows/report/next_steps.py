"""Lists what happens next in a workspace, and what waits for someone to act."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_core.config.params import Params
from rlhf_core.errors import InputError
from rlhf_core.feedback.conversations import open_conversations
from rlhf_core.rounds.history import last_run, name_of, tag_of
from rlhf_core.rounds.human_review import awaited_verdict
from rlhf_core.stage_inputs.model_locations import SFT_MODEL
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.storage.lineage import RECORD_FILE, recorded_batches
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.inputs.judgement_snapshots import why_not_refreshed
from rlhf_core.workspace.rounds.steps import CHAMPION, sft_has_changed, too_few_prompts, too_many_rejections

from ..comparisons import Evaluations
from ..results import rl_alarms
from ..retractions import rollback_advice
from .people import FeedbackSummary, count_pairs_not_learnt


class NextStep(NamedTuple):
    """One item under "What happens next"."""

    text: str
    #: Whether it holds the work up, or puts the results in doubt.
    is_urgent: bool = False


def _why_rounds_are_stopped(root: Path, params: Params) -> str | None:
    """Return why no round would run now. Each cause is checked anew, since a rollback or an edit may have ended it."""
    if (root / SFT_MODEL / RECORD_FILE).exists():
        reason = sft_has_changed(root)
        if reason:
            return reason

    reason = too_many_rejections(root, params)
    if reason:
        return reason

    # Counting the fresh prompts reads all of them, so it is done only after a run has stopped.
    if last_run(root).stopped and (root / "data/prepared/prompts").exists():
        try:
            return too_few_prompts(root, params)
        except InputError as error:  # the next round would fail with it
            return str(error)
    return None


def _step_for_rounds(evaluations: Evaluations, params: Params) -> NextStep:
    """Return what holds the rounds up, or else the command to run next."""
    waiting = awaited_verdict(evaluations.root)
    if waiting:
        return NextStep(waiting, is_urgent=True)

    reason = _why_rounds_are_stopped(evaluations.root, params)
    if reason:
        return NextStep(f"Rounds have stopped. {reason}", is_urgent=True)

    if evaluations.outcomes:
        next_round = tag_of(evaluations.standing.next_number)
        champion = name_of(evaluations.standing.champion)
        return NextStep(f"`rlhf round` runs {next_round}, whose candidate has to beat {champion}.")
    if evaluations.of_stages:
        return NextStep(
            "`rlhf export` hands a model over. `rlhf round` starts rounds, in which a gate chooses a champion."
        )
    return NextStep("`rlhf run` trains and evaluates the models.")


def _steps_for_retractions(evaluations: Evaluations, feedback: FeedbackSummary) -> Iterator[NextStep]:
    """Yield a warning if the champion, or else any model in `models/`, has learnt from retracted judgements."""
    affected = set()
    for models in feedback.retracted.values():
        affected.update(models)

    if tag_of(evaluations.standing.champion) in affected:
        advice = rollback_advice(evaluations.root, feedback.retracted)
        text = f"The champion has learnt from judgements that are now retracted. {advice}, which has not."
        yield NextStep(text, is_urgent=True)
        return

    folders = sorted(model for model in affected if model.startswith("models/"))
    if folders:
        text = f"These have learnt from judgements that are now retracted: {', '.join(folders)}."
        yield NextStep(text, is_urgent=True)


def _steps_for_retracted_users(root: Path) -> Iterator[NextStep]:
    """Yield a warning if the champion has learnt from recorded conversations that are now erased."""
    with open_conversations(root) as conversations:
        batches = conversations.retracted_batches()
    if batches & recorded_batches(root / CHAMPION):
        advice = rollback_advice(root, batches=batches)
        text = f"The champion has learnt from conversations that are now retracted. {advice}, which has not."
        yield NextStep(text, is_urgent=True)


def _steps_for_warnings(evaluations: Evaluations, metrics: Mapping[str, Any]) -> Iterator[NextStep]:
    """Yield the warnings of the champion's round, and the signs of collapse in RL."""
    outcome = evaluations.outcomes.get(evaluations.standing.champion)
    if outcome:
        for warning in outcome.warnings:
            yield NextStep(f"The champion's round warned: {warning}", is_urgent=True)

    for alarm in rl_alarms(metrics).values():
        yield NextStep(f"RL: {alarm['text']}", is_urgent=True)


def _steps_for_new_judgements(root: Path, params: Params) -> Iterator[NextStep]:
    """Yield a note if there are judged pairs that the reward model has not learnt from."""
    count = count_pairs_not_learnt(root, params)
    if not count:
        return

    noun = "pair" if count == 1 else "pairs"
    opening = f"The reward model has not learnt from {count:,} judged {noun}"
    reason = why_not_refreshed(root, params)
    if reason:
        yield NextStep(f"{opening}: {reason}.")
    else:
        yield NextStep(f"{opening} yet. The next round or run trains it on them.")


def _steps_for_stages(root: Path, metrics: Mapping[str, Any]) -> Iterator[NextStep]:
    """Yield a note for each stage that is running or has failed, and one for those whose results are out of date."""
    dvc_states = freshness(root)
    for stage in STAGES:
        run_state = Journal(root, stage).progress().get("state")
        if run_state == "running":
            yield NextStep(f"The stage {stage} is running. `rlhf status` shows how far it is.")
        elif run_state in ("failed", "lost") and dvc_states.get(stage) != "done":
            yield NextStep(f"The stage {stage} has failed. `rlhf explain` says why.", is_urgent=True)

    stale = [stage for stage, state in dvc_states.items() if state == "stale" and stage in metrics]
    if stale:
        yield NextStep(
            f"Inputs have changed since these stages ran: {', '.join(stale)}. "
            "Their earlier results are shown until they run again."
        )


def next_steps(
    evaluations: Evaluations, params: Params, metrics: Mapping[str, Any], feedback: FeedbackSummary
) -> list[NextStep]:
    """List what a reader should know or do next, with the urgent things first."""
    steps = [
        _step_for_rounds(evaluations, params),
        *_steps_for_retractions(evaluations, feedback),
        *_steps_for_retracted_users(evaluations.root),
        *_steps_for_warnings(evaluations, metrics),
        *_steps_for_new_judgements(evaluations.root, params),
        *_steps_for_stages(evaluations.root, metrics),
    ]
    return sorted(steps, key=lambda step: step.is_urgent, reverse=True)
