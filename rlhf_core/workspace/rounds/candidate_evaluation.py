"""Evaluates a round's given candidate. The results lie beside those of the stages, as `evaluate_candidate`."""

import json
from pathlib import Path

from ...config.files import Settings
from ...config.round import Round
from ...config.yaml_files import write_atomically
from ...rounds.history import GIVEN, SFT, read_standing
from ...stage_inputs.evaluation_requests import CANDIDATE_SAMPLES, CandidateRequest
from ...stage_inputs.model_locations import SFT_MODEL
from ...storage.runs import digest_of
from ..dvc.scorer_hashes import scorer_hashes
from ..generation_rewards import episode_hashes
from ..scoring_inputs import evaluation_stage, tasks_of
from ..side_jobs import run_side_job, side_job_inputs
from .given_candidate import CANDIDATE, GivenCandidate
from .steps import CHAMPION

JOB = f"evaluate_{GIVEN}"
METRICS = f"metrics/{JOB}.json"


def round_of_given_model(root: Path) -> Round:
    """Describe the next round. It is not written to `data/round.yaml`, where it would make the stages stale."""
    standing = read_standing(root)
    parent = SFT_MODEL if standing.champion == SFT else CHAMPION
    return Round(number=standing.next_number, first=standing.first, parent=parent)


def _is_evaluated(root: Path, inputs_id: str) -> bool:
    if not (root / METRICS).exists() or not (root / CANDIDATE_SAMPLES).exists():
        return False
    return json.loads((root / METRICS).read_bytes()).get("inputs_id") == inputs_id


def evaluate_candidate(root: Path, settings: Settings, candidate: GivenCandidate) -> None:
    """Have the candidate, the champion and the SFT model answer, unless they have done so with the same inputs."""
    params = settings.params
    stage = evaluation_stage([root / CANDIDATE], params.rounds.candidate)
    request = CandidateRequest(round=round_of_given_model(root), tasks=tasks_of(params, stage))

    inputs = scorer_hashes(root, f"evaluate_{stage}")
    inputs["models"] = [candidate.model, read_standing(root).model]
    inputs["environments"] = episode_hashes(root, request.tasks)
    inputs_id = digest_of(side_job_inputs(JOB, request, settings, inputs))
    if _is_evaluated(root, inputs_id):
        return

    (root / METRICS).unlink(missing_ok=True)
    (root / CANDIDATE_SAMPLES).parent.mkdir(exist_ok=True)
    metrics = run_side_job(root, JOB, request, settings, inputs, {CANDIDATE_SAMPLES: root / CANDIDATE_SAMPLES})
    write_atomically(root / METRICS, json.dumps({**metrics, "inputs_id": inputs_id}, indent=2) + "\n")
