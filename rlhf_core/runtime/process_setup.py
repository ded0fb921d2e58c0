"""How every process of the product starts: its environment variables, and its heavy imports."""

import gc
import importlib
import os
import sysconfig
from pathlib import Path

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "DVC_NO_ANALYTICS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    # Otherwise `transformers` downloads kernels from the hub and runs them, with nobody's consent.
    "USE_HUB_KERNELS": "NO",
}


def prepare_environment() -> None:
    """Turn telemetry off unless the user chose otherwise, and let child processes find `rlhf`, `dvc` and `ninja`."""
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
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
    """The variable from which torch reads its allocator's settings. It has two names, and the older one wins."""
    return "PYTORCH_CUDA_ALLOC_CONF" if "PYTORCH_CUDA_ALLOC_CONF" in os.environ else "PYTORCH_ALLOC_CONF"


def heap_variables() -> dict[str, str]:
    """The variable with which a process that computes on a CPU starts. glibc reads it only then.

    glibc keeps the small offcuts of an aligned block in caches. A freed tensor's place is then slightly too small for
    the next of its size, and the heap grows with every pass. The user's own tunables come last, and so hold.
    """
    tunables = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0", os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def scratch_folder() -> Path:
    """Where this node keeps its copies of remote files."""
    folder = Path(os.environ.get("RLHF_SCRATCH") or Path.home() / ".cache" / "rlhf")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
