# LoRA on a 7B model. The policy is its own reference, and GRPO needs no critic.
# Put your data into data/raw/sft, preference and prompts, and run `rlhf plan` and then `rlhf run`.
model: {name: Qwen/Qwen2.5-7B-Instruct}
precision: bf16
data: {max_length: 2048, max_prompt_length: 512}
sft: {batch_size: 32, learning_rate: 1.0e-4, lora: {rank: 16}}
reward: {batch_size: 32, learning_rate: 1.0e-4, lora: {rank: 16}}
ppo: {algorithm: grpo, rollout_batch_size: 128, learning_rate: 1.0e-5, lora: {rank: 16}}
rollout: {prompts: 1024, samples_per_prompt: 4}
dpo: {batch_size: 32, learning_rate: 5.0e-6, lora: {rank: 16}}
