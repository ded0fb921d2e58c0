"""A model whose architecture exists only as the code that comes with it."""

import json

import pytest
from transformers import AutoModelForCausalLM
from workspace_kit import curve

from rlhf_core.errors import InputError
from rlhf_core.models.remote_code import CONSENT_VARIABLE

pytestmark = pytest.mark.actors

CODE = """
import pathlib

import transformers

pathlib.Path({mark!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaModel):
    config_class = OwnConfig


transformers.AutoModel.register(OwnConfig, OwnModel)


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig


class OwnForSequenceClassification(transformers.LlamaForSequenceClassification):
    config_class = OwnConfig
"""


def test_a_models_code_runs_only_with_consent_and_goes_with_its_results(workers, root, tmp_path, monkeypatch):
    folder, mark = (root / "models/sft").rename(tmp_path / "own"), tmp_path / "ran"
    (folder / "rlhf.json").unlink()
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig"}
    classes |= {f"AutoModelFor{task}": f"own.OwnFor{task}" for task in ("CausalLM", "SequenceClassification")}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own", "auto_map": classes}))
    monkeypatch.setenv(CONSENT_VARIABLE, "1")
    with pytest.raises(InputError, match="set trust_remote_code: true"):
        workers.run(root, "sft", settings={"model.name": str(folder)})
    assert not mark.exists()

    with workers.environment(CONSENT_VARIABLE, "1"):
        workers.run(root, "prepare", "sft", "reward", "ppo", settings={"trust_remote_code": True, "ppo.steps": 2})
    assert mark.exists() and len(curve(root, "ppo", "reward")) == 2
    assert (
        type(AutoModelForCausalLM.from_pretrained(root / "models/ppo", trust_remote_code=True)).__name__
        == "OwnForCausalLM"
    )
