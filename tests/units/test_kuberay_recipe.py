"""The KubeRay recipe: its settings, and its pods' scripts with stand-ins for Ray and the driver."""

from importlib import metadata
from pathlib import Path

import pytest
from launch_kit import Script
from ruamel.yaml import YAML

from rlhf_core.config.cluster import Cluster

RECIPE = YAML(typ="safe").load(Path(__file__).parents[2] / "recipes/kuberay.yaml")
HEAD = RECIPE["spec"]["headGroupSpec"]["template"]["spec"]
WORKERS = RECIPE["spec"]["workerGroupSpecs"][0]
WORKER = WORKERS["template"]["spec"]


def start_pod(folder, pod, arguments=None, **variables):
    """Run a pod's command with the variables that KubeRay adds. Kubernetes signals only that process."""
    (container,) = pod["containers"]
    command = [*container["command"], *(arguments or container.get("args", []))]
    added = {"KUBERAY_GEN_RAY_START_CMD": """ray start --block --resources='{"a": 1}' """, "RAY_ADDRESS": "head:6379"}
    return Script(folder, command, {**added, "NODES": "1", **variables})


def test_it_has_a_token_and_the_version_of_ray_that_we_test():
    assert RECIPE["spec"]["authOptions"] == {"mode": "token"}
    assert RECIPE["spec"]["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]


def test_the_driver_waits_for_every_pod():
    variables = {each["name"]: each["value"] for each in HEAD["containers"][0]["env"]}
    assert int(variables["NODES"]) - 1 == WORKERS["replicas"] == WORKERS["minReplicas"] == WORKERS["maxReplicas"]


@pytest.mark.parametrize("pod", [HEAD, WORKER], ids=["head", "worker"])
def test_a_pod_runs_its_script_as_written_and_has_time_for_a_save(pod):
    assert RECIPE["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    script = pod["containers"][0]["command"][2]
    assert "$(" not in script and "$$" not in script  # Kubernetes would expand these
    assert pod["terminationGracePeriodSeconds"] > Cluster().stop_grace_seconds


def test_the_end_of_the_head_pod_reaches_the_driver_and_waits_for_its_save(tmp_path):
    with start_pod(tmp_path, HEAD) as pod:
        pod.wait_for("rlhf run --set ray_address=auto --set store=s3://YOUR_BUCKET/store on 1 nodes")
        pod.wait_until_idle()
        pod.process.terminate()
        pod.process.wait(30)
        assert "saved on 1 nodes" in pod.read()
    assert 'ray start --block --resources={"a": 1}' in pod.read()


def test_the_head_pod_stays_after_its_command_until_it_is_told_to_end(tmp_path):
    with start_pod(tmp_path, HEAD, ["check"], CHECK_STATUS="3") as pod:
        pod.wait_for("rlhf has ended with status 3.", "log")
        pod.wait_until_idle()
        assert pod.process.poll() is None
        pod.process.terminate()
        pod.process.wait(30)


def test_the_end_of_a_worker_pod_reaches_its_workers_and_leaves_ray_running(tmp_path):
    with start_pod(tmp_path, WORKER) as pod:
        pod.wait_for("worker ready")
        pod.process.terminate()
        pod.wait_for("worker told")
        (node,) = tmp_path.glob("node.*")
        assert pod.process.poll() is None and Path("/proc", node.suffix[1:]).exists()


def test_a_worker_pod_fails_with_its_ray(tmp_path):
    with start_pod(tmp_path, WORKER, RAY_FAILS="1") as pod:
        assert pod.process.wait(30) == 1
