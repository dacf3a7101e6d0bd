"""`Kernel.from_numba`. These modules import Numba, so nothing imports them before that is called."""
