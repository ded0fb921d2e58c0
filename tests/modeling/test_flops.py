"""Our count of a pass's operations against torch's own, and the speeds that follow from it."""

import pytest
from model_kit import CPU, random_groups, tiny_model
from torch.utils.flop_counter import FlopCounterMode

from rlhf_core.config.optimisation import Lora
from rlhf_core.diagnostics.throughput import Effort, learning_speed, peak_flops
from rlhf_core.modeling.flops import FlopCounter
from rlhf_core.modeling.lora import add_adapters
from rlhf_core.modeling.networks import Policy

#: Enough that the first layer, whose input needs no gradient under LoRA, stays within the tolerance.
LAYERS = 4


@pytest.mark.parametrize(("architecture", "rank"), [("llama", 0), ("gpt2", 0), ("mixtral", 0), ("qwen3", 4)])
def test_the_products_are_those_that_torch_counts(architecture, rank):
    model = tiny_model(
        architecture, num_hidden_layers=LAYERS, attn_implementation="eager", experts_implementation="eager"
    )
    if rank:
        add_adapters(model, Lora(rank=rank))
    policy, groups = Policy(model), random_groups((10, 30))
    policy.model.config._attn_implementation = "eager"
    with FlopCounterMode(display=False) as counted:
        policy(policy.batch(groups, CPU)).tokens.sum().backward()
    # Plain attention also computes the scores that its causal mask hides.
    hidden_scores = LAYERS * 12 * 32 * (40 * 39 / 2)
    assert FlopCounter(model).count(groups) + hidden_scores == pytest.approx(counted.get_total_flops(), rel=0.03)


def test_a_shared_prompt_counts_once_and_a_window_bounds_attention():
    whole, windowed = (FlopCounter(tiny_model("mistral", sliding_window=size)) for size in (None, 6))
    (both,), (one,), (prompt,) = random_groups((20, 9, 9)), random_groups((20, 9)), random_groups((20,))
    assert whole.count([both]) == 2 * whole.count([one]) - whole.count([prompt])
    assert whole.count([prompt]) - windowed.count([prompt]) == 2 * 12 * 32 * sum(range(1, 15))


def test_speed_is_for_each_device_and_goes_by_the_slowest_rank():
    gpu = "NVIDIA H100 80GB HBM3"
    speed = learning_speed([Effort(gpu, 3000, 989e12, 1.0), Effort(gpu, 1000, 0.0, 2.0)])
    assert speed == {"tokens_per_device_second": 1000, "mfu": 0.25}
    assert learning_speed([Effort(None, 10, 1e9, 2.0)]) == {"tokens_per_device_second": 5}
    assert learning_speed([Effort(gpu)]) == {}


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 PCIe", 756), ("NVIDIA H20", 148), ("NVIDIA H200", 989), ("NVIDIA A100-SXM4-80GB", 312)],
)
def test_a_gpus_peak_goes_by_its_whole_name(name, tflops):
    assert peak_flops(name) == tflops * 1e12
    assert peak_flops(f"{name} MIG 1g.10gb") is peak_flops("NVIDIA A1000") is None
