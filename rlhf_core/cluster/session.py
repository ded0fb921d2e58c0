"""A connection to Ray."""

import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from ..config.cluster import OBJECT_STORE_BUCKETS, Cluster
from ..errors import InputError, first_line
from ..runtime import fork_server
from ..runtime.patches import loopback_node, private_node, without_uv_upload
from ..runtime.processes import descendants, end_processes, ending_with_us
from . import forked_worker


@contextmanager
def connect(cluster: Cluster, local_gpus: int) -> Iterator[None]:
    """Join the configured cluster, or start a private Ray that ends with the block."""
    hook, on_sigterm = sys.excepthook, signal.getsignal(signal.SIGTERM)
    with ExitStack() as cleanup:
        cleanup.callback(setattr, sys, "excepthook", hook)
        cleanup.enter_context(without_uv_upload())
        if cluster.ray_address == "local":
            # Under /tmp and not TMPDIR, because the path of a socket may have only 107 bytes.
            folder = tempfile.mkdtemp(prefix="rlhf-", dir="/tmp")
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            earlier = set(descendants())

            def stop() -> None:
                started = [process for process in descendants() if process not in earlier]
                ray.shutdown()
                end_processes(started, grace=0)

            cleanup.callback(stop)
            store_bytes = max(2**28, OBJECT_STORE_BUCKETS * cluster.roles.sampler.sync_bucket_mib * 2**20)
            with loopback_node(), private_node(forked_worker.__file__ if fork_server.is_enabled() else None):
                ray.init(
                    "local",
                    num_gpus=local_gpus,
                    include_dashboard=False,
                    object_store_memory=store_bytes,
                    _temp_dir=folder,
                )
            # Most of Ray dies with its driver, but its agents would stay.
            started = [process.pid for process in descendants() if process not in earlier]
            cleanup.enter_context(ending_with_us(started, "KILL", folder))
        elif cluster.ray_address.startswith("ray://"):
            raise InputError("ray_address: Ray Client is not supported. Run on a node of the cluster, with host:port.")
        else:
            try:
                ray.init(cluster.ray_address)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(f"ray_address: cannot join {cluster.ray_address} ({first_line(error)}).") from None
            cleanup.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit past our record of the run
        yield
