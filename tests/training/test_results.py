"""Seeing, tracing, trying and handing over what was trained."""

import json
from html.parser import HTMLParser

import httpx
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from model_kit import save_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner
from workspace_kit import curve, metrics, weights, write_rows

import rlhf_flows
from rlhf_core.config.files import load_settings
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.errors import InputError
from rlhf_core.runtime.events import Reporter
from rlhf_flows.cli import build_app
from rlhf_flows.tracking import tracking

HOSTILE = "<script>alert(1)</script>\n```\n![x](http://127.0.0.1/x) {{ 7 * 7 }}"


@pytest.fixture
def rlhf(line, monkeypatch):
    monkeypatch.chdir(line)
    return lambda *arguments, typed=None: (
        CliRunner().invoke(build_app(), arguments, typed, catch_exceptions=False).stdout
    )


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_the_report_and_in_artifacts(line, rlhf, prefect_url):
    write_rows(line / "data/raw/prompts/rows.jsonl", [{"prompt": f"{HOSTILE} {i}"} for i in range(200)])
    room = {"data.max_prompt_length": 72, "data.max_length": 96}
    rlhf_flows.run(line, ["evaluate_ppo"], settings=room | {"ppo.steps": 2})
    (line / ".rlhf/stages/ppo").mkdir(parents=True, exist_ok=True)
    peaks = {
        f"{kind}_{place}_bytes": 2**30 * (place == "host")
        for kind in ("planned", "measured")
        for place in ("host", "device")
    }
    (line / ".rlhf/stages/ppo/memory.json").write_text(json.dumps(peaks))
    rlhf("report")
    page = Page((line / "report.html").read_text())
    assert HOSTILE in page.text and not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    images = {attributes["alt"]: attributes["src"] for tag, attributes in page.tags if tag == "img"}
    assert {"Reward against KL", "RL: reward", "DPO: loss", "Peak host memory"} <= set(images)
    assert all(source.startswith("data:image/svg+xml") for source in images.values())
    assert all(
        text in page.text
        for text in ("The champion is round-0002", "promoted", "changed since these stages ran: rollout")
    )
    evaluation = metrics(line, "evaluate_ppo")
    assert f"{evaluation['judge']:.2f}" in page.text and f"reward {evaluation['reward_id'][:6]}" in page.text
    assert evaluation["reward_id"] == metrics(line, "evaluate_dpo")["reward_id"] and evaluation["algorithm"] == "ppo"
    assert evaluation["gain"]["mean"] == pytest.approx(evaluation["reward"] - evaluation["baseline"]["reward"])

    artifact = httpx.get(f"{prefect_url}/artifacts/samples-evaluate-ppo/latest").json()["data"]
    (block,) = MarkdownIt().parse(artifact)
    assert block.type == "code_block" and HOSTILE in block.content


def test_lineage_leads_from_the_champion_to_the_raw_data(line, rlhf):
    traced = json.loads(rlhf("lineage", "champion", "--json"))
    records = list(traced["records"].values())
    assert [(record["stage"], record.get("round")) for record in records] == [
        *(("dpo", 2), ("rollout", 2), ("dpo", 1), ("rollout", 1), ("reward", None), ("sft", None))
    ]
    raw = {each["path"]: each["md5"] for each in read_yaml(line / "dvc.lock")["stages"]["prepare"]["deps"]}
    assert records[-1]["raw_data"] == {"data/raw/sft": raw["data/raw/sft"]}
    assert records[0]["settings"]["dpo"]["beta"] == 0.1 and records[0]["libraries"]["torch"] == torch.__version__
    assert records[0]["parents"]["models/parent"] == json.loads(rlhf("lineage", "round-0001", "--json"))["model"]
    assert all(
        text in rlhf("lineage", "models/dpo") for text in ("dpo of round-0002", "sft.epochs=3", raw["data/raw/sft"])
    )


def test_an_old_round_is_exported_with_its_own_figures(line, rlhf, tmp_path):
    rlhf("export", "round-0001", str(tmp_path / "out"))
    torch.testing.assert_close(weights(tmp_path / "out"), weights(line / "models/parent"), atol=0, rtol=0)
    card = ModelCard.load(tmp_path / "out/README.md")
    first = json.loads((line / "rounds/round-0001/outcome.json").read_text())["metrics"]
    assert card.data.pipeline_tag == "text-generation" and f"| This model | {first['reward']:.2f} |" in card.text
    assert f"gain over the other is {first['gain']['mean']:+.3f} in reward (95% interval" in card.text
    rlhf("export", "reward", str(tmp_path / "scorer"))
    assert "accuracy=" in ModelCard.load(tmp_path / "scorer/README.md").text


def test_chat_answers_as_plain_transformers_does(line, rlhf):
    tokenizer, model = (
        kind.from_pretrained(line / "models/champion") for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    expected = []
    for prompt in ("12:", "7:"):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected.append(
            tokenizer.decode(model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :], skip_special_tokens=True)
        )
    assert all("a" in answer for answer in expected)
    assert (
        rlhf("chat", "champion", "--temperature=0", "--max-new-tokens=8", typed="12:\n\n7:\n").splitlines() == expected
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "reward"], "is a reward model"),
        (["lineage", "ppo"], "no model ppo.*champion"),
        (["lineage", "round-0007"], "no round-0007"),
        (["lineage", "../foreign"], "lineage is not known"),
        (["export", "dpo", "data"], "Nothing is overwritten"),
        (["report", "-o", "missing/report.html"], "Cannot write"),
        (["serve", "--cron", "often"], "not a cron expression"),
        (["serve", "--interval", "0"], "above 0"),
        (["serve", "--interval", "5", "--cron", "* * * * *"], "only one of"),
        (["round", "--rounds", "0"], "must be 1 or more"),
    ],
)
def test_bad_arguments_are_explained(rlhf, tmp_path, arguments, message):
    save_model(tmp_path / "foreign")
    with pytest.raises(InputError, match=message):
        rlhf(*arguments)


def test_each_steps_metrics_reach_tensorboard_and_wandb(workers, root):
    report = Reporter()
    with tracking(root, "sft", load_settings(root, {"tracking.wandb_project": "tests"}), report):
        workers.run(root, "sft", settings={"sft.epochs": 1}, listener=lambda event: report.emit(**event))
    (folder,) = root.glob(".rlhf/tensorboard/sft/*")
    logged = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    assert [float(make_ndarray(each.tensor_proto)) for each in logged.Tensors("sft/loss")] == pytest.approx(
        curve(root, "sft", "loss")
    )
    assert logged.Tensors("sft/result/held_out_loss")
    (offline,) = root.glob(".rlhf/wandb/offline-run-*/*.wandb")
    assert offline.read_bytes().count(b"sft/loss") >= len(curve(root, "sft", "loss"))
