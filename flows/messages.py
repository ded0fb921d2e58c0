"""The one way in which a flow speaks: each message goes to the terminal and to the run's log in Prefect."""

import functools
import io
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec

import httpx
from prefect import get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import MissingContextError, PrefectException
from prefect.states import Failed
from rich.console import Console

from rlhf_core.config.url_keys import without_keys
from rlhf_core.errors import RlhfError

from .artifacts import Artifacts
from .display import plain
from .terminal import Screen, escaped

Parameters = ParamSpec("Parameters")

#: The failures whose message says all that there is to say.
EXPLAINED = (RlhfError, OSError)
TABLE_WIDTH = 120
RENAME_SECONDS = 5
NAME_SEPARATOR = " · "


def current_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def log(text: str, level: int = logging.INFO) -> None:
    """Write to the run's log alone, for what the terminal shows in a form of its own, such as a bar."""
    with suppress(MissingContextError):
        get_run_logger().log(level, "%s", escaped(without_keys(text)))


def log_line(line: str, warns: bool) -> None:
    """Write one of a stage's lines to the run's log."""
    log(line, logging.WARNING if warns else logging.INFO)


def say(text: str, *, is_done: bool = False) -> None:
    """Tell the user something. On a terminal, `is_done` puts a tick before it."""
    screen = Screen()
    if is_done and screen.is_terminal:
        screen.print("[green]✓[/] ", end="")
    screen.print(plain(text), soft_wrap=True)
    log(text)


def warn(text: str) -> None:
    line = f"warning: {text}"
    Screen().print(plain(line, "yellow"), soft_wrap=True)
    log(line, logging.WARNING)


def publish_tables(name: str, print_tables: Callable[[Console], None]) -> None:
    """Put the tables that close a command into the run's log, and into the artifact `results-NAME`."""
    page = io.StringIO()
    print_tables(Console(file=page, width=TABLE_WIDTH, force_terminal=False, force_jupyter=False, highlight=False))
    text = "\n".join(line.rstrip() for line in page.getvalue().splitlines()).strip("\n")
    if text:
        log(f"Results:\n{text}")
        with Artifacts(name) as artifacts:
            artifacts.text("results", text)


def show_in_name(status: str | None) -> None:
    """Put `status` before the run's own name in Prefect's list of runs. None takes it away again."""
    run = current_run()
    name = run.name.rpartition(NAME_SEPARATOR)[2]  # a run that is retried still has its earlier status
    if status:
        name = f"{status}{NAME_SEPARATOR}{name}"
    with (
        suppress(httpx.HTTPError, PrefectException),  # a server that is down must not stop the run
        get_client(sync_client=True, httpx_settings={"timeout": RENAME_SECONDS}) as client,
    ):
        client.set_flow_run_name(run.id, name)


class _NoEchoes(logging.Filter):
    """Drops Prefect's tracebacks and repeats of a failure that our flows report themselves."""

    def __init__(self) -> None:
        super().__init__()
        #: The ids of our runs. Prefect still logs after a flow has returned, so they stay.
        self.runs: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if getattr(record, "flow_run_id", None) not in self.runs:
            return True
        if record.exc_info and isinstance(record.exc_info[1], EXPLAINED):
            return False
        return not str(record.msg).startswith("Finished in state Failed")


_NO_ECHOES = _NoEchoes()


def reporting_failures(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Make a flow's function report a failure to Prefect as the terminal shows it: once, and with no traceback."""

    @functools.wraps(function)
    def reported(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        run = current_run()
        _NO_ECHOES.runs.add(str(run.id))
        for name in ("prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(name).addFilter(_NO_ECHOES)
        try:
            return function(*arguments, **keywords)
        except EXPLAINED as error:
            log(f"error: {error}", logging.ERROR)
            if run.deployment_id is None:  # the caller is a command or a program, which handles the exception
                raise
            return Failed(message=escaped(without_keys(str(error))), data=error)

    return reported
