"""The `evaluate_ppo` and `evaluate_dpo` stages: compare a trained policy with its baseline.

Both answer the held-out prompts with the same seeds, and the benchmarks. In a later round, the champion does too.
"""

from pathlib import Path
from typing import Any

from ..config.round import Round
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..rounds.evaluations import algorithm_of, with_gains_and_ids
from ..rounds.prompts import gate_prompts
from ..runtime.command_files import command_hash
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import SFT_MODEL
from ..storage.lineage import read_record, record_id
from .evaluation_results import model_metrics, sample_rows
from .evaluator import EvaluatedModel, Evaluator

NOTHING_HELD_OUT = (
    "Skipped, because no prompts are held out. That takes data.held_out above 0, and at least two prompts."
)


def run(context: Context) -> None:
    """Have each model answer the held-out prompts and the benchmarks, and write the metrics and the answers."""
    trained_stage = context.stage.removeprefix("evaluate_")
    if not context.uses:
        _skip(context, f"Skipped, because {trained_stage} was.")
        return

    this_round = context.round
    if not (context.is_in_round or context.locations.is_ppo_round):
        this_round = Round()  # outside a round, a model is measured as in a first one
    records = gate_prompts(context.root, this_round, context.params)
    if not records and not context.params.evaluate.benchmarks:
        _skip(context, NOTHING_HELD_OUT)
        return

    trained = context.root / "models" / trained_stage
    baseline = context.root / context.uses["reference"].source.name
    models = [EvaluatedModel("baseline", "the baseline", baseline), EvaluatedModel("policy", "the new model", trained)]
    if this_round.parent != SFT_MODEL:
        models.append(EvaluatedModel("champion", "the champion", context.root / this_round.parent))

    renderer = Renderer(load_tokenizer(context.root / SFT_MODEL))
    evaluation = Evaluator(context, records, models, renderer).run()

    metrics = {model.name: model_metrics(evaluation, model.name) for model in models}
    # The new model's metrics are at the top level, and those of the others are under their names.
    results = metrics.pop("policy")
    results["prompts"] = len(records)
    results["algorithm"] = algorithm_of(read_record(trained))
    results["baseline_model"] = context.uses["reference"].source.name.removeprefix("models/")
    for model in models:
        if read_record(model.folder):  # `ppo.start` may name a model that no stage made
            results[f"{model.name}_id"] = record_id(model.folder)
    results |= metrics

    rows = sample_rows(evaluation)
    environment = _shared_environment(context, trained)
    context.write_results(with_gains_and_ids(results, rows, context.inputs, environment, context.tasks))
    context.write_samples(rows)


def _skip(context: Context, note: str) -> None:
    context.report.note(note)
    context.write_results({"skipped": True})
    context.write_samples([])


def _shared_environment(context: Context, trained: Path) -> list[Any] | None:
    """Return the name and the hash of `ppo.environment` or `ppo.agent`, if a task plays it."""
    agent = context.params.ppo.agent
    if agent and any(task.agent == agent for task in context.tasks):
        return [agent, command_hash(context.root, agent)]

    name = context.params.ppo.environment
    if not name or all(task.environment != name for task in context.tasks):
        return None
    inputs = read_record(trained).get("inputs", {})
    return [name, inputs.get("data/links/ppo_environment")]
