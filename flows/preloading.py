"""Imports the large libraries once for a whole run, in the fork server."""

import os
import sys

from rlhf_core.runtime import fork_server
from rlhf_core.runtime.process_setup import import_quickly

#: What stages and workers import.
PRELOADED = [
    "rlhf_core.workers.model",
    "rlhf_core.workers.training_state",
    "rlhf_core.workers.sampler",
    "rlhf_core.workers.classifier",
    "rlhf_core.planner.measure.model_builder",
    "rlhf_core.rl.trainer",
    "rlhf_core.runner.supervisor",
    "rlhf_flows.cli",
    "rlhf_flows.stage_run",
    # The libraries import these only as they first need them, which would be in every fork.
    "aiohttp.web",
    "dulwich.repo",
    "dvc.parsing",
    "dvc.repo.plots",
    "pydantic.v1",
    "ray.dag.compiled_dag_node",
    "scmrepo.git",
    "tensorboard.summary",
    "transformers.generation.utils",
    "transformers.models.auto.tokenization_auto",
]


def preload() -> None:
    """Import the libraries. This runs in the fork server, and ends it if there is a GPU, as CUDA cannot be forked."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    import_quickly("rlhf_core.workers.device")
    from rlhf_core.workers.device import gpu_count

    if gpu_count():
        sys.exit()
    os.environ["DS_ACCELERATOR"] = "cpu"
    for module in PRELOADED:
        import_quickly(module)


def start_fork_server() -> None:
    """Start the fork server in the background, unless it is running or turned off, or this machine has a GPU."""
    from rlhf_core.planner.measure.hardware import visible_gpus

    if fork_server.is_enabled() and not visible_gpus():
        fork_server.start(f"{__name__}:preload")


def load_libraries(with_workers: bool = True) -> None:
    """Import what the driver needs. Meanwhile the fork server imports what the workers do."""
    if with_workers:
        start_fork_server()
    import_quickly("rlhf_core.runner.supervisor")
