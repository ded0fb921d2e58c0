# Full fine-tuning of Llama-3-70B. The keys that are left out keep their defaults.
# Put your data into data/raw/sft, preference and prompts, and run `rlhf plan` and then `rlhf run`.
model: {name: meta-llama/Meta-Llama-3-70B-Instruct}
precision: bf16
data: {max_length: 4096, max_prompt_length: 1024}
sft: {batch_size: 256, learning_rate: 2.0e-6}
reward: {batch_size: 256, learning_rate: 3.0e-6}
ppo: {rollout_batch_size: 1024, minibatches: 8, max_new_tokens: 1024, learning_rate: 5.0e-7, normalise_reward: true}
rollout: {prompts: 8192, max_new_tokens: 1024}
