"""A weight-transfer backend of vLLM that reads from our channels. Importing this module registers it."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...models.building import build_empty
from ...models.files import load_config
from ...models.fused_experts import parts_in_files
from ...runtime import patches, signals
from .channels import join_channel

NAME = "rlhf"


def repack_for_cpu(model: Any) -> None:
    """Rebuild the packed copies that a CPU's kernels read, and that a reload leaves stale: experts and a tied head."""
    for module in model.modules():
        kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
        if kernel and "w13_weight" in module._parameters:
            kernel.fused_experts.process_weights_after_loading(module)
        if isinstance(module, VocabParallelEmbedding):
            module.quant_method.process_weights_after_loading(module)


class ChannelEngine(NCCLWeightTransferEngine):
    """It starts and finishes an update as vLLM's NCCL engine does, and only receives otherwise."""

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.channel = join_channel(init_info, self.parallel_config.rank)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.model.load_weights(list(self.channel.receive(update_info)))

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        if self.device.type == "cpu":
            repack_for_cpu(self.model)


def split_experts_on_loading(engine_model: Any, folder: Path, vllm_config: Any) -> None:
    """Have vLLM's model take a layer's experts as one tensor, which is how they travel.

    Only some of vLLM's models do so themselves, and all of them take the tensors that their files have.
    """
    load = engine_model.load_weights

    @functools.cache
    def empty_model() -> Any:
        # Where vLLM runs the code of `transformers`, it has changed those classes, and they read its config.
        with set_current_vllm_config(vllm_config):
            return build_empty(load_config(folder, str(folder)), "policy", str(folder))

    def as_in_files(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            parts = parts_in_files(empty_model(), name, tensor) if tensor.ndim == 3 else {}
            if len(parts) > 1:
                yield from parts.items()
            else:
                yield name, tensor

    patches.replace(engine_model, "load_weights", lambda weights: load(as_in_files(weights)))


class Extension:
    """Added to vLLM's workers, so that each of an engine's processes imports this module."""

    def take_fused_experts(self: Any) -> None:
        split_experts_on_loading(self.get_model(), Path(self.model_config.model), self.vllm_config)

    def outlive_notices(self) -> None:
        """Live on after a scheduler's signal. A sync that broke off would leave the policy's ranks unable to save."""
        signals.handle(signals.NOTICES, lambda *_: None)


WeightTransferEngineFactory.register_engine(NAME, ChannelEngine)
