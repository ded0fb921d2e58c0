"""Sampling with vLLM."""

import difflib
import inspect
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError
from ..models.building import has_towers
from ..models.files import load_config
from ..models.remote_code import runs_own_code
from ..runtime.heartbeat import beat
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory, TurnRequest, TurnWriter
from . import device
from .sampler import Answered, Sampler
from .shared_queue import SharedQueue
from .specs import SamplerSpec
from .sync.channels import CHANNELS

#: Tokens in a block of the KV cache, at most, on a CPU.
CPU_BLOCK = 128
#: Tokens in one forward pass, unless a single prompt needs more.
CPU_BATCH_TOKENS = 4096
#: Forward passes that an engine makes between two deals of the queue.
PASSES_PER_DEAL = 16


def _cpu_cache_bytes(spec: SamplerSpec, config: Any, element_bytes: int) -> int:
    """Size the KV cache for a full batch, up to 1 GiB but one answer at least. vLLM would take most of the memory."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * heads * size * element_bytes
    one_answer = per_token * (spec.max_length + 2 * CPU_BLOCK)
    return max(one_answer, min(2**30, one_answer * spec.role.layout().batch_size))


class _VllmTurns:
    """vLLM's `TurnWriter`. Its prefix cache holds an episode between two turns."""

    def __init__(self, llm_engine: Any, sampling: SamplingOptions) -> None:
        self.llm_engine, self.sampling = llm_engine, sampling

    @property
    def is_busy(self) -> bool:
        return self.llm_engine.has_unfinished_requests()

    def add(self, turn: TurnRequest) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        settings = SamplingParams(
            temperature=self.sampling.temperature,
            max_tokens=turn.limit,
            seed=turn.seed,
            stop_token_ids=self.sampling.stop_ids,
            ignore_eos=True,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self.llm_engine.add_request(str(turn.episode), tokens_input(turn.tokens), settings)

    def step(self) -> dict[int, Trajectory]:
        beat("sampling")
        ended = {}
        for result in self.llm_engine.step():
            (output,) = result.outputs
            ended[int(result.request_id)] = Trajectory.of(output.token_ids, list(output.logprobs.logprobs))
        return ended

    def forget(self, episode: int) -> None:
        """vLLM frees the blocks that were used least recently."""


def _prepare_variables() -> None:
    """Set the variables that vLLM reads as it is imported. The user's own stay, but for the first."""
    # The engine stays in this process, where the monitor sees it and weights reach it without another copy.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")


def _memory_arguments(spec: SamplerSpec, config: Any, length: int, element_bytes: int) -> dict[str, Any]:
    if device.gpu_count():
        return {"enable_sleep_mode": spec.role.sleep, "gpu_memory_utilization": spec.role.layout().memory_share}
    return {
        "enforce_eager": True,
        "kv_cache_memory_bytes": _cpu_cache_bytes(spec, config, element_bytes),
        # After each part of a split prompt vLLM rewinds the sample's generator, which a CPU's cannot do.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(length, CPU_BATCH_TOKENS),
    }


def _engine_arguments(spec: SamplerSpec, folder: Path, precision: str) -> dict[str, Any]:
    """Build the arguments of vLLM's `LLM`. The user's `engine_args` come last."""
    from vllm.config import WeightTransferConfig

    from .sync import vllm_backend

    layout = spec.role.layout()
    dtype = device.DTYPES[precision]
    whole = load_config(folder, str(folder))
    config = whole.get_text_config()
    # Rotary models run past their trained length, as they do in the trainer.
    rotary = bool(getattr(config, "rope_parameters", None))
    length = spec.max_length if rotary else min(spec.max_length, config.max_position_embeddings)
    backend = vllm_backend.NAME if spec.transport in CHANNELS else spec.transport
    return {
        "dtype": dtype,
        # Weights that a sync will replace are not read.
        "load_format": "dummy" if spec.is_always_synced else "auto",
        "trust_remote_code": runs_own_code(folder, str(folder)),
        "skip_tokenizer_init": True,
        "language_model_only": has_towers(whole),
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_model_len": length,
        "max_num_seqs": layout.batch_size,
        "enable_prefix_caching": True,
        "tensor_parallel_size": layout.tensor_parallel,
        "distributed_executor_backend": "mp" if layout.tensor_parallel > 1 else "uni",
        "weight_transfer_config": WeightTransferConfig(backend=backend),
        "worker_extension_cls": f"{vllm_backend.__name__}.{vllm_backend.Extension.__name__}",
        **_memory_arguments(spec, config, length, dtype.itemsize),
        **spec.role.engine_args,
    }


def _require_known(names: Iterable[str]) -> None:
    """Refuse `engine_args` that the installed vLLM does not have."""
    from vllm import LLM, EngineArgs

    known = {*inspect.signature(LLM).parameters, *inspect.signature(EngineArgs).parameters}
    for name in sorted(set(names) - known):
        (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise InputError(f"roles.sampler.engine_args: vLLM has no argument {name}. Did you mean {nearest}?")


def _reason(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"][:1]), first["msg"]])


class VllmSampler(Sampler):
    def __init__(self, spec: SamplerSpec, precision: str) -> None:
        _prepare_variables()
        from vllm import LLM

        self.folder = spec.files.fetch()
        self.role = spec.role
        # Level 1 copies the weights to the host, and level 2 drops them.
        self.sleep_level = 2 if spec.is_always_synced else 1
        self.sleeping: set[str] = set()
        _require_known(spec.role.engine_args)
        try:
            self.llm = LLM(str(self.folder), **_engine_arguments(spec, self.folder, precision))
        except ValidationError as error:
            if not spec.role.engine_args:
                raise
            raise InputError(f"roles.sampler.engine_args: vLLM refuses them ({_reason(error)}).") from None
        if spec.role.layout().tensor_parallel > 1:
            self.llm.collective_rpc("outlive_notices")

    def why_padded(self) -> str | None:
        return None

    def sleep(self) -> None:
        if not self.sleeping:
            device.peak_bytes()
            self.llm.sleep(level=self.sleep_level)
            self.sleeping = {"weights", "kv_cache"}

    def _wake(self, *parts: str) -> None:
        if wanted := sorted(self.sleeping.intersection(parts)):
            self.sleeping.difference_update(wanted)
            self.llm.wake_up(tags=wanted if self.sleeping else None)

    def turns(self, sampling: SamplingOptions) -> TurnWriter:
        self._wake("weights", "kv_cache")
        return _VllmTurns(self.llm.llm_engine, sampling)

    def answer(
        self, items: Sequence[Sequence[SamplingRequest]], queue: SharedQueue, sampling: SamplingOptions
    ) -> Answered:
        writer = self.turns(sampling)
        batch_size = self.role.layout().batch_size
        begun = 0
        ended: dict[int, Trajectory] = {}
        #: By item and request, the numbers of the answers.
        numbers: dict[int, list[range]] = {}
        while writer.is_busy or not queue.is_dealt:
            for item in queue.deal(batch_size - (begun - len(ended))):
                for request in items[item]:
                    numbers.setdefault(item, []).append(range(begun, begun + len(request.seeds)))
                    # One turn for each sample gives each its own seed. Prefix caching still computes the prompt once.
                    for seed in request.seeds:
                        writer.add(TurnRequest(begun, request.prompt, sampling.max_new_tokens, seed))
                        begun += 1
            for _ in range(PASSES_PER_DEAL):
                if writer.is_busy:
                    ended.update(writer.step())
        return {item: [[ended[number] for number in own] for own in requests] for item, requests in numbers.items()}

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        self.llm.collective_rpc("take_fused_experts")
        self.llm.init_weight_transfer_engine({"init_info": info})

    def start_weight_update(self) -> None:
        self._wake("weights")
        self.llm.start_weight_update()

    def update_weights(self, info: dict[str, Any]) -> None:
        self.llm.update_weights({"update_info": info})

    def finish_weight_update(self) -> None:
        self.llm.finish_weight_update()
        self.llm.reset_prefix_cache()
