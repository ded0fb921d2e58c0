# One 48 GB GPU. Frozen models and vLLM wait in host memory between their turns.
nodes: [{count: 1, gpus: 1, gpu_memory: 44GiB, memory: 128GiB}]
roles:
  reference: {sleep: true}
  reward: {sleep: true}
