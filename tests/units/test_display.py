import io

from rich.console import Console

from rlhf_core.runtime.events import Reporter
from rlhf_flows.display import Display, Lines

HOSTILE = "[bold]x[/oops] \x1b]0;title\x07"


def test_plain_lines_have_an_eta_and_are_not_written_for_every_step():
    lines = []
    show = Lines("sft", lambda line, warns: lines.append(line))
    show({"kind": "phase", "time": 0, "name": "training", "total": 100, "unit": "steps", "done": 40})
    for step in range(41, 56):
        show({"kind": "advance", "time": step - 40, "done": step, "metrics": {"loss": 1.23456}})
    assert lines == ["sft: training", "sft: training 50/100 steps, ETA 0:00:50  loss 1.23"]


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
