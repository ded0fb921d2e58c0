"""The architectures that have faster code of ours on a CPU, and so take other amounts of memory there."""

#: Their decoder layer is Llama's, apart from biases, sliding windows and norms on queries and keys.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
