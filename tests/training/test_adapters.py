"""QLoRA against peft on the same quantised model, and adapters on their way out."""

import json

import pytest
import torch
from model_kit import plain_log_probs, save_model
from peft import PeftModel
from state_kit import imitate
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig
from workspace_kit import curve, metrics

from rlhf_core.errors import InputError
from rlhf_core.models.adapters import AdapterBase, read_adapter
from rlhf_core.models.files import ADAPTER_FILE
from rlhf_core.storage.store import Store
from rlhf_flows.commands.models import export

from .test_weights import GROUPS, alone, exported, log_probs

QLORA = {"rank": 4, "quantize": "nf4"}
TOKENS = torch.tensor([GROUPS[1].prompt + GROUPS[1].answers[0]])


def in_4_bits(folder, auto=AutoModelForCausalLM, **config):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = auto.from_pretrained(folder, quantization_config=nf4, dtype=torch.float32, device_map="cpu", **config)
    for layer in model.modules():  # on some CPUs, bitsandbytes would go over to a kernel that computes in bf16
        layer.support_avx512bf16_for_cpu = False
    return model


def under_peft(root, name, monkeypatch, load=in_4_bits, **options):
    monkeypatch.chdir(root)
    folder = root / f"{name}-adapter"
    export(name, str(folder), adapter=True)
    config = json.loads((folder / "adapter_config.json").read_text())
    assert not (folder / "config.json").exists() and (folder / "tokenizer.json").exists()
    return PeftModel.from_pretrained(load(config["base_model_name_or_path"], **options), folder)


def assert_same_logits(model, folder, auto=AutoModelForCausalLM):
    torch.testing.assert_close(model(TOKENS).logits, auto.from_pretrained(folder)(TOKENS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("architecture", "zero_stage"), [("qwen2", 0), ("qwen2", 3), ("gpt2", 2), ("mixtral", 3)])
@pytest.mark.actors
def test_qlora_has_the_outputs_and_gradients_of_peft(workers, tmp_path, architecture, zero_stage):
    folder = save_model(tmp_path / "start", architecture)
    optimisation = {"lora": QLORA, "balance_coef": 0}
    policy = workers.load(folder, optimisation=optimisation, zero_stage=zero_stage, gradient_checkpointing=True)
    start = alone(in_4_bits(folder))
    torch.testing.assert_close(log_probs(policy), start, atol=1e-4, rtol=0)
    assert (start - alone(AutoModelForCausalLM.from_pretrained(folder))).abs().max() > 0.01

    policy.export_adapter(Store(str(tmp_path / ADAPTER_FILE)), AdapterBase(str(folder)))
    read_adapter(tmp_path).save_for_peft(tmp_path)
    oracle = PeftModel.from_pretrained(in_4_bits(folder), tmp_path, is_trainable=True).eval()
    trained = [parameter for parameter in oracle.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=0.01, betas=(0.9, 0.95), weight_decay=0)
    for _ in range(3):
        loss = -torch.cat([plain_log_probs(oracle, group.prompt, group.answers[0]) for group in GROUPS]).mean()
        assert policy.step(imitate(GROUPS), 0.01).result()["loss"] == pytest.approx(loss.item(), abs=1e-3)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    assert (log_probs(policy) - start).mean() > 0.1
    torch.testing.assert_close(log_probs(policy, without_adapters=True), start, atol=1e-4, rtol=0)
    torch.testing.assert_close(alone(exported(policy, folder, tmp_path / "out")), log_probs(policy), atol=1e-4, rtol=0)


@pytest.mark.actors
def test_4_bit_weights_survive_sharding_in_bf16(workers, tmp_path):
    folder = save_model(tmp_path)
    whole, sharded = (
        log_probs(workers.load(folder, precision="bf16", optimisation={"lora": QLORA}, zero_stage=stage))
        for stage in (0, 3)
    )
    torch.testing.assert_close(sharded, whole, atol=0, rtol=0)
    quantised, plain = (alone(load(folder)) for load in (in_4_bits, AutoModelForCausalLM.from_pretrained))
    assert (whole - quantised).abs().mean() < (whole - plain).abs().mean() / 2


@pytest.mark.actors
def test_every_stage_trains_with_qlora_and_keeps_what_the_one_before_learnt(workers, root, monkeypatch):
    settings = {f"{stage}.lora": QLORA for stage in ("sft", "reward", "ppo")}
    settings |= {"dpo.lora": QLORA | {"rank": 2, "alpha": 3, "targets": ["v_proj", "down_proj"]}}
    settings |= {"sft.epochs": 1, "reward.epochs": 1, "ppo.steps": 2, "dpo.pairs": "data/prepared/preference"}
    workers.run(root, "sft", "reward", "ppo", "dpo", settings=settings | {"dpo.max_steps": 4})
    assert metrics(root, "reward")["accuracy"] > 0.8 and max(curve(root, "ppo", "sampler_gap")) < 1e-4
    for name, rank in (("sft", 4), ("ppo", 8), ("dpo", 6)):
        model = under_peft(root, name, monkeypatch)
        assert model.peft_config["default"].r == rank
        assert_same_logits(model, root / "models" / name)
    scorer = under_peft(root, "reward", monkeypatch, auto=AutoModelForSequenceClassification, num_labels=1)
    assert_same_logits(scorer, root / "models/reward", AutoModelForSequenceClassification)

    later = workers.load(root / "models/sft", optimisation={"lora": QLORA}, zero_stage=3)
    sft = alone(AutoModelForCausalLM.from_pretrained(root / "models/sft"))
    torch.testing.assert_close(log_probs(later), sft, atol=1e-4, rtol=0)


def test_an_adapter_on_a_fully_trained_model_names_that_model(workers, root, monkeypatch, capsys):
    workers.run(root, "dpo", settings={"dpo": {"pairs": "data/prepared/preference", "max_steps": 2, "lora.rank": 2}})
    assert_same_logits(under_peft(root, "dpo", monkeypatch, AutoModelForCausalLM.from_pretrained), root / "models/dpo")
    assert f"of rank 2 for {root / 'models/sft'}," in capsys.readouterr().out
    with pytest.raises(InputError, match="has no LoRA adapter"):
        export("sft", str(root / "none"), adapter=True)
    assert not (root / "none").exists()
    (root / "models/sft/rlhf.json").write_text("{}")
    export("dpo", str(root / "late"), adapter=True)
    assert "no longer in models/sft" in capsys.readouterr().out
