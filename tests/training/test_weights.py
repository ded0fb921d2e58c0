"""Weights on their way out of a learner and back: export, the sampler, LoRA, the moving average and checkpoints."""

import shutil

import pytest
import torch
from model_kit import ARCHITECTURES, plain_log_probs, random_groups, save_model, tiny_model
from state_kit import LAYOUTS, imitate, layout_name, save, state_of
from transformers import AutoModelForCausalLM

from rlhf_core.errors import InputError, RunError
from rlhf_core.models.adapters import AdapterBase, read_adapter
from rlhf_core.models.files import ADAPTER_FILE, write_weight_index
from rlhf_core.rl.weight_sync import log_prob_gap
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import Group, SamplingOptions, SamplingRequest
from rlhf_core.workers import weights
from rlhf_core.workers.specs import SamplerSpec

pytestmark = pytest.mark.actors

GROUPS = random_groups((3, 4), (2, 9), (6, 2))


def exported(remote, source, target, **options):
    target.mkdir()
    write_weight_index(target, remote.export(Store(str(target)), **options))
    shutil.copy(source / "config.json", target)
    model, info = AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model.eval()


def log_probs(remote, groups=GROUPS, **options):
    return torch.cat([torch.tensor(r.tokens) for group in remote.infer(groups, **options).result() for r in group])


def alone(model):
    return torch.cat([plain_log_probs(model, group.prompt, group.answers[0]) for group in GROUPS])


def sync_gap(policy, sampler):
    requests = [SamplingRequest(group.prompt, [1, 2]) for group in GROUPS]
    samples = sampler.generate(requests, SamplingOptions(6, 0.5, []))
    groups = [Group(r.prompt, [s.tokens for s in drawn]) for r, drawn in zip(requests, samples, strict=True)]
    claimed = torch.tensor([x for drawn in samples for sample in drawn for x in sample.log_probs])
    return (log_probs(policy, groups, temperature=0.5) - claimed).abs().max()


@pytest.mark.parametrize(("zero_stage", "rank"), [(0, 0), (3, 0), (0, 4), (3, 4)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_trains_samples_and_exports(workers, tmp_path, architecture, zero_stage, rank):
    folder = save_model(tmp_path / "start", architecture)
    policy = workers.load(folder, optimisation={"lora": {"rank": rank}}, zero_stage=zero_stage)
    start = alone(tiny_model(architecture))
    torch.testing.assert_close(log_probs(policy), start, atol=1e-4, rtol=0)
    losses = [policy.step(imitate(GROUPS), 0.01).result()["loss"] for _ in range(3)]
    assert losses[2] < losses[0] - 0.1
    torch.testing.assert_close(alone(exported(policy, folder, tmp_path / "out")), log_probs(policy), atol=1e-4, rtol=0)
    if rank:
        torch.testing.assert_close(log_probs(policy, without_adapters=True), start, atol=1e-4, rtol=0)
        assert policy.step(imitate(GROUPS), 0.01).result()["loss"] > policy.step(imitate(GROUPS), 0.01).result()["loss"]

    sampler = workers.sampler(folder)
    assert sync_gap(policy, sampler) > 0.01
    sampler.load_weights(policy)
    assert sync_gap(policy, sampler) < 1e-4


@pytest.mark.parametrize("transport", ["store", "gloo"])
def test_weights_travel_in_buckets_and_none_may_be_left_out(workers, tmp_path, transport):
    folder = save_model(tmp_path, hidden_size=256, intermediate_size=512)
    policy, sampler = workers.load(folder, zero_stage=3), workers.sampler(folder, transport=transport)
    policy.step(imitate(GROUPS), 0.01).result()
    assert sync_gap(policy, sampler) > 0.01
    sampler.load_weights(policy)
    assert sync_gap(policy, sampler) < 1e-3
    sampler.ranks.call("start_weight_update").result()
    with pytest.raises(RunError, match="no new value"):
        sampler.ranks.call("finish_weight_update").result()


def test_an_overfitted_model_stops_although_padding_is_eos(workers, tmp_path):
    folder, eos = save_model(tmp_path), tiny_model().config.eos_token_id
    groups = [Group([1], [[7, eos]]), Group([2], [[8, 9, 10, 11, 12, eos]])]
    policy, sampler = workers.load(folder), workers.sampler(folder)
    for _ in range(25):
        policy.step(imitate(groups), 0.02).result()
    sampler.load_weights(policy)
    samples = sampler.generate(
        [SamplingRequest(group.prompt, [0]) for group in groups], SamplingOptions(20, 0.0, [eos])
    )
    assert [drawn[0].tokens.tolist() for drawn in samples] == [group.answers[0] for group in groups]


def test_an_empty_or_broken_weight_is_not_exported(tmp_path):
    for data, message in [(torch.empty(0), "empty"), (torch.full((32,), torch.nan), "NaN")]:
        model = tiny_model()
        model.model.norm.weight.data = data
        with pytest.raises(RunError, match=message):
            weights.export(model, Store(str(tmp_path)), rank=0, world=1, sharded=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_missing_head_is_an_error_and_a_new_one_follows_the_seed(workers, tmp_path, zero_stage):
    folder = save_model(tmp_path, num_labels=1)
    with pytest.raises(InputError, match=r"score\.weight"):
        workers.load(folder, "scorer", zero_stage=zero_stage)
    heads = [
        state_of(workers.load(folder, "scorer", zero_stage=stage, spec={"new_head": True, "seed": seed}), "weight")
        for stage, seed in [(zero_stage, 1), (0, 1), (0, 2)]
    ]
    assert torch.equal(heads[0]["score.weight"], heads[1]["score.weight"])
    assert not torch.equal(heads[1]["score.weight"], heads[2]["score.weight"])


def test_zero_3_reads_sharded_pytorch_files_without_the_base_prefix(workers, tmp_path):
    model = tiny_model("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.transformer.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(log_probs(workers.load(tmp_path, zero_stage=3)), alone(model), atol=1e-4, rtol=0)


def test_a_lora_target_that_the_model_lacks_is_named(workers, tmp_path):
    with pytest.raises(InputError, match=r"c_attn.*q_proj"):
        workers.load(save_model(tmp_path), optimisation={"lora": {"rank": 2, "targets": ["c_attn"]}})


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_the_moving_average_is_exported(workers, tmp_path, zero_stage):
    folder = save_model(tmp_path / "start")
    policy = workers.load(folder, zero_stage=zero_stage, spec={"ema_decay": 0.75})
    expected = dict(tiny_model().named_parameters())
    for _ in range(2):
        policy.step(imitate(GROUPS), 0.01).result()
        policy.update_average()
        expected = {name: 0.75 * expected[name] + 0.25 * x for name, x in state_of(policy, "weight").items()}
    torch.testing.assert_close(
        dict(exported(policy, folder, tmp_path / "out", averaged=True).named_parameters()), expected
    )


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_name)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_resumes_bit_for_bit_and_sleep_changes_nothing(workers, tmp_path, precision, layout):
    folder, place = save_model(tmp_path / "start"), Store(str(tmp_path / "checkpoint"))
    options = {"precision": precision, "spec": {"ema_decay": 0.5}, **layout}

    def advance(policy):
        policy.step(imitate(GROUPS), 0.01).result()
        policy.update_average()

    policy = workers.load(folder, **options)
    advance(policy)
    saved = save(policy, place)
    advance(policy)
    expected = state_of(policy)
    policy = workers.load(folder, **options)
    policy.restore(place, saved)
    policy.ranks.call("sleep").result()
    advance(policy)
    torch.testing.assert_close(state_of(policy), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("zero_stage", "quantize"), [(2, None), (3, None), (3, "nf4")])
def test_a_lora_policy_learns_the_same_if_it_sleeps_between_steps(workers, tmp_path, zero_stage, quantize):
    folder = save_model(tmp_path)

    def trained(sleeps):
        policy = workers.load(folder, optimisation={"lora": {"rank": 2, "quantize": quantize}}, zero_stage=zero_stage)
        for _ in range(2):
            policy.step(imitate(GROUPS), 0.01).result()
            if sleeps:
                policy.ranks.call("sleep").result()
        return state_of(policy)

    torch.testing.assert_close(trained(sleeps=True), trained(sleeps=False), atol=0, rtol=0)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(("first", "second"), [((1, 0), (2, 3)), ((2, 3), (1, 0)), ((2, 2), (1, 1))])
def test_a_checkpoint_resumes_on_other_ranks_and_another_zero_stage(workers, tmp_path, first, second, rank):
    folder, place = save_model(tmp_path / "start"), Store(str(tmp_path / "checkpoint"))
    optimisation = {"lora": {"rank": rank}}
    policy = workers.load(folder, ranks=first[0], zero_stage=first[1], optimisation=optimisation)
    policy.step(imitate(GROUPS), 0.01).result()
    saved = save(policy, place)
    policy.step(imitate(GROUPS), 0.01).result()
    expected = state_of(policy)
    policy = workers.load(folder, ranks=second[0], zero_stage=second[1], optimisation=optimisation)
    policy.restore(place, saved)
    policy.step(imitate(GROUPS), 0.01).result()
    torch.testing.assert_close(state_of(policy), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_small_lora_update_in_bf16_reaches_the_sampler_and_the_export(workers, tmp_path, zero_stage):
    """Each weight is read in fp32, so that only the merging rounds. To the nearest, it would keep about a tenth."""
    size = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    start = tiny_model(**size).bfloat16()
    start.save_pretrained(folder := tmp_path / "start")
    policy = workers.load(folder, precision="bf16", optimisation={"lora": {"rank": 16}}, zero_stage=zero_stage)
    for _ in range(4):
        policy.step(imitate(GROUPS), 1e-5).result()
    policy.export_adapter(Store(str(tmp_path / ADAPTER_FILE)), AdapterBase("start"))
    before, adapter = alone(start.float()), read_adapter(tmp_path)
    for layer in adapter.factors:
        down, up = adapter.update(layer)
        start.get_submodule(layer).weight.data += up.float() @ down.float()
    shift = (alone(start) - before).sum()
    published = exported(policy, folder, tmp_path / "out").float()
    assert shift > 0 and 0.9 < (alone(published) - before).sum() / shift < 1.1

    sampler = workers.sampler(folder)
    sampler.load_weights(policy)
    ((sample,),) = sampler.generate([SamplingRequest([5, 6], [0])], SamplingOptions(30, 1.0, []))
    expected = plain_log_probs(published, [5, 6], sample.tokens)
    torch.testing.assert_close(torch.tensor(sample.log_probs), expected, atol=2e-5, rtol=0)


def test_a_prompt_for_each_engine_shows_the_one_that_is_stale(workers, tmp_path):
    folder = save_model(tmp_path)
    policy, sampler = workers.load(folder), workers.sampler(folder)
    policy.step(imitate(GROUPS), 0.01).result()
    sampler.load_weights(policy)
    # The first engine gets its old weights back, and is slow to begin.
    spec = SamplerSpec(Store(str(folder)), sampler.role, 256)
    sampler.ranks.each("rlhf_core.workers.sampler:BuiltinSampler", [(spec, "fp32")])
    sampler.ranks.each("time:sleep", [(0.5,)])
    samples = sampler.generate([SamplingRequest([5, 6], [0, 1])] * len(sampler.ranks), SamplingOptions(6, 1.0, []))
    outputs = policy.infer([Group([5, 6], [each.tokens for each in drawn]) for drawn in samples]).result()
    gaps = [log_prob_gap([drawn], [read]) for drawn, read in zip(samples, outputs, strict=True)]
    assert [gap > 0.01 for gap in gaps] == [rank == 0 for rank in range(len(sampler.ranks))]
