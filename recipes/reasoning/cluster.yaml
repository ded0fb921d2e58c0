# One node of 8 x 80 GB. The plan finds the layout, and `rlhf plan` shows it.
nodes: [{count: 1, gpus: 8, gpu_memory: 79GiB, memory: 1TiB}]
