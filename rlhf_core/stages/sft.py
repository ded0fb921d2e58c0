"""Supervised fine-tuning, on the answers only."""

from ..algorithms.objectives import LanguageModelling
from ..models.files import find_model
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import SFT_MODEL, starting_model
from ..training.export import copy_weights, publish_policy, write_generation_files
from ..training.supervised_loop import fit, infer_all, summary
from ..trajectories import Group
from ..workers.specs import LossTask, TrainingExample
from .prepare import starting_renderer

#: Held-out rows that the final loss is measured on, at most.
EVALUATED_ROWS = 1000


def imitation(groups: list[Group]) -> LossTask:
    return LossTask(
        LanguageModelling(sum(group.trained_tokens for group in groups)), [TrainingExample(group) for group in groups]
    )


def run(context: Context) -> None:
    settings = context.params.sft
    source = find_model(context.root, starting_model(context.params))
    renderer = starting_renderer(context.root, context.params)
    if settings.from_:
        context.report.note(f"Using {settings.from_} as it is.")
        copy_weights(source, context.folder(SFT_MODEL))
        write_generation_files(context.folder(SFT_MODEL), renderer)
        context.write_record(SFT_MODEL, given=settings.from_)
        context.write_results({"steps": 0}, [])
        return

    data, held_out = context.training_data("sft"), context.held_out("sft", EVALUATED_ROWS)
    policy = context.start()["policy"]
    history = fit(context, policy, settings, data, lambda records: imitation([record.group for record in records]))
    metrics = summary(history)
    if groups := [record.group for record in held_out]:
        total = sum(float(outputs[0].tokens.sum()) for outputs in infer_all(context, policy, groups, "evaluating"))
        metrics["held_out_loss"] = -total / sum(group.trained_tokens for group in groups)
    publish_policy(context, policy, SFT_MODEL, source, renderer)
    context.write_results(metrics, history)
