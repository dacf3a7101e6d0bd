"""Every error derives from PoolalgoError and from the builtin that fits."""


class PoolalgoError(Exception):
    """The base of everything that poolalgo raises."""


class ArgumentError(PoolalgoError, ValueError):
    """An argument has the right type and a wrong value, shape or device."""


class ArgumentTypeError(PoolalgoError, TypeError):
    """An argument has a wrong type or dtype, or a function cannot be traced."""


class StateError(PoolalgoError, RuntimeError):
    """The call is not allowed now: the pool is closed, say, or a capture is under way."""


class CudaError(PoolalgoError, RuntimeError):
    """CUDA, or a package that poolalgo needs for it, is missing or has failed."""


class CompileError(CudaError):
    """CUDA C++ source did not compile."""


class OutOfMemory(MemoryError, PoolalgoError):  # In the other order its __new__ fails, and Dask cannot unpickle it.
    """The pool cannot serve a request."""


class Timeout(PoolalgoError, TimeoutError):
    """A wait ran out of time."""


class DeviceFault(PoolalgoError, RuntimeError):
    """A kernel met bad data. It wrote nothing out of bounds, and its result is not to be trusted."""


class CapacityError(DeviceFault):
    """A Vector was too small. It holds the first items, and `dropped` counts the rest."""
