"""The command `rlhf host`, which serves a model to OpenAI's and Anthropic's clients."""

import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import parse_assignments
from rlhf_core.errors import InputError
from rlhf_core.hosting.limits import Limits
from rlhf_core.runtime.events import Event, Reporter

from .options import Assignments


def _show(event: Event) -> None:
    with suppress(OSError):  # the terminal has hung up, and the open requests still have to end
        if event["kind"] == "warning":
            print(f"warning: {event['text']}", file=sys.stderr, flush=True)
        elif event["kind"] == "waiting":
            print(f"The host is waiting. {event['text']}", flush=True)
        elif event["kind"] == "note":
            print(event["text"], flush=True)


def host(
    model: Annotated[
        str, typer.Argument(metavar="[MODEL]", help="A stage, round, experiment, folder or hub name.")
    ] = "champion",
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 is any free port.")] = 8000,
    record: Annotated[bool, typer.Option("--record", help="Store conversations, and take thumbs on them.")] = False,
    context_length: Annotated[
        int | None, typer.Option(min=2, help="Most tokens of a prompt and its reply. By default, the model's own.")
    ] = Limits.context_length,
    max_body_mib: Annotated[float, typer.Option(min=0.001, help="Largest request.")] = Limits.max_body_mib,
    requests_per_minute: Annotated[
        int, typer.Option(min=1, help="Most requests in any minute.")
    ] = Limits.requests_per_minute,
    max_waiting: Annotated[
        int, typer.Option(min=0, help="Most requests that wait for their turn.")
    ] = Limits.max_waiting,
    assignments: Assignments = None,
) -> None:
    """Serve a model under /v1. By default it follows the champion. RLHF_HOST_TOKEN, if set, is the key."""
    if not math.isfinite(max_body_mib):
        raise InputError(f"--max-body-mib is {max_body_mib}, but has to be a number.")
    limits = Limits(max_body_mib, context_length, requests_per_minute, max_waiting)
    changes = parse_assignments(assignments or [])

    from rlhf_core.hosting import serving

    serving.host(Path.cwd(), model, port, record, limits, changes, Reporter(_show))
