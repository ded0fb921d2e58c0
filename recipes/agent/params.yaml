# GRPO on the calculator's word problems, played by agent.py, a plain script that uses the `openai` package.
# It suits two CPU cores. Run it with `pip install openai`, and then `rlhf run evaluate_ppo`.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: template.jinja}
precision: fp32  # bf16 rounds away much of what so few small steps change
data: {held_out: 0.15, max_length: 256}
sft: {batch_size: 8, epochs: 1, learning_rate: 5.0e-5}
reward: {from: none}
ppo:
  algorithm: grpo
  agent: [python, agent.py]
  max_turns: 2
  max_turn_tokens: 28
  max_new_tokens: 96
  steps: 12
  rollout_batch_size: 48
  samples_per_prompt: 6
  minibatches: 1
  learning_rate: 2.0e-5
  warmup: 0
  kl_coef: 0.02
evaluate: {prompts: 128}
