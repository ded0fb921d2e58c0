"""What the plan measures on the meta device, against what the same models do on a CPU."""

import pytest
import torch
from model_kit import CPU, tiny_model
from plan_kit import nodes, plan_for, write_config
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy
from rlhf_core.planner.measure.model_builder import shape_of
from rlhf_core.planner.measure.tracing import Tracer
from rlhf_core.planner.memory import activations
from rlhf_core.planner.memory.footprints import Conditions
from rlhf_core.planner.workload import BatchShape
from rlhf_core.trajectories import Group

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
MAMBA_2 = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32}
HYBRIDS = {
    "mamba": {},
    "jamba": {"num_experts": 4, "attn_layer_period": 4, "attn_layer_offset": 1},
    "nemotron_h": {"hybrid_override_pattern": "M*M-", **MAMBA_2},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def hybrid(architecture):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES, **HYBRIDS[architecture])).eval()


@pytest.fixture(scope="module", params=HYBRIDS)
def model_and_shape(request):
    return hybrid(request.param), shape_of(hybrid(request.param).to("meta"), "policy")


def size_of(tensors, apart_from=()):
    storages = {tensor.untyped_storage() for tensor in tensors} - {tensor.untyped_storage() for tensor in apart_from}
    return sum(storage.nbytes() for storage in storages)


def test_a_hybrid_saves_what_autograd_does(model_and_shape):
    model, shape = model_and_shape
    policy, saved = Policy(model), []
    batch = policy.batch([Group([1] * 20, [[2] * 30, [3] * 29])], CPU)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        policy.hidden(batch)
    planned = 2 * sum(layer.kept for layer in shape.trace(50, 4, "train"))
    assert planned == pytest.approx(size_of(saved, apart_from=model.parameters()), rel=0.05)
    assert not shape.packs


def test_only_attention_layers_have_a_cache_that_grows(model_and_shape):
    model, shape = model_and_shape
    with torch.no_grad():
        output = model.base_model(input_ids=torch.ones(1, 50, dtype=torch.long), use_cache=True)
    (cache,) = [value for value in output.values() if hasattr(value, "layers")]
    tensors = [x for x in tree_leaves([vars(layer) for layer in cache.layers]) if isinstance(x, torch.Tensor)]
    short, long = (activations.cache_per_row(shape, tokens, 4) for tokens in (50, 150))
    assert short == pytest.approx(size_of(tensors), rel=0.02)
    assert long - short == 100 * 2 * 2 * 16 * 4 * (shape.architecture != "mamba")


@pytest.mark.parametrize("architecture", ["gemma", "gpt2", "mixtral", "gemma2", "bloom"])
def test_the_plan_packs_what_the_workers_pack(architecture):
    why_padded = choose_layout(Policy(tiny_model(architecture)), CPU, torch.float32)
    assert shape_of(tiny_model(architecture).to("meta"), "policy").packs == (why_padded is None)


@pytest.mark.parametrize("task", ["train", "adapt"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_llamas_formulas_agree_with_a_trace(architecture, task):
    model = tiny_model(architecture, hidden_size=256, intermediate_size=512, head_dim=64).to("meta")
    shape, tracer = shape_of(model, "policy"), Tracer(model, may_pack=True)
    whole = activations.learning_per_token(shape, 40, Conditions("bf16", 2**30, 0), task == "adapt", checkpoints=False)
    saved = whole - activations.working_per_token(shape, 40, 2)
    assert 40 * saved == pytest.approx(sum(layer.kept for layer in tracer.trace(40, 2, task)), rel=0.01)
    assert activations.cache_per_row(shape, 40, 2) == sum(layer.kept for layer in tracer.trace(40, 2, "sample"))


def test_many_short_rows_cost_a_chunked_scan_more_than_a_few_long_ones():
    shape = shape_of(hybrid("nemotron_h").to("meta"), "policy")
    batch = BatchShape(
        groups=256,
        answers=1,
        longest_prompt=64,
        longest_answer=64,
        longest_sequence=128,
        mean_group=8,
        answer_share=0.5,
    )
    passes = activations.largest_passes(shape, batch, 1, 1024)
    sizes = {one.row_tokens: one.tokens * activations.working_per_token(shape, one.row_tokens, 4) for one in passes}
    assert sizes[8] > 3 * sizes[128]


def test_a_padded_model_samples_one_prompt_at_a_time(tmp_path):
    def cache(batch_size):
        job = {"nodes": nodes(), "model.name": model, "reward.from": "reward.py:score", "ppo.algorithm": "grpo"}
        sampler = {"roles.sampler.engine": "builtin", "roles.sampler.batch_size": batch_size}
        items = plan_for(tmp_path, "135m", "ppo", job, sampler).to_json()["items"]
        return max(item["bytes"] for item in items if item["what"] == "KV cache")

    model = write_config(tmp_path, "mamba", **SIZES)
    assert cache(16) == cache(128)


def test_an_agents_branches_cost_a_packed_model_little_and_a_padded_one_a_row_each(tmp_path):
    def plan(model, changes):
        job = {"nodes": nodes(), "model.name": model, "reward.from": "reward.py:score", "ppo.algorithm": "grpo"}
        layout = {"roles.policy.micro_batch_tokens": 512, "roles.policy.gradient_checkpointing": True}
        return plan_for(tmp_path, "135m", "ppo", job, layout, {"ppo.max_new_tokens": 4096}, changes)

    def size(model, changes):
        items = plan(model, changes).to_json()["items"]
        return max(item["bytes"] for item in items if (item["role"], item["what"]) == ("policy", "activations"))

    environment = {"ppo.environment": "game.py:Game"}
    agent = {"ppo.agent": ["python", "agent.py"], "ppo.max_turns": 16}
    assert size("135m", environment) < size("135m", agent) < 1.1 * size("135m", environment)
    padded = write_config(tmp_path, "gemma2", **SIZES)
    assert size(padded, agent) == pytest.approx(16 * size(padded, environment))
    assert "Lower max_turns" in plan(padded, agent | {"ppo.max_turns": 10_000}).explain()


def test_the_plan_says_when_it_could_not_measure(tmp_path):
    """JetMoE splits its tokens by the router's values."""
    plan = plan_for(tmp_path, "135m", "sft", {"nodes": nodes(), "model.name": write_config(tmp_path, "jetmoe")})
    assert "jetmoe does not run on the meta device, so the plan takes its activations to be like" in plan.explain()
