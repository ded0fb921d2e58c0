"""The constants of the memory formulas that do not follow from a model's shape."""

MIB = 2**20
GIB = 2**30

# Measured on Linux without a GPU, by `benchmarks/memory_plan.py`.
#: The stage's own process, which has imported torch, transformers and Ray.
DRIVER = 355 * MIB
#: Ray's services and idle workers, and our monitor.
RAY_NODE = 290 * MIB
#: A worker's process with torch and transformers loaded.
WORKER = 320 * MIB
#: What DeepSpeed adds to that.
DEEPSPEED = 40 * MIB
#: The size that glibc's heap keeps, as a multiple of the most that the tensors of a pass take at one time.
HEAP_GROWTH = 1.25

#: An agent's process. After one call with `openai` 3.77, Python had 43 MiB of its own, and shared 15 MiB more.
AGENT_PROCESS = 48 * MIB

# Allowances. Only the totals that they are part of have been measured, on one GPU and without vLLM.
#: The host memory of CUDA's and NCCL's libraries in one process.
CUDA_PROCESS = 2 * GIB
#: What vLLM adds to the host memory of a process.
VLLM_PROCESS = 512 * MIB
#: One episode's process, before what its environment allocates.
EPISODE_PROCESS = 12 * MIB
#: The GPU memory that each process takes just by using the GPU.
DEVICE_CONTEXT = 768 * MIB
#: What torch's allocator reserves beyond its tensors, as a share of them.
DEVICE_FRAGMENTATION = 0.05

#: Ray kills a worker once a node's memory is this full.
RAY_KILLS_AT = 0.95
