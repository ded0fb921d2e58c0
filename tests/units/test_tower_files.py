"""The towers that a trained model gets back, under any names that `transformers` loads."""

import pytest
import torch
from model_kit import save_with_towers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rlhf_core.models.stored_weights import StoredWeights
from rlhf_core.models.towers import TOWERS_FILE, copy_towers


@pytest.mark.parametrize(
    ("architecture", "prefix", "stored_as"),
    [
        ("qwen3_5", "", ""),
        ("qwen3_vl", "", ""),
        ("gemma3", "", ""),
        ("gemma3", "vision_tower.", "vision_tower.vision_model."),  # as transformers 4 saved them
        ("gemma3", "vision_tower.", "model.vision_tower."),
    ],
)
def test_every_tensor_of_the_towers_is_copied(tmp_path, architecture, prefix, stored_as):
    source = save_with_towers(tmp_path / "source", architecture)
    tensors = {name.replace(prefix, stored_as): x for name, x in load_file(source / "model.safetensors").items()}
    save_file(tensors, source / "model.safetensors", metadata={"format": "pt"})
    assert not AutoModelForImageTextToText.from_pretrained(source, output_loading_info=True)[1]["missing_keys"]
    towers = {name: x for name, x in tensors.items() if "language_model" not in name and "lm_head" not in name}
    assert copy_towers(source, tmp_path).keys() == towers.keys()
    torch.testing.assert_close(load_file(tmp_path / TOWERS_FILE), towers, atol=0, rtol=0)


def test_text_weights_under_a_prefix_are_read_a_tensor_at_a_time(tmp_path):
    folder = save_with_towers(tmp_path)
    AutoConfig.from_pretrained(folder).get_text_config().save_pretrained(folder)
    whole = AutoModelForCausalLM.from_pretrained(folder)
    stored = StoredWeights(AutoModelForCausalLM.from_config(whole.config), folder)
    torch.testing.assert_close({name: stored.read([name]) for name in whole.state_dict()}, dict(whole.state_dict()))
