"""Every use of Ray's private parts. Ray is slow to import, so each function imports what it needs."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from .checks import replacing, require, require_arguments, require_call

RAY_WORKER_MODULE = "ray._private.workers.default_worker"
_AGENT_FLAGS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_AGENT_PORTS = (
    "METRICS_AGENT_PORT_NAME",
    "METRICS_EXPORT_PORT_NAME",
    "DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "RUNTIME_ENV_AGENT_PORT_NAME",
)


@contextmanager
def loopback_node() -> Iterator[None]:
    """Make the Ray nodes that start inside the block bind to loopback and run no API server.

    Ray has no setting for the second. That server asks cloud metadata addresses which provider it runs on, even
    with the dashboard and usage statistics turned off.
    """
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0"),
        replacing(ray_constants, "ENABLE_RAY_CLUSTER", False),
        replacing(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def private_node(worker_script: str | None) -> AbstractContextManager[Any]:
    """Make a Ray that starts inside the block run no autoscaler, and start its workers with this script, if any."""
    from ray._private import parameter

    options = {"no_monitor": True, "worker_path": worker_script}
    require_arguments(parameter.RayParams, *options)
    return replacing(parameter, "RayParams", functools.partial(parameter.RayParams, **options))


@contextmanager
def without_agents() -> Iterator[None]:
    """Make a Ray that starts inside the block run neither its dashboard agent nor its runtime-environment agent.

    We use neither, and waiting for them is most of the time that Ray takes to start. A runtime environment that this
    process has inherited would need the second, so it is left out. The workers inherit our variables anyway.
    """
    from ray import _raylet
    from ray._private import ray_constants, services
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    require(_raylet, "persist_port", *_AGENT_PORTS)
    require_call(services, "start_raylet", "start_ray_process")
    start_process = services.start_ray_process
    persist_port = _raylet.persist_port  # type: ignore[attr-defined]

    def start_without_agents(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type != ray_constants.PROCESS_TYPE_RAYLET:
            return start_process(command, process_type, **options)

        flags = dict(argument.split("=", 1) for argument in command if "=" in argument)
        # The raylet waits for a file with each of the agents' ports. -1 means that the service is not in use.
        for port in _AGENT_PORTS:
            persist_port(flags["--session_dir"], flags["--node_id"], getattr(_raylet, port), -1)
        # It needs a process for each agent. `cat` reads the raylet's pipe, and so ends with it.
        command = [argument for argument in command if not argument.startswith(_AGENT_FLAGS)]
        command += [f"{flag}=cat" for flag in _AGENT_FLAGS]
        return start_process(command, process_type, **options)

    with mock.patch.dict(os.environ), replacing(services, "start_ray_process", start_without_agents):
        os.environ.pop(RAY_JOB_CONFIG_JSON_ENV_VAR, None)
        os.environ.pop(ray_constants.RAY_RUNTIME_ENV_HOOK, None)
        yield


def killing_at_shutdown() -> AbstractContextManager[Any]:
    """Make a private Ray that shuts down inside the block kill its processes, without waiting for each to exit."""
    from ray._private.node import Node

    require(Node, "kill_all_processes")
    kill_all = Node.kill_all_processes
    require_arguments(kill_all, "allow_graceful")

    def kill_at_once(node: Any, **options: Any) -> Any:
        options["allow_graceful"] = False
        return kill_all(node, **options)

    return replacing(Node, "kill_all_processes", kill_at_once)


def ray_host(host: str) -> str:
    """Return the host that Ray really connects to. It may use this machine's own address in place of loopback."""
    from ray._private.services import resolve_ip_for_localhost

    return resolve_ip_for_localhost(host)


def without_uv_upload() -> AbstractContextManager[Any]:
    """Keep Ray from shipping the workspace, models and all, to each worker, as it does under `uv run`."""
    from ray._private import ray_constants

    return replacing(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def leaving_signals_alone() -> AbstractContextManager[Any]:
    """Keep Ray's crash handler out of this process. Once Ray removed it at shutdown, SIGTERM would kill silently."""
    from ray._private import ray_constants

    return replacing(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def node_records() -> list[Any]:
    """Return Ray's records of its nodes, living and dead. Unlike `ray.nodes`, they say when each joined and left."""
    from ray._private.worker import global_worker

    return list(global_worker.gcs_client.get_all_node_info().values())


def store_value(namespace: str, key: str, value: bytes) -> None:
    """Put a value into the key-value store of the cluster's head."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=namespace)


def delete_value(namespace: str, key: str) -> None:
    """Delete a value from the key-value store of the cluster's head, if it is there."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, namespace=namespace)


def stored_values(namespace: str) -> dict[str, bytes]:
    """Return all of a namespace in the key-value store of the cluster's head."""
    from ray.experimental import internal_kv

    values = {}
    for key in internal_kv._internal_kv_list("", namespace=namespace):
        value = internal_kv._internal_kv_get(key, namespace=namespace)
        if value is not None:
            values[key.decode()] = value
    return values


def living_jobs() -> set[str]:
    """Return the ids of the Ray jobs whose drivers are connected."""
    from ray._private import state

    return {job["JobID"] for job in state.jobs() if not job["IsDead"]}


def free_resources() -> dict[str, dict[str, float]]:
    """Return the resources that nothing has reserved, by node id."""
    from ray._private import state

    return state.available_resources_per_node()


def most_gpus_by_autoscaling() -> float:
    """Return how many GPUs the cluster's autoscaler may start, or 0 if it has none or does not say."""
    from ray._private import state

    return (state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)
