"""Sets up each of our processes: its environment variables, its heavy imports and its scratch folder."""

import gc
import importlib
import os
import sysconfig
from pathlib import Path

#: The variables that stop libraries from calling home.
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "DVC_NO_ANALYTICS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_ERROR_REPORTING": "false",
    # Otherwise `transformers` downloads kernels from the hub and runs them, with nobody's consent.
    "USE_HUB_KERNELS": "NO",
}


def prepare_environment() -> None:
    """Turn telemetry off unless the user chose otherwise, and let child processes find `rlhf`, `dvc` and `ninja`."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)

    scripts = sysconfig.get_path("scripts")
    path = os.environ.get("PATH", os.defpath)
    if path.split(os.pathsep)[0] != scripts:
        os.environ["PATH"] = scripts + os.pathsep + path


def import_quickly(module: str) -> None:
    """Import a module with the garbage collector off, which would walk its millions of lasting objects many times."""
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def allocator_variable() -> str:
    """Return the variable from which torch reads its allocator's settings. Of its two names, the older one wins."""
    if "PYTORCH_CUDA_ALLOC_CONF" in os.environ:
        return "PYTORCH_CUDA_ALLOC_CONF"
    return "PYTORCH_ALLOC_CONF"


def heap_variables() -> dict[str, str]:
    """Return the variables that stop the heap from growing in a process that computes on a CPU.

    glibc keeps the small offcuts of an aligned block in caches. A freed tensor's place is then slightly too small for
    the next of its size, and the heap grows with every pass. glibc reads the variable only when a process starts.
    """
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    users_tunables = os.environ.get("GLIBC_TUNABLES")
    if users_tunables:
        tunables += f":{users_tunables}"  # last, so that they override ours
    return {"GLIBC_TUNABLES": tunables}


def scratch_folder() -> Path:
    """Return the folder in which this node keeps its copies of remote files, and create it if necessary."""
    folder = Path(os.environ.get("RLHF_SCRATCH") or Path.home() / ".cache" / "rlhf")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
