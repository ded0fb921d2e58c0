"""One engine of the sampler, run by vLLM. vLLM is imported late, since it reads variables that are set here."""

import difflib
import inspect
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError
from ..models.building import has_towers, position_limit
from ..models.files import load_config
from ..models.remote_code import runs_own_code
from ..runtime.heartbeat import beat
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory, TurnRequest, TurnWriter
from . import device
from .sampler import Sampler
from .shared_queue import SharedQueue
from .specs import AnswersByItem, SamplerSpec
from .sync.channels import CHANNELS

#: Tokens in a block of the KV cache, at most, on a CPU.
CPU_BLOCK = 128
#: Tokens in one forward pass, unless a single prompt needs more.
CPU_BATCH_TOKENS = 4096
#: Forward passes that an engine makes between two deals of the queue.
PASSES_PER_DEAL = 16


class _VllmTurns:
    """vLLM's `TurnWriter`. Its prefix cache holds an episode between two turns."""

    def __init__(self, llm_engine: Any, sampling: SamplingOptions) -> None:
        self.llm_engine = llm_engine
        self.sampling = sampling
        self.positions: int | None = llm_engine.model_config.max_model_len
        #: The tokens and the log-probs of each unfinished turn.
        self._open_turns: dict[int, tuple[list[int], list[float]]] = {}

    @property
    def is_busy(self) -> bool:
        """Whether any turn is still being written."""
        return self.llm_engine.has_unfinished_requests()

    def add(self, turn: TurnRequest) -> None:
        """Queue a turn as a request of vLLM's, named by its episode."""
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        sampling = turn.sampling or self.sampling
        settings = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            max_tokens=turn.limit,
            seed=turn.seed,
            stop_token_ids=self.sampling.stop_ids,
            ignore_eos=True,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if turn.is_watched else RequestOutputKind.FINAL_ONLY,
        )
        self.llm_engine.add_request(str(turn.episode), tokens_input(turn.tokens), settings)
        self._open_turns[turn.episode] = ([], [])

    def step(self) -> dict[int, Trajectory]:
        """Run one forward pass. Returns the turns that have ended, by episode."""
        beat("sampling")
        ended = {}
        for result in self.llm_engine.step():
            (output,) = result.outputs
            episode = int(result.request_id)
            tokens, log_probs = self._open_turns[episode]
            if output.token_ids:
                tokens += output.token_ids
                log_probs += output.logprobs.logprobs
            if result.finished:
                ended[episode] = Trajectory.of(*self._open_turns.pop(episode))
        return ended

    def written(self, episode: int) -> Sequence[int]:
        """Return the tokens that an unfinished turn has so far. vLLM gives them only for a turn that is watched."""
        return self._open_turns[episode][0]

    def stop(self, episode: int) -> Trajectory:
        """End an unfinished turn now, and return it."""
        self.llm_engine.abort_request([str(episode)])
        return Trajectory.of(*self._open_turns.pop(episode))

    def forget(self, episode: int) -> None:
        """Do nothing: vLLM frees the blocks that were used least recently."""


def _set_variables() -> None:
    """Set the environment variables that vLLM reads as it is imported. The user's own stay, but for the first."""
    # The engine stays in this process, where the monitor sees it and weights reach it without another copy.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")


def _cpu_cache_bytes(spec: SamplerSpec, text_config: Any, element_bytes: int) -> int:
    """Size the KV cache for a full batch, up to 1 GiB but one answer at least. vLLM would take most of the memory."""
    key_heads = getattr(text_config, "num_key_value_heads", None) or text_config.num_attention_heads
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    per_token = 2 * text_config.num_hidden_layers * key_heads * head_size * element_bytes

    one_answer = per_token * (spec.max_length + 2 * CPU_BLOCK)
    full_batch = one_answer * spec.role.layout().batch_size
    return max(one_answer, min(2**30, full_batch))


def _memory_arguments(spec: SamplerSpec, text_config: Any, length: int, element_bytes: int) -> dict[str, Any]:
    """Build the arguments that differ between a GPU and a CPU."""
    if device.gpu_count():
        return {"enable_sleep_mode": spec.role.sleep, "gpu_memory_utilization": spec.role.layout().memory_share}
    return {
        "enforce_eager": True,
        "kv_cache_memory_bytes": _cpu_cache_bytes(spec, text_config, element_bytes),
        # After each part of a split prompt vLLM rewinds the sample's generator, which a CPU's cannot do.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(length, CPU_BATCH_TOKENS),
    }


def _engine_arguments(spec: SamplerSpec, folder: Path, precision: str) -> dict[str, Any]:
    """Build the arguments of vLLM's `LLM`. The user's `engine_args` come last, and override ours."""
    from vllm.config import WeightTransferConfig

    from .sync import vllm_backend

    layout = spec.role.layout()
    dtype = device.DTYPES[precision]
    config = load_config(folder, str(folder))

    # Rotary models run past their trained length, as they do in the trainer.
    length = spec.max_length
    limit = position_limit(config)
    if limit is not None:
        length = min(length, limit)

    backend = vllm_backend.NAME if spec.transport in CHANNELS else spec.transport
    return {
        "dtype": dtype,
        # Weights that a sync will replace are not read.
        "load_format": "dummy" if spec.is_always_synced else "auto",
        "trust_remote_code": runs_own_code(folder, str(folder)),
        "skip_tokenizer_init": True,
        "language_model_only": has_towers(config),
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_model_len": length,
        "max_num_seqs": layout.batch_size,
        "enable_prefix_caching": True,
        "tensor_parallel_size": layout.tensor_parallel,
        "distributed_executor_backend": "mp" if layout.tensor_parallel > 1 else "uni",
        "weight_transfer_config": WeightTransferConfig(backend=backend),
        "worker_extension_cls": f"{vllm_backend.__name__}.{vllm_backend.Extension.__name__}",
        **_memory_arguments(spec, config.get_text_config(), length, dtype.itemsize),
        **spec.role.engine_args,
    }


def _require_known_arguments(names: Iterable[str]) -> None:
    """Refuse `engine_args` that the installed vLLM does not have."""
    from vllm import LLM, EngineArgs

    known = {*inspect.signature(LLM).parameters, *inspect.signature(EngineArgs).parameters}
    unknown = set(names) - known
    if unknown:
        name = min(unknown)
        (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise InputError(f"roles.sampler.engine_args: vLLM has no argument {name}. Did you mean {nearest}?")


def _first_complaint(error: ValidationError) -> str:
    """Return the first message of a validation error, after the name of the argument that it is about, if any."""
    first = error.errors()[0]
    if not first["loc"]:
        return first["msg"]
    return f"{first['loc'][0]}: {first['msg']}"


class VllmSampler(Sampler):
    """An engine that runs vLLM's `LLM` in this process."""

    def __init__(self, spec: SamplerSpec, precision: str) -> None:
        _set_variables()
        from vllm import LLM

        self.folder = spec.files.fetch()
        self.role = spec.role
        # Level 1 copies the weights to the host, and level 2 drops them.
        self.sleep_level = 2 if spec.is_always_synced else 1
        #: The parts that are off the device: `weights`, `kv_cache`, or both.
        self.sleeping: set[str] = set()

        _require_known_arguments(spec.role.engine_args)
        try:
            self.llm = LLM(str(self.folder), **_engine_arguments(spec, self.folder, precision))
        except ValidationError as error:
            if not spec.role.engine_args:
                raise
            raise InputError(f"roles.sampler.engine_args: vLLM refuses them ({_first_complaint(error)}).") from None
        if spec.role.layout().tensor_parallel > 1:
            self.llm.collective_rpc("outlive_notices")

    def why_padded(self) -> str | None:
        """Return None, since vLLM never pads."""
        return None

    def sleep(self) -> None:
        """Take the weights and the KV cache off the device."""
        if not self.sleeping:
            device.peak_bytes()  # records the peak before the memory is freed
            self.llm.sleep(level=self.sleep_level)
            self.sleeping = {"weights", "kv_cache"}

    def _wake(self, *parts: str) -> None:
        """Put these parts back on the device, if they are off it."""
        to_wake = self.sleeping.intersection(parts)
        if not to_wake:
            return
        self.sleeping -= to_wake
        if self.sleeping:
            self.llm.wake_up(tags=sorted(to_wake))
        else:
            self.llm.wake_up(tags=None)

    def turns(self, sampling: SamplingOptions) -> TurnWriter:
        """Wake up, and return a writer that queues turns in vLLM."""
        self._wake("weights", "kv_cache")
        return _VllmTurns(self.llm.llm_engine, sampling)

    def answer(
        self, items: Sequence[Sequence[SamplingRequest]], queue: SharedQueue, sampling: SamplingOptions
    ) -> AnswersByItem:
        """Keep vLLM's batch full: every few forward passes, take items from the queue for the answers that ended."""
        writer = self.turns(sampling)
        batch_size = self.role.layout().batch_size
        # Answers are numbered in the order in which they start.
        started = 0
        ended: dict[int, Trajectory] = {}
        numbers_by_item: dict[int, list[range]] = {}

        while writer.is_busy or not queue.is_dealt:
            running = started - len(ended)
            for item in queue.deal(room=batch_size - running):
                for request in items[item]:
                    numbers_by_item.setdefault(item, []).append(range(started, started + len(request.seeds)))
                    # One turn for each sample gives each its own seed. Prefix caching still computes the prompt once.
                    for seed in request.seeds:
                        writer.add(TurnRequest(started, request.prompt, sampling.limit_for(request), seed))
                        started += 1

            for _ in range(PASSES_PER_DEAL):
                if writer.is_busy:
                    ended.update(writer.step())

        answers: AnswersByItem = {}
        for item, numbers_by_request in numbers_by_item.items():
            answers[item] = []
            for numbers in numbers_by_request:
                answers[item].append([ended[number] for number in numbers])
        return answers

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        """Connect vLLM's workers to the policy."""
        self.llm.collective_rpc("take_fused_experts")
        self.llm.init_weight_transfer_engine({"init_info": info})

    def start_weight_update(self) -> None:
        """Give the weights their memory back, and leave the KV cache asleep."""
        self._wake("weights")
        self.llm.start_weight_update()

    def update_weights(self, info: dict[str, Any]) -> None:
        """Have vLLM's workers receive one bucket."""
        self.llm.update_weights({"update_info": info})

    def finish_weight_update(self) -> None:
        """End the update, and empty the prefix cache, which the old weights computed."""
        self.llm.finish_weight_update()
        self.llm.reset_prefix_cache()
