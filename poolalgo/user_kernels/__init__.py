"""The user's own CUDA C++ kernels."""
