"""Kernels in C++ for bf16 on a CPU, and the tensor functions that call them. Without a compiler, torch's own serve."""
