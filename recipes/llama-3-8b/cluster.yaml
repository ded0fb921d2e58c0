# One node of 8 x 80 GB. All roles share the GPUs, and vLLM sleeps while the others work.
nodes: [{count: 1, gpus: 8, gpu_memory: 79GiB, memory: 1TiB}]
