"""Each tool's command gives settings that describe the same job."""

import json

import pytest

from rlhf_core.config.files import build_settings
from rlhf_core.errors import InputError
from rlhf_core.importers.translation import translate

RAY_PPO = "python -m openrlhf.cli.train_ppo_ray --pretrain org/policy --reward_pretrain org/reward "
FACTORY = "llamafactory-cli train --model_name_or_path org/base "


def imported(text, files=None, **options):
    translation = translate(text, read=(files or {}).get, **options)
    settings = build_settings(translation.changes)
    return settings.params, settings.cluster, translation


def reasons(translation):
    return {each.flag: each.reason for each in translation.dropped}


def test_openrlhf_ppo_on_ray():
    params, cluster, translation = imported(
        """ray job submit --address=http://head:8265 -- python3 -m openrlhf.cli.train_ppo_ray \\
        --pretrain org/policy --reward_pretrain org/reward --bf16 --zero_stage 3 --adam_offload --ref_reward_offload \\
        --actor_num_nodes 2 --actor_num_gpus_per_node 4 --critic_num_gpus_per_node 2 --ref_num_gpus_per_node 1 \\
        --vllm_num_engines 3 --vllm_tensor_parallel_size 2 --gradient_checkpointing \\
        --rollout_batch_size 100 --n_samples_per_prompt 4 --train_batch_size 80 --max_samples 1e3 --num_episodes 2 \\
        --micro_train_batch_size 2 --micro_rollout_batch_size 5 --prompt_max_len 700 --generate_max_len 300 \\
        --prompt_data org/prompts@en,local.jsonl --prompt_data_probs 0.75,0.25 --input_key question \\
        --pretrain_data /data/text --reward_clip_range -3 3 --top_p 0.9 --a_forks_own_flag 1"""
    )
    roles, ppo = cluster.roles, params.ppo
    assert (translation.tool, translation.stage, params.precision) == ("OpenRLHF", "ppo", "bf16")
    assert (params.sft.from_, params.reward.from_) == ("org/policy", "org/reward")
    assert [role.devices for _, role in roles] == [8, 2, 1, 8, 1, 6]
    assert (roles.policy.zero_stage, roles.policy.offload, roles.reward.offload) == (3, ("optimizer",), ("parameters",))
    assert (roles.critic.micro_batch_tokens, roles.reference.micro_batch_tokens) == (2000, 5000)
    assert roles.critic.gradient_checkpointing
    assert (params.data.max_length, params.data.prompt_limit, ppo.max_new_tokens) == (1000, 700, 300)
    assert (ppo.rollout_batch_size, ppo.minibatches, ppo.steps, ppo.reward_clip) == (400, 5, 20, 3)
    assert (ppo.ptx_coef, ppo.ptx_batch_size) == (0.05, 80)
    assert [(each.kind, each.path, each.weight, each.columns.prompt) for each in params.data.sources] == [
        ("prompts", "hf://datasets/org/prompts/en", 0.75, ("question",)),
        ("prompts", "local.jsonl", 0.25, ("question",)),
        ("pretrain", "/data/text", None, ()),
    ]
    assert list(reasons(translation)) == ["--address", "--top_p", "--a_forks_own_flag"]
    assert reasons(translation)["--a_forks_own_flag"] is None


def test_dotted_flags_mean_what_flat_ones_do():
    flat = RAY_PPO + (
        "--bf16 --zero_stage 3 --adam_offload --gradient_checkpointing --actor_num_gpus_per_node 4 --lora_rank 16 "
        "--colocate_all_models --vllm_num_engines 2 --vllm_enable_sleep --deepspeed_enable_sleep --init_kl_coef 0.05 "
        "--micro_train_batch_size 2 --micro_rollout_batch_size 4 --prompt_max_len 3072 --generate_max_len 1024 "
        "--actor_learning_rate 3e-7 --advantage_estimator rloo --n_samples_per_prompt 4 --prompt_data p.jsonl"
    )
    dotted = (
        "python -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path org/policy --reward.model_name_or_path "
        "org/reward --ds.param_dtype bf16 --ds.zero_stage 3 --ds.adam_offload --actor.gradient_checkpointing_enable "
        "--actor.num_gpus_per_node 4 --ds.lora.rank 16 --train.colocate_all --vllm.num_engines 2 --vllm.enable_sleep "
        "--ds.enable_sleep --algo.kl.init_coef 0.05 --train.micro_batch_size 2 --rollout.micro_batch_size 4 "
        "--data.max_len 4096 --rollout.max_new_tokens 1024 --actor.adam.lr 3e-7 --algo.advantage.estimator rloo "
        "--rollout.n_samples_per_prompt 4 --data.prompt_dataset p.jsonl"
    )
    assert translate(dotted).changes == translate(flat).changes
    assert translate(dotted).dropped == translate(flat).dropped == ()


@pytest.mark.parametrize(
    ("flags", "placement", "pools"),
    [
        ("--vllm_num_engines 1", "apart", {}),
        ("--vllm_num_engines 1 --colocate_all_models", "shared", {}),
        ("--vllm_num_engines 1 --colocate_actor_ref --colocate_critic_reward", "paired", {}),
        ("--vllm_num_engines 1 --colocate_actor_ref", "apart", {"policy": "policy", "reference": "policy"}),
        ("--vllm_num_engines 1 --colocate_critic_reward", "apart", {"critic": "critic", "reward": "critic"}),
        ("--vllm_num_engines 0", "apart", {"policy": "policy", "sampler": "policy"}),
        (
            "--vllm_num_engines 1 --colocate_all_models --async_train",
            "apart",
            dict.fromkeys(["policy", "critic", "reference", "reward"], "policy"),
        ),
    ],
)
def test_openrlhf_placement(flags, placement, pools):
    _, cluster, _ = imported(RAY_PPO + flags)
    assert cluster.placement == placement
    assert {name: role.pool for name, role in cluster.roles if role.pool} == pools


def test_openrlhf_grpo_with_a_function_has_no_critic_or_reward_model():
    params, cluster, translation = imported(
        RAY_PPO + "--advantage_estimator group_norm --n_samples_per_prompt 8 --critic_num_gpus_per_node 8 "
        "--remote_rm_url http://scorer:5000/score,checks.py --use_dynamic_batch --train_max_tokens_per_gpu 9000"
    )
    assert (params.ppo.algorithm, params.reward.from_) == ("grpo", "http://scorer:5000/score")
    assert params.scoring.extra[0].source == "checks.py:reward_func"
    assert (cluster.roles.critic.workers, cluster.roles.reward.workers) == ("auto", "auto")
    assert cluster.roles.policy.micro_batch_tokens == 9000
    assert set(reasons(translation)) == {"--critic_num_gpus_per_node", "--reward_pretrain"}


def test_openrlhf_ppo_without_ray_shares_the_launchers_devices():
    _, cluster, _ = imported(
        "deepspeed --include localhost:0,1,2 examples/train_ppo.py --pretrain m --reward_pretrain r"
    )
    assert (cluster.placement, cluster.roles.sampler.engine) == ("shared", "builtin")
    assert {role.workers for name, role in cluster.roles if name != "teacher"} == {3}


def test_openrlhf_sft_in_a_here_document():
    params, cluster, translation = imported(
        """set -x
read -r -d '' training_commands <<EOF
openrlhf.cli.train_sft --pretrain org/base --dataset org/chats --input_key q --output_key a \\
  --max_len 1000 --micro_train_batch_size 3 --train_batch_size 48 --lora_rank 4 --target_modules q_proj v_proj
EOF
if [[ ${1} != "slurm" ]]; then
    deepspeed --module $training_commands
fi""",
        gpus=4,
    )
    policy, sft, columns = cluster.roles.policy, params.sft, params.data.sources[0].columns
    assert (translation.stage, params.model.name, sft.from_) == ("sft", "org/base", None)
    assert (sft.batch_size, sft.epochs, sft.learning_rate) == (48, 2, 5e-6)
    assert (sft.lora.rank, sft.lora.alpha, sft.lora.targets) == (4, 16, ("q_proj", "v_proj"))
    assert (policy.workers, policy.zero_stage, policy.micro_batch_tokens) == (4, 2, 3000)
    assert (columns.prompt, columns.answer) == (("q",), "a")


def test_openrlhf_inside_a_slurm_job():
    params, cluster, translation = imported(
        r"""hosts=( $(scontrol show hostnames) )
for ((n = 1; n < SLURM_NNODES; n++)); do
  srun -w "${hosts[$n]}" ray start --block &>> $LOG &
done
srun -w "${hosts[0]}" bash -c "cd /code \
  && ray job submit --runtime-env-json='{\"working_dir\": \".\"}' -- python3 examples/train_ppo_ray.py \
  --pretrain org/policy --actor_num_gpus_per_node 4 --use_wandb {your_token}" &>> $LOG"""
    )
    assert (params.sft.from_, cluster.roles.policy.workers) == ("org/policy", 4)
    assert list(reasons(translation)) == ["--runtime-env-json", "--use_wandb"]


def test_openrlhf_dpo_is_offline_and_drops_what_had_no_effect():
    params, cluster, translation = imported(
        "deepspeed --num_gpus 2 --module openrlhf.cli.train_dpo --pretrain org/sft --ipo --label_smoothing 0.1 "
        "--beta 0.3 --ref_offload --micro_train_batch_size 2 --max_len 100"
    )
    assert (params.sft.from_, params.reward.from_, params.dpo.pairs) == ("org/sft", "none", "data/prepared/preference")
    assert (params.dpo.loss, params.dpo.beta) == ("ipo", 0.3)
    assert (cluster.roles.reference.workers, cluster.roles.policy.micro_batch_tokens) == (2, 400)
    assert set(reasons(translation)) == {"--label_smoothing", "--ref_offload"}


FACTORY_YAML = """### model
model_name_or_path: org/base
stage: dpo
do_train: true
finetuning_type: lora
lora_target: all
pref_loss: simpo
pref_beta: 2.0
deepspeed: configs/engine.json
dataset: pairs
template: llama3
cutoff_len: 1000
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
learning_rate: 5e-6
num_train_epochs: 2.5
val_size: 0.05
bf16: true
resume_from_checkpoint: null
"""
FACTORY_FILES = {
    "job.yaml": FACTORY_YAML,
    "configs/engine.json": json.dumps({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}),
    "data/dataset_info.json": json.dumps(
        {"pairs": {"file_name": "p.json", "columns": {"messages": "talk", "chosen": "good", "rejected": "bad"}}}
    ),
}


def test_llama_factory_yaml_and_the_files_that_it_names():
    params, cluster, translation = imported(FACTORY_YAML, FACTORY_FILES, gpus=4)
    dpo, policy, (source,) = params.dpo, cluster.roles.policy, params.data.sources
    assert (dpo.loss, dpo.beta, dpo.batch_size, dpo.epochs, dpo.learning_rate) == ("simpo", 2, 64, 3, 5e-6)
    assert (dpo.lora.rank, dpo.lora.targets, dpo.schedule, params.data.held_out) == (8, (), "linear", 0.05)
    assert (policy.zero_stage, policy.offload, policy.micro_batch_tokens) == (3, ("optimizer",), 4000)
    assert policy.gradient_checkpointing
    assert (source.path, source.columns.prompt, source.columns.chosen) == ("data/p.json", ("talk",), "good")
    assert list(reasons(translation)) == ["template"]


def test_llama_factory_command_overrides_its_yaml():
    script = "CUDA_VISIBLE_DEVICES=0,1 NNODES=2 llamafactory-cli train job.yaml learning_rate=1e-4"
    params, cluster, _ = imported(script, FACTORY_FILES)
    assert (params.dpo.learning_rate, params.dpo.batch_size, cluster.roles.policy.workers) == (1e-4, 64, 4)


def test_llama_factory_yaml_that_the_script_writes():
    script = "LR=3e-5\ncat > $TMP/a.yaml <<EOF\nmodel_name_or_path: $M\nlearning_rate: $LR\nEOF\nlmf train $TMP/a.yaml"
    params, _, _ = imported(script)
    assert (params.model.name, params.sft.learning_rate) == ("<M>", 3e-5)


def test_llama_factory_under_accelerate():
    files = {"acc.yaml": "num_processes: 6\nmixed_precision: fp16\ndeepspeed_config: {zero_stage: 2}"}
    params, cluster, translation = imported(
        "accelerate launch --config_file acc.yaml src/train_bash.py --stage rm --do_train True "
        "--model_name_or_path org/base --finetuning_type full --per_device_train_batch_size 1 --dataset unknown "
        "--max_steps 200 --warmup_steps 20",
        files,
    )
    reward = params.reward
    assert (reward.batch_size, reward.lora.rank, reward.max_steps, reward.warmup) == (6, 0, 200, 0.1)
    assert (params.precision, params.data.max_length, cluster.roles.policy.zero_stage) == ("fp16", 1024, 2)
    assert "dataset_info.json" in reasons(translation)["--dataset"]


def test_a_missing_deepspeed_file_is_judged_by_its_name_or_reported():
    _, cluster, translation = imported(FACTORY + "--deepspeed examples/ds_z3_offload_config.json")
    assert (cluster.roles.policy.zero_stage, cluster.roles.policy.offload) == (3, ("optimizer", "parameters"))
    assert any("its name" in note for note in translation.notes)
    assert "not found" in reasons(translate(FACTORY + "--deepspeed ds.json"))["--deepspeed"]


def test_llama_factory_first_ppo_script():
    params, cluster, translation = imported(
        "accelerate launch src/train_ppo.py --do_train --model_name_or_path org/base --checkpoint_dir tuned "
        "--reward_model rm --per_device_train_batch_size 2 --gradient_accumulation_steps 3",
        gpus=4,
    )
    ppo = params.ppo
    assert (translation.tool, params.reward.from_, cluster.placement) == ("LLaMA-Factory", "rm", "shared")
    assert (ppo.rollout_batch_size, ppo.minibatches, ppo.epochs, ppo.kl_target) == (24, 1, 4, 6)
    assert (ppo.lora.rank, ppo.lora.alpha, ppo.lora.targets) == (8, 32, ("q_proj", "v_proj"))
    assert cluster.roles.policy.micro_batch_tokens == 2 * (512 + 512)
    assert "merge" in reasons(translation)["--checkpoint_dir"]


@pytest.mark.parametrize(
    ("script", "origin", "stage"),
    [
        ("deepspeed step1_supervised_finetuning/main.py", "", "sft"),
        ("cd step2_reward_model_finetuning\ndeepspeed main.py", "", "reward"),
        ("deepspeed main.py", "training/step2_reward_model_finetuning/training_scripts/run.sh", "reward"),
        ("deepspeed main.py --num_padding_at_beginning 1", "", "reward"),
        ("deepspeed main.py --zero_stage 2", "", "sft"),
    ],
)
def test_deepspeed_chat_steps_are_told_apart(script, origin, stage):
    translation = translate(script + " --model_name_or_path org/base", origin=origin)
    assert (translation.tool, translation.stage) == ("DeepSpeed-Chat", stage)


def test_deepspeed_chat_reward_model():
    params, cluster, _ = imported(
        "nohup deepspeed --num_nodes 2 --num_gpus 4 step2_reward_model_finetuning/main.py --zero_stage 2 --offload "
        "--model_name_or_path org/base --lora_dim 4 --lora_module_name q_proj,k_proj --only_optimize_lora "
        "--per_device_train_batch_size 3 --gradient_accumulation_steps 2 > log &"
    )
    policy, lora = cluster.roles.policy, params.reward.lora
    assert (params.precision, params.sft.from_, params.reward.from_) == ("fp16", "org/base", None)
    assert (params.reward.batch_size, lora.rank, lora.alpha, lora.targets) == (48, 4, 1, ("q_proj", "k_proj"))
    assert (policy.workers, policy.offload, policy.micro_batch_tokens) == (8, ("optimizer",), 3 * 2 * 512)


def test_deepspeed_chat_ppo():
    params, cluster, translation = imported(
        """#SBATCH --nodes=2
#SBATCH --gres=gpu:a100:2
ACTOR=$1
ZERO=$3
if [ "$ZERO" == "" ]; then ZERO=3; fi
srun deepspeed main.py --actor_model_name_or_path $ACTOR --critic_model_name_or_path org/reward \\
  --actor_zero_stage $ZERO --critic_zero_stage 2 --offload_reference_model --actor_gradient_checkpointing \\
  --per_device_generation_batch_size 8 --per_device_training_batch_size 2 --generation_batches 2 --enable_ema \\
  --actor_lora_dim 16 --actor_lora_module_name decoder.layers. --critic_lora_dim 16 --dtype bf16 \\
  --unsupervised_dataset_name org/text --unsupervised_dataset_config_name small --data_path org/a org/b"""
    )
    roles, ppo = cluster.roles, params.ppo
    assert (params.sft.from_, params.reward.from_, params.precision) == ("<ACTOR>", "org/reward", "bf16")
    assert (ppo.rollout_batch_size, ppo.minibatches, ppo.kl_coef, ppo.ptx_coef) == (64, 8, 0.1, 27.8)
    assert (ppo.lora.rank, ppo.lora.targets, ppo.ema_decay) == (16, (), 0.992)
    assert [role.zero_stage for role in (roles.policy, roles.reference, roles.critic, roles.reward)] == [3, 3, 2, 0]
    assert (roles.reference.offload, roles.critic.gradient_checkpointing) == (("parameters",), False)
    assert [each.kind for each in params.data.sources] == ["prompts", "prompts", "pretrain"]
    assert params.data.sources[-1].subset == "small"
    assert translation.dropped == ()
    assert any("unset: $ZERO" in note for note in translation.notes)


def test_an_unknown_device_count_is_said():
    translation = translate(FACTORY)
    assert translation.changes["roles.policy.workers"] == 1
    assert any("--gpus" in note for note in translation.notes)


def test_one_of_several_commands():
    script = f"{FACTORY} --stage sft\n{FACTORY} --stage rm\n"
    assert [translate(script, command=number).stage for number in (None, 2)] == ["sft", "reward"]
    assert any("Lines 1, 2" in note for note in translate(script).notes)
    with pytest.raises(InputError, match="--command is 3"):
        translate(script, command=3)


def test_open_variables_name_the_settings_that_they_reach():
    translation = translate(FACTORY + '--per_device_train_batch_size $ROWS --run_name ${RUN} --bf16 $MORE "$@"')
    assert {each.name: (each.flags, each.settings) for each in translation.variables} == {
        "ROWS": (("--per_device_train_batch_size",), ("sft.batch_size", "roles.policy.micro_batch_tokens")),
        "RUN": (("--run_name",), ()),
        "MORE": ((), ()),
        "@": ((), ()),
    }


def test_flags_that_a_comment_cuts_off_are_reported():
    translation = translate(FACTORY + "\\\n  # --fp16 \\\n  --bf16 \\\n  --seed 1")
    assert translation.changes["seed"] == 42
    assert list(reasons(translation)) == ["--bf16", "--seed"]
    assert "line 3" in reasons(translation)["--seed"]
