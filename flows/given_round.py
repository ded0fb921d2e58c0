"""The round of `rlhf round --candidate`, which puts a model that exists to the promotion gate and trains nothing."""

from pathlib import Path

from rlhf_core.config.files import Settings, load_settings
from rlhf_core.config.params import Params
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.rounds.gate import Check
from rlhf_core.rounds.history import Outcome, name_of, read_standing, tag_of
from rlhf_core.rounds.human_review import awaited_verdict, is_waiting
from rlhf_core.rounds.prompts import require_held_out
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.dvc import versioning
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_core.workspace.model_hashes import model_hash
from rlhf_core.workspace.model_names import open_model
from rlhf_core.workspace.rounds import given_candidate, steps
from rlhf_core.workspace.rounds.candidate_evaluation import evaluate_candidate
from rlhf_core.workspace.rounds.given_candidate import CANDIDATE, GivenCandidate, pending_candidate
from rlhf_core.workspace.rounds.stand_in import StandIn
from rlhf_core.workspace.rounds.user_checks import stages_that_read, user_check_stages
from rlhf_core.workspace.scoring_inputs import refresh_without_training, require_trained

from .messages import say, warn
from .pipeline import StageTasks
from .round_tasks import run_gate, run_in_workspace, run_task, run_user_checks, settle_line


def judge_given_model(root: Path, name: str | None, new_line: bool) -> Outcome | None:
    """Put the model `name` to the gate or, with None, go on with the one that this round was given earlier.

    Returns None if inputs were edited meanwhile, since the commit would then not hold what the gate read.
    """
    try:
        return _judge(root, name, new_line)
    except RlhfError:
        if not is_waiting(root):  # a model that cannot be judged must not hold up the rounds that train
            given_candidate.forget_candidate(root)
        raise


def _judge(root: Path, name: str | None, new_line: bool) -> Outcome | None:
    settings = refresh_without_training(root, say)
    params = settings.params
    for warning in run_task("check", steps.check_commit, root, settings):
        warn(warning)
    check_stages = user_check_stages(root, params)

    raw_data_stamps = versioning.raw_data_stamps(root)
    _bring_inputs_up_to_date(root, params)
    if versioning.raw_data_stamps(root) != raw_data_stamps:
        return None

    candidate = _begin_round(root, name, new_line)
    run_task("evaluate", evaluate_candidate, root, settings, candidate)
    user_checks = _run_user_checks(root, settings, check_stages)
    if load_settings(root).params != params:
        return None

    outcome = run_gate(root, params, user_checks, candidate)
    if params.rounds.gate.people and versioning.raw_data_stamps(root) == raw_data_stamps:
        versioning.add_raw_data(root)  # with the judgements that the verdict rests on
    return outcome


def _bring_inputs_up_to_date(root: Path, params: Params) -> None:
    """Run the stages that the gate needs. If one of them would have to train a model, refuse."""
    run_task("add raw data", versioning.add_raw_data, root)
    stages = StageTasks(root, ["reward"])
    stages.run("prepare")
    require_held_out(root)
    for stage in ("sft", "reward"):
        require_trained(root, params, stage)
        stages.run(stage)


def _begin_round(root: Path, name: str | None, new_line: bool) -> GivenCandidate:
    """Put the candidate and the champion in place."""
    pending = pending_candidate(root)
    if name is None:
        assert pending
        settle_line(root, new_line=False)
        versioning.track_model(root, CANDIDATE, pending.model)
        candidate = pending
    else:
        with open_model(root, name) as model:
            given_candidate.require_same_kind(root, name, model.folder)
            if not new_line:
                _require_no_other_verdict(root, pending, name, model.folder)
            settle_line(root, new_line)
            if given_candidate.has_other_template(root, model.folder):
                warn(f"{name} has another chat template than the SFT model. The candidate gets the SFT model's.")
            candidate = run_task("begin", given_candidate.take_in, root, name, model.folder)

    standing = read_standing(root)
    if standing.model:
        versioning.track_model(root, steps.CHAMPION, standing.model)
    say(f"{tag_of(candidate.round)} puts {candidate.name} to the gate, against {name_of(standing.champion)}.")
    return candidate


def _require_no_other_verdict(root: Path, pending: GivenCandidate | None, name: str, folder: Path) -> None:
    """Refuse to replace a candidate whose answers people are comparing."""
    awaited = awaited_verdict(root)
    if not awaited:
        return
    if pending is None or pending.source_hash != model_hash(root, name, folder):
        raise InputError(f"Another candidate is at the gate. {awaited}")


def _run_user_checks(root: Path, settings: Settings, check_stages: list[str]) -> list[Check]:
    """Run the user's checks. Those stages that read the trained model read the given one in its place."""
    if not check_stages:
        return []
    trained_stage = settings.params.rounds.candidate
    readers = stages_that_read(root, trained_stage).intersection(stages_up_to(root, check_stages))
    stand_in = StandIn(root, trained_stage, sorted(readers))

    def run(root: Path, stage: str) -> Path:
        if stage not in readers:
            return run_in_workspace(root, stage)
        run_task(stage, stand_in.run, stage, say)
        return stand_in.folder

    return run_user_checks(root, check_stages, STAGES, run)
