"""Launching a kernel with any parameters, on a grid of up to three dimensions."""

import array
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda.compiler import Source
from poolalgo.backends.cuda.driver import check
from poolalgo.backends.interface import Backend, Lane, Shape


class Launcher:
    """One of the user's kernels, loaded on one device."""

    def __init__(self, backend: Backend, source: Source) -> None:
        (self._kernel,) = backend.load([source])
        function, attributes = self._kernel.function, cu.CUfunction_attribute
        per_block = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        static = check(cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        self.max_shared: int = check(cu.cuDeviceGetAttribute(per_block, backend.device)) - static
        self.max_threads: int = check(
            cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
        )

    def parameter_size(self, index: int) -> int:
        """How many bytes the driver reads for that parameter."""
        result = cu.cuFuncGetParamInfo(self._kernel.function, index)
        check(result)
        return int(result[2])

    def pack(self, grid: Shape, block: Shape, shared: int, arguments: Sequence[bytes]) -> Any:
        """One buffer holds a pointer to each argument and, after them, the arguments."""
        self._kernel.allow_shared(shared)
        padded = [argument + bytes(-len(argument) % 8) for argument in arguments]
        buffer = array.array("Q", bytes(8 * len(padded)) + b"".join(padded))
        table = buffer.buffer_info()[0] if padded else 0
        address = table + 8 * len(padded)
        for index, argument in enumerate(padded):
            buffer[index] = address
            address += len(argument)
        return (self._kernel.function, *grid, *block, shared), table, buffer, self._kernel

    @staticmethod
    def launch(work: Any, lane: Lane) -> None:
        result = cu.cuLaunchKernel(*work[0], lane.stream, work[1], 0)
        if result[0]:
            check(result)
        if lane.capture is not None:
            lane.capture.held.append(work)
