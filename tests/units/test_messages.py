"""What the terminal is told reaches Prefect too."""

import ast
import io
import logging
import queue
from pathlib import Path
from uuid import uuid4

import pytest
from prefect.client.schemas.objects import FlowRun
from prefect.logging.handlers import PrefectConsoleHandler
from prefect.logging.loggers import flow_run_logger

import rlhf_flows
from rlhf_core.errors import InputError
from rlhf_core.runtime.events import Reporter
from rlhf_flows import artifacts, messages


@pytest.mark.parametrize("module", ["pipeline", "rounds", "setting_overrides", "run_lock"])
def test_the_flows_print_nothing_that_their_log_would_lack(module):
    tree = ast.parse((Path(rlhf_flows.__file__).parent / f"{module}.py").read_text())
    calls = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert not [name for name in calls if name.rpartition(".")[2] == "print"]


@pytest.mark.parametrize("console_handler", [PrefectConsoleHandler, logging.StreamHandler])
def test_a_program_sees_each_line_once_and_the_runs_log_gets_them_all(monkeypatch, capsys, console_handler):
    run = FlowRun(flow_id=uuid4())
    logger = flow_run_logger(run)
    console, run_log = io.StringIO(), io.StringIO()
    monkeypatch.setattr(messages, "current_run", lambda: run)
    monkeypatch.setattr(messages, "get_run_logger", lambda: logger)
    monkeypatch.setattr(logging.getLogger(), "handlers", [console_handler(console)])
    monkeypatch.setattr(logger.logger, "handlers", [logging.StreamHandler(run_log)])  # in place of Prefect's server

    @messages.reporting_failures
    def flow():
        messages.say("sft: up to date")
        messages.warn("few prompts")
        logger.info("Finished in state Cached('up to date')")
        logger.info("news from Prefect")
        raise InputError("no data")

    with pytest.raises(InputError):
        flow()
    assert capsys.readouterr().out == "sft: up to date\nwarning: few prompts\n"
    assert console.getvalue() == "news from Prefect\n"
    assert all(line in run_log.getvalue() for line in ("sft: up to date", "few prompts", "Cached", "error: no data"))


def test_the_bar_shows_a_new_phase_at_once_and_catches_up_with_the_last_step(monkeypatch):
    shown = queue.SimpleQueue()

    def move(bar, percent, description):
        shown.put((percent, description))
        return bar

    monkeypatch.setattr(artifacts, "create_progress_artifact", lambda percent, **rest: move("bar", percent, **rest))
    monkeypatch.setattr(artifacts, "update_progress_artifact", move)
    monkeypatch.setattr(artifacts, "PROGRESS_SECONDS", 600)
    with artifacts.Artifacts("sft") as listener:
        report = Reporter(listener)
        report.phase("loading", 4, "steps")
        assert shown.get(timeout=10) == (0, "sft: loading")

        monkeypatch.setattr(artifacts, "PROGRESS_SECONDS", 0.01)
        report.phase("training", 4, "steps")
        assert shown.get(timeout=10) == (0, "sft: training")
        report.advance(3)
        assert shown.get(timeout=10) == (75, "sft: training")
    assert shown.get_nowait() == (100, "sft: finished") and shown.empty()
