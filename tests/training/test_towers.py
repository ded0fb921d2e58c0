"""A model with a vision tower trains its text part, and is published whole."""

import pytest
import torch
from model_kit import save_model, save_with_towers
from safetensors.torch import load_file, save_file
from tokenizer_kit import TURN_START, tiny_tokenizer
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, GenerationConfig
from workspace_kit import curve, weights

from rlhf_core.config.files import update_settings
from rlhf_core.workers.conversation import Conversation

from .test_weights import alone, log_probs

SHORT = {"sft.max_steps": 2, "reward.max_steps": 1, "ppo": {"steps": 2, "rollout_batch_size": 4}}


def towers(folder):
    text = ("language_model", "lm_head", "score")
    return {name: tensor for name, tensor in weights(folder).items() if not any(part in name for part in text)}


@pytest.mark.parametrize(
    ("architecture", "stages", "settings"),
    [
        ("qwen3_5", ["sft", "reward"], {"precision": "bf16"}),
        ("qwen3_vl", ["sft"], {"roles.policy.zero_stage": 3}),
        ("gemma3", ["sft", "reward", "ppo"], {"sft.lora": {"rank": 2, "quantize": "nf4"}}),
    ],
)
@pytest.mark.actors
def test_the_text_part_learns_and_the_towers_are_unchanged(workers, root, tmp_path, architecture, stages, settings):
    start = save_with_towers(tmp_path / "start", architecture)
    if architecture == "qwen3_5":  # published ones hold a head that transformers does not build
        file = start / "model.safetensors"
        save_file(load_file(file) | {"mtp.fc.weight": torch.rand(4, 4)}, file, metadata={"format": "pt"})
    update_settings(root, {"model.name": str(start), **SHORT})
    workers.run(root, *stages, settings=settings)
    assert len(towers(start)) >= 20 and curve(root, "sft", "loss")[1] < curve(root, "sft", "loss")[0]
    for stage in stages:
        folder = root / "models" / stage
        torch.testing.assert_close(towers(folder), towers(start), atol=0, rtol=0)
        auto = AutoModelForSequenceClassification if stage == "reward" else AutoModelForImageTextToText
        assert not auto.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
        assert (folder / "preprocessor_config.json").exists()
    whole = AutoModelForImageTextToText.from_pretrained(root / "models/sft", dtype=torch.float32)
    torch.testing.assert_close(log_probs(workers.load(root / "models/sft")), alone(whole), atol=1e-4, rtol=0)


def test_a_stop_token_that_only_the_generation_config_names_ends_answers(workers, root, tmp_path):
    """The model says that token first, whatever it is asked."""
    folder, stop = save_model(tmp_path / "stops", "qwen2"), tiny_tokenizer().convert_tokens_to_ids(TURN_START)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"].fill_(100.0)
    tensors["lm_head.weight"].zero_()[stop] = 1.0
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    GenerationConfig(eos_token_id=[tiny_tokenizer().eos_token_id, stop]).save_pretrained(folder)
    written = []
    Conversation(folder, 8, 0, None).answer("Hi", written.append)
    assert "".join(written) == ""
    settings = {
        "sft.from": str(folder),
        "reward.from": "letters.py:share_of_a",
        "ppo.algorithm": "grpo",
        "ppo.steps": 1,
    }
    workers.run(root, "sft", "reward", "ppo", settings=settings)
    assert curve(root, "ppo", "length") == curve(root, "ppo", "finished") == [1]
