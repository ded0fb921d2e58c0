"""C++ kernels for bf16 on a CPU, and the functions that call them. Without a compiler, torch's own are used."""
