"""The peers: C++ libraries behind ctypes, PyTorch and cuda.compute."""
