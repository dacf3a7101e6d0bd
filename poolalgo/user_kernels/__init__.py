"""The user's own kernels, in CUDA C++ or Numba."""
