"""What stands in for CUDA in a worker: streams, NCCL's library, memory that is shared between processes, the allocator.

vLLM's own Python runs on top of these. They refuse what the real ones refuse, and note what a test has to count.
"""

import ctypes
import json
import os
import uuid
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import ray
import torch
import torch.distributed as dist

from rlhf_core.workers import device

CPU = torch.device("cpu")


def gpu():
    """This process's GPU, by the node and the number that Ray gave it."""
    return f"{ray.util.get_node_ip_address()}/{os.environ['CUDA_VISIBLE_DEVICES']}"


def note(what, **details):
    with Path(os.environ["REHEARSAL_NOTES"]).open("a") as notes:
        notes.write(json.dumps({"what": what, "gpu": gpu(), **details}) + "\n")


class Stream(torch.Stream):
    native_handle = 0

    def __new__(cls, *_, **__):
        return super().__new__(cls, device="cpu")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def synchronize(self):
        pass

    def wait_stream(self, other):
        pass


DEFAULT_STREAM = Stream()
state = SimpleNamespace(stream=DEFAULT_STREAM, allocator=os.environ.get("PYTORCH_ALLOC_CONF", ""))


class Nccl:
    """The calls of libnccl that a sync makes, over gloo."""

    def __init__(self, library_path=None):
        from vllm.platforms import current_platform

        # Only now, since vLLM's imports would look for its kernels. Connecting then makes a stream, as on a GPU.
        current_platform.is_cuda = lambda: True

    def ncclGetRawVersion(self):
        return 22900

    def ncclGetVersion(self):
        return "2.29.0"

    def ncclGetUniqueId(self):
        from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId

        address = ray.util.get_node_ip_address()
        text = f"{address}:{device.listen(address)}".encode()
        return ncclUniqueId.from_buffer_copy(text.ljust(ctypes.sizeof(ncclUniqueId), b"\0"))

    def ncclCommInitRank(self, world, unique_id, rank):
        address, port = bytes(unique_id).rstrip(b"\0").decode().split(":")
        store = device.rendezvous(address, int(port), rank, world)
        if store.add(gpu(), 1) > 1:
            raise RuntimeError(f"NCCL error: Duplicate GPU detected: {gpu()}")
        note("joined NCCL", rank=rank)
        return dist.ProcessGroupGloo(store, rank, world)

    def ncclAllReduce(self, send, receive, count, kind, operation, group, stream):
        group.barrier().wait()

    def ncclBroadcast(self, send, receive, count, kind, root, group, stream):
        from vllm.distributed.device_communicators.pynccl_wrapper import ncclDataTypeEnum

        sizes = {ncclDataTypeEnum.from_torch(each): each.itemsize for each in (torch.float32, torch.bfloat16)}
        memory = (ctypes.c_uint8 * (count * sizes[kind])).from_address(receive.value)
        group.broadcast(torch.frombuffer(memory, dtype=torch.uint8), root).wait()
        if group.rank() == root:
            note("broadcast")


def export_memory(buffer):
    """`reduce_tensor`. torch keeps the memory until another process has opened and closed it."""
    file = str(Path(os.environ["REHEARSAL_NOTES"]).with_name(uuid.uuid4().hex))
    buffer.set_(torch.from_file(file, shared=True, size=len(buffer), dtype=torch.uint8).copy_(buffer))
    note("exported", file=file)
    is_expandable = "expandable_segments:True" in state.allocator
    return open_memory, (file, len(buffer), gpu(), is_expandable, None, None, 0)


def open_memory(file, size, owner, is_expandable, *_):
    """`rebuild_cuda_tensor`, in a container."""
    if is_expandable:
        raise RuntimeError("pidfd_getfd: Operation not permitted")
    if owner != gpu():
        raise RuntimeError("CUDA error: invalid device context")
    note("opened", file=file)
    return torch.from_file(file, shared=True, size=size, dtype=torch.uint8)


class _With:
    """A module as another module sees it, with some of its names replaced."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def install():
    """Put the stand-ins in place. It comes before vLLM's import, which wraps `set_stream`."""
    torch.cuda.current_stream = lambda *_: state.stream
    torch.cuda.set_stream = lambda stream: setattr(state, "stream", stream)
    torch._C._accelerator_setAllocatorSettings = lambda settings: setattr(state, "allocator", settings)
    torch.Tensor.record_stream = lambda *_: None

    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import base, ipc_engine, nccl_common, nccl_engine, packed_tensor
    from vllm.utils import torch_utils

    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_device_index=lambda: CPU,
        device_index=lambda _: nullcontext(),
        current_stream=torch.cuda.current_stream,
        synchronize=lambda: None,
        empty_cache=lambda: None,
    )
    properties = {"get_device_properties": lambda _: SimpleNamespace(uuid=gpu()), "ipc_collect": lambda: None}
    cuda = _With(torch.cuda, Stream=Stream, **properties)
    for module in (pynccl, base, ipc_engine, nccl_common, nccl_engine, torch_utils):
        module.torch = _With(torch, accelerator=accelerator, cuda=cuda)
    packed_tensor.torch = _With(torch, accelerator=accelerator, cuda=cuda, device=lambda *_: CPU)
    packed_tensor.reduce_tensor = export_memory
    packed_tensor.rebuild_cuda_tensor = open_memory
    pynccl.NCCLLibrary = Nccl


def report(role):
    note("ended", role=role, on_default_stream=state.stream is DEFAULT_STREAM, allocator=state.allocator)
