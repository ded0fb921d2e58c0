"""The architectures that our fused CPU layers support. The planner needs the list too, since their memory differs."""

#: Their decoder layer is Llama's, apart from biases, sliding windows and norms on queries and keys.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
