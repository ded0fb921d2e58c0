# The pipeline's only graph: `rlhf run` and `dvc repro` both follow it. Settings go in params.yaml.
# data/links holds links to the local models and code that the settings name, so that DVC sees them change.
# You can add stages and comments of your own. `rlhf upgrade` keeps them.
vars:
  - data/round.yaml
stages:
  prepare:
    cmd: rlhf stage prepare
    deps:
      - data/raw/sft
      - data/raw/preference
      - data/raw/prompts
      - data/raw/pretrain
      - data/links/model
      - data/links/template
    params:
      - model
      - data
      - sft.from
      - tasks
      - data/links/targets.yaml: [model, template]
    outs:
      - data/prepared/sft
      - data/prepared/preference
      - data/prepared/prompts
      - data/prepared/pretrain
    metrics: [metrics/prepare.json]

  sft:
    cmd: rlhf stage sft
    deps: [data/prepared/sft, data/links/model, data/links/template]
    params:
      - seed
      - precision
      - model
      - sft
      - data/links/targets.yaml: [model, template]
    outs: [models/sft]
    metrics: [metrics/sft.json]
    plots:
      - plots/sft.json:
          x: step
          y: loss

  reward:
    cmd: rlhf stage reward
    deps:
      - data/prepared/preference
      - models/sft
      - data/links/reward
      - data/links/reward_imports
      - data/links/judged_pairs
    params:
      - seed
      - precision
      - reward
      - data/links/targets.yaml: [reward]
    outs: [models/reward]
    metrics: [metrics/reward.json]
    plots:
      - plots/reward.json:
          x: step
          y: loss

  ppo:
    cmd: rlhf stage ppo
    deps:
      - data/prepared/prompts
      - data/prepared/pretrain
      - models/${ppo.start}
      - models/reward
      - data/links/scoring
      - data/links/ppo_loss
      - data/links/ppo_advantage
      - data/links/ppo_imports
      - data/links/scoring_imports
      - data/links/ppo_teacher
      - data/links/ppo_environment
      - data/links/ppo_round
    params:
      - seed
      - precision
      - scoring
      - ppo
      - tasks
      - data/links/targets.yaml: [scoring, ppo_loss, ppo_advantage, ppo_environment, ppo_teacher]
    outs: [models/ppo]
    metrics: [metrics/ppo.json]
    plots:
      - plots/ppo.json:
          x: step
          y: reward

  evaluate_ppo:
    cmd: rlhf stage evaluate_ppo
    deps:
      - data/prepared/prompts
      - models/sft
      - models/reward
      - models/ppo
      - data/links/scoring
      - data/links/judge
      - data/links/scoring_imports
      - data/links/judge_imports
      - data/links/ppo_round
    params:
      - seed
      - precision
      - scoring
      - evaluate
      - ppo.max_new_tokens
      - ppo.validate_every
      - ppo.validation_prompts
      - tasks
      - data/links/targets.yaml: [scoring, judge]
    outs: [samples/evaluate_ppo.jsonl]
    metrics: [metrics/evaluate_ppo.json]

  rollout:
    cmd: rlhf stage rollout
    deps:
      - data/prepared/prompts
      - ${round.parent}
      - models/reward
      - data/links/scoring
      - data/links/scoring_imports
    params:
      - seed
      - precision
      - scoring
      - rollout
      - dpo.pairs
      - data/round.yaml: [round]
      - tasks
      - ppo.max_turns
      - ppo.max_turn_tokens
      - data/links/targets.yaml: [scoring]
    outs: [data/rollout/pairs]
    metrics: [metrics/rollout.json]

  dpo:
    cmd: rlhf stage dpo
    deps:
      - ${dpo.pairs}
      - ${round.parent}
      - models/sft/rlhf.json
      - data/links/dpo_loss
      - data/links/dpo_imports
      - data/links/ratings
    params:
      - seed
      - precision
      - dpo
      - rounds.reference
      - data/links/targets.yaml: [dpo_loss]
    outs: [models/dpo]
    metrics: [metrics/dpo.json]
    plots:
      - plots/dpo.json:
          x: step
          y: loss

  evaluate_dpo:
    cmd: rlhf stage evaluate_dpo
    deps:
      - data/prepared/prompts
      - models/sft
      - models/reward
      - models/dpo
      - ${round.parent}/rlhf.json
      - data/links/scoring
      - data/links/judge
      - data/links/scoring_imports
      - data/links/judge_imports
    params:
      - seed
      - precision
      - scoring
      - evaluate
      - rollout.max_new_tokens
      - ppo.validate_every
      - ppo.validation_prompts
      - tasks
      - ppo.max_turns
      - ppo.max_turn_tokens
      - data/links/targets.yaml: [scoring, judge]
    outs: [samples/evaluate_dpo.jsonl]
    metrics: [metrics/evaluate_dpo.json]
