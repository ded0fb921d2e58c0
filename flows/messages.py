"""How a flow reports to the user: each message is printed once, and goes to the run's log in Prefect."""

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

from rlhf_core.config.url_keys import redact_url_keys
from rlhf_core.errors import RlhfError

from .artifacts import Artifacts
from .display import plain
from .terminal import Screen, escaped

Parameters = ParamSpec("Parameters")

#: The errors whose message is enough, so that no traceback is shown.
EXPLAINED = (RlhfError, OSError)
TABLE_WIDTH = 120
RENAME_SECONDS = 5
#: Stands between a run's status and its own name.
NAME_SEPARATOR = " · "

#: The ids of this process's flow runs. Prefect still logs after a flow has returned, so none is ever removed.
_our_run_ids: set[str] = set()


def current_run() -> FlowRun:
    """Return the flow run that the caller is part of."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def log(text: str, level: int = logging.INFO, *, is_on_terminal: bool = True) -> None:
    """Write to the run's log in Prefect. Outside a run, do nothing.

    `is_on_terminal` means that the user sees the text in another way, so Prefect's logger must not print it too.
    """
    with suppress(MissingContextError):
        get_run_logger().log(level, "%s", escaped(redact_url_keys(text)), extra={"is_on_terminal": is_on_terminal})


def log_line(line: str, is_warning: bool) -> None:
    """Write a line from `display.Lines` to the run's log."""
    level = logging.WARNING if is_warning else logging.INFO
    log(line, level)


def say(text: str, *, is_done: bool = False) -> None:
    """Print a message and log it. On a terminal, `is_done` puts a tick before it."""
    screen = Screen()
    if is_done and screen.is_terminal:
        screen.print("[green]✓[/] ", end="")
    screen.print(plain(text), soft_wrap=True)
    log(text)


def warn(text: str) -> None:
    """Print a warning and log it."""
    line = f"warning: {text}"
    Screen().print(plain(line, "yellow"), soft_wrap=True)
    log(line, logging.WARNING)


def publish_tables(name: str, print_tables: Callable[[Console], None]) -> None:
    """Put a run's closing tables into its log, and into the artifact `results-NAME`."""
    page = io.StringIO()
    console = Console(file=page, width=TABLE_WIDTH, force_terminal=False, force_jupyter=False, highlight=False)
    print_tables(console)

    lines = [line.rstrip() for line in page.getvalue().splitlines()]
    text = "\n".join(lines).strip("\n")
    if not text:
        return

    # A command prints the tables itself and silences Prefect's logger. A Python program gets them from that logger.
    log(f"Results:\n{text}", is_on_terminal=False)
    with Artifacts(name) as artifacts:
        artifacts.text("results", text)


def show_in_name(status: str | None) -> None:
    """Put `status` before the run's name in Prefect's list of runs. None removes it again."""
    run = current_run()
    name = run.name.rpartition(NAME_SEPARATOR)[2]  # a run that is retried still has its earlier status
    if status:
        name = f"{status}{NAME_SEPARATOR}{name}"

    with (
        suppress(httpx.HTTPError, PrefectException),  # a server that is down must not stop the run
        get_client(sync_client=True, httpx_settings={"timeout": RENAME_SECONDS}) as client,
    ):
        client.set_flow_run_name(run.id, name)


def _is_of_our_run(record: logging.LogRecord) -> bool:
    return getattr(record, "flow_run_id", None) in _our_run_ids


def _belongs_in_log(record: logging.LogRecord) -> bool:
    """Filter out Prefect's traceback and its closing line for a failure that our flow has logged itself."""
    if not _is_of_our_run(record):
        return True
    if record.exc_info and isinstance(record.exc_info[1], EXPLAINED):
        return False
    return not str(record.msg).startswith("Finished in state Failed")


def _belongs_on_terminal(record: logging.LogRecord) -> bool:
    """Filter out the lines that our flow has printed itself, and Prefect's closing lines, which quote them."""
    if not _is_of_our_run(record):
        return True
    if getattr(record, "is_on_terminal", False):
        return False
    return not str(record.msg).startswith("Finished in state")


def _filter_repeats(run: FlowRun) -> None:
    """Keep Prefect's loggers from repeating what this run reports itself."""
    _our_run_ids.add(str(run.id))
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_belongs_in_log)

    # Those loggers pass each record on to the root logger, whose handlers are Prefect's console or the program's own.
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
            handler.addFilter(_belongs_on_terminal)


def reporting_failures(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Wrap a flow's function so that each of its messages is shown once, and a failure has no traceback."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        run = current_run()
        _filter_repeats(run)
        try:
            return function(*arguments, **keywords)
        except EXPLAINED as error:
            # Without a deployment, the caller is a command or a program, which shows the exception itself.
            has_caller = run.deployment_id is None
            log(f"error: {error}", logging.ERROR, is_on_terminal=has_caller)
            if has_caller:
                raise
            return Failed(message=escaped(redact_url_keys(str(error))), data=error)

    return wrapper
