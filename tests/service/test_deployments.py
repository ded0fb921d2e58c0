"""Deployment runs, schedules and cancellation, under `rlhf serve` and under a worker, as a user starts them."""

import itertools
import json
import re
import signal
import threading
import time

import httpx
import psutil
import pytest
from ruamel.yaml import YAML
from workspace_kit import command, events, finish, leftovers, metrics, start, write_rows

from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.rounds.history import read_outcomes
from rlhf_core.runtime.processes import is_running
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.git import git, tags
from rlhf_flows.run_lock import WAITING


class Serving:
    def __init__(self, root, *arguments, environment=None):
        self.root, self.output = root, ""
        self.process = start(root, *arguments, environment=environment)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self.output += line
            print(line, end="")

    def until(self, condition):
        deadline = time.monotonic() + 400
        while time.monotonic() < deadline and self.process.poll() is None:
            try:
                if result := condition():
                    return result
            except httpx.TransportError:
                pass
            time.sleep(0.5)
        pytest.fail(f"It did not happen:\n{self.output}")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(120) == 0
        assert not leftovers(self.root)


class Api:
    def __init__(self, url):
        self.url, self.environment = url, {"PREFECT_API_URL": url}

    def all(self, kind, **filters):
        return httpx.post(f"{self.url}/{kind}/filter", json=filters, timeout=60).raise_for_status().json()

    def get(self, path):
        return httpx.get(f"{self.url}/{path}", timeout=60).raise_for_status().json()

    def start_run(self, root, deployment, *parameters):
        arguments = [part for each in parameters for part in ("--param", each)]
        output = command(root, "prefect", "deployment", "run", deployment, *arguments, environment=self.environment)
        return re.search(r"UUID: (\S+)", output)[1]

    def submit(self, deployment, **parameters):
        """Start a run as the UI does."""
        url = f"{self.url}/deployments/{self.get(f'deployments/name/{deployment}')['id']}/create_flow_run"
        return httpx.post(url, json={"parameters": parameters}, timeout=60).raise_for_status().json()["id"]

    def cancel(self, run):
        state = {"state": {"type": "CANCELLING"}}
        httpx.post(f"{self.url}/flow_runs/{run}/set_state", json=state, timeout=60).raise_for_status()

    def name(self, run):
        return self.get(f"flow_runs/{run}")["name"]

    def log(self, run, level=0):
        chosen = {"flow_run_id": {"any_": [run]}, "level": {"ge_": level}}
        return "\n".join(line["message"] for line in self.all("logs", logs=chosen))

    def ended(self, run):
        state = self.get(f"flow_runs/{run}")["state"]
        return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state["name"]

    def tasks(self, run):
        found = self.all("task_runs", flow_runs={"id": {"any_": [run]}})
        return {task["name"]: task["state_name"] for task in found if task["state_type"] == "COMPLETED"}


class Page:
    """`rlhf label`, and the requests that its page sends for one labeller."""

    def __init__(self, root, labeller):
        self.labeller = labeller
        self.serving = Serving(root, "rlhf", "label", "--port", "0", "--pairs", "8")
        self.url = httpx.URL(self.serving.until(lambda: re.search(r"page is at (\S+)", self.serving.output))[1])

    def post(self, action, **fields):
        url = self.url.copy_with(path=f"/api/{action}")
        return httpx.post(url, json={"labeller": self.labeller, **fields}, timeout=60).raise_for_status().json()

    def next_pair(self):
        return self.post("next")["pair"]

    def choose(self):
        """Judge the next pair, and return the judgement's id."""
        return self.post("choose", pair=self.next_pair()["id"], choice="left")["last"]

    def undo(self, judgement):
        self.post("undo", judgement=judgement)

    def close(self):
        self.serving.process.send_signal(signal.SIGINT)
        self.serving.process.wait(60)


def serve(root, *options, environment=None):
    serving = Serving(root, "rlhf", "serve", "--port", "0", *options, environment=environment)
    serving.until(lambda: "Ctrl-C" in serving.output)
    return serving, Api(re.search(r"PREFECT_API_URL=(\S+)", serving.output)[1])


def steps_done(root, stage):
    return sum(event["kind"] == "step" for event in events(root, stage))


def freeze_worker(root, stage):
    """Suspend the stage's worker, so that a save lasts until the test resumes it."""
    worker = psutil.Process(Journal(root, stage).progress()["workers"][0]["pid"])
    worker.suspend()
    return worker


def saved_step(root, stage):
    return int(re.search(r"The state after step (\d+) was saved", json.dumps(events(root, stage)))[1])


def check_that_a_typo_gives_one_message(serving, api):
    run = api.submit("dpo-round/default", settings={"dpo.betta": 0.2})
    assert serving.until(lambda: api.ended(run)) == "Failed"
    serving.until(lambda: f"Run {api.name(run)}: Failed" in serving.output and api.log(run, level=40))
    message = api.get(f"flow_runs/{run}")["state"]["message"]
    assert "betta" in message and api.log(run, level=30) == f"error: {message}"
    assert "Traceback" not in api.log(run) + serving.output


def check_that_runs_wait_for_a_terminal(root, serving, api):
    """The workspace's `sft` is endless, and has been stopped once."""
    resumed = f"Resuming after step {saved_step(root, 'sft')}."
    terminal = start(root, "rlhf", "run", "sft", environment=api.environment)
    serving.until(lambda: resumed in json.dumps(events(root, "sft")))
    worker = freeze_worker(root, "sft")  # it would only take the processor
    first = api.submit("dpo-round/default")
    serving.until(lambda: api.name(first).startswith("waiting its turn") and WAITING in api.log(first))
    second = api.submit("rlhf-pipeline/default", stages=["sft"], settings={"sft.epochs": 3})
    assert "Another run is under way" in command(root, "rlhf", "round", expect=2, environment=api.environment)
    serving.until(lambda: WAITING in api.log(second))
    api.cancel(first)
    assert serving.until(lambda: api.ended(first)) == "Cancelled"
    serving.until(lambda: api.name(second).startswith("waiting its turn"))
    assert terminal.poll() is None and load_settings(root).params.sft.epochs == 100000

    worker.resume()
    terminal.send_signal(signal.SIGINT)
    finish(terminal, expect=130)
    assert serving.until(lambda: api.ended(second)) == "Completed"
    assert "waiting" not in api.name(second) and load_settings(root).params.sft.epochs == 3


def test_a_served_pipeline_completes_outlives_its_server_saves_when_cancelled_and_waits_its_turn(root):
    serving, api = serve(root)
    assert "<html" in httpx.get(re.search(r"UI is at (\S+)", serving.output)[1], follow_redirects=True).text
    family = psutil.Process(serving.process.pid).children(recursive=True)
    assert {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    elsewhere = httpx.get(f"{api.url}/health", headers={"Origin": "http://127.0.0.1:1"})
    assert "access-control-allow-origin" not in elsewhere.headers
    schema = api.get("deployments/name/rlhf-pipeline/default")["parameter_openapi_schema"]["properties"]
    assert [schema[name]["anyOf"][0]["type"] for name in ("stages", "settings")] == ["array", "object"]

    run = api.start_run(root, "rlhf-pipeline/default", 'settings={"ppo.max_new_tokens": 8, "rounds.reference": "sft"}')
    assert serving.until(lambda: api.ended(run)) == "Completed"
    serving.until(lambda: len(api.tasks(run)) == len(STAGES))
    assert api.tasks(run) == {stage: "Completed" if stage.endswith("dpo") else "Cached" for stage in STAGES}
    assert metrics(root, "evaluate_dpo")["judge"] > metrics(root, "evaluate_dpo")["baseline"]["judge"]
    artifacts = api.all("artifacts")
    assert {"plan-dpo", "metrics-dpo", "samples-evaluate-dpo"} <= {artifact["key"] for artifact in artifacts}
    assert [artifact["data"] for artifact in artifacts if artifact["type"] == "progress"] == [100, 100]
    assert "held-out prompts" in api.get("artifacts/results-pipeline/latest")["data"]
    serving.until(lambda: "held-out prompts" in api.log(run).partition("Results:")[2])
    said = [line for line in serving.output.splitlines() if line.partition(":")[0] in STAGES]
    assert len(said) > len(STAGES) and set(said) <= set(api.log(run).splitlines())
    check_that_a_typo_gives_one_message(serving, api)

    earlier_model = (root / "models/sft/model.safetensors").read_bytes()
    run = api.start_run(root, "rlhf-pipeline/default", 'stages=["sft"]', 'settings={"sft.epochs": 100000}')
    serving.until(lambda: any("sft: training" in log["message"] for log in api.all("logs", sort="TIMESTAMP_DESC")))
    next(process for process in family if "uvicorn" in process.cmdline()).kill()
    serving.until(lambda: "started again" in serving.output and api.get("health"))
    done = steps_done(root, "sft")
    serving.until(lambda: steps_done(root, "sft") > done)
    assert len([event for event in events(root, "sft") if event["kind"] == "workers"]) == 1

    training = [p for p in psutil.Process(serving.process.pid).children(recursive=True) if "uvicorn" not in p.cmdline()]
    stage = psutil.Process(Journal(root, "sft").progress()["start"]["pid"])  # as a fork, it is not among those
    training += [stage, *stage.children(recursive=True)]
    training = [process for process in training if process.name() != "sh"]
    worker = freeze_worker(root, "sft")
    cancelled_at = time.monotonic()
    command(root, "prefect", "flow-run", "cancel", run, environment=api.environment)
    assert serving.until(lambda: api.ended(run)) == "Cancelled"
    # Prefect has killed the flow, and the stage is still at its save.
    assert time.monotonic() - cancelled_at > 30 and Journal(root, "sft").progress()["state"] == "running"
    worker.resume()
    assert len(training) > 5
    serving.until(lambda: not any(map(is_running, training)))
    assert saved_step(root, "sft") >= done
    assert (root / "models/sft/model.safetensors").read_bytes() == earlier_model

    check_that_runs_wait_for_a_terminal(root, serving, api)
    serving.stop()


def test_a_schedule_survives_a_restart_makes_rounds_that_never_overlap_and_stops_by_itself(root):
    serving, api = serve(root, "--interval", "3")
    serving.until(lambda: tags(root))
    serving.stop()

    serving, api = serve(root)
    assert "Rounds run every 3 seconds." in serving.output
    serving.until(lambda: len(tags(root)) == 2)
    update_settings(root, {"rollout.prompts": 600})
    serving.until(
        lambda: any(
            run["state_name"] == "Stopped"
            for run in api.all("flow_runs", flow_runs={"state": {"type": {"any_": ["COMPLETED"]}}})
        )
    )
    assert tags(root) == {"round-0001", "round-0002"}
    assert "prompts have run out" in api.get("artifacts/stopped-round/latest")["data"]
    assert [each["active"] for each in api.get("deployments/name/dpo-round/default")["schedules"]] == [False]
    serving.until(lambda: not api.all("flow_runs", flow_runs={"state": {"type": {"any_": ["SCHEDULED"]}}}))
    assert api.all("flow_runs", flow_runs={"state": {"name": {"any_": ["Skipped"]}}})
    ran = api.all("flow_runs", flow_runs={"start_time": {"is_null_": False}}, sort="START_TIME_ASC")
    ran = [run for run in ran if run["state_name"] != "Skipped"]
    verdict = "promoted" if read_outcomes(root)[1].promoted else "rejected"
    assert any(run["name"].startswith(f"round-0002 {verdict} · ") for run in ran)
    assert all("rounds stopped · " in run["name"] for run in ran if run["state_name"] == "Stopped")
    assert "round-0002" in api.get("artifacts/results-round/latest")["data"]
    assert len(ran) >= 3 and all(a["end_time"] <= b["start_time"] for a, b in itertools.pairwise(ran))
    serving.stop()


def test_a_process_worker_runs_the_deployments_of_prefect_yaml(root, prefect_url):
    api = Api(prefect_url)
    command(root, "prefect", "work-pool", "create", "rlhf", "--type", "process", environment=api.environment)
    command(root, "prefect", "--no-prompt", "deploy", "--all", environment=api.environment)
    runs = [
        api.start_run(root, "rlhf-pipeline/default", 'settings={"evaluate.prompts": 32}', 'stages=["evaluate_ppo"]')
    ]
    worker = Serving(
        root.parent, "prefect", "worker", "start", "--pool", "rlhf", "--run-once", environment=api.environment
    )
    assert worker.process.wait(400) == 0
    assert [api.ended(run) for run in runs] == ["Completed"] and metrics(root, "evaluate_ppo")["prompts"] == 32
    assert api.get("deployments/name/dpo-round/default")["parameters"] == {"workspace": str(root)}


def test_judgements_between_scheduled_rounds_change_the_reward_model_until_they_are_retracted(root):
    def reward_of(tag):
        lock = YAML(typ="safe").load(git(root, "show", f"{tag}:dvc.lock"))
        return next(out["md5"] for out in lock["stages"]["reward"]["outs"] if out["path"] == "models/reward")

    update_settings(root, {"rounds.refresh_reward": True})
    write_rows(root / "new.jsonl", [{"prompt": f"{i}:", "chosen": " ab", "rejected": " aaaaa"} for i in range(30)])
    page = Page(root, "model-one")
    serving, _ = serve(root, "--interval", "3")
    serving.until(lambda: (root / "rounds/round-0001").exists())
    *kept, undone = [page.choose() for _ in range(4)]
    command(root, "rlhf", "feedback", "add", "new.jsonl", "--labeller", "model-one")
    serving.until(lambda: undone in read_snapshot(root, JUDGED_PAIRS))  # a round has begun with it
    page.undo(undone)
    serving.until(
        lambda: (
            any(outcome.judgements for outcome in read_outcomes(root)) and len(tags(root)) == len(read_outcomes(root))
        )
    )
    changed = max(tags(root))
    used = git(root, "show", f"{changed}:{JUDGED_PAIRS}")
    assert all(judgement in used for judgement in kept) and undone not in used
    assert page.next_pair()
    page.close()
    assert changed in command(root, "rlhf", "feedback", "retract", "--labeller", "model-one")
    serving.until(lambda: max(tags(root)) > changed)
    serving.stop()
    assert reward_of("round-0001") == reward_of(max(tags(root))) != reward_of(changed)
