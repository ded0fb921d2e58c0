"""Running a model on batches of tokens: batch layouts, attention, output heads, LoRA and the built-in decoding.

It needs only torch and transformers. Neither Ray nor DeepSpeed has to be running.
"""
