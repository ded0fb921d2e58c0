"""Real Ray actors that are started once and shared: each test loads its own models into them."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray

from rlhf_core.cluster.session import connect
from rlhf_core.cluster.worker_set import WorkerSet
from rlhf_core.config.cluster import Layout
from rlhf_core.config.files import build_settings, load_settings, update_settings
from rlhf_core.config.optimisation import Optimisation
from rlhf_core.planner.model_uses import role_of
from rlhf_core.runner.attempt import Attempt
from rlhf_core.runner.supervisor import supervise
from rlhf_core.runtime import fork_server
from rlhf_core.runtime.events import Reporter
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.store import Store
from rlhf_core.workers.remote import load_workers, open_groups
from rlhf_core.workers.specs import ModelSpec, SamplerSpec
from rlhf_core.workspace.dvc.repository import open_repository
from rlhf_core.workspace.dvc.repro import is_unchanged, reproduce
from rlhf_core.workspace.inputs.links import refresh_links
from rlhf_core.workspace.stage_jobs import after_stage, job_of
from rlhf_flows.preloading import start_fork_server

#: `make test-gpu` sets this. Every role then has one worker, and all share one GPU.
ON_GPU = bool(os.environ.get("RLHF_TEST_GPU"))


class Rig:
    def __init__(self, cluster, groups):
        self.cluster, self.groups = cluster, groups
        #: What the last stage started, by name.
        self.started = {}

    def _load(self, name, spec, precision):
        return load_workers(self.groups, {name: spec}, precision, Reporter())[name]

    def load(self, folder, kind="policy", ranks=2, precision="fp32", optimisation=None, spec=None, **layout):
        """`optimisation` is settings, or False for a frozen model."""
        settings = None if optimisation is False else Optimisation(**{"max_grad_norm": 0, **(optimisation or {})})
        model = ModelSpec(Store(str(folder)), kind, Layout(**layout), settings, **(spec or {}))
        return self._load(self._group_with(ranks), model, precision)

    def _group_with(self, ranks):
        if ranks == 3 and self.cluster.roles.teacher.workers == 3:
            return "teacher"
        return "policy" if ranks > 1 and ranks == max(2, self.cluster.roles.policy.worker_count) else "critic"

    def sampler(self, folder, precision="fp32", transport="store", is_always_synced=False, **role):
        role = self.cluster.roles.sampler.model_copy(update=role)
        spec = SamplerSpec(Store(str(folder)), role, 256, transport, is_always_synced)
        return self._load("sampler", spec, precision)

    def replace_sampler_process(self):
        """For vLLM, where an old engine's clean-up would break a new one in the same process."""
        old = self.groups["sampler"]
        old.finish()
        old.worker_set.turns.clear()
        for actor in old.actors:
            del old.worker_set.workers[actor]
            ray.kill(actor)
        spec = SamplerSpec(Store(""), self.cluster.roles.sampler, 0)
        self.groups |= open_groups(old.worker_set, {"sampler": spec}, Reporter())[0]

    @contextmanager
    def environment(self, name, value):
        """A stage's own workers would get the variable as they start."""
        try:
            for group in self.groups.values():
                group.call("os:environ.update", {name: value}, turn=False).result()
            yield
        finally:
            for group in self.groups.values():
                group.call("os:environ.pop", name, turn=False).result()

    def run(self, root, *stages, settings=None, listener=None, is_forced=False):
        """The stages as `rlhf stage` runs them, but on these actors. Returns their events."""
        refresh_links(root, update_settings(root, settings or {}).params)
        events = []

        def launch(attempt, specs):
            self.started, precision = dict(specs), load_settings(root).params.precision
            return load_workers(self.groups, specs, precision, attempt.report), precision

        with mock.patch.object(Attempt, "launch", launch):
            for stage in stages:
                job = job_of(root, stage, [stage], is_forced=is_forced)
                supervise(job, Reporter(events.append, *filter(None, [listener])))
                after_stage(root, stage)
        return events

    def reproduce(self, root, stage, planned=(), listener=None):
        """As `dvc repro --single-item`, but on these actors."""
        if stage not in STAGES:
            return reproduce(root, stage, planned, listener)
        if is_unchanged(root, stage):
            return "unchanged"
        self.run(root, stage, listener=listener)
        with open_repository(root) as repository:
            repository.commit(f"{root}/dvc.yaml:{stage}", force=True)
        return "ran"


@contextmanager
def open_rig(names, **roles):
    cluster = build_settings({"roles": roles}).cluster
    model = ModelSpec(Store(""), "policy", Layout())
    specs = {name: SamplerSpec(Store(""), cluster.roles.sampler, 0) if name == "sampler" else model for name in names}
    with ExitStack() as stack:
        if cluster.roles.sampler.engine == "vllm":  # those tests cover workers that are no forks
            stack.enter_context(mock.patch.dict(os.environ, {fork_server.SERVER: "off"}))
        start_fork_server()
        stack.enter_context(connect(cluster, int(ON_GPU)))
        worker_set = WorkerSet(cluster, map(role_of, names))
        stack.callback(worker_set.close)
        groups = open_groups(worker_set, specs, Reporter())[0]
        yield Rig(cluster, groups)


def copy_workspace(source, target):
    return shutil.copytree(source, target, symlinks=True)
