"""Save a Llama of 1.2B random weights in bf16, with SmolLM2's tokenizer, for the benchmarks that need only its size.

python benchmarks/random_llama.py FOLDER
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig


def save_random_llama(folder: str, **other_sizes: int) -> str:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes | other_sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    torch.manual_seed(0)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.02, 0.02) if parameter.dim() > 1 else parameter.data.fill_(1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    save_random_llama(sys.argv[1])
