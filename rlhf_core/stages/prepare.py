"""The `prepare` stage: turns raw files into token ids, and holds some prompts out."""

from pathlib import Path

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


def run(context: Context) -> None:
    """Prepare every kind of data."""
    renderer = starting_renderer(context.root, context.params)
    for warning in unread_arguments(renderer.tokenizer, context.params.model.template_args):
        context.report.warn(warning)
    summary = prepare_data(context.root, context.folder("data/prepared"), context.params.data, renderer, context.report)
    # The version is kept out of the data's own folders, where a new one would retrain everything.
    context.write_results({**summary, "version": __version__})
