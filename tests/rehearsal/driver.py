"""Runs the real stages in the working folder, with the stand-ins installed in each worker before it loads a model."""

from pathlib import Path
from unittest import mock

from rlhf_core.runner import attempt
from rlhf_core.runner.supervisor import supervise
from rlhf_core.runtime.events import Reporter
from rlhf_core.storage.journal import Journal
from rlhf_core.workers.remote import load_workers
from rlhf_core.workspace.stage_jobs import job_of


def load_on_pretended_gpus(groups, *arguments):
    for group in groups.values():
        group.call("pretend_cuda:install", turn=False)
    groups["sampler"].call("pretend_engine:install", turn=False)
    return load_workers(groups, *arguments)


def report(self):
    for name, remote in self.remotes.items() if self.worker_set else ():
        remote.ranks.call("pretend_cuda:report", name, turn=False).result()


with (
    mock.patch.object(attempt, "load_workers", load_on_pretended_gpus),
    mock.patch.object(attempt.Attempt, "report_seconds", report),
):
    for stage in ("prepare", "sft", "reward", "ppo"):
        Journal(Path.cwd(), stage).folder.mkdir(parents=True, exist_ok=True)
        supervise(job_of(Path.cwd(), stage, [stage]), Reporter())
