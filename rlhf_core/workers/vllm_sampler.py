"""Sampling with vLLM."""

import os
from collections.abc import Sequence
from typing import Any

from ..modeling.groups import Request, Sampling, Trajectory, Turn, TurnWriter
from ..models.building import has_towers
from ..models.files import load_config
from ..models.remote_code import runs_own_code
from ..runtime.heartbeat import beat
from . import device
from .sampler import Sampler
from .specs import SamplerSpec
from .sync.channels import CHANNELS

#: Tokens in a block of the KV cache, at most, on a CPU.
CPU_BLOCK = 128
#: Tokens in one forward pass, unless a single prompt needs more.
CPU_BATCH_TOKENS = 4096


def _cpu_cache_bytes(spec: SamplerSpec, config: Any, element_bytes: int) -> int:
    """Size the KV cache for a full batch, up to 1 GiB but one answer at least. vLLM would take most of the memory."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * heads * size * element_bytes
    one_answer = per_token * (spec.max_length + 2 * CPU_BLOCK)
    return max(one_answer, min(2**30, one_answer * spec.role.batch_size))


class _VllmTurns:
    """vLLM's `TurnWriter`. Its prefix cache holds an episode between two turns."""

    def __init__(self, llm_engine: Any, sampling: Sampling) -> None:
        self.llm_engine, self.sampling = llm_engine, sampling

    @property
    def is_busy(self) -> bool:
        return self.llm_engine.has_unfinished_requests()

    def add(self, turn: Turn) -> None:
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
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self.llm_engine.add_request(str(turn.episode), tokens_input(turn.tokens), settings)

    def step(self) -> dict[int, Trajectory]:
        beat("sampling")
        ended = {}
        for result in self.llm_engine.step():
            tokens, scored = list(result.outputs[0].token_ids), result.outputs[0].logprobs
            log_probs = [at[token].logprob for token, at in zip(tokens, scored, strict=True)]
            ended[int(result.request_id)] = Trajectory(tokens, log_probs)
        return ended

    def forget(self, episode: int) -> None:
        """vLLM frees the blocks that were used least recently."""


class VllmSampler(Sampler):
    def __init__(self, spec: SamplerSpec, precision: str) -> None:
        self.on_cpu = device.gpu_count() == 0
        # Level 1 copies the weights to the host, and level 2 drops them.
        self.sleep_level = 2 if spec.is_always_synced else 1
        # The engine stays in this process, where the monitor sees it and weights reach it without another copy.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        defaults = {
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        folder, dtype = spec.files.fetch(), device.DTYPES[precision]
        self.folder, self.role = folder, spec.role
        whole = load_config(folder, str(folder))
        config = whole.get_text_config()
        # Rotary models run past their trained length, as they do in the trainer.
        rotary = bool(getattr(config, "rope_parameters", None))
        length = spec.max_length if rotary else min(spec.max_length, config.max_position_embeddings)
        os.environ.update({**defaults, "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", **os.environ})
        from vllm import LLM
        from vllm.config import WeightTransferConfig

        from .sync import vllm_backend

        backend = vllm_backend.NAME if spec.transport in CHANNELS else spec.transport
        memory: dict[str, float]
        if self.on_cpu:
            memory = {"enforce_eager": True, "kv_cache_memory_bytes": _cpu_cache_bytes(spec, config, dtype.itemsize)}
            # After each part of a split prompt vLLM rewinds the sample's generator, which a CPU's cannot do.
            memory |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(length, CPU_BATCH_TOKENS)}
        else:
            memory = {"enable_sleep_mode": spec.role.sleep, "gpu_memory_utilization": spec.role.memory_share}
        self.llm = LLM(
            str(folder),
            dtype=dtype,
            trust_remote_code=runs_own_code(folder, str(folder)),
            skip_tokenizer_init=True,
            language_model_only=has_towers(whole),
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            max_model_len=length,
            max_num_seqs=spec.role.batch_size,
            enable_prefix_caching=True,
            tensor_parallel_size=spec.role.tensor_parallel,
            distributed_executor_backend="mp" if spec.role.tensor_parallel > 1 else "uni",
            weight_transfer_config=WeightTransferConfig(backend=backend),
            worker_extension_cls=f"{vllm_backend.__name__}.{vllm_backend.Extension.__name__}",
            **memory,
        )
        if spec.role.tensor_parallel > 1:
            self.llm.collective_rpc("outlive_notices")
        self.sleeping: set[str] = set()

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

    def turns(self, sampling: Sampling) -> TurnWriter:
        self._wake("weights", "kv_cache")
        return _VllmTurns(self.llm.llm_engine, sampling)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]:
        writer, samples = self.turns(sampling), {}
        # One turn for each sample gives each its own seed. Prefix caching still computes the prompt once.
        seeded = [(request.prompt, seed) for request in requests for seed in request.seeds]
        for number, (prompt, seed) in enumerate(seeded):
            writer.add(Turn(number, prompt, sampling.max_new_tokens, seed))
        while writer.is_busy:
            samples.update(writer.step())
        in_order = (samples[number] for number in range(len(seeded)))
        return [[next(in_order) for _ in request.seeds] for request in requests]

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        self.llm.init_weight_transfer_engine({"init_info": info})

    def start_weight_update(self) -> None:
        self._wake("weights")
        self.llm.start_weight_update()

    def update_weights(self, info: dict[str, Any]) -> None:
        self.llm.update_weights({"update_info": info})

    def finish_weight_update(self) -> None:
        self.llm.finish_weight_update()
        self.llm.reset_prefix_cache()
