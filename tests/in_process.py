"""A launcher that runs every worker in the test's own process, as one rank under real DeepSpeed, with no Ray.

Tests of the stages' logic use it. Those of several ranks, of syncing and of resuming use real actors.
"""

import functools
import gc
import pkgutil
from types import SimpleNamespace
from unittest import mock

from rig import Rig

from rlhf_core.cluster.worker_group import Pending
from rlhf_core.config.files import build_settings
from rlhf_core.workers import device, remote_sampler

LOOPBACK = "127.0.0.1"
ROLES = ["policy", "critic", "reference", "reward", "reward-2", "judge", "teacher", "sampler"]


class LocalGroup:
    """Stands in for a `WorkerGroup`. A call has finished by the time that it returns."""

    pool = "shared"

    def __init__(self):
        self.worker = None
        self.actors = [self]
        self.slots = [SimpleNamespace(address=LOOPBACK)]

    def __len__(self):
        return 1

    def run(self, target, *arguments):
        """Do as `WorkerActor.run` does."""
        if ":" not in target:
            return getattr(self.worker, target)(*arguments)
        callee = pkgutil.resolve_name(target)
        if not isinstance(callee, type):
            return callee(*arguments)
        self.worker = callee(*arguments)
        return None

    def call(self, target, *arguments, turn=True):
        results = [self.run(target, *arguments)]
        return Pending(lambda: results)

    def each(self, target, arguments, turn=True):
        (own,) = arguments
        return self.call(target, *own)

    def shared(self, argument):
        return argument

    def take_turn(self):
        pass

    def finish(self):
        pass


class LocalPeers(list):
    """Stands in for `Peers`, through which the policy calls the sampler."""

    def call(self, method, *arguments):
        self[0].run(method, *arguments)

    def each(self, method, arguments):
        self.call(method, *arguments)


class LocalRig(Rig):
    def run(self, *arguments, **options):
        _join_a_group_of_one()
        gc.freeze()  # each model collects garbage as it loads, which would walk all that earlier tests have left
        with mock.patch.object(remote_sampler, "Peers", LocalPeers):
            return super().run(*arguments, **options)


@functools.cache
def _join_a_group_of_one():
    device.set_up(threads=1)
    device.join_group(LOOPBACK, device.listen(LOOPBACK), rank=0, world=1)


def local_rig():
    cluster = build_settings({"roles.sampler.engine": "builtin"}).cluster
    return LocalRig(cluster, {name: LocalGroup() for name in ROLES})
