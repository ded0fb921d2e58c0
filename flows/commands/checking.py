"""The command `rlhf check`, which tests a machine or a cluster with a tiny job."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from rlhf_core.config.files import build_settings, load_settings, parse_assignments
from rlhf_core.runtime import fork_server
from rlhf_core.storage.journal import FOLDER

from ..display import plain
from ..preloading import load_libraries
from ..terminal import Screen, redirect_library_output
from .options import AsJson, Assignments, find_settings_folder

if TYPE_CHECKING:
    from rlhf_core.check.checks import CheckResult


def _print_result(screen: Screen, result: "CheckResult") -> None:
    details = f"{result.name} ({result.seconds:.1f} s): {result.detail}"
    if result.ok:
        screen.print(plain(f"ok     {details}"), soft_wrap=True)
    else:
        screen.print(plain(f"FAILED {details}", "red"), soft_wrap=True)


def check(as_json: AsJson = False, assignments: Assignments = None) -> None:
    """Test this machine or cluster with a tiny model before a real job: network, storage, save, resume, weight sync."""
    changes = parse_assignments(assignments or [])
    workspace = find_settings_folder()
    if workspace:
        root = workspace
        settings = load_settings(workspace, changes)
    else:
        root = Path.cwd()
        settings = build_settings(changes)

    log = root / FOLDER / "check.log"
    log.parent.mkdir(exist_ok=True)
    results = []
    with redirect_library_output(log) as terminal, fork_server.shared():
        load_libraries()
        from rlhf_core.check.checks import run_checks

        screen = Screen(terminal)
        for result in run_checks(root, settings, plans_job=workspace is not None):
            results.append(result)
            if not as_json:
                _print_result(screen, result)

    is_ok = all(result.ok for result in results)
    if as_json:
        print(json.dumps({"ok": is_ok, "checks": [asdict(result) for result in results]}, indent=2))
    elif is_ok:
        print("Every check passed.")
    else:
        print(f"The checks after that one did not run. Log: {log}")

    if not is_ok:
        raise typer.Exit(1)
