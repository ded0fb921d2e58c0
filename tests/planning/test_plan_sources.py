"""`rlhf plan` foresees from the settings the same models that a stage finds on disk."""

import shutil

import pytest
from model_kit import save_encoder, save_model
from tokenizer_kit import tiny_tokenizer

from rlhf_core.config.files import build_settings
from rlhf_core.stages.sources import Sources
from rlhf_core.stages.table import STAGES

REWARD_MODELS = {
    "the same tokenizer": (lambda folder: save_model(folder, "qwen3", scorer=True), "models/reward"),
    "a padded vocabulary": (lambda folder: save_model(folder, scorer=True, vocab_size=512), "models/reward"),
    "other tokens": (
        lambda folder: save_model(folder, "llama", tiny_tokenizer(merges=[("a", "b")]), scorer=True),
        "models/sft",
    ),
    "another template": (
        lambda folder: save_model(folder, "llama", tiny_tokenizer(chat=True), scorer=True),
        "models/sft",
    ),
    "an encoder": (lambda folder: save_encoder(folder, ["score"]), "models/sft"),
}


@pytest.mark.parametrize("case", REWARD_MODELS)
def test_the_plan_and_the_launcher_start_the_critic_from_the_same_model(tmp_path, case):
    def critic(ahead):
        (use,) = [use for use in STAGES["ppo"].models(params, Sources(tmp_path, params, ahead)) if use.name == "critic"]
        return use.source.name, use.new_head

    save, expected = REWARD_MODELS[case]
    save(tmp_path / "theirs")
    params = build_settings({"model.name": str(save_model(tmp_path / "base")), "reward.from": "theirs"}).params
    planned = critic(ahead=True)
    shutil.copytree(tmp_path / "base", tmp_path / "models/sft")
    shutil.copytree(tmp_path / "theirs", tmp_path / "models/reward")
    assert planned == critic(ahead=False) == (expected, expected == "models/sft")
