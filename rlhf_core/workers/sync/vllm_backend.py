"""What runs inside vLLM's workers: a weight-transfer backend that reads from our channels, and two extra methods.

Importing this module registers the backend. It is the only module that reaches into vLLM's models and layers.
"""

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
from ...runtime import signals
from ...runtime.patches.checks import replace
from ...runtime.patches.torch_internals import registers_parameter
from .channels import join_channel

NAME = "rlhf"


def repack_for_cpu(model: Any) -> None:
    """Rebuild the packed copies that a CPU's kernels read, and that a reload leaves stale: experts and a tied head."""
    for module in model.modules():
        quant_method = getattr(module, "quant_method", None)
        moe_kernel = getattr(quant_method, "moe_kernel", None)
        if moe_kernel and registers_parameter(module, "w13_weight"):
            moe_kernel.fused_experts.process_weights_after_loading(module)
        if isinstance(module, VocabParallelEmbedding):
            module.quant_method.process_weights_after_loading(module)


class ChannelEngine(NCCLWeightTransferEngine):
    """The backend. It starts and finishes an update as vLLM's NCCL engine does, and receives through our channels."""

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        """Keep the policy's settings as the dictionary that they are."""
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Open this process's end of the channel."""
        self.channel = join_channel(init_info, self.parallel_config.rank)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Receive one bucket, and load it into the model."""
        self.model.load_weights(list(self.channel.receive(update_info)))

    def finish_weight_update(self) -> None:
        """Finish the reload, and on a CPU also refresh what vLLM leaves stale."""
        super().finish_weight_update()
        if self.device.type == "cpu":
            repack_for_cpu(self.model)


def split_experts_on_loading(engine_model: Any, folder: Path, vllm_config: Any) -> None:
    """Have vLLM's model take a layer's experts as one tensor, which is how they travel.

    Only some of vLLM's models do so themselves, and all of them take the tensors that their files have.
    """
    load_weights = engine_model.load_weights

    @functools.cache
    def empty_model() -> Any:
        # Where vLLM runs the code of `transformers`, it has changed those classes, and they read its config.
        with set_current_vllm_config(vllm_config):
            return build_empty(load_config(folder, str(folder)), "policy", str(folder))

    def with_experts_split(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            parts = {}
            if tensor.ndim == 3:
                parts = parts_in_files(empty_model(), name, tensor)

            if len(parts) > 1:
                yield from parts.items()
            else:
                yield name, tensor

    replace(engine_model, "load_weights", lambda weights: load_weights(with_experts_split(weights)))


class Extension:
    """Methods that vLLM adds to its workers. Naming it also makes each of an engine's processes import this module."""

    def take_fused_experts(self: Any) -> None:
        """Make this worker's model accept fused experts."""
        split_experts_on_loading(self.get_model(), Path(self.model_config.model), self.vllm_config)

    def outlive_notices(self) -> None:
        """Ignore a scheduler's stop signal. A sync that broke off would leave the policy's ranks unable to save."""
        signals.handle(signals.NOTICES, lambda *_: None)


WeightTransferEngineFactory.register_engine(NAME, ChannelEngine)
