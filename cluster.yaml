# How it is computed. DVC does not track these settings: a change reruns nothing.
ray_address: local                  # `local` starts a private Ray; or `host:port`
placement: shared                   # All roles on the same devices; policy with reference, critic with reward; each alone
store: .rlhf/store                  # Holds checkpoints: a folder, or `s3://bucket/prefix`
store_wait_seconds: 1800.0          # How long a stage waits out an outage of S3
git_remote: null                    # A git remote's name, that rounds are pushed to
checkpoint_every_steps: null        # null is by time: `checkpoint_every_seconds`
checkpoint_every_seconds: 900.0     # Time between checkpoints
checkpoint_in_background: true      # Train on while a checkpoint is written, where host memory has room for a copy of it
keep_last_checkpoint: true          # Keep that of a finished RL run, so that it can be extended
samples_mib: 128.0                  # Room for the answers of one RL run; 0 keeps none
stop_grace_seconds: 300.0           # After a scheduler's signal, the time to save
stall_seconds: null                 # null follows the phase and the pace so far
max_restarts: 3                     # Times that a stage starts again after a worker's death or a stall
node_wait_seconds: 600.0            # How long a stage waits for a lost node's replacement
reward_timeout_seconds: 120.0       # For a call of a reward function or service, for each 512 answers; or of a judge
reward_retries: 3                   # Further tries after a reward service or a judge fails
reward_wait_seconds: 3600.0         # How long a stage waits out an outage of a reward service or a judge
reward_processes: 4                 # For each reward function that scores answers one by one
reward_trial: true                  # Try each reward on a few rows before any model loads
judge_requests: 8                   # Requests that a language-model judge is sent at a time
episode_timeout_seconds: 300.0      # For all of an environment's calls in one episode
max_failed_episodes: 0.25           # A larger share that crash or hang stops the stage
nodes: null                         # null is detected; or `[{count: 4, gpus: 8, gpu_memory: 80GiB, memory: 2TiB}]`
memory_check: refuse                # `warn` starts a stage that does not fit in memory or on disk
trust_remote_code: false            # Run the Python code that comes with a model
tracking:
  tensorboard: true                 # Write each step's metrics to `.rlhf/tensorboard`
  wandb_project: null               # Also log to this Weights & Biases project
roles:
  policy:
    workers: auto                   # Processes, one to a device; for the sampler, engines
    pool: null                      # Roles that name one pool share its devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: 0                   # 0 to 3; only 3 shards a model that is frozen
    offload: []                     # Kept in host memory: a list of `optimizer`, `parameters`
    micro_batch_tokens: 1024        # In one forward pass; a longer answer or pair runs alone
    gradient_checkpointing: false   # Compute activations again instead of keeping them
    offload_activations: auto       # What checkpointing keeps waits in host memory
  critic:
    workers: auto                   # Processes, one to a device; for the sampler, engines
    pool: null                      # Roles that name one pool share its devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # 0 to 3; only 3 shards a model that is frozen
    offload: auto                   # Kept in host memory: a list of `optimizer`, `parameters`
    micro_batch_tokens: 1024        # In one forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Compute activations again instead of keeping them
    offload_activations: auto       # What checkpointing keeps waits in host memory
  reference:
    workers: auto                   # Processes, one to a device; for the sampler, engines
    pool: null                      # Roles that name one pool share its devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # 0 to 3; only 3 shards a model that is frozen
    offload: auto                   # Kept in host memory: a list of `optimizer`, `parameters`
    micro_batch_tokens: auto        # In one forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Compute activations again instead of keeping them
    offload_activations: auto       # What checkpointing keeps waits in host memory
  reward:
    workers: auto                   # Processes, one to a device; for the sampler, engines
    pool: null                      # Roles that name one pool share its devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # 0 to 3; only 3 shards a model that is frozen
    offload: auto                   # Kept in host memory: a list of `optimizer`, `parameters`
    micro_batch_tokens: auto        # In one forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Compute activations again instead of keeping them
    offload_activations: auto       # What checkpointing keeps waits in host memory
  teacher:
    workers: auto                   # Processes, one to a device; for the sampler, engines
    pool: null                      # Roles that name one pool share its devices; overrides `placement`
    sleep: false                    # Free the device between this role's turns
    zero_stage: auto                # 0 to 3; only 3 shards a model that is frozen
    offload: auto                   # Kept in host memory: a list of `optimizer`, `parameters`
    micro_batch_tokens: auto        # In one forward pass; a longer answer or pair runs alone
    gradient_checkpointing: auto    # Compute activations again instead of keeping them
    offload_activations: auto       # What checkpointing keeps waits in host memory
  sampler:
    workers: auto                   # Processes, one to a device; for the sampler, engines
    pool: null                      # Roles that name one pool share its devices; overrides `placement`
    sleep: true                     # Free the device between this role's turns
    engine: auto                    # `auto` is vLLM where it is installed
    tensor_parallel: auto           # Devices for each vLLM engine
    batch_size: auto                # Answers that one engine writes at a time
    lockstep: false                 # Episodes wait for each other at each turn, so that vLLM repeats exactly
    memory_share: auto              # Share of each GPU that vLLM takes while awake
    engine_args: {}                 # More arguments of vLLM: `{enforce_eager: true}`
    sync: auto                      # How weights reach it; `auto` is direct for vLLM, and else Ray's object store
    sync_bucket_mib: 128            # Weights sent to the sampler at a time
    sync_tolerance: null            # Largest mean log-prob gap between sampler and trainer; null follows the precision
