"""Hub models behind a mirror that has no listings."""

import json
import sys

from model_kit import save_model, tiny_model
from tokenizer_kit import tiny_tokenizer
from workspace_kit import command

#: In a process of its own, because the hub's client reads its address as it is imported.
FIND = """
import json, sys
from pathlib import Path
from rlhf_core.errors import InputError
from rlhf_core.models.files import ModelSource, find_model
from rlhf_core.models.remote_code import consent_to_code

consent_to_code(True)
found = {}
for name, needs in json.loads(sys.argv[1]).items():
    try:
        found[name] = sorted(path.name for path in find_model(Path(), ModelSource("model.name", name), needs).iterdir())
    except InputError as error:
        found[name] = str(error)
Path("found.json").write_text(json.dumps(found))
"""


def test_a_model_arrives_with_all_that_it_needs_and_no_more_and_then_loads_offline(mirror, tmp_path):
    def names(folder):
        return sorted(path.name for path in folder.iterdir())

    def find(wanted, **environment):
        command(tmp_path, sys.executable, "-c", FIND, json.dumps(wanted), environment=mirror.environment | environment)
        return json.loads((tmp_path / "found.json").read_text())

    org = mirror.models / "org"
    expected = {"org/chat": names(save_model(org / "chat", tokenizer=tiny_tokenizer(chat=True)))}
    (org / "chat/pytorch_model.bin").write_text("the same weights again")
    tiny_model().save_pretrained(org / "shards", max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(org / "shards")
    (save_model(org / "bin") / "model.safetensors").rename(org / "bin/pytorch_model.bin")
    (org / "bin/value_head.bin").write_text("a reward head")
    config = save_model(org / "code") / "config.json"
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "layers.Model"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "auto_map": classes}))
    (org / "code/own.py").write_text(
        "import transformers\nclass Config(transformers.LlamaConfig): model_type = 'own'\n"
    )
    (org / "code/layers.py").write_text("from .parts import Model\n")
    (org / "code/parts.py").write_text("from transformers import LlamaForCausalLM as Model\n")
    config = save_model(org / "named") / "config.json"
    (org / "named/model.safetensors").rename(org / "named/mine.safetensors")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": "mine.safetensors"}))
    expected |= {f"org/{name}": names(org / name) for name in ("shards", "bin", "code", "named")}
    wanted = dict.fromkeys(expected, "weights")
    assert "model.safetensors.index.json" in expected["org/shards"] and "chat_template.jinja" in expected["org/chat"]

    moving = names(save_model(org / "moving"))
    save_model(org / "planned")
    (org / "adapter").mkdir()
    (org / "adapter/adapter_config.json").write_text("{}")
    (save_model(org / "partly") / "generation_config.json").write_text("forbidden")
    found = find(
        wanted | {"org/planned": "config"} | dict.fromkeys(["org/adapter", "org/gone", "org/partly"], "weights")
    )
    assert find({"org/moving": "weights"}) == {"org/moving": moving}
    assert "the hub refused it (403)" in found.pop("org/partly")
    assert found.pop("org/planned") == ["config.json"]
    assert "only a LoRA adapter" in found.pop("org/adapter")
    assert "model.name: cannot load org/gone: it is no folder, and the hub did not give it" in found.pop("org/gone")
    assert found == expected
    assert find(wanted, HF_HUB_OFFLINE="1") == expected
