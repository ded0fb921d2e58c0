"""Connects to Ray: to an existing cluster, or to a private one that a stage starts for itself."""

import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray.exceptions import AuthenticationError

from ..config.cluster import Cluster
from ..errors import InputError, first_line
from ..runtime import fork_server, signals
from ..runtime.patches.ray_internals import (
    killing_at_shutdown,
    leaving_signals_alone,
    loopback_node,
    private_node,
    ray_host,
    without_agents,
    without_uv_upload,
)
from ..runtime.process_setup import heap_variables
from ..runtime.processes import descendants, end_processes, signal_if_killed
from . import forked_worker

#: The size of a private Ray's object store, besides the room that a plan asks for.
OBJECT_STORE_BYTES = 2**29


def _require_listener(address: str) -> None:
    """Raise if nothing listens there. Ray would try for many minutes, and heed no signal meanwhile."""
    host, _, port = address.rpartition(":")
    if port.isdigit():
        socket.create_connection((ray_host(host.strip("[]")), int(port)), timeout=20).close()


def _token_problem() -> str:
    """Say why a cluster did not let this process in, and what to do about it. The token itself is never shown."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return "It asks for a token, and RAY_AUTH_MODE=disabled keeps this machine from sending one. Unset that."
    if os.environ.get("RAY_AUTH_TOKEN"):
        source = "RAY_AUTH_TOKEN"
        problem = f"It refused the token in {source}."
    else:
        source = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(Path.home() / ".ray" / "auth_token")
        problem = f"Ray needs a token, and there is none to read in {source}."
        with suppress(OSError):
            if Path(source).read_bytes().strip():
                problem = f"It refused the token in {source}."
    return (
        f"{problem} Put the cluster's token there, which `ray get-auth-token` prints on the head node. "
        "If the cluster runs with RAY_AUTH_MODE=disabled, set that here too."
    )


@contextmanager
def _explaining_private_token() -> Iterator[None]:
    """Raise an `InputError` if the private Ray that starts inside can neither read a token nor store a new one."""
    folder = Path.home() / ".ray"
    try:
        yield
    except AuthenticationError:
        source = os.environ.get("RAY_AUTH_TOKEN_PATH") or folder / "auth_token"
        raise InputError(
            f"Ray cannot read a token from {source}. It makes a new one if RAY_AUTH_TOKEN_PATH is unset "
            f"and {folder / 'auth_token'} does not exist."
        ) from None
    except RuntimeError as error:
        if str(folder) not in str(error):
            raise
        raise InputError(
            f"Ray cannot store its token ({first_line(error)}). "
            "Set HOME to a folder that you can write to, or RAY_AUTH_TOKEN to a long random string."
        ) from None


@contextmanager
def connect(cluster: Cluster, local_gpus: int, extra_bytes: int = 0, gpu_names: Sequence[str] = ()) -> Iterator[None]:
    """Join the configured cluster, or start a private Ray that ends with the block.

    A private Ray's object store gets `extra_bytes` more, for sampled answers and for weights on their way.
    It uses the GPUs that `CUDA_VISIBLE_DEVICES` calls `gpu_names`, or else the first `local_gpus` visible ones.
    """
    with ExitStack() as cleanup:
        cleanup.callback(setattr, sys, "excepthook", sys.excepthook)
        cleanup.enter_context(without_uv_upload())
        cleanup.enter_context(leaving_signals_alone())
        if cluster.ray_address == "local":
            _start_private_ray(cleanup, local_gpus, OBJECT_STORE_BYTES + extra_bytes, gpu_names)
        else:
            _join(cluster.ray_address)
            cleanup.callback(ray.shutdown)
        yield


def _init_ray(address: str, **options: Any) -> None:
    """Call `ray.init`, and keep our handler of SIGTERM. Ray's own would exit without recording how the run ended."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address, **options)
    signal.signal(signal.SIGTERM, on_sigterm)


def _join(address: str) -> None:
    if address.startswith("ray://"):
        raise InputError("ray_address: Ray Client is not supported. Run on a node of the cluster, with host:port.")
    try:
        _require_listener(address)
        _init_ray(address)
    except AuthenticationError:
        raise InputError(f"ray_address: cannot join {address}. {_token_problem()}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"ray_address: cannot join {address} ({first_line(error)}).") from None


def _start_private_ray(cleanup: ExitStack, gpus: int, store_bytes: int, gpu_names: Sequence[str]) -> None:
    """Start a Ray on loopback. All of its processes end with `cleanup`, or with this process."""
    # Under /tmp and not TMPDIR, because the path of a socket may have only 107 bytes.
    folder = tempfile.mkdtemp(prefix="rlhf-", dir="/tmp")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    earlier_processes = set(descendants())

    def started_processes() -> list[psutil.Process]:
        return [process for process in descendants() if process not in earlier_processes]

    def stop() -> None:
        processes = started_processes()
        with killing_at_shutdown():
            ray.shutdown()
        end_processes(processes, grace=0)

    cleanup.callback(stop)
    worker_script = forked_worker.__file__ if fork_server.is_enabled() else None
    variables = {} if gpus else heap_variables()
    if gpu_names:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_names)
    with (
        mock.patch.dict(os.environ, variables),
        loopback_node(),
        private_node(worker_script),
        without_agents(),
        signals.shielding_children(),
        _explaining_private_token(),
    ):
        _init_ray("local", num_gpus=gpus, include_dashboard=False, object_store_memory=store_bytes, _temp_dir=folder)

    # Most of Ray dies with its driver, but not all of it.
    pids = [process.pid for process in started_processes()]
    cleanup.enter_context(signal_if_killed(pids, "KILL", folder))
