"""Tiny random models, and plain PyTorch to compare the product with."""

import functools
import random

import torch
from tokenizer_kit import tiny_tokenizer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    BertConfig,
    BertForSequenceClassification,
)

from rlhf_core.trajectories import Group

CPU = torch.device("cpu")
VOCABULARY = 288

_SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_GATED = {**_SIZE, "intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.3}
ARCHITECTURES = {
    "llama": {**_GATED, "tie_word_embeddings": True},
    "qwen2": _GATED,
    "qwen3": {**_GATED, "head_dim": 8},
    "mistral": {**_GATED, "sliding_window": 6},
    "gemma": {**_GATED, "head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_neox": {**_SIZE, "intermediate_size": 48, "attention_dropout": 0.3, "hidden_dropout": 0.3},
    "mixtral": {**_GATED, "num_local_experts": 4, "num_experts_per_tok": 2, "router_jitter_noise": 0.1},
}
#: For single tests, beside those that run on each of the above.
OTHERS = {
    "qwen3_moe": {**_GATED, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
}
#: These cannot be packed.
UNPACKABLE = {
    "gemma2": {**_GATED, "head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


@functools.cache
def _eos_token_id():
    return tiny_tokenizer().eos_token_id


def tiny_model(architecture="llama", scorer=False, seed=0, **changes):
    """Weights are large enough that attention to a wrong token shows."""
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": None, "bos_token_id": None}
    settings["eos_token_id"] = _eos_token_id()
    settings |= (ARCHITECTURES | UNPACKABLE | OTHERS)[architecture]
    auto_class = AutoModelForCausalLM
    if scorer:
        settings["num_labels"] = 1
        auto_class = AutoModelForSequenceClassification
    config = AutoConfig.for_model(architecture, **(settings | changes))

    options = {}
    if architecture == "gemma2":  # only eager attention applies its soft cap
        options["attn_implementation"] = "eager"
    torch.manual_seed(seed)
    return auto_class.from_config(config, **options).eval()


def save_model(folder, architecture="llama", tokenizer=None, **changes):
    tiny_model(architecture, **changes).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def save_with_towers(folder, architecture="qwen3_5", **text):
    """A model that also reads images."""
    text = {**_GATED, "vocab_size": VOCABULARY, "head_dim": 8, "num_hidden_layers": 4, "initializer_range": 0.1, **text}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32} if architecture.startswith("qwen") else _SIZE
    vision = {**vision, "hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.eos_token_id = _eos_token_id()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def save_encoder(folder, labels):
    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(vocab_size=288, **sizes, initializer_range=0.5, pad_token_id=tokenizer.pad_token_id)
    config.id2label = dict(enumerate(labels))
    torch.manual_seed(0)
    model = BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def random_groups(*shapes, seed=0, shared=0):
    """Each shape is a prompt's length followed by its answers' lengths. `shared` more tokens begin every prompt."""
    chance = random.Random(seed)

    def tokens(count):
        return [chance.randrange(250) for _ in range(count)]

    common = tokens(shared)
    return [Group(common + tokens(prompt), [tokens(length) for length in answers]) for prompt, *answers in shapes]


def plain_log_probs(model, prompt, answer, temperature=1.0):
    answer = list(map(int, answer))
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]


def plain_values(model, prompt, answer):
    """The head's output at every position from the prompt's last to the answer's last."""
    hidden = model.base_model(torch.tensor([prompt + answer])).last_hidden_state
    return model.score(hidden)[0, len(prompt) - 1 :, 0]


def gradients(model, loss):
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))
