"""The stages, on a task that a tiny model learns."""

import json
import math
import shutil

import pytest
import torch
from model_kit import ARCHITECTURES, save_model
from rig import ON_GPU
from tokenizer_kit import TURN_END, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from workspace_kit import curve, make_workspace, metrics, weights

from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.errors import InputError, RunError
from rlhf_core.rl import updates
from rlhf_core.rl.generation import requests_for
from rlhf_core.workers.remote_sampler import RemoteSampler


def gain(root, branch, name="judge"):
    evaluation = metrics(root, f"evaluate_{branch}")
    return evaluation[name] - evaluation["baseline"][name]


def test_plain_transformers_gives_the_sft_models_held_out_loss(trained):
    model = AutoModelForCausalLM.from_pretrained(trained / "models/sft")
    held_out = PreparedSplit(trained / "data/prepared/sft", "held_out")
    groups = [record.group for record in held_out.take(range(len(held_out)))]
    losses = [
        model(
            torch.tensor([g.prompt + g.answers[0]]), labels=torch.tensor([[-100] * len(g.prompt) + g.answers[0]])
        ).loss
        for g in groups
    ]
    assert metrics(trained, "sft")["held_out_loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-4)
    assert metrics(trained, "sft")["held_out_loss"] < 1


def test_plain_transformers_gives_the_reward_models_scores_in_a_padded_batch(trained):
    model = AutoModelForSequenceClassification.from_pretrained(trained / "models/reward")
    tokenizer = AutoTokenizer.from_pretrained(trained / "models/reward")
    held_out = PreparedSplit(trained / "data/prepared/preference", "held_out")
    records = held_out.take(range(len(held_out)))
    texts = [
        r.prompt[0]["content"] + answer[0]["content"] + tokenizer.eos_token for r in records for answer in r.answers
    ]
    scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
    assert metrics(trained, "reward")["accuracy"] == pytest.approx((scores[:, 0] > scores[:, 1]).float().mean().item())
    assert metrics(trained, "reward")["accuracy"] > 0.85
    stored = model.config.reward_mean, model.config.reward_std
    assert stored == pytest.approx((scores.mean().item(), scores.std(correction=0).item()), abs=1e-4)


@pytest.mark.actors
def test_ppo_raises_the_reward_and_the_judge(workers, root):
    workers.run(root, "ppo")
    assert workers.started["critic"].files.url == str(root / "models/reward")
    workers.run(root, "evaluate_ppo")
    evaluation = metrics(root, "evaluate_ppo")
    assert gain(root, "ppo", "reward") > 0.3 and gain(root, "ppo") > 0.1
    assert evaluation["win_rate"] > 0.6 and evaluation["kl"] > 0.1
    assert (evaluation["baseline"]["kl"], evaluation["baseline"]["win_rate"]) == (0, 0.5)
    assert len((root / "samples/evaluate_ppo.jsonl").read_text().splitlines()) == evaluation["prompts"]


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "reinforce++"])
def test_a_python_reward_that_reads_the_rows_fields_rises_with_no_critic(workers, root, algorithm):
    workers.run(root, "reward", "ppo", settings={"reward.from": "letters.py:wanted_letter", "ppo.algorithm": algorithm})
    rewards = curve(root, "ppo", "reward")
    assert rewards[-1] > rewards[0] + 0.7
    assert set(workers.started) == {"policy", "reference", "sampler"}


@pytest.mark.actors
def test_lora_is_its_own_reference_under_zero_3(workers, root):
    lora = {"lora.rank": 4, "learning_rate": 0.01}
    settings = {f"{stage}.{key}": value for stage in ("ppo", "dpo") for key, value in lora.items()}
    workers.run(root, "ppo", settings={**settings, "roles.policy.zero_stage": 3, "ppo.steps": 5})
    assert "reference" not in workers.started
    assert curve(root, "ppo", "kl")[0] == 0 and curve(root, "ppo", "kl")[-1] > 0.01
    workers.run(root, "rollout", "dpo")
    assert set(workers.started) == {"policy"}
    assert curve(root, "dpo", "loss")[0] == pytest.approx(math.log(2)) and curve(root, "dpo", "loss")[-1] < 0.65


def test_with_rate_zero_nothing_moves_although_the_model_has_dropout(workers, root):
    settings = {"ppo.learning_rate": 0, "ppo.steps": 2, "ppo.temperature": 0.5, "dpo.learning_rate": 0}
    workers.run(root, "ppo", "rollout", "dpo", settings=settings)
    assert curve(root, "ppo", "ratio") == pytest.approx([1, 1], abs=1e-4)
    assert curve(root, "ppo", "kl") == pytest.approx([0, 0], abs=1e-4)
    assert max(curve(root, "ppo", "sampler_gap")) < 1e-4
    losses = curve(root, "dpo", "loss")
    assert losses == pytest.approx([math.log(2)] * len(losses), abs=1e-5)


def test_old_log_probs_stay_fixed_over_a_steps_epochs(workers, root):
    workers.run(root, "ppo", settings={"ppo": {"steps": 1, "minibatches": 1, "epochs": 4, "learning_rate": 0.02}})
    assert curve(root, "ppo", "clipped")[0] > 0.05


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_steps_only_update_gives_what_a_separate_pass_for_old_log_probs_does(workers, root, monkeypatch, algorithm):
    def results():
        workers.run(root, "ppo", settings={"ppo": {"steps": 3, "minibatches": 1, "algorithm": algorithm}})
        names = ["kl", "entropy", "reward", "policy_loss", *["value_loss"] * (algorithm == "ppo")]
        return [x for name in names for x in curve(root, "ppo", name)]

    alone = results()
    assert 0 < max(curve(root, "ppo", "sampler_gap")) < 1e-4 and curve(root, "ppo", "kl")[-1] != 0
    monkeypatch.setattr(updates, "updates_once", lambda ppo, step: False)
    assert alone == pytest.approx(results(), abs=1e-3)


@pytest.mark.parametrize("minibatches", [1, 2])
def test_a_sampler_that_is_not_updated_stops_the_run(workers, root, monkeypatch, minibatches):
    monkeypatch.setattr(RemoteSampler, "load_weights", lambda self, source: None)
    with pytest.raises(RunError, match="sampler is stale"):
        workers.run(root, "ppo", settings={"ppo.minibatches": minibatches})
    assert not (root / "models/ppo").exists()


@pytest.mark.skipif(ON_GPU, reason="the kernels are for a CPU")
@pytest.mark.actors
def test_ppo_in_bf16_runs_alike_without_a_compiler_and_says_why_it_is_slower(workers, root):
    def run(compiler):
        try:
            with workers.environment("CXX", compiler):
                events = workers.run(root, "ppo", settings={"precision": "bf16", "ppo.steps": 2})
        finally:
            for group in workers.groups.values():
                group.call("rlhf_core.modeling.cpu.library:build_error.cache_clear", turn=False).result()
        assert max(curve(root, "ppo", "sampler_gap")) < 0.02
        return [e["text"] for e in events if "kernels" in e.get("text", "")], curve(root, "ppo", "entropy")[0]

    (none, entropy), ((warning,), slower) = run("g++"), run("no-such-compiler")
    assert not none and "no-such-compiler" in warning and slower == pytest.approx(entropy, rel=0.1)


def test_ppos_options(workers, root):
    options = {"steps": 5, "critic_warmup_steps": 2, "ptx_coef": 0.5, "ptx_batch_size": 3, "ema_decay": 0.9}
    workers.run(
        root, "ppo", settings={"ppo": {**options, "kl_target": 100, "kl_horizon": 32, "normalise_reward": True}}
    )
    assert curve(root, "ppo", "kl")[:3] == pytest.approx([0, 0, 0], abs=1e-4)
    assert curve(root, "ppo", "policy_loss")[:2] == [None, None]
    assert curve(root, "ppo", "ptx_loss")[4] < curve(root, "ppo", "ptx_loss")[2] - 0.5
    assert curve(root, "ppo", "kl_coef") == pytest.approx([0.02 * 0.8**step for step in range(5)])
    start, average, last = (weights(root / "models" / name)["model.norm.weight"] for name in ("sft", "ppo/ema", "ppo"))
    assert 0 < (average - start).norm() < 0.5 * (last - start).norm()


def test_the_penalty_for_a_missing_eos_teaches_the_model_to_stop(workers, root):
    (root / "flat.py").write_text("def reward(completions):\n    return [100.0] * len(completions)\n")
    ppo = {"algorithm": "rloo", "max_new_tokens": 6, "missing_eos_penalty": 1, "temperature": 2.0, "reward_clip": 1}
    workers.run(root, "reward", "ppo", settings={"reward.from": "flat.py:reward", "ppo": ppo})
    finished = curve(root, "ppo", "finished")
    assert finished[-1] > finished[0] + 0.2


def test_a_round_of_dpo_raises_the_judge(workers, root):
    workers.run(root, "rollout", "dpo", "evaluate_dpo")
    rollout = metrics(root, "rollout")
    assert rollout["worst"] < rollout["reward"] < rollout["best"]
    assert rollout["pairs"] + rollout["ties"] == 48
    assert gain(root, "dpo") > 0.1


def test_rollout_pairs_the_best_with_the_worst_and_follows_the_round_and_seed(workers, root):
    def pairs(**settings):
        workers.run(root, "rollout", settings=settings)
        data = PreparedSplit(root / "data/rollout/pairs", "train")
        return [record.group for record in data.take(range(len(data)))]

    workers.run(root, "reward", settings={"reward.from": "letters.py:wanted_letter"})
    first, b = pairs(), tiny_tokenizer().convert_tokens_to_ids("b")
    assert all(group.answers[0].count(b) > group.answers[1].count(b) for group in first)
    assert pairs(**{"roles.sampler.batch_size": 12}) == first
    shutil.copytree(root / "data/rollout/pairs", root / "rounds/round-0001")
    (root / "data/round.yaml").write_text("round: {number: 2, parent: models/sft}")
    second = pairs()
    assert not {tuple(group.prompt) for group in first} & {tuple(group.prompt) for group in second}
    assert pairs(seed=1) != second


def test_each_sample_has_a_seed_of_its_own(trained):
    records = PreparedSplit(trained / "data/prepared/prompts", "train").take([0, 0])
    keys = [(0, 1, 1), (0, 1, 2), (1, 1, 1)]
    seeds = [seed for key in keys for request in requests_for(records, 0, 4, *key) for seed in request.seeds]
    assert len(set(seeds)) == 24


@pytest.mark.parametrize("loss", ["dpo", "ipo", "simpo", "orpo", "best_of_n"])
def test_offline_dpo_needs_no_reward_model(workers, root, loss):
    dpo = {"pairs": "data/prepared/preference", "loss": loss, "max_steps": 12, "beta": 2 if loss == "simpo" else 0.1}
    workers.run(root, "reward", "ppo", "evaluate_ppo", "rollout", "dpo", settings={"reward.from": "none", "dpo": dpo})
    assert ("reference" in workers.started) == (loss in ("dpo", "ipo"))
    assert all(metrics(root, stage) == {"skipped": True} for stage in ("ppo", "evaluate_ppo", "rollout"))
    workers.run(root, "evaluate_dpo")
    assert metrics(root, "evaluate_dpo")["reward"] is None and gain(root, "dpo") > 0.1


def test_existing_models_need_neither_data_nor_training(workers, trained, root):
    for kind in ("sft", "preference"):
        (root / "data/raw" / kind / "rows.jsonl").unlink()
    with pytest.raises(InputError, match=r"data/raw/sft.*sft\.from"):
        workers.run(root, "prepare", "sft")
    given = {f"{name}.from": str(trained / "models" / name) for name in ("sft", "reward")}
    workers.started = {}
    workers.run(root, "prepare", "sft", "reward", settings={**given, "model.name": "/nowhere", "ppo.steps": 1})
    assert not workers.started
    for name in ("sft", "reward"):
        torch.testing.assert_close(weights(root / "models" / name), weights(trained / "models" / name), atol=0, rtol=0)
    workers.run(root, "ppo")
    assert abs(curve(root, "ppo", "reward")[0]) < 0.6  # the stored normalisation came along


def test_a_chat_model_stops_at_its_end_of_turn_token_after_export(workers, tmp_path):
    root = make_workspace(tmp_path / "workspace", tokenizer=tiny_tokenizer(chat=True))
    workers.run(root, "prepare", "sft")
    tokenizer = AutoTokenizer.from_pretrained(root / "models/sft")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "7:"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModelForCausalLM.from_pretrained(root / "models/sft").generate(**inputs, max_new_tokens=30)
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
    assert answer.endswith(TURN_END) and answer.count(TURN_END) == 1


@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_nan_stops_the_stage_before_anything_is_published(workers, root, stage):
    before = weights(root / "models/sft")
    with pytest.raises(RunError, match="NaN"):
        workers.run(root, stage, settings={f"{stage}.learning_rate": 1e30})
    torch.testing.assert_close(weights(root / "models/sft"), before, atol=0, rtol=0)
    assert not (root / "models/ppo").exists()


@pytest.mark.parametrize("edited", ["params.yaml", "data/links/model"])
def test_an_input_that_is_edited_during_the_stage_labels_no_model(workers, root, tmp_path, edited):
    workers.run(root, settings={"model.name": str(save_model(tmp_path / "model")), "sft.max_steps": 2})
    before = json.loads((root / "models/sft/rlhf.json").read_text())

    def edit(event):
        if event.get("name") == "exporting" and edited == "params.yaml":
            (root / edited).write_text((root / edited).read_text().replace("max_steps: 2", "max_steps: 3"))
        elif event.get("name") == "exporting":
            (tmp_path / "model/notes.txt").write_text("new")

    with pytest.raises(RunError, match=f"{edited} changed while sft ran"):
        workers.run(root, "sft", listener=edit)
    assert json.loads((root / "models/sft/rlhf.json").read_text()) == before


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_goes_through_the_stages(workers, root, tmp_path, architecture):
    model = save_model(tmp_path / "model", architecture)
    steps = {"sft.max_steps": 1, "reward.max_steps": 1, "ppo.steps": 2, "ppo.rollout_batch_size": 4}
    workers.run(root, "sft", "reward", "ppo", settings={"model.name": str(model), **steps})
    for name, auto_class in (("reward", AutoModelForSequenceClassification), ("ppo", AutoModelForCausalLM)):
        loaded, info = auto_class.from_pretrained(root / "models" / name, output_loading_info=True)
        assert loaded.config.model_type == architecture and not info["missing_keys"] and not info["unexpected_keys"]
    assert curve(root, "ppo", "kl")[1] != 0


def test_an_encoder_is_refused_as_a_policy(workers, root, tmp_path):
    (save_model(tmp_path / "model") / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="bert, is not a causal language model"):
        workers.run(root, "sft", settings={"model.name": str(tmp_path / "model")})
