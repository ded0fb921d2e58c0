"""`rlhf export MODEL hf://ORG/NAME`, with the real client and a hub on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tracemalloc

import pytest
import torch
from huggingface_hub import ModelCard, constants
from model_kit import tiny_model
from safetensors.torch import load_file, save_file
from tokenizer_kit import tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from upload_kit import Refusal, Repo, serving_hub, sha256

from rlhf_core.errors import InputError, RunError
from rlhf_core.models.adapters import Adapter, AdapterBase
from rlhf_core.storage.lineage import TARGETS_FILE, record_id, write_lineage
from rlhf_flows.commands.models import export
from rlhf_flows.hub.card import hub_card
from rlhf_flows.provenance import Usage, read_lineage

pytestmark = pytest.mark.slow

URL = "hf://team/tuned"
LAYER = "model.layers.0.self_attn.q_proj"
#: It is part of everything that must stay on this machine.
PRIVATE = "confidential"
PPO = {
    "algorithm": "grpo",
    "steps": 7,
    "start": "sft",
    "loss": f"/home/{PRIVATE}/losses.py:mine",
    "agent": ["python", "agent.py", "--key", PRIVATE],
    "environment": f"https://{PRIVATE}.example.invalid/env?key={PRIVATE}",
}


@pytest.fixture
def remote(monkeypatch, tmp_path):
    with serving_hub() as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        # The client has read those already.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def add_record(root, stage, settings, parents=(), sources=None, **details):
    folder = root / "models" / stage
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {"params.yaml": settings, TARGETS_FILE: sources or {}, f"/data/{PRIVATE}": "0"}
    inputs |= {f"models/{parent}": "0.dir" for parent in parents}
    inputs["data/links/model"] = "0.dir" if settings.get("model", {}).get("name", "").startswith("/") else "0"
    write_lineage(root, folder, inputs, {"stage": stage, **details})
    return folder


def edit_json(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def give_adapter(folder, base):
    generator = torch.Generator().manual_seed(0)
    factors = (torch.randn(2, 32, generator=generator), torch.randn(32, 2, generator=generator))
    Adapter(base, 2, {LAYER: factors}).save(folder / "adapter.lora")
    return factors[1] @ factors[0]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp(PRIVATE)
    model = {"name": "me/base", "template_args": {"system": PRIVATE}}
    add_record(root, "sft", {"model": model}, sources={"template": f"/home/{PRIVATE}.jinja"})
    reward = add_record(root, "reward", {"reward": {}}, ["sft"], judgements={f"{PRIVATE}-ann": 3, "user:7": 4})
    policy = add_record(root, "ppo", {"ppo": PPO}, ["sft", "reward"], roles={"policy": {"x": PRIVATE}})

    network = tiny_model()
    network.save_pretrained(policy, max_shard_size="12KB")
    network.config.num_labels = 1
    AutoModelForSequenceClassification.from_config(network.config).save_pretrained(reward)
    for folder in (policy, reward):
        tiny_tokenizer().save_pretrained(folder)
        edit_json(folder / "config.json", _name_or_path=str(root), extra={"cache_dir": str(root), "size": 3})
        edit_json(folder / "tokenizer_config.json", name_or_path=str(root), token=PRIVATE)
        for name in (".env", "conversations.jsonl", "trainer_state.json", "training_args.bin", "train.py"):
            (folder / name).write_text(PRIVATE)
    give_adapter(policy, AdapterBase(str(root / "base")))
    return root


@pytest.fixture
def models(made, tmp_path):
    return shutil.copytree(made / "models", tmp_path / PRIVATE / "models")


def shards(folder):
    return {file.name: file.read_bytes() for file in sorted(folder.glob("*.safetensors"))}


def uploaded_shards(remote):
    return {name: content for name, content in remote.repos["team/tuned"].files.items() if name[-12:] == ".safetensors"}


def card_of(remote, name="team/tuned"):
    return ModelCard(remote.repos[name].files["README.md"].decode())


def retrain(folder):
    file = sorted(folder.glob("*.safetensors"))[0]
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file, {"format": "pt"})


LOAD = """
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
ids = AutoTokenizer.from_pretrained("me/base")("hello", return_tensors="pt").input_ids
policy = AutoModelForCausalLM.from_pretrained("me/base")
outputs = {"ids": ids, "policy": policy(ids).logits}
outputs["adapter"] = PeftModel.from_pretrained(policy, "me/adapter")(ids).logits
outputs["reward"] = AutoModelForSequenceClassification.from_pretrained("me/reward")(ids).logits
torch.save(outputs, "outputs.pt")
"""


def test_plain_transformers_loads_a_model_an_adapter_and_a_reward_model_back(remote, models):
    update = give_adapter(models / "ppo", AdapterBase("me/base"))
    export(str(models / "ppo"), "hf://me/base")
    export(str(models / "ppo"), "hf://me/adapter", adapter=True)
    export(str(models / "reward"), "hf://me/reward/")
    assert [(repo.private, repo.commits) for repo in remote.repos.values()] == [(True, 1)] * 3
    assert remote.parts and len(shards(models / "ppo")) > 5
    assert (
        card_of(remote, "me/adapter").data.to_dict().items()
        >= {"library_name": "peft", "base_model": "me/base"}.items()
    )
    assert card_of(remote, "me/reward").data.pipeline_tag == "text-classification"

    subprocess.run([sys.executable, "-c", LOAD], check=True)
    loaded = torch.load("outputs.pt")
    ids = tiny_tokenizer()("hello", return_tensors="pt").input_ids
    assert torch.equal(loaded["ids"], ids)
    policy = AutoModelForCausalLM.from_pretrained(models / "ppo")
    torch.testing.assert_close(loaded["policy"], policy(ids).logits)
    policy.get_submodule(LAYER).weight.data += update
    torch.testing.assert_close(loaded["adapter"], policy(ids).logits, atol=1e-4, rtol=1e-4)
    scorer = AutoModelForSequenceClassification.from_pretrained(models / "reward")
    torch.testing.assert_close(loaded["reward"], scorer(ids).logits)


@pytest.mark.parametrize(("stage", "adapter"), [("ppo", False), ("ppo", True), ("reward", False)])
def test_nothing_private_is_uploaded(remote, models, capsys, stage, adapter):
    export(str(models / stage), URL, adapter=adapter)
    files = remote.repos["team/tuned"].files
    secrets = [PRIVATE, "hf_writer", "user:7", str(models.parents[2])]
    assert [(name, secret) for name in files for secret in secrets if secret.encode() in files[name]] == []
    assert "conversations.jsonl" in capsys.readouterr().out
    assert "annotators=2, judgements=7" in card_of(remote).text
    if adapter:  # its base is a folder
        assert card_of(remote).data.base_model is None and "config.json" not in files
    else:
        assert json.loads(files["config.json"])["extra"] == {"size": 3}


def test_the_card_names_the_base_and_the_method_and_no_licence(remote, models):
    export(str(models / "ppo"), URL)
    card = card_of(remote)
    assert card.data.to_dict() == {
        "base_model": "me/base",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["rlhf", "grpo"],
    }
    assert "ppo.steps=7" in card.text and record_id(models / "ppo") in card.text


def test_a_card_names_the_model_that_the_weights_came_from_only_if_it_is_on_the_hub(tmp_path):
    def card(folder, metrics=None):
        return ModelCard(hub_card(read_lineage(folder), metrics or {}, Usage("transformers", ""), {}))

    local = card(add_record(tmp_path, "sft", {"model": {"name": f"/{PRIVATE}"}}))
    assert local.data.base_model is None and PRIVATE not in local.content

    add_record(tmp_path, "sft", {"model": {"name": "me/base"}})
    given = add_record(tmp_path, "reward", {"reward": {"from": "me/rm"}}, ["sft"], {"reward": "me/rm@abc"})
    assert card(given).data.base_model == "me/rm"

    figures = {"reward": 1.0, "judge": None, "win_rate": 0.5, "kl": 0.0, "length": 3.0}
    metrics = figures | {"prompts": 4, "baseline": figures, "baseline_model": f"runs/{PRIVATE}"}
    started = card(add_record(tmp_path, "ppo", {"ppo": {"start": f"runs/{PRIVATE}"}}, ["reward"]), metrics)
    assert started.data.base_model is None and PRIVATE not in started.content and "| This model | 1.00" in started.text


def test_a_repository_is_public_only_if_that_was_asked_for(remote, models):
    remote.repos |= {"team/open": Repo(private=False), "team/closed": Repo()}
    with pytest.raises(InputError, match=r"is public\. Add --public"):
        export(str(models / "ppo"), "hf://team/open", overwrite=True)
    with pytest.raises(InputError, match="earlier commits"):
        export(str(models / "ppo"), "hf://team/closed", public=True)
    assert not remote.received

    export(str(models / "ppo"), "hf://team/open", public=True)
    export(str(models / "ppo"), URL, public=True)
    assert [(repo.private, repo.commits) for repo in remote.repos.values()] == [(False, 1), (True, 0), (False, 1)]


def test_other_weights_are_replaced_only_on_request_and_leave_nothing_stale(remote, models):
    card = b"---\nlicense: mit\nextra_gated_prompt: Be kind\nbase_model: old/one\n---\nOld"
    earlier = {"model.safetensors": b"old", "original/weights.pth": b"old", "adapter_config.json": b"{}"}
    repo = remote.repos["team/tuned"] = Repo(files=earlier | {"README.md": card, "logo.png": b"logo"})
    with pytest.raises(InputError, match=r"already has another model.*--overwrite"):
        export(str(models / "ppo"), URL)
    assert not remote.received and not repo.commits

    export(str(models / "ppo"), URL, overwrite=True)
    assert not earlier.keys() & repo.files.keys() and repo.files["logo.png"] == b"logo"
    assert uploaded_shards(remote) == shards(models / "ppo")
    data = card_of(remote).data.to_dict()
    assert (data["license"], data["extra_gated_prompt"], data["base_model"]) == ("mit", "Be kind", "me/base")

    sent = list(remote.received)
    export(str(models / "ppo"), URL)
    assert repo.commits == 1 and remote.received == sent

    retrain(models / "ppo")
    with pytest.raises(InputError, match="already has a different model-00001"):
        export(str(models / "ppo"), URL)
    export(str(models / "ppo"), URL, adapter=True, overwrite=True)
    assert list(uploaded_shards(remote)) == ["adapter_model.safetensors"] and "config.json" not in repo.files


def test_an_interrupted_upload_commits_nothing_and_sends_no_shard_twice(remote, models):
    last = sha256(list(shards(models / "ppo").values())[-1])

    def fail(object_id):
        if object_id == last:
            raise Refusal(400, "The connection broke")

    remote.before_storing = fail
    with pytest.raises(RunError, match="run this command again") as error:
        export(str(models / "ppo"), URL)
    assert remote.received and not remote.repos["team/tuned"].commits and "signed" not in str(error.value)

    remote.before_storing = lambda _: None
    export(str(models / "ppo"), URL)
    assert uploaded_shards(remote) == shards(models / "ppo")
    assert sorted(remote.received) == sorted(map(sha256, shards(models / "ppo").values()))


def test_a_change_on_either_side_during_the_upload_commits_nothing(remote, models):
    remote.before_storing = lambda _: os.utime(models / "reward/model.safetensors", (1, 1))
    with pytest.raises(RunError, match="was replaced during the upload"):
        export(str(models / "reward"), URL)

    remote.before_storing = lambda _: remote.repos["team/tuned"].files.update({"model.safetensors": b"theirs"})
    with pytest.raises(RunError, match="team/tuned changed during the upload"):
        export(str(models / "ppo"), URL)
    assert not remote.repos["team/tuned"].commits


def test_weights_are_neither_copied_nor_read_into_memory(remote, models, monkeypatch, tmp_path):
    weights = models / "reward/model.safetensors"
    save_file({"large": torch.zeros(2**23)}, weights)
    remote.objects[sha256(weights.read_bytes())] = b"stored"  # the hub shares this process's memory
    monkeypatch.setenv("RLHF_SCRATCH", str(tmp_path / "scratch"))
    staged = []
    monkeypatch.setattr(
        "rlhf_flows.commands.models._warn_of_retractions",
        lambda _: staged.extend(file.stat().st_size for file in (tmp_path / "scratch").rglob("*")),
    )

    tracemalloc.start()
    try:
        export(str(models / "reward"), URL)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**24 and 0 < sum(staged) < 2**20 and uploaded_shards(remote) == {"model.safetensors": b"stored"}


@pytest.mark.parametrize(
    ("token", "url", "message"),
    [
        ("", URL, "There is no token"),
        ("hf_expired", URL, "does not accept your token"),
        ("hf_reader", URL, "read-only"),
        ("hf_narrow", "hf://team/old", "403: You have read access"),
        ("hf_writer", "hf://tuned", "as hf://ORG/NAME"),
        ("hf_writer", "hf://datasets/team/tuned", "as hf://ORG/NAME"),
        ("hf_writer", "hf://team/tuned@main", "may have letters"),
        ("hf_writer", "hf://team/..", "may have letters"),
    ],
)
def test_a_bad_token_or_name_is_refused_before_the_model_is_opened(remote, monkeypatch, token, url, message):
    remote.repos["team/old"] = Repo()
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=message):
        export("no-such-model", url)
    assert list(remote.repos) == ["team/old"]


def test_a_hub_that_cannot_be_reached_is_reported_before_the_model_is_opened(remote, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(RunError, match="Check the network"):
            export("no-such-model", URL)


def test_a_model_that_cannot_be_uploaded_makes_no_repository(remote, models):
    with pytest.raises(InputError, match="403: You don't have the rights"):
        export(str(models / "ppo"), "hf://strangers/tuned")
    with pytest.raises(InputError, match="no LoRA adapter"):
        export(str(models / "reward"), URL, adapter=True)
    with pytest.raises(InputError, match="apply only to a TARGET on the hub"):
        export(str(models / "ppo"), "team/tuned", public=True)
    next((models / "ppo").glob("*.safetensors")).unlink()
    with pytest.raises(InputError, match="is missing"):
        export(str(models / "ppo"), URL)
    assert not remote.repos and not remote.received
