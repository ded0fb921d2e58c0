# GRPO on a mix of three tasks, for two CPU cores: a checked answer, a rule of form and a tool.
# Run it with `rlhf run evaluate_ppo`.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: template.jinja}
data: {held_out: 0.15, max_length: 256}
tasks:
  counting:
    prompts: data/raw/prompts/counting.jsonl
    reward: rlhf_core.rewards.answers:exact_answer
    max_new_tokens: 12
  sentences:
    prompts: data/raw/prompts/sentences.jsonl
    reward: form.py:short_sentence
    max_new_tokens: 16
  stories:
    prompts: data/raw/prompts/stories.jsonl
    environment: calculator.py:WordProblem
    max_turns: 3
    max_new_tokens: 56
sft: {batch_size: 8, epochs: 1, learning_rate: 1.0e-4}
ppo:
  algorithm: grpo
  steps: 16
  rollout_batch_size: 72
  samples_per_prompt: 6
  minibatches: 1
  learning_rate: 2.0e-5
  warmup: 0
  kl_coef: 0
evaluate: {prompts: 240}
