"""Checks `roles.sampler.engine_args`, which are passed to vLLM unchanged."""

from collections.abc import Iterable

#: The vLLM arguments that one of our settings controls. The memory plan reads the setting, so it cannot be bypassed.
SET_BY = {
    "model": "model.name",
    "revision": "model.revision",
    "dtype": "precision",
    "trust_remote_code": "trust_remote_code",
    "max_model_len": "data.max_length and max_new_tokens",
    "tensor_parallel_size": "roles.sampler.tensor_parallel",
    "pipeline_parallel_size": "roles.sampler.tensor_parallel",
    "data_parallel_size": "roles.sampler.workers",
    "max_num_seqs": "roles.sampler.batch_size",
    "gpu_memory_utilization": "roles.sampler.memory_share",
    "enable_sleep_mode": "roles.sampler.sleep",
    "weight_transfer_config": "roles.sampler.sync",
    "hf_token": "the variable HF_TOKEN",
}
#: The vLLM arguments that the weight sync or the sampled log-probs depend on.
FIXED = (
    "distributed_executor_backend",
    "generation_config",
    "load_format",
    "logprobs_mode",
    "override_generation_config",
    "worker_extension_cls",
)


def check_engine_args(names: Iterable[str]) -> None:
    """Raise a `ValueError` for an argument that is misspelt, or that the user may not set."""
    for name in names:
        if not name.isidentifier():
            raise ValueError(f"{name} is no argument of vLLM's `LLM`. Those are written like enforce_eager")
        if name in SET_BY:
            raise ValueError(f"{name} cannot be given here. Set {SET_BY[name]} instead")
        if name in FIXED:
            raise ValueError(f"{name} cannot be changed, because training depends on it")
