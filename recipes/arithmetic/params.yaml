# GRPO with a verifiable reward, for two CPU cores. make_data.py writes the questions.
# Run it with `rlhf run evaluate_ppo`.
data: {held_out: 0.15}
sft: {from: HuggingFaceTB/SmolLM2-135M-Instruct}
reward: {from: "rlhf_core.rewards.answers:exact_answer"}
ppo:
  algorithm: grpo
  steps: 14
  rollout_batch_size: 64
  samples_per_prompt: 8
  minibatches: 1
  max_new_tokens: 16
  learning_rate: 2.0e-5
  warmup: 0
  kl_coef: 0.02
evaluate: {prompts: 256}
