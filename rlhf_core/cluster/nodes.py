"""The nodes of an existing cluster: whether they are there, whether they can run this job, and what they have."""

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
from ..runtime.events import Reporter
from ..runtime.patches.ray_internals import node_records
from ..storage.store import Store

#: What has to be the same on the driver and the nodes. Ray checks itself and Python.
PACKAGES = ("rlhf-flows", "torch", "deepspeed", "transformers", "peft")
#: Longer than the five health checks, of up to 13 s each, that a node has to miss before Ray calls it dead.
ANSWER_SECONDS = 120

Node = dict[str, Any]


def _working_nodes() -> list[Node]:
    return [node for node in ray.nodes() if node["Alive"] and {"CPU", "GPU"} & set(node["Resources"])]


def _name(node: Node) -> str:
    return f"node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _start_on(node_ids: Iterable[str], function: Callable[[], Any]) -> list[Any]:
    task = ray.remote(num_cpus=0, max_retries=0)(function)
    pinned = (NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids)
    return [task.options(scheduling_strategy=at).remote() for at in pinned]


def _on_each(nodes: list[Node], function: Callable[[], Any]) -> list[Any]:
    answers = []
    for node, reference in zip(nodes, _start_on((node["NodeID"] for node in nodes), function), strict=True):
        try:
            answers.append(ray.get(reference, timeout=ANSWER_SECONDS))
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"The {_name(node)} cannot run rlhf-flows ({reason}).") from None
    return answers


def _check_versions(nodes: list[Node], packages: tuple[str, ...]) -> None:
    # Nested, so that it travels as code and runs on a node that lacks this package.
    def versions() -> list[str | None]:
        from importlib import metadata

        # The part after `+` names a build, and a driver with no GPU may well have another.
        found = (next(iter(metadata.distributions(name=name)), None) for name in packages)
        return [each.version.partition("+")[0] if each else None for each in found]

    differences = [
        f"the {_name(node)} has {f'{name} {theirs}' if theirs else f'no {name}'}, and the driver {ours}"
        for node, found in zip(nodes, _on_each(nodes, versions), strict=True)
        for name, theirs, ours in zip(packages, found, versions(), strict=True)
        if ours and theirs != ours
    ]
    if differences:
        raise InputError(f"Install the same versions on every node: {'; '.join(differences)}.")


def _check_store(nodes: list[Node], store: Store) -> None:
    trial = store / f".probe-{uuid.uuid4().hex}"

    def problem() -> str | None:
        try:
            Store(trial.url).read_text()
            Store(trial.url).write_text("")
        except Exception as error:  # each file system has its own errors
            return first_line(error)
        return None

    trial.write_text("")
    try:
        problems = _on_each(nodes, problem)
    finally:
        trial.remove()
    for node, reason in zip(nodes, problems, strict=True):
        if reason:
            cure = "With no shared disk, set store to s3://..." if store.is_local else "Check its AWS settings."
            raise InputError(f"The {_name(node)} cannot use the store {store.url} ({reason}). {cure}")


def survey_nodes(store: Store, uses_vllm: bool) -> dict[str, NodeSpec]:
    """Check that the nodes can run the job, and return their hardware by id. Those with no CPU or GPU are left out."""
    nodes = _working_nodes()
    if not nodes:
        raise InputError("The Ray cluster has no node with a CPU or a GPU to give.")
    _check_versions(nodes, (*PACKAGES, "vllm") if uses_vllm else PACKAGES)
    _check_store(nodes, store)
    return {
        node["NodeID"]: spec.model_copy(update={"gpus": int(node["Resources"].get("GPU", 0))})
        for spec, node in zip(_on_each(nodes, detect_node), nodes, strict=True)
    }


def living_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def ping_nodes(node_ids: Iterable[str]) -> None:
    """Wait until each node has started a task or is dead to Ray, which goes on listing a lost node for many seconds.

    An answer from one of our actors would not do, because a process outlives its node's Ray for a moment.
    """
    deadline = time.monotonic() + ANSWER_SECONDS
    unheard = set(node_ids)
    asked: dict[Any, str] = {}
    while (unheard := unheard & living_nodes()) and time.monotonic() < deadline:
        again = list(unheard - set(asked.values()))
        asked.update(zip(_start_on(again, lambda: None), again, strict=True))
        for reference in ray.wait(list(asked), num_returns=len(asked), timeout=1)[0]:
            node_id = asked.pop(reference)
            try:
                ray.get(reference)
            except OutOfMemoryError:
                pass  # it was the node's own Ray that killed the task
            except RayError:
                time.sleep(0.5)
                continue
            unheard.discard(node_id)


def lost_nodes() -> list[str]:
    """Describe each node that died in the last hour, and that no new node has replaced."""
    ping_nodes(living_nodes())
    records = sorted(node_records(), key=lambda record: record.end_time_ms)
    joined = sorted(record.start_time_ms for record in records if not record.end_time_ms)
    lost = []
    for record in records:
        was_idle = record.death_info.reason == record.death_info.AUTOSCALER_DRAIN_IDLE
        if was_idle or record.end_time_ms / 1000 < time.time() - 3600:
            continue
        if replacement := next((at for at in joined if at > record.end_time_ms), None):
            joined.remove(replacement)
        else:
            reason = record.death_info.reason_message
            lost.append(f"{record.node_manager_hostname} ({record.node_manager_address}), of which Ray says: {reason}")
    return lost


def await_nodes(count: int, seconds: float, report: Reporter) -> None:
    """Give a lost node's replacement time to join. After that the stage makes do with what there is."""
    deadline = time.monotonic() + seconds
    if len(_working_nodes()) < count:
        report.phase("waiting for a node to replace the lost one", 1, "nodes")
        while len(_working_nodes()) < count and time.monotonic() < deadline:
            time.sleep(1)
        report.advance()
