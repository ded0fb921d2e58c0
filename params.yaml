# What is computed. DVC tracks these settings: a change reruns the stages that use it.
format: 3                           # Version of the workspace's format, which `rlhf upgrade` raises
seed: 0                             # Seeds data order, new weights and sampling
precision: auto                     # `auto` is bf16 where it is fast
model:
  name: HuggingFaceTB/SmolLM2-135M  # A hub name or a folder
  revision: main                    # Branch, tag or commit of a hub model; a branch is pinned
  chat_template: null               # A Jinja file that replaces the model's own template
  template_args: {}                 # For the chat template: `{enable_thinking: true}`
data:
  max_length: 512                   # Tokens in a prompt and one answer. A question is never cut to fit
  max_prompt_length: null           # Tokens in a prompt that is to be answered; null is half of `max_length`
  held_out: 0.1                     # Share of the prompts that training never sees
  max_samples: null                 # Most rows of each kind, held-out ones included
  deduplicate: true                 # Keep only the first of identical rows
  bad_rows: error                   # What a malformed row does; `drop` counts it
  max_dropped: 0.2                  # Share of a kind's rows that may be unusable or too long
  sources: []                       # More data, and column mappings: `{kind: ..., path: ...}`
sft:
  learning_rate: 0.0001             # Peak rate of AdamW
  schedule: cosine                  # Decay after the warm-up
  warmup: 0.03                      # Share of the steps over which the rate rises
  weight_decay: 0.0                 # On matrices only
  max_grad_norm: 1.0                # 0 turns clipping off
  balance_coef: 0.001               # Weight of a mixture-of-experts model's balance loss
  lora:
    rank: 0                         # 0 trains every weight
    alpha: null                     # null is twice the rank
    targets: []                     # Module names; empty is every linear layer but the head
    quantize: null                  # `nf4` holds the frozen weights in 4 bits: QLoRA
  batch_size: 32                    # Rows in one optimiser step, over all workers
  epochs: 1                         # Passes over the data
  max_steps: null                   # Stop earlier than the epochs would
  from: null                        # An existing model, used untrained
reward:
  learning_rate: 0.00015            # Peak rate of AdamW
  schedule: cosine                  # Decay after the warm-up
  warmup: 0.1                       # Share of the steps over which the rate rises
  weight_decay: 0.0                 # On matrices only
  max_grad_norm: 1.0                # 0 turns clipping off
  balance_coef: 0.001               # Weight of a mixture-of-experts model's balance loss
  lora:
    rank: 0                         # 0 trains every weight
    alpha: null                     # null is twice the rank
    targets: []                     # Module names; empty is every linear layer but the head
    quantize: null                  # `nf4` holds the frozen weights in 4 bits: QLoRA
  batch_size: 16                    # Rows in one optimiser step, over all workers
  epochs: 1                         # Passes over the data
  max_steps: null                   # Stop earlier than the epochs would
  from: null                        # An existing reward model, `file.py:function`, `module:function`, a URL, or `none`
  eval_pairs: 2000                  # Most held-out pairs that accuracy is measured on
scoring:
  weight: 1.0                       # Weight of the `reward` stage's result
  extra: []                         # More rewards, each `{source: ..., weight: ...}`
ppo:
  learning_rate: 0.0001             # Peak rate of the policy
  schedule: constant                # Decay after the warm-up
  warmup: 0.03                      # Share of the steps over which the rate rises
  weight_decay: 0.0                 # On matrices only
  max_grad_norm: 1.0                # 0 turns clipping off
  balance_coef: 0.001               # Weight of a mixture-of-experts model's balance loss
  lora:
    rank: 0                         # 0 trains every weight
    alpha: null                     # null is twice the rank
    targets: []                     # Module names; empty is every linear layer but the head
    quantize: null                  # `nf4` holds the frozen weights in 4 bits: QLoRA
  algorithm: ppo                    # A built-in RL algorithm
  start: sft                        # The first policy, and the KL's reference
  teacher: null                     # The model that `distill` learns from
  environment: null                 # `file.py:Class`, for episodes of several turns
  max_turns: 8                      # The policy's turns in an episode
  max_staleness: 0                  # Steps by which sampling and scoring run ahead of learning
  loss: null                        # `file.py:function`, in place of the algorithm's loss
  advantage: null                   # `file.py:function`, in place of its advantage
  steps: 18                         # Times that answers are sampled and learnt from
  extend: auto                      # What raising `steps` does; `auto` continues unless the rate decays
  rollout_batch_size: 64            # Answers sampled in one step
  samples_per_prompt: null          # null is the algorithm's default
  max_new_tokens: 24                # Longest answer, or episode with its observations
  temperature: 1.0                  # Used for sampling and for scoring the samples
  epochs: 1                         # Passes over each step's answers
  minibatches: 2                    # Optimiser steps in one pass
  clip: 0.2                         # Clip range of the probability ratio
  clip_low: null                    # Clip range below 1; null is the algorithm's, or `clip`
  clip_high: null                   # Clip range above 1; null is the algorithm's, or `clip`
  averaging: null                   # What the loss is a mean over; null is the algorithm's
  max_resamples: null               # Further batches that replace groups with equal rewards; null is the algorithm's
  overlong_share: null              # Last share of `max_new_tokens` in which length costs; null is the algorithm's
  overlong_penalty: 1.0             # What an answer of `max_new_tokens` then loses
  gamma: 1.0                        # Discount
  lam: 0.95                         # GAE's lambda
  entropy_coef: 0.0                 # Weight of a bonus for the policy's entropy
  kl_penalty: null                  # Turns the KL penalty on or off; null follows `kl_coef`
  kl_coef: 0.05                     # Weight of the per-token KL to the first policy; null is the algorithm's, 0.02 or 0
  report_kl: false                  # Measure the KL with no penalty too, which takes a reference model
  kl_target: null                   # Adapt `kl_coef` towards this KL per answer
  kl_horizon: 10000                 # Answers over which `kl_coef` adapts
  critic_learning_rate: 3e-05       # Peak rate of the critic
  critic_warmup_steps: 0            # First steps in which only the critic learns
  value_clip: 0.2                   # Clip range of the critic's values
  normalise_reward: false           # Standardise rewards by their running mean and deviation
  reward_clip: null                 # Rewards are kept within plus and minus this
  missing_eos_penalty: 0.0          # Taken from the reward of an unfinished answer
  importance_cap: 2.0               # Cap on the trainer-to-sampler importance weight
  ptx_coef: 0.0                     # Weight of a language-model loss on `data/raw/pretrain`
  ptx_batch_size: 16                # Pretraining rows in each optimiser step
  ema_decay: null                   # Also export a moving average of the weights
  validate_every: null              # Steps between two validations on held-out prompts
  validation_prompts: 256           # Held-out prompts kept for it, up to half of them
  keep: last                        # The step to publish; `best` is by validation
rollout:
  prompts: 96                       # Prompts in one round
  samples_per_prompt: 4             # The best and the worst of these make a pair
  max_new_tokens: 24                # Longest answer
  temperature: 1.0                  # Sampling temperature
dpo:
  learning_rate: 0.00012            # Peak rate of AdamW
  schedule: constant                # Decay after the warm-up
  warmup: 0.03                      # Share of the steps over which the rate rises
  weight_decay: 0.0                 # On matrices only
  max_grad_norm: 1.0                # 0 turns clipping off
  balance_coef: 0.001               # Weight of a mixture-of-experts model's balance loss
  lora:
    rank: 0                         # 0 trains every weight
    alpha: null                     # null is twice the rank
    targets: []                     # Module names; empty is every linear layer but the head
    quantize: null                  # `nf4` holds the frozen weights in 4 bits: QLoRA
  batch_size: 8                     # Rows in one optimiser step, over all workers
  epochs: 1                         # Passes over the data
  max_steps: null                   # Stop earlier than the epochs would
  pairs: data/rollout/pairs         # `data/prepared/preference` gives offline DPO on your own pairs
  loss: dpo                         # A built-in loss, or your own as `file.py:function`
  beta: 0.1                         # Strength of the tie to the reference; about 2 for SimPO
  label_smoothing: 0.0              # Share of pairs taken to be mislabelled
  margin: 0.5                       # SimPO's target margin, gamma
  nll_coef: 0.0                     # Weight of an added SFT loss on the chosen answers
  good_weight: 1.0                  # KTO's weight of a good answer
  bad_weight: 1.0                   # KTO's weight of a bad answer
  only_ratings: false               # KTO learns from the ratings alone, and not from `pairs` too
evaluate:
  prompts: 256                      # Most held-out prompts that are answered
  max_new_tokens: null              # null is that of `ppo` or `rollout`
  temperature: 1.0                  # 0 is greedy
  samples_per_prompt: 1             # Answers to each prompt, and so the largest k of pass@k
  pass_score: 1.0                   # The score from which an answer passes, for pass@k
  pass_part: null                   # The reward's part that is that score; null is all
  judge:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english # A classifier or, without a label, anything `reward.from` takes
    label: POSITIVE                 # The classifier's label that counts as a success
rounds:
  reference: previous               # DPO's reference: the round's parent or SFT
  stop_after_rejections: 3          # Rejections in a row, with the same settings
  refresh_reward: true              # New judgements retrain the reward model before each round
  candidate: dpo                    # The stage whose model a round puts to the gate
  gate:
    confidence: 0.95                # Of the interval around the gain in reward
    min_gain: 0.0                   # The whole interval has to lie above this
    max_kl: 20.0                    # KL to the SFT model, per answer
    max_length_ratio: 2.0           # Length against the SFT model's, either way
    max_repetition_rise: 0.1        # Repetition over the SFT model's
    max_judge_loss: 0.0             # How far the judge may fall below the champion's
    stages: null                    # Your stages of `dvc.yaml` that are checks; null is all that read the candidate
    people: null                    # Wait until people have compared this many pairs of answers
    min_people_win_rate: 0.5        # The candidate's share of wins must lie above this
feedback:
  pairs: 200                        # Pairs in a batch
  samples_per_prompt: 4             # Answers from which a prompt's pair is chosen
  random_share: 0.25                # Share of pairs that are chosen without the reward
  overlap: 0.1                      # Share of pairs that a second person judges too
  guidelines: null                  # A Markdown file that the page shows to labellers
