"""Passes on torch's fake CUDA tensors, which have a device and a shape and no numbers.

They refuse a tensor on the wrong device and a wrong call of a GPU's kernel. Autograd's engine needs a real GPU, so of
the backward pass only our own function runs.
"""

import pytest
import torch
from model_kit import random_groups, tiny_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf_core.modeling import flash
from rlhf_core.modeling.networks import Policy, Scorer
from rlhf_core.modeling.offloading import HostActivations

GPU = torch.device("cuda", 0)
GROUPS = random_groups((3, 40, 5), (2, 6))
TOKENS, TRAINED = 56, 51


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []
        self.to_host = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.kernels.append(function)
        if function is torch.ops.aten.copy_.default and args[0].is_cpu and args[1].is_cuda:
            self.to_host.append(tuple(args[1].shape))
        return function(*args, **(kwargs or {}))


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(flash, "can_use_flash_attention", lambda _: True)  # it asks the driver for the GPU's kind
    configs = {kind: tiny_model("mistral", scorer=kind is Scorer).config for kind in (Policy, Scorer)}

    def build(kind):
        auto = AutoModelForCausalLM if kind is Policy else AutoModelForSequenceClassification
        with GPU:
            built = kind(auto.from_config(configs[kind], dtype=torch.bfloat16))
        built.use_packing(True)
        return built

    with FakeTensorMode(allow_non_fake_inputs=True):
        yield build


@pytest.mark.parametrize("kind", [Policy, Scorer])
@pytest.mark.parametrize("offload", [False, True])
def test_a_packed_pass_takes_flash_attention_and_offloads_only_each_layers_input(network, kind, offload):
    model = network(kind)
    model.recompute_activations(HostActivations(64) if offload else None)
    with Calls() as calls:
        output = model(model.batch(GROUPS, GPU))
    assert (output.tokens.device, output.tokens.shape, output.tokens.dtype) == (GPU, (TRAINED,), torch.float32)
    assert calls.kernels.count(torch.ops.aten._flash_attention_forward.default) == 2
    assert calls.to_host == [(1, TOKENS, 32)] * (2 if offload else 0)


def test_the_vocabularys_backward_pass_stays_on_the_gpu(network):
    head = network(Policy).head
    hidden = torch.empty(TRAINED, 32, dtype=torch.bfloat16, device=GPU, requires_grad=True)
    picked = head(hidden, torch.zeros(TRAINED, dtype=torch.long, device=GPU), 0.7, with_entropy=True)
    function = picked.grad_fn.next_functions[0][0]
    with torch.no_grad():
        to_hidden, to_weight, *_ = function.apply(torch.ones_like(picked))
    assert [(x.device, x.shape) for x in (to_hidden, to_weight)] == [(GPU, hidden.shape), (GPU, head.weight.shape)]
