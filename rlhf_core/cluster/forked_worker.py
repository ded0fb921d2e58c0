"""The script with which a private Ray starts a worker. It runs Ray's own, in a fork of the fork server if it can."""

import runpy

from rlhf_core.runtime import fork_server


def run_worker() -> None:
    """Run Ray's worker in this process."""
    from rlhf_core.runtime.patches.ray_internals import RAY_WORKER_MODULE, loopback_node

    with loopback_node():  # in a fork, Ray was imported before it could read that from the environment
        runpy.run_module(RAY_WORKER_MODULE, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    fork_server.run_in_fork("rlhf_core.cluster.forked_worker:run_worker")
    run_worker()
