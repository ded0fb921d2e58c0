# RL on Qwen3-8B with a checked answer, and 16 answers of up to 32,768 tokens to each prompt.
# Put rows with a `prompt` and an `answer` into data/raw/prompts, and run `rlhf run evaluate_ppo`.
model: {name: Qwen/Qwen3-8B}
precision: bf16
data: {max_length: 2048, max_prompt_length: 1024}
sft: {from: Qwen/Qwen3-8B}
reward: {from: "rlhf_core.rewards.answers:exact_answer"}
ppo:
  algorithm: dapo
  rollout_batch_size: 512
  samples_per_prompt: 16
  max_new_tokens: 32768
  warmup: 0
  validate_every: 10
evaluate: {samples_per_prompt: 4}
