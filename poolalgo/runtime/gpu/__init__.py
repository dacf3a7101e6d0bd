"""The CUDA back end. Imported only once a GPU is wanted."""

from cupy.cuda.runtime import getDevice as current_device

from poolalgo.runtime.gpu.backend import CudaBackend

__all__ = ["CudaBackend", "current_device"]
