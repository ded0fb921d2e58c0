"""A weight-transfer backend of vLLM that reads from our channels. Importing this module registers it."""

from typing import Any

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...runtime import stops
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


class Extension:
    """Added to vLLM's workers, so that each of an engine's processes imports this module."""

    def outlive_notices(self) -> None:
        """Live on after a scheduler's signal. A sync that broke off would leave the policy's ranks unable to save."""
        stops.handle(stops.NOTICES, lambda *_: None)


WeightTransferEngineFactory.register_engine(NAME, ChannelEngine)
