# Four nodes of 8 x 80 GB and 2 TB. The plan shards every model over all 32 GPUs, and splits vLLM's engines.
nodes: [{count: 4, gpus: 8, gpu_memory: 79GiB, memory: 2TB}]
ray_address: head-node:6379         # your cluster's head
store: s3://your-bucket/rlhf        # every node has to reach it
