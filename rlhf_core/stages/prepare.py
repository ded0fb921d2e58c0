"""The `prepare` stage: turns raw files into token ids, and holds some prompts out."""

from pathlib import Path
from typing import Any

from .. import __version__
from ..config.params import Params
from ..datasets.preparation import prepare_data
from ..datasets.render.renderer import Renderer, load_tokenizer, unread_arguments
from ..errors import InputError
from ..models.files import find_model, local_path
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import starting_model


def starting_renderer(root: Path, params: Params) -> Renderer:
    """Return the renderer of the model that training starts from, with the chat template that the settings name."""
    template = None
    if params.model.chat_template:
        template = local_path(root, params.model.chat_template)
        if template is None:
            raise InputError(f"model.chat_template: there is no file {params.model.chat_template}.")
    folder = find_model(root, starting_model(params), "tokenizer")
    return Renderer(load_tokenizer(folder, template, params.model.template_args))


def require_training_prompts(params: Params, summary: dict[str, Any]) -> None:
    """Refuse a task that is to be trained on, if all its prompts are held out."""
    for name, task in params.tasks.items():
        if task.weight and not summary["prompts"]["tasks"][name]["train"]:
            raise InputError(
                f"tasks.{name}: every one of its prompts is held out, by its own split or by another task's, so none "
                "is left to train on. Add prompts, or set its weight to 0 to only evaluate it."
            )


def run(context: Context) -> None:
    """Prepare every kind of data."""
    params = context.params
    renderer = starting_renderer(context.root, params)
    for warning in unread_arguments(renderer.tokenizer, params.model.template_args):
        context.report.warn(warning)
    out = context.folder("data/prepared")
    summary = prepare_data(context.root, out, params.data, renderer, context.report, params.task_sources)
    require_training_prompts(params, summary)
    # The version is kept out of the data's own folders, where a new one would retrain everything.
    context.write_results({**summary, "version": __version__})
