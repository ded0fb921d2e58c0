"""What the terminal is told reaches Prefect too."""

import ast
import queue
from pathlib import Path

import pytest

import rlhf_flows
from rlhf_core.runtime.events import Reporter
from rlhf_flows import artifacts


@pytest.mark.parametrize("module", ["pipeline", "rounds", "changes", "turns"])
def test_the_flows_print_nothing_that_their_log_would_lack(module):
    tree = ast.parse((Path(rlhf_flows.__file__).parent / f"{module}.py").read_text())
    calls = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert not [name for name in calls if name.rpartition(".")[2] == "print"]


def test_the_bar_shows_a_new_phase_at_once_and_catches_up_with_the_last_step(monkeypatch):
    shown = queue.SimpleQueue()

    def move(bar, percent, description):
        shown.put((percent, description))
        return bar

    monkeypatch.setattr(artifacts, "create_progress_artifact", lambda percent, **rest: move("bar", percent, **rest))
    monkeypatch.setattr(artifacts, "update_progress_artifact", move)
    monkeypatch.setattr(artifacts, "PROGRESS_SECONDS", 1.0)
    with artifacts.Artifacts("sft") as listener:
        report = Reporter(listener)
        for phase in ("loading", "training"):
            report.phase(phase, 4, "steps")
            assert shown.get(timeout=0.9) == (0, f"sft: {phase}")
        report.advance(3)
        assert shown.get(timeout=10) == (75, "sft: training")
    assert shown.get_nowait() == (100, "sft: finished") and shown.empty()
