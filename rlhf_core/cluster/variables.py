"""The environment variables of a worker."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from ..models.remote_code import CONSENT_VARIABLE
from ..runtime.process_setup import NO_TELEMETRY, allocator_variable
from .reservation import Slot

#: The user's variables that go from the driver to every worker: those of the network, the allocator and vLLM.
_FORWARDED = re.compile(r"(NCCL|TORCH_NCCL|GLOO|UCX|FI|OFI_NCCL|VLLM)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF")
#: The exceptions to those, which belong to one machine or are secret.
_KEPT_BACK = re.compile(r"VLLM_HOST_IP|VLLM_PORT|NCCL_HOSTID|\w+_(API_KEY|TOKEN)")
#: torch would round each pinned block up to a power of two, which can nearly double what offloading takes.
_EXACT_PINNING = "pinned_max_round_threshold_mb:64"


def worker_variables(slots: Sequence[Slot]) -> dict[str, str]:
    """Return the environment variables for a worker that holds these slots. This runs on the driver."""
    variables = {name: os.environ.get(name, value) for name, value in NO_TELEMETRY.items()}

    if slots[0].address.startswith("127."):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        variables["GLOO_SOCKET_IFNAME"] = loopback
        variables["NCCL_SOCKET_IFNAME"] = loopback

    for name, value in os.environ.items():
        if _FORWARDED.fullmatch(name) and not _KEPT_BACK.fullmatch(name):
            variables[name] = value

    gpus = [slot.gpu for slot in slots if slot.gpu is not None]
    return variables | {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "OMP_NUM_THREADS": str(slots[0].threads),
        # A CPU keeps a kernel for each shape of matrix product. Ours last for one pass, and would only fill memory.
        "LRU_CACHE_CAPACITY": "128",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        CONSENT_VARIABLE: os.environ.get(CONSENT_VARIABLE, ""),
    }


def apply_variables(variables: Mapping[str, str]) -> None:
    """Set the variables in the worker's process. With a GPU, also add our allocator setting to the existing ones."""
    os.environ.update(variables)
    if not variables.get("CUDA_VISIBLE_DEVICES"):
        return

    name = allocator_variable()
    allocator_settings = [_EXACT_PINNING]
    if os.environ.get(name):
        allocator_settings.append(os.environ[name])
    os.environ[name] = ",".join(allocator_settings)
