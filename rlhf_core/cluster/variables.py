"""The environment variables of a worker."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from ..models.remote_code import CONSENT
from ..runtime.process_setup import QUIET, allocator_variable
from .reservation import Slot

#: The user's variables that go from the driver to every worker: those of the network, the allocator and vLLM.
_FORWARDED = re.compile(r"(NCCL|TORCH_NCCL|GLOO|UCX|FI|OFI_NCCL|VLLM)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF")
#: Those that belong to one machine, or are secret.
_KEPT_BACK = re.compile(r"VLLM_HOST_IP|VLLM_PORT|NCCL_HOSTID|\w+_(API_KEY|TOKEN)")
#: torch would round each pinned block up to a power of two, which can nearly double what offloading takes.
_EXACT_PINNING = "pinned_max_round_threshold_mb:64"


def worker_variables(slots: Sequence[Slot]) -> dict[str, str]:
    variables = {name: os.environ.get(name, value) for name, value in QUIET.items()}
    if slots[0].address.startswith("127."):
        interface = "lo0" if sys.platform == "darwin" else "lo"
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    variables |= {
        name: value
        for name, value in os.environ.items()
        if _FORWARDED.fullmatch(name) and not _KEPT_BACK.fullmatch(name)
    }
    return variables | {
        "CUDA_VISIBLE_DEVICES": ",".join(slot.gpu for slot in slots if slot.gpu is not None),
        "OMP_NUM_THREADS": str(slots[0].threads),
        # A CPU keeps a kernel for each shape of matrix product. Ours last for one pass, and would only fill memory.
        "LRU_CACHE_CAPACITY": "128",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        CONSENT: os.environ.get(CONSENT, ""),
    }


def apply_variables(variables: Mapping[str, str]) -> None:
    """Set a worker's variables in its process. The node's own settings of the allocator are added to."""
    os.environ.update(variables)
    if variables.get("CUDA_VISIBLE_DEVICES"):
        name = allocator_variable()
        os.environ[name] = ",".join(filter(None, [_EXACT_PINNING, os.environ.get(name)]))
