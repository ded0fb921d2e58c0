"""The real commands, on one workspace that the tests of this file change in turn and put back."""

import json
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from model_kit import save_model
from rig import copy_workspace
from workspace_kit import (
    OWN_FORK_SERVER,
    command,
    events,
    finish,
    leftovers,
    make_workspace,
    metrics,
    start,
    write_rows,
)

from rlhf_core.config.files import update_settings
from rlhf_core.errors import RlhfError
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.dvc import repro_process, versioning
from rlhf_core.workspace.dvc.repository import freshness, locked_outputs
from rlhf_core.workspace.dvc.repro import reproduce


def outcomes(output):
    words = {"done in": "ran", "restored from": "restored", "up to date": "unchanged"}
    return {s: word for s in STAGES for text, word in words.items() if f"\n{s}: {text}" in f"\n{output}"}


def stale(root):
    return {stage for stage, state in freshness(root).items() if state != "done"}


@pytest.fixture(scope="module")
def server(prefect_url):
    return {"PREFECT_API_URL": prefect_url}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`dvc repro` has run the first stages, and `rlhf run`, with no server set up, the rest."""
    root = make_workspace(tmp_path_factory.mktemp("a folder's name") / "workspace")
    by_dvc = command(root, "dvc", "repro", "sft", environment=OWN_FORK_SERVER)
    return root, by_dvc, command(root, "rlhf", "run", environment=OWN_FORK_SERVER)


@pytest.fixture
def root(finished, tmp_path):
    return copy_workspace(finished[0], tmp_path / "workspace")


def test_the_pipeline_learns_and_the_flow_and_dvc_share_their_work(finished):
    root, by_dvc, by_flow = finished
    assert "sft: training" in by_dvc and "ETA" in by_dvc
    assert outcomes(by_flow) == {stage: "unchanged" if stage in ("prepare", "sft") else "ran" for stage in STAGES}
    assert "Running stage" not in command(root, "dvc", "repro")
    assert not leftovers(root)
    for branch in ("ppo", "dpo"):
        evaluation = metrics(root, f"evaluate_{branch}")
        assert evaluation["judge"] > evaluation["baseline"]["judge"] + 0.1
    assert all(text in by_flow for text in ("win_rate", "before (SFT)", "after PPO", "after DPO"))
    assert "Loading weights" not in by_flow and "\x1b" not in by_flow
    assert len(command(root, "git", "log", "--oneline").splitlines()) == 1
    memory = json.loads((root / ".rlhf/stages/ppo/memory.json").read_text())
    assert memory["planned_host_bytes"] > 0 and memory["measured_host_bytes"] > 0


def test_dvc_shows_metrics_and_plots(root):
    assert "baseline.judge" in command(root, "dvc", "metrics", "show", "--md")
    plots = json.loads(command(root, "dvc", "plots", "show", "--json"))["data"]
    assert set(plots) == {f"plots/{stage}.json" for stage in ("sft", "reward", "ppo", "dpo")}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"roles.policy": {"workers": 2, "zero_stage": 3}, "checkpoint_every_steps": 2}, set()),
        ({"ppo.kl_coef": 0.1}, {"ppo"}),
        ({"dpo.beta": 0.2}, {"dpo"}),
        ({"evaluate.prompts": 5}, {"evaluate_ppo", "evaluate_dpo"}),
        ({"reward.epochs": 1}, {"reward"}),
    ],
)
def test_a_setting_outdates_only_its_stages(root, change, expected):
    update_settings(root, change)
    assert stale(root) == expected


def test_a_ppo_setting_reruns_ppo_and_its_evaluation_and_comes_back_from_the_cache(root, server):
    before = metrics(root, "evaluate_ppo")
    changed = outcomes(command(root, "rlhf", "run", "--set", "ppo.steps=1", environment=server))
    assert changed == {stage: "ran" if stage.endswith("ppo") else "unchanged" for stage in STAGES}
    assert metrics(root, "evaluate_ppo") != before
    back = outcomes(command(root, "rlhf", "run", "evaluate_ppo", "--set", "ppo.steps=8", environment=server))
    assert (back["ppo"], back["evaluate_ppo"], "dpo" in back) == ("restored", "restored", False)
    assert metrics(root, "evaluate_ppo") == before

    url = server["PREFECT_API_URL"]
    for _ in range(300):  # the server records tasks a little after they end
        tasks = httpx.post(f"{url}/task_runs/filter", json={}).json()
        if sum(task["state_type"] == "COMPLETED" for task in tasks) >= 13:
            break
        time.sleep(0.1)
    assert {task["name"] for task in tasks} == set(STAGES)
    assert {task["state_name"] for task in tasks if task["name"] == "ppo"} == {"Completed", "Cached"}
    assert any("ppo: training" in log["message"] for log in httpx.post(f"{url}/logs/filter", json={}).json())


def test_the_flow_leaves_a_lost_output_and_a_changed_command_to_dvc(root):
    assert reproduce(root, "prepare", [], print) == "unchanged"
    shutil.rmtree(root / "data/prepared/sft")
    assert reproduce(root, "prepare", [], print) == "restored"
    (root / "dvc.yaml").write_text((root / "dvc.yaml").read_text().replace("rlhf stage prepare", "exit 1"))
    with pytest.raises(RlhfError, match="DVC could not run prepare"):
        reproduce(root, "prepare", [], print)


def test_new_prompts_retrain_neither_sft_nor_the_reward_model_and_a_bad_row_loses_nothing(root, server):
    (root / "data/raw/prompts/more.jsonl").write_text('{"prompt": "fine"}\n{"prompt": broken\n')
    output = command(root, "rlhf", "run", expect=2, environment=server)
    assert "more.jsonl, line 2" in output and output.count("error:") == 1
    assert stale(root) == {"prepare"}
    write_rows(root / "data/raw/prompts/more.jsonl", [{"prompt": "fine"}])
    command(root, "dvc", "repro", "reward")
    assert stale(root) == {"ppo", "rollout", "evaluate_ppo", "evaluate_dpo"}


def test_a_local_model_is_a_dependency_as_soon_as_plain_dvc_has_met_it(root, tmp_path):
    update_settings(root, {"sft.from": str(save_model(tmp_path / "given", seed=1))})
    assert "data/links/model did not match" in command(root, "dvc", "repro", "sft")
    assert not stale(root) & {"prepare", "sft"}
    save_model(tmp_path / "given", seed=2)
    assert "sft" in stale(root)


def test_an_edit_to_the_judges_code_is_noticed(root):
    (root / "letters.py").write_text((root / "letters.py").read_text() + "# edited\n")
    assert stale(root) == {"evaluate_ppo", "evaluate_dpo"}


def test_a_judge_that_cannot_be_loaded_is_found_before_any_training(root, server):
    output = command(
        root,
        "rlhf",
        "run",
        "--set",
        "ppo.steps=2",
        "--set",
        "evaluate.judge.model=./gone",
        expect=2,
        environment=server,
    )
    assert "evaluate.judge.model: cannot load ./gone" in output and "training" not in output
    assert (root / "models/ppo/model.safetensors").exists()


KILL_DVC = """
import os, sys, dvc.cli, dvc.dvcfile, dvc.output
owner, method = {"commit": (dvc.output.Output, "commit"), "dump": (dvc.dvcfile.ProjectFile, "dump")}[sys.argv[1]]
setattr(owner, method, lambda *args, **kwargs: os.kill(os.getpid(), 9))
dvc.cli.main(["repro", "sft"])
"""


def test_a_finished_stage_survives_kills_while_dvc_records_it_and_its_weights_are_kept_once(root, server, tmp_path):
    model = save_model(tmp_path / "wide", vocab_size=10_000)
    update_settings(root, {"model.name": str(model), "sft.max_steps": 2})
    command(root, "dvc", "repro", "prepare")
    assert "sft: training" in command(root, sys.executable, "-c", KILL_DVC, "commit", expect=-signal.SIGKILL)
    trained = (file := root / "models/sft/model.safetensors").read_bytes()
    assert "sft: training" not in command(root, sys.executable, "-c", KILL_DVC, "dump", expect=-signal.SIGKILL)
    assert "sft: training" not in command(root, "rlhf", "run", "sft", environment=server)
    assert file.read_bytes() == trained and "sft" not in stale(root) and not list(root.glob(".rlhf/finished/*"))
    assert any(map(file.samefile, root.glob(".dvc/cache/files/md5/*/*")))
    versioning.track_model(root, "models/champion", locked_outputs(root, "sft")["models/sft"])
    assert file.samefile(root / "models/champion/model.safetensors")
    assert (root / "models/champion/config.json").stat().st_nlink == 1


def start_endless_sft(root, environment=None):
    (root / ".rlhf/stages/sft/events.jsonl").unlink()
    process = start(root, "rlhf", "run", "--set", "sft.epochs=100000", environment=environment)
    while process.poll() is None and not any(event.get("metrics") for event in events(root, "sft")):
        time.sleep(0.2)
    return process


def test_when_dvc_is_killed_the_flow_ends_the_stage_and_tells_prefect_why(root, server):
    process = start_endless_sft(root, server)
    family = psutil.Process(process.pid).children(recursive=True)
    next(child for child in family if repro_process.__name__ in child.cmdline()).kill()
    assert "DVC was ended by SIGKILL" in finish(process, expect=1)
    assert not leftovers(root) and (root / "models/sft/model.safetensors").exists()
    artifact = httpx.get(f"{server['PREFECT_API_URL']}/artifacts/diagnosis-sft/latest").json()
    assert "DVC was ended by SIGKILL" in artifact["data"]


def test_ctrl_c_leaves_no_process_and_the_earlier_model(root):
    before = (root / "models/sft/model.safetensors").read_bytes()
    process = start_endless_sft(root)
    state = json.loads(command(root, "rlhf", "status", "--json"))["stages"]["sft"]
    second = command(root, "rlhf", "stage", "ppo", expect=2)
    os.killpg(process.pid, signal.SIGINT)
    assert (
        (state["state"], state["phase"]) == ("running", "training") and state["step"] > 0 and state["eta_seconds"] > 0
    )
    assert [(worker["role"], worker["rank"]) for worker in state["workers"]] == [("policy", 0)]
    assert "Another stage is under way" in second
    finish(process, expect=130)
    assert not leftovers(root, seconds=3) and not Path(f"/proc/{state['workers'][0]['pid']}").exists()
    assert (root / "models/sft/model.safetensors").read_bytes() == before
    assert json.loads(command(root, "rlhf", "status", "--json"))["stages"]["sft"]["state"] == "interrupted"


def test_closing_the_terminal_saves_the_step(root, server):
    (root / ".rlhf/stages/sft/events.jsonl").unlink()
    window, terminal = os.openpty()
    line = f"exec setsid --ctty --wait rlhf run --set sft.epochs=100000 <>{os.ttyname(terminal)} >&0 2>&0"
    process = start(root, "sh", "-c", line, environment=server)
    os.set_blocking(window, False)
    while process.poll() is None and not any(event.get("metrics") for event in events(root, "sft")):
        with suppress(BlockingIOError):
            os.read(window, 2**20)
        time.sleep(0.2)
    os.close(terminal)
    os.close(window)
    process.wait(120)
    last = [event["values"]["step"] for event in events(root, "sft") if event["kind"] == "step"][-1]
    assert list(root.glob(f".rlhf/store/checkpoints/sft/*/step-{last:08d}/manifest.json")) and not leftovers(root)


def test_a_ray_address_with_nothing_behind_it_is_named_at_once(root):
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with socket.socket() as deaf:  # it holds the port, so that no server of another test can take it
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        said = command(root, "rlhf", "check", f"--set=ray_address=127.0.0.1:{port}", expect=1, environment=loopback)
    assert "FAILED nodes" in said and f"cannot join 127.0.0.1:{port}" in said
