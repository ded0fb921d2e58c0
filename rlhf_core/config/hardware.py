"""The `nodes` setting of `cluster.yaml`, which describes the machines to the memory plan."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ByteSize, Field, PlainSerializer, TypeAdapter, ValidationError, model_validator

from .section import Section

_UNITS = {"TiB": 2**40, "GiB": 2**30, "TB": 10**12, "GB": 10**9, "MiB": 2**20}
_BYTE_SIZE = TypeAdapter(ByteSize)


def _parse_size(value: Any) -> int:
    try:
        return int(_BYTE_SIZE.validate_python(value))
    except (ValidationError, OverflowError):
        raise ValueError("a size is written like 80GiB, 756GB or 2TiB") from None


def _format_size(size: int) -> str | int:
    """Write a size in the first unit that divides it exactly, or else as a number of bytes."""
    for unit, factor in _UNITS.items():
        if size and size % factor == 0:
            return f"{size // factor}{unit}"
    return size


#: Bytes, given as a number or with a unit.
Size = Annotated[int, BeforeValidator(_parse_size), PlainSerializer(_format_size, when_used="json")]


class NodeSpec(Section):
    """The hardware of one kind of node, and how many such nodes there are."""

    count: int = Field(1, ge=1, le=4096, description="Nodes of this kind")
    gpus: int = Field(0, ge=0, le=128, description="GPUs per node")
    gpu_memory: Size = Field(0, description="Memory per GPU")
    memory: Size = Field(description="Host memory per node, or its container's limit")
    available_memory: Size | None = Field(None, description="Free host memory; null is all")
    available_gpu_memory: Size | None = Field(None, description="Free memory per GPU; null is all")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.memory < _UNITS["MiB"]:
            raise ValueError("memory needs a unit, as in 512GiB")
        if self.gpus and self.gpu_memory < _UNITS["MiB"]:
            raise ValueError("a node with GPUs needs gpu_memory with a unit, as in 80GiB")

        free_on_host = self.available_memory or 0
        free_on_gpu = self.available_gpu_memory or 0
        if free_on_host > self.memory or free_on_gpu > self.gpu_memory:
            raise ValueError("more memory is available than the node has")
        return self
