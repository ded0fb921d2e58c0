"""The process of a side job: it keeps the job's journal, shows its progress, and calls the supervisor."""

import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from rlhf_core.diagnostics.failures import begin_run, record_error
from rlhf_core.runtime import fork_server
from rlhf_core.runtime.events import Reporter
from rlhf_core.stages.table import SIDE_JOBS
from rlhf_core.storage.journal import Journal, start_details
from rlhf_core.workspace.dvc.repository import require_known
from rlhf_core.workspace.side_jobs import job_in

from .display import Display
from .preloading import load_libraries
from .terminal import Screen, redirect_library_output


def run_requested_job(name: str, home: Path) -> None:
    """Run the side job whose request is in `home`. The command that has asked for it shows a failure's message."""
    require_known(name, list(SIDE_JOBS))
    job = job_in(Path.cwd(), name, home)
    journal = Journal(home, name)

    with ExitStack() as stack:
        stack.enter_context(journal.exclusive())
        begin_run(journal)
        terminal = stack.enter_context(redirect_library_output(journal.log))
        report = Reporter(journal.append, stack.enter_context(Display(name, Screen(terminal))))
        stack.enter_context(fork_server.shared())

        report.emit("start", **start_details())
        try:
            report.phase("loading libraries", 1, "steps")
            load_libraries()
            from rlhf_core.runner.supervisor import supervise

            report.advance()
            supervise(job, report)
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            failure = record_error(error, journal, report)
            report.emit("end", outcome="failed", exit_code=failure.exit_code, message=str(failure))
            sys.exit(failure.exit_code)
        except KeyboardInterrupt:
            message = f"{name} was interrupted. The same command resumes it."
            report.emit("end", outcome="interrupted", exit_code=1, message=message)
            sys.exit(1)
        report.emit("end", outcome="finished", exit_code=0, message="")
