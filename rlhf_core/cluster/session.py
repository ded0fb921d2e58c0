"""A connection to Ray."""

import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from ..config.cluster import Cluster
from ..errors import InputError, first_line
from ..runtime import fork_server, stops
from ..runtime.patches import (
    killing_at_shutdown,
    leaving_signals_alone,
    loopback_node,
    private_node,
    ray_host,
    without_uv_upload,
)
from ..runtime.processes import descendants, end_processes, ending_with_us
from . import forked_worker

#: The size of a private Ray's object store, besides the room for weights.
OBJECT_STORE_BYTES = 2**29


def _knock(address: str) -> None:
    """Raise if nothing listens there. Ray would try for many minutes, and heed no signal meanwhile."""
    host, _, port = address.rpartition(":")
    if port.isdigit():
        socket.create_connection((ray_host(host.strip("[]")), int(port)), timeout=20).close()


@contextmanager
def connect(cluster: Cluster, local_gpus: int, weight_bytes: int = 0) -> Iterator[None]:
    """Join the configured cluster, or start a private Ray that ends with the block.

    Its object store gets room for `weight_bytes` of weights on their way to the sampler.
    """
    hook, on_sigterm = sys.excepthook, signal.getsignal(signal.SIGTERM)
    with ExitStack() as cleanup:
        cleanup.callback(setattr, sys, "excepthook", hook)
        cleanup.enter_context(without_uv_upload())
        cleanup.enter_context(leaving_signals_alone())
        if cluster.ray_address == "local":
            # Under /tmp and not TMPDIR, because the path of a socket may have only 107 bytes.
            folder = tempfile.mkdtemp(prefix="rlhf-", dir="/tmp")
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            earlier = set(descendants())

            def stop() -> None:
                started = [process for process in descendants() if process not in earlier]
                with killing_at_shutdown():
                    ray.shutdown()
                end_processes(started, grace=0)

            cleanup.callback(stop)
            store_bytes = OBJECT_STORE_BYTES + weight_bytes
            script = forked_worker.__file__ if fork_server.is_enabled() else None
            with loopback_node(), private_node(script), stops.shielding_children():
                ray.init(
                    "local",
                    num_gpus=local_gpus,
                    include_dashboard=False,
                    object_store_memory=store_bytes,
                    _temp_dir=folder,
                )
                signal.signal(signal.SIGTERM, on_sigterm)
            # Most of Ray dies with its driver, but its agents would stay.
            started = [process.pid for process in descendants() if process not in earlier]
            cleanup.enter_context(ending_with_us(started, "KILL", folder))
        elif cluster.ray_address.startswith("ray://"):
            raise InputError("ray_address: Ray Client is not supported. Run on a node of the cluster, with host:port.")
        else:
            try:
                _knock(cluster.ray_address)
                ray.init(cluster.ray_address)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(f"ray_address: cannot join {cluster.ray_address} ({first_line(error)}).") from None
            cleanup.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit past our record of the run
        yield
