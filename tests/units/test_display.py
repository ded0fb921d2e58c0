import io
import queue

from rich.console import Console

from rlhf_core.runtime.events import Reporter
from rlhf_flows import display as display_module
from rlhf_flows.display import Display, LogLines

HOSTILE = "[bold]x[/oops] \x1b]0;title\x07"


def test_plain_lines_have_an_eta_and_are_not_written_for_every_step():
    lines = []
    show = LogLines("sft", lambda line, warns: lines.append(line))
    show({"kind": "phase", "time": 0, "name": "training", "total": 100, "unit": "steps", "done": 40})
    for step in range(41, 56):
        show({"kind": "advance", "time": step - 40, "done": step, "metrics": {"loss": 1.23456}})
    assert lines == ["sft: training", "sft: training 50/100 steps, ETA 0:00:50  loss 1.23"]


def test_the_end_of_a_phase_gets_a_line_only_if_it_has_metrics():
    lines = []
    show = LogLines("sft", lambda line, warns: lines.append(line))
    for name, metrics in (("loading libraries", {}), ("training", {"loss": 0.5})):
        show({"kind": "phase", "time": 0, "name": name, "total": 1, "unit": "steps", "done": 0})
        show({"kind": "advance", "time": 30, "done": 1, "metrics": metrics})
    assert lines == ["sft: loading libraries", "sft: training", "sft: training 1/1 steps, ETA 0:00:00  loss 0.5"]


def test_a_long_silent_phase_shows_that_the_stage_is_alive(monkeypatch):
    lines = queue.SimpleQueue()

    class Pipe(io.StringIO):
        def write(self, text):
            lines.put(text)

    monkeypatch.setattr(display_module, "HEARTBEAT_SECONDS", 0.05)
    with Display("sft", Console(file=Pipe(), force_terminal=False)) as display:
        Reporter(display).phase("loading models", 1, "roles")
        first, second = lines.get(timeout=10), lines.get(timeout=10)
    assert first == "sft: loading models\n"
    assert second.startswith("sft: loading models, 0:00:") and second.endswith(" so far\n")


def test_a_terminal_gets_a_bar_and_users_text_stays_text():
    screen = io.StringIO()
    with Display("sft", Console(file=screen, force_terminal=True, width=100, _environ={})) as display:
        report = Reporter(display)
        report.phase("training", 4, "steps")
        report.advance(2, {"loss": 0.5})
        display.bar.refresh()
        report.note(HOSTILE)
    assert all(text in screen.getvalue() for text in ("━", "2/4", "ETA", "loss 0.5", "[bold]x[/oops]"))
    assert "\x1b]0" not in screen.getvalue()
