"""The `compare` job: one model answers the held-out prompts and the benchmarks.

Each model has a job of its own, so the models may differ in any way, and a result does not depend on the others.
"""

from dataclasses import replace

from ..config.round import Round
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..rounds.prompts import gate_prompts
from ..stage_inputs.context import Context
from ..stage_inputs.evaluation_requests import ANSWER, CompareRequest, GivenRewardLocations
from ..stage_inputs.requests import request_of
from .evaluation_results import model_metrics, sample_rows
from .evaluator import EvaluatedModel, Evaluator, rendered_by


def run(context: Context) -> None:
    """Write the model's metrics, and its scored answers."""
    request = request_of(context.locations, CompareRequest)
    request.model.require_unchanged()
    renderer = Renderer(load_tokenizer(request.model.folder))
    records = gate_prompts(context.root, Round(), context.params)
    if not request.reads_prepared_tokens:
        records = rendered_by(renderer, records)

    context = replace(context, locations=GivenRewardLocations(context.root, context.params, request.reward))
    model = EvaluatedModel(ANSWER, request.model.name, request.model.folder)
    evaluation = Evaluator(context, records, [model], renderer).run()

    request.model.require_unchanged()
    context.write_results(model_metrics(evaluation, ANSWER))
    context.write_samples(sample_rows(evaluation))
