"""Runs side jobs on a rig's workers, in the test's own process."""

from contextlib import contextmanager
from unittest import mock

from in_process import LocalPeers, LocalRig, _join_a_group_of_one

from rlhf_core.runner.attempt import Attempt
from rlhf_core.runner.supervisor import supervise
from rlhf_core.runtime.events import Reporter
from rlhf_core.storage.journal import Journal
from rlhf_core.workers import remote_sampler
from rlhf_core.workers.remote import load_workers
from rlhf_core.workspace import side_jobs


@contextmanager
def side_jobs_on(rig, listener=None):
    """Yields the list of all events of the side jobs that run inside the block."""
    events = []
    peers = remote_sampler.Peers
    if isinstance(rig, LocalRig):
        _join_a_group_of_one()
        peers = LocalPeers

    def launch(attempt, specs):
        precision = attempt.settings.params.precision.replace("auto", "fp32")
        rig.started = dict(specs)
        return load_workers(rig.groups, specs, precision, attempt.report), precision

    def run_process(job):
        Journal(job.home, job.name).begin()
        report = Reporter(events.append, *filter(None, [listener]))
        with mock.patch.object(Attempt, "launch", launch), mock.patch.object(remote_sampler, "Peers", peers):
            supervise(side_jobs.job_in(job.root, job.name, job.home), report)

    with mock.patch.object(side_jobs, "run_process", run_process):
        yield events
