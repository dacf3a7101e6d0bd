"""The CUDA back end. Only `compiler` can be imported without the CUDA packages."""
