"""Against real vLLM. `make test-vllm` runs these."""

import gc
import itertools
import json

import pytest
import torch
from agent_kit import BRANCHES, QUICK_PYTHON, assert_exact_branches
from environment_kit import assert_exact_tokens, make_game
from model_kit import random_groups, save_model
from rig import copy_workspace, open_rig
from workspace_kit import command, curve, leftovers, make_workspace, metrics, weights

from rlhf_core.algorithms.objectives import LanguageModelling
from rlhf_core.config.files import update_settings
from rlhf_core.errors import InputError, RunError
from rlhf_core.trajectories import Group, SamplingOptions, SamplingRequest
from rlhf_core.workers.remote_sampler import RemoteSampler
from rlhf_core.workers.specs import LossTask, TrainingExample

# vLLM's CPU kernels have no heads smaller than 32.
SIZE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.05}
RATES = {
    "sft.learning_rate": 0.005,
    "reward.learning_rate": 0.001,
    "ppo.learning_rate": 0.001,
    "dpo.learning_rate": 0.001,
}
GROUPS = random_groups((3, 4), (150, 9), (6, 2))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The whole pipeline through the flow, with the engine left on `auto`."""
    settings = {**RATES, "ppo.critic_learning_rate": 0.0003, "roles.sampler.engine": "auto", "placement": "paired"}
    root = make_workspace(tmp_path_factory.mktemp("vllm") / "workspace", settings, **SIZE)
    command(root, "rlhf", "run")
    return root


@pytest.mark.parametrize("branch", ["ppo", "dpo"])
def test_ppo_and_a_round_of_dpo_learn_from_vllms_samples(finished, branch):
    evaluation = metrics(finished, f"evaluate_{branch}")
    assert evaluation["judge"] > evaluation["baseline"]["judge"] + 0.1
    made = finished / ("models/ppo" if branch == "ppo" else "data/rollout/pairs")
    assert json.loads((made / "rlhf.json").read_text())["sampler"] == "vllm"
    assert max(curve(finished, "ppo", "sampler_gap")) < 1e-4
    assert not leftovers(finished)


def gap(policy, sampler, temperature=0.5):
    requests = [SamplingRequest(group.prompt, [1, 2]) for group in GROUPS]
    samples = sampler.generate(requests, SamplingOptions(6, temperature, []))
    groups = [Group(r.prompt, [s.tokens for s in drawn]) for r, drawn in zip(requests, samples, strict=True)]
    ours = torch.cat([torch.tensor(r.tokens) for group in policy.infer(groups, temperature).result() for r in group])
    return (ours - torch.tensor([x for drawn in samples for sample in drawn for x in sample.log_probs])).abs().mean()


def assert_sync_works(rig, folder, precision="fp32", tolerance=1e-4, **policy_options):
    """The long prompt is in the prefix cache by the time that the weights change."""
    policy, sampler = rig.load(folder, precision=precision, **policy_options), rig.sampler(folder, precision, "gloo")
    assert gap(policy, sampler) < tolerance
    for _ in range(2):
        policy.step([LossTask(LanguageModelling(15), [TrainingExample(group) for group in GROUPS])], 0.01).result()
        assert gap(policy, sampler) > 3 * tolerance
        sampler.ranks.call("sleep").result()
        sampler.load_weights(policy)
        assert gap(policy, sampler) < tolerance
    return policy, sampler


class TestOnSharedActors:
    @pytest.fixture(scope="class")
    def rig(self):
        sampler = {"engine": "vllm", "sync_bucket_mib": 1, "batch_size": 32}
        with open_rig(
            ["policy", "critic", "reference", "reward", "sampler"], policy={"workers": 2}, sampler=sampler
        ) as rig:
            yield rig

    @pytest.fixture(autouse=True)
    def own_sampler(self, rig):
        yield
        rig.replace_sampler_process()

    # Those whose files name or shape their weights otherwise than Llama's.
    @pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "mixtral"])
    def test_weights_reach_vllm_from_zero_3(self, rig, tmp_path, architecture):
        size = {"n_embd": 128} if architecture == "gpt2" else SIZE
        if architecture == "mixtral":  # vLLM's experts need 16 bits on a CPU
            assert_sync_works(rig, save_model(tmp_path, architecture, **size), "bf16", 0.05, zero_stage=3)
        else:
            assert_sync_works(rig, save_model(tmp_path, architecture, **size), zero_stage=3)

    def test_experts_travel_fused_into_an_engine_that_read_no_weights(self, rig, tmp_path):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        folder = save_model(tmp_path, "qwen3_moe", **SIZE, **experts)
        policy = rig.load(folder, precision="bf16", zero_stage=3)
        sampler = rig.sampler(folder, "bf16", "gloo", is_always_synced=True)
        assert gap(policy, sampler) > 0.2
        sampler.load_weights(policy)
        assert gap(policy, sampler) < 0.05

    def test_engine_args_reach_vllm(self, rig, tmp_path):
        sampler = rig.sampler(save_model(tmp_path, **SIZE), engine_args={"max_num_batched_tokens": 300})

        def batched_tokens():
            from vllm.v1.engine.llm_engine import LLMEngine

            (engine,) = [each for each in gc.get_objects() if type(each) is LLMEngine]
            return engine.vllm_config.scheduler_config.max_num_batched_tokens

        sampler.ranks.call("gc:unfreeze").result()
        assert sampler.ranks.call("operator:call", batched_tokens).result() == [300]

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [({"enforce_eagre": True}, "Did you mean enforce_eager"), ({"kv_cache_dtype": "fp3"}, "refuses them.*dtype")],
    )
    def test_wrong_engine_args_are_named(self, rig, tmp_path, arguments, words):
        with pytest.raises(InputError, match=words):
            rig.sampler(save_model(tmp_path, **SIZE), engine_args=arguments)

    def test_weights_reach_vllm_from_lora(self, rig, tmp_path):
        assert_sync_works(rig, save_model(tmp_path, **SIZE), optimisation={"lora": {"rank": 4}}, zero_stage=3)

    def test_seeds_repeat_and_the_checkpoints_generation_settings_are_not_inherited(self, rig, tmp_path):
        folder = save_model(tmp_path, **SIZE)
        (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "max_new_tokens": 2}')
        sampler, stops = rig.sampler(folder), list(range(0, 288, 10))
        first, again = (
            sampler.generate([SamplingRequest([5, 6], list(range(8)))], SamplingOptions(12, 1.0, stops))[0]
            for _ in range(2)
        )
        answers = [sample.tokens.tolist() for sample in first]
        assert answers == [sample.tokens.tolist() for sample in again] and len(set(map(tuple, answers))) == 8
        assert all(len(answer) == 12 or answer[-1] in stops for answer in answers)
        assert min(map(len, answers)) < 12

        limited = [SamplingRequest([5, 6], [0], max_new_tokens=3), SamplingRequest([5, 6], [1])]
        (greedy,), _ = sampler.generate(limited[::-1], SamplingOptions(12, 0.0, []))
        for options in ({"top_k": 1}, {"top_p": 1e-6}):
            (short,), (whole,) = sampler.generate(limited, SamplingOptions(12, 1.0, [], **options))
            assert (
                whole.tokens.tolist() == greedy.tokens.tolist() and short.tokens.tolist() == whole.tokens[:3].tolist()
            )

    def test_prompts_that_overflow_one_forward_pass_are_answered(self, rig, tmp_path):
        sampler = rig.sampler(save_model(tmp_path, **SIZE))
        requests = [SamplingRequest(group.prompt, [seed]) for seed, group in enumerate(random_groups(*[(150,)] * 32))]
        together, apart = (
            [
                sample.tokens.tolist()
                for part in parts
                for (sample,) in sampler.generate(part, SamplingOptions(4, 1.0, []))
            ]
            for parts in ([requests], [requests[:16], requests[16:]])
        )
        assert together == apart and len(together) == 32

    def test_episodes_and_agents_keep_their_tokens_and_repeat_in_lockstep(self, rig, tmp_path):
        sampler = {"roles.sampler.engine": "vllm", "roles.sampler.lockstep": True, "roles.sampler.batch_size": 32}
        stale = {"ppo.max_staleness": 1, "ppo.steps": 3, "sft.epochs": 5}
        root = make_game(tmp_path / "game", RATES | sampler | stale, **SIZE)
        rig.run(root, "prepare", "sft", "reward")
        assert_exact_tokens(rig, root)
        runs = [root, copy_workspace(root, tmp_path / "again")]
        for each in runs:
            rig.replace_sampler_process()
            rig.run(each, "ppo")
        torch.testing.assert_close(*(weights(each / "models/ppo") for each in runs), atol=0, rtol=0)

        agent = {"ppo.environment": None, "ppo.agent": [*QUICK_PYTHON, "agent.py"], "ppo.max_turn_tokens": 12}
        update_settings(root, agent | {"ppo.max_new_tokens": 200})
        # The first call meets a stop string, at which vLLM has to give up its request.
        stops_early = BRANCHES.replace('ask(task["messages"])\n', 'ask(task["messages"], stop=["a", "b"])\n', 1)
        (root / "agent.py").write_text(stops_early)
        rig.replace_sampler_process()
        print("largest gap:", assert_exact_branches(rig, root))

    def test_the_run_stops_if_the_sync_is_turned_off(self, rig, finished, tmp_path, monkeypatch):
        monkeypatch.setattr(RemoteSampler, "load_weights", lambda self, source: None)
        with pytest.raises(RunError, match="sampler is stale"):
            rig.run(copy_workspace(finished, tmp_path / "workspace"), "ppo", settings={"roles.sampler.engine": "vllm"})

    def test_the_run_stops_if_the_tied_head_is_left_stale(self, rig, finished, tmp_path):
        code = "from rlhf_core.workers.sync import vllm_backend; vllm_backend.repack_for_cpu = lambda model: None"
        rig.groups["sampler"].call("builtins:exec", code, {}).result()
        with pytest.raises(RunError, match="sampler is stale"):
            rig.run(copy_workspace(finished, tmp_path / "workspace"), "ppo")


@pytest.mark.parametrize("layout", [{"workers": 2}, {"tensor_parallel": 2}], ids=["two engines", "tensor parallel"])
def test_several_engines_and_tensor_parallelism(tmp_path, layout):
    with open_rig(["critic", "sampler"], sampler={"engine": "vllm", "batch_size": 32, **layout}) as rig:
        policy, sampler = assert_sync_works(rig, save_model(tmp_path, **SIZE), ranks=1)
        # More answers than the engines hold, so that they take some as they fall idle.
        requests = [SamplingRequest(group.prompt, list(range(30))) for group in GROUPS]
        first, again = (sampler.generate(requests, SamplingOptions(40, 1.0, list(range(0, 288, 12)))) for _ in range(2))
        assert [len(drawn) for drawn in first] == [30, 30, 30]
        for one, other in zip(itertools.chain(*first), itertools.chain(*again), strict=True):
            assert one.tokens.tolist() == other.tokens.tolist()
        sampler.transport, policy.connected = "store", None
        policy.step([LossTask(LanguageModelling(15), [TrainingExample(group) for group in GROUPS])], 0.01).result()
        sampler.load_weights(policy)
        assert gap(policy, sampler) < 1e-4
