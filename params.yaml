# What is computed. DVC tracks these settings: a change reruns the stages that use it.
format: 3                           # The workspace's format, which `rlhf upgrade` raises
seed: 0                             # Seeds data order, new weights and sampling
precision: auto                     # `bf16`, `fp16` or `fp32`; `auto` is bf16 where that is fast
model:
  name: HuggingFaceTB/SmolLM2-135M  # The base model: a hub name or folder
  revision: main                    # A hub model's branch, tag or commit; a branch is pinned
  chat_template: null               # A Jinja file that replaces the model's template
  template_args: {}                 # Chat template variables: `{enable_thinking: true}`
data:
  max_length: 512                   # Maximum tokens in prompt plus answer; questions are never cut
  max_prompt_length: null           # Maximum tokens in a prompt to answer; null is half of `max_length`
  held_out: 0.1                     # Share of prompts that training never sees
  max_samples: null                 # Maximum distinct rows per kind, held-out ones included
  deduplicate: true                 # Keep only the first of identical rows
  bad_rows: error                   # On a malformed row, `error` stops; `drop` skips and counts it
  max_dropped: 0.2                  # Share of a kind's rows that may be unusable or too long
  sources: []                       # More data, and column mappings: `{kind: ..., path: ...}`
tasks: {}                           # A mix of tasks: `NAME: {prompts: ..., reward: ...}`
sft:
  learning_rate: 0.0001             # Peak learning rate of AdamW
  schedule: cosine                  # Decay after the warm-up
  warmup: 0.03                      # Share of steps that warm up
  weight_decay: 0.0                 # Weight decay, on matrices only
  max_grad_norm: 1.0                # Gradient clipping; 0 turns it off
  balance_coef: 0.001               # Weight of the mixture-of-experts balance loss
  lora:
    rank: 0                         # LoRA rank; 0 trains every weight
    alpha: null                     # LoRA alpha; null is twice the rank
    targets: []                     # Modules to adapt; empty is every linear layer but the head
    quantize: null                  # `nf4` stores frozen weights in 4 bits (QLoRA)
  batch_size: 32                    # Rows per optimiser step, over all workers
  epochs: 1                         # Passes over the data
  max_steps: null                   # Stop early, after this many steps
  from: null                        # Use this model, and skip SFT
reward:
  learning_rate: 0.00015            # Peak learning rate of AdamW
  schedule: cosine                  # Decay after the warm-up
  warmup: 0.1                       # Share of steps that warm up
  weight_decay: 0.0                 # Weight decay, on matrices only
  max_grad_norm: 1.0                # Gradient clipping; 0 turns it off
  balance_coef: 0.001               # Weight of the mixture-of-experts balance loss
  lora:
    rank: 0                         # LoRA rank; 0 trains every weight
    alpha: null                     # LoRA alpha; null is twice the rank
    targets: []                     # Modules to adapt; empty is every linear layer but the head
    quantize: null                  # `nf4` stores frozen weights in 4 bits (QLoRA)
  batch_size: 16                    # Rows per optimiser step, over all workers
  epochs: 1                         # Passes over the data
  max_steps: null                   # Stop early, after this many steps
  from: null                        # Use this reward: a model, `file.py:function`, `module:function`, a URL, a judge's YAML or `none`
  eval_pairs: 2000                  # Maximum held-out pairs for measuring accuracy
scoring:
  weight: 1.0                       # Weight of the `reward` stage's reward, or a task's own
  extra: []                         # More rewards to add: `{source: ..., weight: ...}`
ppo:
  learning_rate: 0.0001             # The policy's peak learning rate
  schedule: constant                # Decay after the warm-up
  warmup: 0.03                      # Share of steps that warm up
  weight_decay: 0.0                 # Weight decay, on matrices only
  max_grad_norm: 1.0                # Gradient clipping; 0 turns it off
  balance_coef: 0.001               # Weight of the mixture-of-experts balance loss
  lora:
    rank: 0                         # LoRA rank; 0 trains every weight
    alpha: null                     # LoRA alpha; null is twice the rank
    targets: []                     # Modules to adapt; empty is every linear layer but the head
    quantize: null                  # `nf4` stores frozen weights in 4 bits (QLoRA)
  algorithm: ppo                    # A built-in RL algorithm
  start: sft                        # The initial policy and KL reference: `sft`, `dpo`, `champion` or any model
  teacher: null                     # The model that `distill` learns from
  environment: null                 # Your `file.py:Class` for multi-turn episodes
  agent: null                       # Your agent's command, run for each episode: `[python, agent.py]`
  max_turns: 8                      # Maximum policy turns per episode
  max_turn_tokens: null             # Maximum tokens per turn of an episode
  max_staleness: 0                  # Steps that sampling and scoring run ahead of learning
  loss: null                        # Your `file.py:function` to replace the loss
  advantage: null                   # Your `file.py:function` to replace the advantage
  steps: 18                         # RL steps; each samples, then learns
  extend: auto                      # After raising `steps`, `continue` or `restart`; `auto` continues unless the rate decays
  rollout_batch_size: 64            # Answers sampled per step
  curriculum: none                  # `difficulty` draws most the prompts that are sometimes solved; `none` draws all alike
  samples_per_prompt: null          # Answers per prompt; null follows the algorithm
  max_new_tokens: 24                # Maximum tokens per answer, or per episode with observations
  temperature: 1.0                  # Temperature for sampling and for log-probs
  epochs: 1                         # Passes over each step's answers
  minibatches: 2                    # Optimiser steps per pass
  clip: 0.2                         # Clip range of the probability ratio
  clip_low: null                    # Range below 1; null follows the algorithm, then `clip`
  clip_high: null                   # Range above 1; null follows the algorithm, then `clip`
  averaging: null                   # What the loss averages over; null follows the algorithm
  max_resamples: null               # Extra batches to replace groups with equal rewards; null follows the algorithm
  overlong_share: null              # Penalise length in this last share of `max_new_tokens`; null follows the algorithm
  overlong_penalty: 1.0             # That penalty at `max_new_tokens`
  gamma: 1.0                        # Discount factor
  lam: 0.95                         # GAE's lambda
  entropy_coef: 0.0                 # Weight of the entropy bonus
  kl_penalty: null                  # Turn the KL penalty on or off; null follows `kl_coef`
  kl_coef: 0.05                     # Weight of the per-token KL penalty; null is 0.02 or 0, by algorithm
  report_kl: false                  # Measure KL without a penalty; loads a reference model
  kl_target: null                   # Adapt `kl_coef` towards this KL per answer
  kl_horizon: 10000                 # Answers over which `kl_coef` adapts
  critic_learning_rate: 3e-05       # The critic's peak learning rate
  critic_warmup_steps: 0            # First steps, in which only the critic learns
  value_clip: 0.2                   # Clip range of the critic's values
  normalise_reward: false           # Standardise rewards by their running mean and deviation
  reward_clip: null                 # Clip rewards to plus or minus this
  missing_eos_penalty: 0.0          # Subtracted from an unfinished answer's reward
  importance_cap: 2.0               # Cap on the trainer-to-sampler importance weight
  ptx_coef: 0.0                     # Weight of a language-model loss on `data/raw/pretrain`
  ptx_batch_size: 16                # Pretraining rows per optimiser step
  ema_decay: null                   # Also export a moving average of the weights
  validate_every: null              # Steps between validations on held-out prompts
  validation_prompts: 256           # Held-out prompts reserved for validation, at most half
  keep: last                        # Export the `last` step, or the `best` by validation
rollout:
  prompts: 96                       # Prompts per round
  samples_per_prompt: 4             # Answers per prompt; the best and worst form a pair
  max_new_tokens: 24                # Maximum tokens per answer
  temperature: 1.0                  # Sampling temperature
  top_p: 1.0                        # Sample from the likeliest tokens with this total probability
  top_k: null                       # Sample from this many of the likeliest tokens; null is all
dpo:
  learning_rate: 0.00012            # Peak learning rate of AdamW
  schedule: constant                # Decay after the warm-up
  warmup: 0.03                      # Share of steps that warm up
  weight_decay: 0.0                 # Weight decay, on matrices only
  max_grad_norm: 1.0                # Gradient clipping; 0 turns it off
  balance_coef: 0.001               # Weight of the mixture-of-experts balance loss
  lora:
    rank: 0                         # LoRA rank; 0 trains every weight
    alpha: null                     # LoRA alpha; null is twice the rank
    targets: []                     # Modules to adapt; empty is every linear layer but the head
    quantize: null                  # `nf4` stores frozen weights in 4 bits (QLoRA)
  batch_size: 8                     # Rows per optimiser step, over all workers
  epochs: 1                         # Passes over the data
  max_steps: null                   # Stop early, after this many steps
  pairs: data/rollout/pairs         # `data/rollout/pairs`, or `data/prepared/preference` for offline DPO on your own pairs
  loss: dpo                         # A built-in loss, or your `file.py:function`
  beta: 0.1                         # Higher stays closer to the reference; about 2 for SimPO
  label_smoothing: 0.0              # Share of pairs assumed to be mislabelled
  margin: 0.5                       # SimPO's target margin, gamma
  nll_coef: 0.0                     # Weight of an extra SFT loss on chosen answers
  good_weight: 1.0                  # KTO's weight for good answers
  bad_weight: 1.0                   # KTO's weight for bad answers
  only_ratings: false               # KTO uses only ratings, and ignores `pairs`
evaluate:
  prompts: 256                      # Maximum held-out prompts to answer
  max_new_tokens: null              # Maximum tokens per answer; null follows `ppo` or `rollout`
  temperature: 1.0                  # Sampling temperature; 0 is greedy
  top_p: 1.0                        # Sample from the likeliest tokens with this total probability
  top_k: null                       # Sample from this many of the likeliest tokens; null is all
  samples_per_prompt: 1             # Answers per prompt: the largest k of pass@k
  pass_score: 1.0                   # Lowest score that passes, for pass@k
  pass_part: null                   # The reward part that must pass; null is the total
  judge:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english # A classifier or, without `label`, anything `reward.from` takes
    label: POSITIVE                 # The classifier's label for a success
  benchmarks: []                    # lm-evaluation-harness tasks: their names, or their files
  benchmark_items: null             # Maximum items per benchmark; null is all
  benchmark_length: 4096            # Maximum tokens of a benchmark's item and its answer
  benchmark_chat: false             # Put the benchmarks' items into the chat template
rounds:
  reference: previous               # DPO's reference: `previous` (the round's parent) or `sft`
  stop_after_rejections: 3          # Stop after this many straight rejections with equal settings
  refresh_reward: true              # Retrain the reward model on new judgements before each round
  candidate: dpo                    # Whose model faces the promotion gate: `dpo` or `ppo`
  recorded_share: 0.5               # Share of a task's prompts that recorded conversations may take; 0 uses none
  recorded_task:                    # The task that recorded prompts join; null is the only one that can score them
  gate:
    confidence: 0.95                # Confidence of the interval around the reward gain
    min_gain: 0.0                   # The whole interval must lie above this
    max_kl: 20.0                    # Maximum KL to the SFT model, per answer
    max_length_ratio: 2.0           # Maximum length ratio to the SFT model, either way
    max_repetition_rise: 0.1        # Maximum rise in repetition over the SFT model
    max_judge_loss: 0.0             # Maximum fall in judge score below the champion
    max_task_loss: 0.0              # Maximum clear fall below the champion on any task
    max_benchmark_loss: 0.0         # The same for any benchmark
    stages: null                    # Your `dvc.yaml` stages that act as checks; null is all that read the candidate
    people: null                    # Wait until annotators have compared this many pairs
    min_people_win_rate: 0.5        # The candidate's win rate must exceed this
feedback:
  pairs: 200                        # Pairs per labelling batch
  samples_per_prompt: 4             # Answers to choose each pair from
  random_share: 0.25                # Share of pairs chosen without the reward
  overlap: 0.1                      # Share of pairs that a second annotator judges
  guidelines: null                  # A Markdown file shown to annotators
