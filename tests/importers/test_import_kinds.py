"""An import is the same kind of job as its script, or it is refused by name."""

import pytest

from rlhf_core.config.files import build_settings
from rlhf_core.errors import InputError
from rlhf_core.importers.translation import translate

CHAT = "deepspeed --num_gpus 2 main.py --model_name_or_path m --zero_stage 2 --deepspeed "
CHAT_RL = "deepspeed main.py --actor_model_name_or_path m "
FACTORY = "model_name_or_path: m\nstage: dpo\n"
OPENRLHF = "python -m openrlhf.cli.train_{} --pretrain m "
V1 = """model: org/base
train_dataset: chats.jsonl
peft_config: {name: lora, r: 4}
cutoff_len: 640
micro_batch_size: 2
learning_rate: 3.0e-5
max_steps: 7
dist_config: {name: deepspeed, config_file: zero.json}
"""
FILES = {
    "zero.json": '{"zero_optimization": {"stage": 2}}',
    "job.yaml": V1,
    "sets.yaml": "demo: {path: org/votes, split: train_prefs, size: 50, converter: pair}",
}


def imported(text, origin="run.sh"):
    translation = translate(text, origin=origin, read=FILES.get)
    settings = build_settings(translation.changes)
    return settings.params, settings.cluster, translation


def test_deepspeed_chats_dpo_step():
    script = CHAT + "--data_path example/pairs --learning_rate 2e-6 --per_device_train_batch_size 3 --max_seq_len 384"
    params, cluster, translation = imported(script, "step2_dpo_finetuning/run.sh")
    assert (translation.stage, params.dpo.pairs, params.sft.from_) == ("dpo", "data/prepared/preference", "m")
    assert (params.dpo.learning_rate, params.dpo.batch_size, params.dpo.beta) == (2e-6, 6, 0.1)
    assert (params.data.sources[0].kind, cluster.roles.reference.workers) == ("preference", 2)


def test_llama_factorys_v1_format():
    params, cluster, translation = imported(V1, "factory_v1.yaml")
    assert (translation.tool, translation.stage, translation.dropped) == ("LLaMA-Factory", "sft", ())
    assert (params.sft.lora.rank, params.sft.learning_rate, params.sft.max_steps) == (4, 3e-5, 7)
    assert (params.data.max_length, params.sft.batch_size, cluster.roles.policy.zero_stage) == (640, 2, 2)
    assert params.data.sources[0].path == "chats.jsonl"


def test_a_v1_command_with_overrides():
    overrides = "peft_config.r=2 train_dataset=sets.yaml pref_beta=0.3 global_batch_size=16"
    params, _, _ = imported(f"USE_V1=1 llamafactory-cli dpo job.yaml {overrides}")
    assert (params.dpo.lora.rank, params.dpo.beta, params.dpo.batch_size) == (2, 0.3, 16)
    (source,) = params.data.sources
    assert (source.path, source.split, source.max_samples) == ("hf://datasets/org/votes", "train_prefs", 50)


@pytest.mark.parametrize(
    ("text", "origin", "stage"),
    [
        (CHAT + "--beta 0.2", "run.sh", "dpo"),
        (CHAT + "--num_padding_at_beginning 1", "/a/step2_dpo_finetuning/scripts/run.sh", "dpo"),
        (CHAT.replace("main.py", "../step2_dpo_finetuning/main.py"), "step1_supervised_finetuning/run.sh", "dpo"),
        (CHAT.replace("main.py", "main_dpo.py"), "step2_reward_model_finetuning/run.sh", "dpo"),
        (CHAT, "step2_rm/run.sh", "reward"),
        (V1 + "model_class: cls", "job.yaml", "reward"),
        (V1 + "pref_loss: simpo", "job.yaml", "dpo"),
        ("lmf rm job.yaml", "run.sh", "reward"),
        ("torchrun src/llamafactory/v1/trainers/dpo_trainer.py job.yaml", "run.sh", "dpo"),
        ('{"stage": "rm", "model_name_or_path": "m"}', "job.json", "reward"),
        ("Command: " + CHAT, "run.sh", "sft"),
    ],
)
def test_the_kind_of_job_is_found(text, origin, stage):
    assert imported(text, origin)[2].stage == stage


@pytest.mark.parametrize(
    ("text", "origin", "named"),
    [
        ("model_name_or_path: m\ndataset_name: a/b\nbeta: 0.3\nuse_peft: true\nlora_r: 4", "trl_dpo.yaml", "TRL"),
        ("trl dpo --config job.yaml", "run.sh", "TRL"),
        ("accelerate launch examples/scripts/kto.py --model_name_or_path m", "run.sh", "TRL"),
        ("python src/train.py --model_name_or_path m --dataset_name a/b", "run.sh", "TRL"),
        ("python dpo.py --model_name_or_path m --zero_stage 2 --use_peft", "run.sh", "TRL"),
        ("base_model: m\nrl: dpo\ndatasets: [{path: a}]", "job.yaml", "axolotl"),
        ("accelerate launch -m axolotl.cli.train job.yaml", "run.sh", "axolotl"),
        ("NPROC_PER_NODE=2 swift rlhf --rlhf_type dpo --model m", "run.sh", "ms-swift"),
        ("model: m\ndataset: a", "job.yaml", "ms-swift"),
        ("python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=m", "run.sh", "verl"),
        ("data: {train_files: a}\nactor_rollout_ref: {model: {path: m}}", "job.yaml", "verl"),
        ("model_name_or_path: m\nbeta: 0.1", "job.yaml", "`beta` points to another"),
        ("model_name_or_path: m\nlearning_rate: 0.1", "grpo.yaml", "`grpo` points to another"),
        ("python train_kto.py --model_name_or_path m --do_train --cutoff_len 9", "run.sh", "`kto` points to another"),
        (CHAT + "--beta 0.1", "step2_kto_finetuning/run.sh", "step2_kto_finetuning has no counterpart"),
        (CHAT + "--beta 0.1", "run_orpo.sh", "points to another"),
        (CHAT + "--beta 0.1", "step1_supervised_finetuning/run.sh", "flags of DPO"),
        ("python -m openrlhf.cli.train_ppo_ray --pretrain a/b --agent_func_path a.py", "run.sh", "in ppo.agent"),
        (CHAT, "step4_something/run.sh", "step4_something has no counterpart"),
        (CHAT, "run_reward.sh", "`reward` points to another"),
        (CHAT_RL, "step3_remax/run.sh", "step3_remax has no counterpart"),
        (CHAT_RL + "--reward_model_name_or_path r", "step3_rlhf_finetuning/run.sh", "no critic"),
        (FACTORY + "pref_loss: hinge", "job.yaml", "loss hinge has no counterpart"),
        (FACTORY + "pref_bco_weight: 0.2", "job.yaml", "BCO loss"),
        (FACTORY + "finetuning_type: freeze", "job.yaml", "freeze has no counterpart"),
        ("model_name_or_path: m\nstage: sft\nuse_dft_loss: true", "job.yaml", "DFT loss"),
        ("lmf train --model_name_or_path m --stage $STAGE", "run.sh", r"depends on \$STAGE"),
        ("lmf kto job.yaml", "run.sh", "command kto has no counterpart"),
        (V1, "train_lora_dpo.yaml", "`dpo` points to another"),
        (V1.replace("chats.jsonl", "sets.yaml"), "job.yaml", "its data is pairs"),
        (V1.replace("name: lora", "name: freeze"), "job.yaml", "freeze has no counterpart"),
        (OPENRLHF.format("sft") + "--pretrain_mode", "run.sh", "plain text"),
        (OPENRLHF.format("ppo_ray") + "--actor.policy_loss_type gspo", "run.sh", "another policy loss"),
    ],
)
def test_another_kind_of_job_is_refused_by_name(text, origin, named):
    with pytest.raises(InputError, match=named):
        imported(text, origin)


@pytest.mark.parametrize(
    ("text", "quantize"),
    [
        (FACTORY + "quantization_bit: 4\nuse_dft_loss: false", "nf4"),
        (FACTORY + "quantization_bit: 8", None),
        (V1 + "pref_beta: 0.1\nquant_config: {name: bnb, quantization_bit: 4}", "nf4"),
        (OPENRLHF.format("dpo") + "--load_in_4bit --lora_rank 8", "nf4"),
        (OPENRLHF.format("dpo") + "--load_in_4bit", None),
    ],
)
def test_four_bit_weights_are_imported(text, quantize):
    params, _, translation = imported(text)
    assert params.dpo.lora.quantize == quantize
    assert any("bit" in each.flag for each in translation.dropped) == (quantize is None)


def test_thinking_and_the_label_are_imported():
    assert imported(FACTORY + "enable_thinking: false")[0].model.template_args == {"enable_thinking": False}
    params, _, _ = imported(OPENRLHF.format("ppo_ray") + "--prompt_data a.jsonl --label_key gold")
    assert params.data.sources[0].columns.answer == "gold"
