"""Checks the model that `ppo.start` names, where that is not one of the pipeline's own."""

from collections.abc import Callable
from pathlib import Path

from ..config.params import Params
from ..config.ppo import OWN_STARTS
from ..datasets.render.renderer import load_tokenizer
from ..errors import InputError
from ..models.building import model_class
from ..models.files import load_config


def check_start(root: Path, params: Params, sft_folder: Path, warn: Callable[[str], None]) -> None:
    """Refuse a start that is no language model, or that would read the prepared prompts' tokens as other text."""
    name = params.ppo.start
    folder = root / f"models/{name}"
    if name in OWN_STARTS or not folder.exists():  # DVC does not run the stage without it
        return

    where = f"ppo.start: {name}"
    config = load_config(folder, where)
    if any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise InputError(f"{where}: it is a reward model, and cannot write answers.")
    model_class(config, "policy", where)

    tokenizer = load_tokenizer(folder)
    sft_tokenizer = load_tokenizer(sft_folder)
    if tokenizer.get_vocab() != sft_tokenizer.get_vocab():
        raise InputError(
            f"{where}: it has another tokenizer than the SFT model, whose tokens the prepared prompts are in. "
            "To prepare them for this model, name its folder or its name on the hub in sft.from, with ppo.start: sft."
        )
    templates = {str(own.chat_template) for own in (tokenizer, sft_tokenizer) if own.chat_template}
    if len(templates) > 1 and not params.model.chat_template:
        warn(f"{where} has another chat template than the SFT model. RL uses the SFT model's.")
