"""The `sft` stage: supervised fine-tuning, with a loss on the answers only."""

from collections.abc import Sequence
from pathlib import Path

from ..algorithms.objectives import LanguageModelling
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..models.files import find_model
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import SFT_MODEL, starting_model
from ..training.export import copy_weights, publish_policy, write_generation_files
from ..training.supervised_loop import infer_all, summarise, train
from ..trajectories import Group
from ..workers.remote import RemoteModel
from ..workers.specs import LossTask, TrainingExample
from .prepare import starting_renderer

#: The most held-out rows that the final loss is measured on.
EVALUATED_ROWS = 1000


def imitation_task(groups: list[Group]) -> LossTask:
    """Make the task of predicting each answer's tokens."""
    tokens = sum(group.trained_tokens for group in groups)
    return LossTask(LanguageModelling(tokens), [TrainingExample(group) for group in groups])


def _task(records: list[PreparedRow]) -> LossTask:
    return imitation_task([record.group for record in records])


def _held_out_loss(context: Context, policy: RemoteModel, records: Sequence[PreparedRow]) -> float:
    groups = [record.group for record in records]
    outputs = infer_all(context, policy, groups, "evaluating")
    log_prob = sum(float(answers[0].tokens.sum()) for answers in outputs)
    return -log_prob / sum(group.trained_tokens for group in groups)


def _use_given_model(context: Context, source: Path, renderer: Renderer) -> None:
    name = context.params.sft.from_
    context.report.note(f"Using {name} as it is.")
    folder = context.folder(SFT_MODEL)
    copy_weights(source, folder)
    write_generation_files(folder, renderer)
    context.write_record(SFT_MODEL, given=name)
    context.write_results({"steps": 0}, [])


def run(context: Context) -> None:
    """Fine-tune the base model, or copy the model that `sft.from` names."""
    settings = context.params.sft
    source = find_model(context.root, starting_model(context.params))
    renderer = starting_renderer(context.root, context.params)
    if settings.from_:
        _use_given_model(context, source, renderer)
        return

    data = context.training_data("sft")
    held_out = context.held_out("sft", EVALUATED_ROWS)
    policy = context.start()["policy"]
    history = train(context, policy, settings, data, _task)

    metrics = summarise(history)
    if held_out:
        metrics["held_out_loss"] = _held_out_loss(context, policy, held_out)
    publish_policy(context, policy, SFT_MODEL, source, renderer)
    context.write_results(metrics, history)
