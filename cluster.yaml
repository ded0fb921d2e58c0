# How it is computed. DVC does not track these settings: a change reruns nothing.
ray_address: local                  # Ray's `host:port`; `local` starts a private Ray
placement: shared                   # Roles' devices are `shared`, `paired` (policy with reference, critic with reward) or `apart`
store: .rlhf/store                  # Where checkpoints go: a folder or `s3://bucket/prefix`
store_wait_seconds: 1800.0          # How long to wait out an S3 outage
git_remote: null                    # Push rounds to the git remote of this name
checkpoint_every_steps: null        # Steps between checkpoints; null goes by time
checkpoint_every_seconds: 900.0     # Time between checkpoints
checkpoint_in_background: true      # Keep training while a checkpoint is written, if a copy fits in host memory
keep_last_checkpoint: true          # Keep a finished RL run's checkpoint, to extend it later
samples_mib: 128.0                  # Space for one RL run's answers; 0 keeps none
stop_grace_seconds: 300.0           # Time to save after a scheduler's signal
stall_seconds: null                 # Time without progress that is a stall; null adapts to phase and pace
max_restarts: 3                     # Restarts of a stage after a worker dies or stalls
node_wait_seconds: 600.0            # How long to wait for a lost node's replacement
reward_timeout_seconds: 120.0       # Time limit per judge request, or per 512 answers of a reward function or service
reward_retries: 3                   # Retries after a reward service or judge fails
reward_wait_seconds: 3600.0         # How long to wait out a reward service or judge outage
reward_processes: 4                 # Processes per reward function that scores single answers
reward_trial: true                  # Try each reward on a few rows before models load
judge_requests: 8                   # Concurrent requests to an LLM judge
episode_timeout_seconds: 300.0      # Time limit for an episode's environment or agent, without the policy's time
agents_at_once: 64                  # Agents that run at once for each engine of the sampler
max_failed_episodes: 0.25           # Stop if a larger share of episodes crash or hang
nodes: null                         # Hardware; empty detects it: `[{count: 4, gpus: 8, gpu_memory: 80GiB, memory: 2TiB}]`
memory_check: refuse                # `refuse` a stage that exceeds memory or disk, or only `warn`
trust_remote_code: false            # Run the Python code that comes with a model
tracking:
  tensorboard: true                 # Write each step's metrics to `.rlhf/tensorboard`
  wandb_project: null               # Also log to this Weights & Biases project
roles:
  policy:
    workers: auto                   # Processes, one per device; for the sampler, engines
    pool: null                      # Roles in one pool share devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: 0                   # ZeRO stage 0 to 3; only 3 shards frozen models
    offload: []                     # What stays in host memory: `[optimizer, parameters]`
    micro_batch_tokens: 1024        # Tokens per forward pass; a longer answer or pair runs alone
    gradient_checkpointing: false   # Recompute activations to save memory
    offload_activations: auto       # Keep checkpointed activations in host memory
  critic:
    workers: auto                   # Processes, one per device; for the sampler, engines
    pool: null                      # Roles in one pool share devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # ZeRO stage 0 to 3; only 3 shards frozen models
    offload: auto                   # What stays in host memory: `[optimizer, parameters]`
    micro_batch_tokens: 1024        # Tokens per forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Recompute activations to save memory
    offload_activations: auto       # Keep checkpointed activations in host memory
  reference:
    workers: auto                   # Processes, one per device; for the sampler, engines
    pool: null                      # Roles in one pool share devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # ZeRO stage 0 to 3; only 3 shards frozen models
    offload: auto                   # What stays in host memory: `[optimizer, parameters]`
    micro_batch_tokens: auto        # Tokens per forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Recompute activations to save memory
    offload_activations: auto       # Keep checkpointed activations in host memory
  reward:
    workers: auto                   # Processes, one per device; for the sampler, engines
    pool: null                      # Roles in one pool share devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # ZeRO stage 0 to 3; only 3 shards frozen models
    offload: auto                   # What stays in host memory: `[optimizer, parameters]`
    micro_batch_tokens: auto        # Tokens per forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Recompute activations to save memory
    offload_activations: auto       # Keep checkpointed activations in host memory
  teacher:
    workers: auto                   # Processes, one per device; for the sampler, engines
    pool: null                      # Roles in one pool share devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # ZeRO stage 0 to 3; only 3 shards frozen models
    offload: auto                   # What stays in host memory: `[optimizer, parameters]`
    micro_batch_tokens: auto        # Tokens per forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Recompute activations to save memory
    offload_activations: auto       # Keep checkpointed activations in host memory
  sampler:
    workers: auto                   # Processes, one per device; for the sampler, engines
    pool: null                      # Roles in one pool share devices; overrides `placement`
    sleep: true                     # Free the device between this role's turns
    engine: auto                    # `vllm` or `builtin`; `auto` is vLLM if installed
    tensor_parallel: auto           # Devices per vLLM engine
    batch_size: auto                # Answers that one engine generates at once
    lockstep: false                 # Episodes take each turn together, so vLLM repeats exactly
    memory_share: auto              # Share of each GPU that vLLM takes while awake
    engine_args: {}                 # Extra vLLM arguments: `{enforce_eager: true}`
    sync: auto                      # Send weights `direct`, or through Ray's object `store`; `auto` is direct for vLLM only
    sync_bucket_mib: 128            # MiB of weights sent at once
    sync_tolerance: null            # Largest mean log-prob gap between sampler and trainer; null follows `precision`
