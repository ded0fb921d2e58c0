"""An exported adapter under vLLM."""

import json
import sys

import torch
from model_kit import plain_log_probs, save_model
from peft import PeftModel
from transformers import AutoModelForCausalLM
from workspace_kit import command

from rlhf_core.models.adapters import Adapter, AdapterBase

SERVE = """
import json
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

llm = LLM("base", dtype="bfloat16", enable_lora=True, max_lora_rank=8, enforce_eager=True, max_model_len=64,
          gpu_memory_utilization=0.05, kv_cache_memory_bytes=2**24)
settings = SamplingParams(max_tokens=8, seed=0, logprobs=0, detokenize=False, ignore_eos=True)
(result,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, settings, lora_request=LoRARequest("mine", 1, "adapter"))
answer = result.outputs[0]
scored = [(token, at[token].logprob) for token, at in zip(answer.token_ids, answer.logprobs)]
json.dump(scored, open("answer.json", "w"))
"""


def test_vllm_and_peft_agree_on_two_joined_adapters(tmp_path):
    base = save_model(tmp_path / "base", hidden_size=128, intermediate_size=128, head_dim=32, initializer_range=0.05)

    def adapter(rank, *layers):
        factors = {f"model.layers.0.{x}": (torch.randn(rank, 128) / 12, torch.randn(128, rank) / 4) for x in layers}
        return Adapter(AdapterBase(str(base)), 2 * rank, factors)

    (tmp_path / "adapter").mkdir()
    joined = adapter(4, "self_attn.q_proj", "mlp.down_proj").followed_by(adapter(2, "mlp.up_proj", "mlp.down_proj"))
    joined.save_for_peft(tmp_path / "adapter")
    alone = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command(
        tmp_path,
        sys.executable,
        "-c",
        SERVE,
        environment=alone | {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"},
    )

    tokens, theirs = map(list, zip(*json.loads((tmp_path / "answer.json").read_text()), strict=True))
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    gap = (plain_log_probs(model, [5, 6, 7], tokens) - torch.tensor(theirs)).abs().mean()
    with model.disable_adapter():
        assert gap < 0.03 < (plain_log_probs(model, [5, 6, 7], tokens) - torch.tensor(theirs)).abs().mean() / 5
