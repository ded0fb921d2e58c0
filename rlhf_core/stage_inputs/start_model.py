"""Checks the model that `ppo.start` names, where that is not one of the pipeline's own."""

from collections.abc import Callable
from pathlib import Path

from ..config.params import Params
from ..config.ppo import OWN_STARTS
from ..datasets.render.renderer import load_tokenizer
from ..errors import InputError
from ..models.given_models import architecture_differences, require_language_model
from .model_locations import SFT_MODEL, ModelLocations


def _require_same_architecture(where: str, folder: Path, sft_folder: Path) -> None:
    """Refuse a round's start that the gate could not evaluate, on the workers that it shares with the SFT model."""
    differing = architecture_differences(folder, sft_folder)
    if differing:
        raise InputError(
            f"{where}: a round's candidate needs the SFT model's architecture, and its config differs in "
            f"{', '.join(differing)}. Name it in sft.from, and run `rlhf round --new-line`."
        )


def check_start(root: Path, params: Params, sft_folder: Path, warn: Callable[[str], None]) -> None:
    """Refuse a start that is no language model, or that would read the prepared prompts' tokens as other text."""
    name = params.ppo.start
    folder = root / f"models/{name}"
    if name in OWN_STARTS or not folder.exists():  # DVC does not run the stage without it
        return

    where = f"ppo.start: {name}"
    require_language_model(folder, where)

    tokenizer = load_tokenizer(folder)
    sft_tokenizer = load_tokenizer(sft_folder)
    if tokenizer.get_vocab() != sft_tokenizer.get_vocab():
        raise InputError(
            f"{where}: it has another tokenizer than the SFT model, whose tokens the prepared prompts are in. "
            "To prepare them for this model, name its folder or its name on the hub in sft.from, with ppo.start: sft."
        )
    if ModelLocations(root, params).is_ppo_round:
        _require_same_architecture(where, folder, sft_folder)

    # The samplers render episodes with their own model's template. Before SFT has run, its template is not final.
    plays_episodes = any(task.has_episodes for task in params.rl_tasks)
    if plays_episodes and sft_folder == root / SFT_MODEL and tokenizer.chat_template != sft_tokenizer.chat_template:
        raise InputError(
            f"{where}: episodes need the SFT model's chat template, and it has another. "
            "Name it in sft.from, with ppo.start: sft."
        )
    templates = {str(own.chat_template) for own in (tokenizer, sft_tokenizer) if own.chat_template}
    if len(templates) > 1 and not params.model.chat_template:
        warn(f"{where} has another chat template than the SFT model. RL uses the SFT model's.")
