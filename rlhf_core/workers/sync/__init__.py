"""Sending the policy's weights to the sampler, through vLLM's four weight-transfer calls.

The driver only starts a sync. The policy's ranks gather the weights (`senders.py`) and call the engines (`link.py`).
The bytes go by NCCL or CUDA IPC, which vLLM implements, or by one of our `channels.py`.
"""
