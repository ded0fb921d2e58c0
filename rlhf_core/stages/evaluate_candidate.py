"""The `evaluate_candidate` job: evaluates a round's given model just as a trained candidate is evaluated."""

from dataclasses import replace

from ..stage_inputs.context import Context
from ..stage_inputs.evaluation_requests import CandidateRequest
from ..stage_inputs.requests import request_of
from . import evaluate


def run(context: Context) -> None:
    """Evaluate `models/candidate` in the request's round. `data/round.yaml` stays that of the stages."""
    request = request_of(context.locations, CandidateRequest)
    evaluate.run(replace(context, round=request.round, is_in_round=True))
