"""`rlhf compare` and `rlhf round --candidate`, with the jobs in this process."""

import hashlib
import json
import shutil
from unittest import mock

import pytest
import torch
import yaml
from model_kit import save_model
from rich.console import Console
from side_job_kit import side_jobs_on
from workspace_kit import metrics, weights, write_rows

import rlhf_flows
from rlhf_core.config.files import update_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.rounds.history import read_outcomes, read_standing
from rlhf_core.storage.lineage import read_record, record_id
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.git import git, tags
from rlhf_core.workspace.model_names import open_model
from rlhf_core.workspace.rounds.given_candidate import pending_candidate
from rlhf_flows import api
from rlhf_flows.commands.comparing import print_comparison
from rlhf_flows.provenance import Usage, model_card, read_lineage
from rlhf_flows.report.page import render

CHECK = """
import hashlib, json, pathlib
here = pathlib.Path(__file__).resolve().parent
seen = hashlib.md5((here / "models/dpo/model.safetensors").read_bytes()).hexdigest()
(here / "metrics/safety.json").write_text(json.dumps({"passed": seen != (here / "banned.txt").read_text()}))
"""


@pytest.fixture
def jobs(in_process):
    """The events of the side jobs."""
    with side_jobs_on(in_process) as events:
        yield events


def answering(events):
    return [event["name"] for event in events if event["kind"] == "phase" and event["name"].startswith("answering")]


def assert_same_model(one, other):
    assert weights(one)
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def foreign_copy(source, target):
    """Copy a model as another tool would have saved it."""
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("rlhf.json", "lineage.json"))


def test_any_models_are_scored_as_an_evaluation_scores_them_and_none_twice(line, jobs, tmp_path, capsys):
    other = tmp_path / "other"
    save_model(other, num_hidden_layers=1)
    tokenizer_file = other / "chat_template.jinja"
    tokenizer_file.write_text("{% for m in messages %}{{ 'x' * 90 }}{{ m.content }}{{ eos_token }}{% endfor %}")

    result = api.compare(["sft", "round-0001", other], workspace=line)
    first = read_outcomes(line)[0].metrics
    assert list(result["models"]) == ["sft", "round-0001", str(other)]
    assert result["models"]["sft"]["reward"] == pytest.approx(first["baseline"]["reward"], abs=1e-5)
    assert result["models"]["sft"]["gain_interval"] == [0, 0]
    trained = result["models"]["round-0001"]
    assert (trained["reward"], trained["gain"]) == pytest.approx((first["reward"], first["gain"]["mean"]), abs=1e-5)
    assert trained["gain_interval"] == pytest.approx([first["gain"]["low"], first["gain"]["high"]], rel=0.15)
    assert trained["verdict"] == "better"
    assert "noise between seeds is not measured" in result["conclusion"][-1]
    assert len(answering(jobs)) == 3
    assert capsys.readouterr().out == ""

    # models/parent is round-0001 under another name.
    again = api.compare(["parent", "sft"], workspace=line)
    assert (again["models"]["sft"]["gain"], again["models"]["sft"]["verdict"]) == (-trained["gain"], "worse")
    assert len(answering(jobs)) == 3

    for name, message in (("reward", "is a reward model"), ("nothing", "There is no model nothing")):
        with pytest.raises(InputError, match=message):
            api.compare(["dpo", name], workspace=line)
    with pytest.raises(InputError, match="cannot change"):
        api.compare(["sft"], workspace=line, settings={"data.held_out": 0.5})
    assert len(answering(jobs)) == 3


def test_a_mix_is_compared_by_task_under_the_present_reward_with_seeds_as_one_setting(line, jobs, in_process, tmp_path):
    for name, seed in (("one", 1), ("two", 2)):
        shutil.copytree(line / "models/dpo", tmp_path / name)
        record = read_record(tmp_path / name)
        record["settings"]["seed"] = seed
        (tmp_path / name / "rlhf.json").write_text(json.dumps(record))
    tasks = {}
    for letter, weight in (("a", 3), ("b", 1)):
        write_rows(line / f"{letter}.jsonl", [{"prompt": f"{letter}{i}:", "wanted": letter} for i in range(400)])
        tasks[letter] = {"prompts": f"{letter}.jsonl", "reward": "letters.py:wanted_letter", "weight": weight}
    update_settings(line, {"tasks": tasks, "evaluate": {"prompts": 32, "judge": None}})

    names = ["sft", str(tmp_path / "one"), str(tmp_path / "two")]
    with mock.patch("rlhf_flows.comparing.reproduce", in_process.reproduce):
        result = api.compare(names, workspace=line)
    one = result["models"][names[1]]
    assert one["tasks"]["a"]["verdict"] == "better" and one["tasks"]["b"]["gain"] < 0
    assert one["gain"] == pytest.approx(0.75 * one["tasks"]["a"]["gain"] + 0.25 * one["tasks"]["b"]["gain"])
    assert one["reward"] == pytest.approx(one["metrics"]["reward"])
    assert [setting["models"] for setting in result["settings"]] == [["sft"], names[1:]]
    assert "is not measured for sft:" in result["conclusion"][-1]
    console = Console(record=True, width=200)
    print_comparison(console, json.loads(json.dumps(result)))
    assert "The task b:" in console.export_text()

    with (line / "letters.py").open("a") as code:
        code.write("\ndef wanted_letter(completions):\n    return [7] * len(completions)\n")
    write_rows(line / "b.jsonl", [{"prompt": f"b{i}:"} for i in range(40)])
    with mock.patch("rlhf_flows.comparing.reproduce", in_process.reproduce):
        edited = api.compare(["sft"], workspace=line)["models"]["sft"]
    assert edited["reward"] == 7 and edited["metrics"]["tasks"]["b"]["prompts"] < 16


def test_no_score_is_kept_if_the_reward_is_edited_during_a_comparison(line, in_process):
    def edit_reward(event):
        if event["kind"] == "phase" and event["name"].startswith("answering"):
            with (line / "letters.py").open("a") as code:
                code.write("# edited\n")

    settings = {"reward.from": "letters.py:share_of_a", "evaluate.prompts": 4}
    with side_jobs_on(in_process, edit_reward), pytest.raises(RunError, match="changed during the comparison"):
        api.compare(["sft", "dpo"], workspace=line, settings=settings)
    assert not list(line.glob(".rlhf/scores/*"))


def test_a_given_model_is_gated_as_it_is_and_later_rounds_train_from_it(line, jobs, tmp_path):
    given = foreign_copy(line / "models/dpo", tmp_path / "given")
    rlhf_flows.rollback(line, "sft")
    states = freshness(line)
    stored = {path: (line / path).read_bytes() for path in ("dvc.lock", "data/round.yaml", "metrics/evaluate_dpo.json")}

    # A round that is killed is finished by a plain `rlhf round`, which answers nothing twice.
    with (
        mock.patch("rlhf_core.workspace.rounds.promotion.judge_round", side_effect=OSError("killed")),
        pytest.raises(OSError, match="killed"),
    ):
        rlhf_flows.run_rounds(line, candidate=given)
    (outcome,) = rlhf_flows.run_rounds(line)["rounds"]
    assert len(answering(jobs)) == 2

    assert (outcome["number"], outcome["promoted"], outcome["parent"], outcome["given"]) == (3, True, 0, str(given))
    assert outcome["metrics"]["reward_id"] == metrics(line, "evaluate_dpo")["reward_id"]
    assert "round-0003" in tags(line) and pending_candidate(line) is None
    assert git(line, "status", "--porcelain") == "?? letters.py"
    assert freshness(line) == states
    assert all((line / path).read_bytes() == content for path, content in stored.items())
    assert_same_model(line / "models/champion", given)
    assert f"round-0003 ({given})" in render(line)
    assert str(given) in model_card(read_lineage(line / "models/champion"), outcome["metrics"], Usage("", ""))

    champion_id = record_id(line / "models/champion")
    (outcome,) = rlhf_flows.run_rounds(line, settings={"dpo.max_steps": 1})["rounds"]
    assert (outcome["parent"], outcome["given"]) == (3, None)
    assert read_record(line / "models/dpo")["parents"]["models/parent"] == champion_id
    assert not (line / "models/candidate").exists()
    with open_model(line, "round-0003") as model:
        assert_same_model(model.folder, given)


def test_the_users_checks_and_people_see_the_given_model_and_another_kind_is_refused(line, jobs, tmp_path):
    given = foreign_copy(line / "models/dpo", tmp_path / "given")
    rlhf_flows.rollback(line, 1)
    (line / "safety.py").write_text(CHECK)
    (line / "banned.txt").write_text(hashlib.md5((line / "models/sft/model.safetensors").read_bytes()).hexdigest())
    pipeline = yaml.safe_load((line / "dvc.yaml").read_text())
    stage = {"cmd": "python safety.py", "deps": ["safety.py", "models/dpo"], "metrics": ["metrics/safety.json"]}
    pipeline["stages"]["safety"] = stage
    (line / "dvc.yaml").write_text(yaml.safe_dump(pipeline, sort_keys=False))

    save_model(tmp_path / "other", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"differs from the SFT model's in .*num_hidden_layers"):
        rlhf_flows.run_rounds(line, candidate=tmp_path / "other")

    result = rlhf_flows.run_rounds(line, candidate="sft", settings={"rounds.stop_after_rejections": 1})
    failed = {check["name"] for check in result["rounds"][0]["checks"] if not check["passed"]}
    assert {"reward", "safety"} <= failed and result["stopped"] is None
    assert not (line / "metrics/safety.json").exists()
    assert read_standing(line).champion == 1

    assert (
        "waiting for people"
        in rlhf_flows.run_rounds(line, candidate=given, settings={"rounds.gate.people": 4})["waiting"]
    )
    with pytest.raises(InputError, match="Another candidate is at the gate"):
        rlhf_flows.run_rounds(line, candidate="sft")
    with pytest.raises(InputError, match="models/reward, which is out of date"):
        rlhf_flows.run_rounds(line, candidate=given, settings={"reward.epochs": 1})
    assert pending_candidate(line).name == str(given)
