"""`rlhf check`."""

import json
from dataclasses import asdict
from pathlib import Path

import typer

from rlhf_core.config.files import PARAMS_FILE, build_settings, load_settings, parse_assignments
from rlhf_core.runtime import fork_server
from rlhf_core.storage.journal import FOLDER

from ..display import plain
from ..preloading import load_libraries
from ..terminal import Screen, noise_to
from .options import AsJson, Assignments


def check(as_json: AsJson = False, assignments: Assignments = None) -> None:
    """Prove this machine or cluster with a tiny model, before a real job: links, store, save, resume and sync."""
    here, changes = Path.cwd(), parse_assignments(assignments or [])
    workspace = next((folder for folder in (here, *here.parents) if (folder / PARAMS_FILE).is_file()), None)
    root, settings = workspace or here, load_settings(workspace, changes) if workspace else build_settings(changes)
    (root / FOLDER).mkdir(exist_ok=True)
    results = []
    with noise_to(log := root / FOLDER / "check.log") as terminal, fork_server.shared():
        load_libraries()
        from rlhf_core.check.checks import run_checks

        screen = Screen(terminal)
        for result in run_checks(root, settings, plans_job=workspace is not None):
            results.append(result)
            if not as_json:
                line = f"{'ok' if result.ok else 'FAILED':6} {result.name} ({result.seconds:.1f} s): {result.detail}"
                screen.print(plain(line, "" if result.ok else "red"), soft_wrap=True)
    is_ok = all(result.ok for result in results)
    if as_json:
        print(json.dumps({"ok": is_ok, "checks": [asdict(result) for result in results]}, indent=2))
    else:
        print("Every check passed." if is_ok else f"The checks after that one did not run. Log: {log}")
    if not is_ok:
        raise typer.Exit(1)
