"""Checks that the nodes of an existing cluster are alive and can run this job, and finds their hardware."""

import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..config.hardware import NodeSpec
from ..errors import InputError, first_line
from ..planner.measure.hardware import detect_node
from ..planner.occupancy import NodeState, measure_this_machine
from ..runtime.events import Reporter
from ..runtime.patches.ray_internals import node_records
from ..storage.store import Store

#: What has to be the same on the driver and the nodes. Ray checks itself and Python.
PACKAGES = ("rlhf-flows", "torch", "deepspeed", "transformers", "peft")
#: Longer than the five health checks, of up to 13 s each, that a node has to miss before Ray calls it dead.
ANSWER_SECONDS = 120

#: A node as `ray.nodes()` describes it.
Node = dict[str, Any]


def working_nodes() -> list[Node]:
    """Return the living nodes that offer a CPU or a GPU."""
    nodes = []
    for node in ray.nodes():
        if node["Alive"] and ("CPU" in node["Resources"] or "GPU" in node["Resources"]):
            nodes.append(node)
    return nodes


def _name(node: Node) -> str:
    return f"node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _start_on(node_ids: Iterable[str], function: Callable[[], Any]) -> list[Any]:
    """Start a function on each of these nodes, and return Ray's references to the results."""
    task = ray.remote(num_cpus=0, max_retries=0)(function)
    references = []
    for node_id in node_ids:
        on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        references.append(task.options(scheduling_strategy=on_node).remote())
    return references


def _run_on(nodes: list[Node], function: Callable[[], Any]) -> list[Any]:
    """Run a function on each of these nodes, and return the results. Raise an `InputError` if a node cannot."""
    references = _start_on([node["NodeID"] for node in nodes], function)
    results = []
    for node, reference in zip(nodes, references, strict=True):
        try:
            results.append(ray.get(reference, timeout=ANSWER_SECONDS))
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"The {_name(node)} cannot run rlhf-flows ({reason}).") from None
    return results


def _check_versions(nodes: list[Node], packages: tuple[str, ...]) -> None:
    """Raise an `InputError` unless every node has the driver's version of these packages."""

    # Nested, so that it travels as code and runs on a node that lacks this package.
    def installed_versions() -> dict[str, str]:
        from importlib import metadata

        versions = {}
        for name in packages:
            distribution = next(iter(metadata.distributions(name=name)), None)
            if distribution:
                # The part after `+` names a build, and a driver with no GPU may well have another.
                versions[name] = distribution.version.partition("+")[0]
        return versions

    versions_by_node = _run_on(nodes, installed_versions)
    driver_versions = installed_versions()

    differences = []
    for node, node_versions in zip(nodes, versions_by_node, strict=True):
        for name, wanted in driver_versions.items():
            if name not in node_versions:
                differences.append(f"the {_name(node)} has no {name}, and the driver {wanted}")
            elif node_versions[name] != wanted:
                differences.append(f"the {_name(node)} has {name} {node_versions[name]}, and the driver {wanted}")
    if differences:
        raise InputError(f"Install the same versions on every node: {'; '.join(differences)}.")


def _check_store(nodes: list[Node], store: Store) -> None:
    """Raise an `InputError` unless every node can read and write a file that the driver puts in the store."""
    probe = store / f".probe-{uuid.uuid4().hex}"

    def try_probe() -> str | None:
        try:
            Store(probe.url).read_text()
            Store(probe.url).write_text("")
        except Exception as error:  # each file system has its own errors
            return first_line(error)
        return None

    probe.write_text("")
    try:
        problems = _run_on(nodes, try_probe)
    finally:
        probe.remove()

    for node, reason in zip(nodes, problems, strict=True):
        if reason:
            cure = "With no shared disk, set store to s3://..." if store.is_local else "Check its AWS settings."
            raise InputError(f"The {_name(node)} cannot use the store {store.url} ({reason}). {cure}")


def check_nodes(store: Store, uses_vllm: bool) -> list[Node]:
    """Check that the nodes can run the job, and return them. Those with no CPU or GPU are left out."""
    nodes = working_nodes()
    if not nodes:
        raise InputError("The Ray cluster has no node with a CPU or a GPU to give.")

    packages: tuple[str, ...] = PACKAGES
    if uses_vllm:
        packages += ("vllm",)
    _check_versions(nodes, packages)
    _check_store(nodes, store)
    return nodes


def survey_nodes(store: Store, uses_vllm: bool) -> dict[str, NodeSpec]:
    """Check that the nodes can run the job, and return their hardware by id."""
    nodes = check_nodes(store, uses_vllm)
    hardware = {}
    for node, detected in zip(nodes, _run_on(nodes, detect_node), strict=True):
        offered_gpus = int(node["Resources"].get("GPU", 0))
        hardware[node["NodeID"]] = detected.model_copy(update={"gpus": offered_gpus})
    return hardware


def measure_nodes(nodes: list[Node]) -> dict[str, NodeState]:
    """Measure each node's memory and GPUs, and return them by id. A node that is lost meanwhile is left out."""
    while True:
        try:
            measured = _run_on(nodes, measure_this_machine)
        except InputError:
            ping_nodes(node["NodeID"] for node in nodes)
            living = living_nodes()
            if all(node["NodeID"] in living for node in nodes):
                raise
            nodes = [node for node in nodes if node["NodeID"] in living]
        else:
            return {node["NodeID"]: state for node, state in zip(nodes, measured, strict=True)}


def living_nodes() -> set[str]:
    """Return the ids of the nodes that Ray considers alive."""
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def ping_nodes(node_ids: Iterable[str]) -> None:
    """Wait until each node has started a task or is dead to Ray, which goes on listing a lost node for many seconds.

    An answer from one of our actors would not do, because a process outlives its node's Ray for a moment.
    """
    deadline = time.monotonic() + ANSWER_SECONDS
    unheard = set(node_ids)
    #: The node that each unanswered ping went to, by the ping's reference.
    pings: dict[Any, str] = {}
    while True:
        unheard &= living_nodes()
        if not unheard or time.monotonic() >= deadline:
            return

        to_ping = list(unheard - set(pings.values()))
        references = _start_on(to_ping, lambda: None)
        pings.update(zip(references, to_ping, strict=True))

        finished, _ = ray.wait(list(pings), num_returns=len(pings), timeout=1)
        for reference in finished:
            node_id = pings.pop(reference)
            try:
                ray.get(reference)
            except OutOfMemoryError:
                pass  # the node is alive, since its own Ray killed the task
            except RayError:
                time.sleep(0.5)
                continue
            unheard.discard(node_id)


def lost_nodes() -> list[str]:
    """Describe each node that died in the last hour, and that no new node has replaced."""
    ping_nodes(living_nodes())
    records = sorted(node_records(), key=lambda record: record.end_time_ms)
    # A living node's end time is 0.
    join_times = sorted(record.start_time_ms for record in records if not record.end_time_ms)

    lost = []
    for record in records:
        was_idle = record.death_info.reason == record.death_info.AUTOSCALER_DRAIN_IDLE
        died_recently = record.end_time_ms / 1000 >= time.time() - 3600
        if was_idle or not died_recently:
            continue

        later_joins = [joined for joined in join_times if joined > record.end_time_ms]
        if later_joins:
            join_times.remove(later_joins[0])  # each new node replaces only one
        else:
            reason = record.death_info.reason_message
            lost.append(f"{record.node_manager_hostname} ({record.node_manager_address}), of which Ray says: {reason}")
    return lost


def await_nodes(count: int, seconds: float, report: Reporter) -> None:
    """Wait up to `seconds` for the cluster to have `count` nodes again. After that the stage uses what there is."""
    deadline = time.monotonic() + seconds
    if len(working_nodes()) < count:
        report.phase("waiting for a node to replace the lost one", 1, "nodes")
        while len(working_nodes()) < count and time.monotonic() < deadline:
            time.sleep(1)
        report.advance()
