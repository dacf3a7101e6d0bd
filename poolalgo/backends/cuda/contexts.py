"""CUDA's contexts. A green one shares the primary one's memory, modules and events, but has only some of the GPU's
multiprocessors, and a default stream of its own. Work runs in the context of its stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.backends.cuda.driver import check
from poolalgo.backends.streams import Context

_MULTIPROCESSORS = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM


def primary(device: int) -> Context:
    return _described(int(check(cu.cuDevicePrimaryCtxRetain(device))))


def handle_of(stream: int) -> int:
    """For the default stream, that is the current context."""
    return int(check(cu.cuStreamGetCtx(stream)))


def of(stream: int) -> Context:
    return _described(handle_of(stream))


def is_green(stream: int) -> bool:
    failed, green = cu.cuStreamGetGreenCtx(stream)
    return not failed and int(green) != 0


def _described(handle: int) -> Context:
    with current(handle):
        device = int(check(cu.cuCtxGetDevice()))
    multiprocessors = check(cu.cuCtxGetDevResource(handle, _MULTIPROCESSORS)).sm.smCount
    return Context(handle, int(check(cu.cuCtxGetId(handle))), device, 1 if is_under_mps(device) else multiprocessors)


def is_under_mps(device: int) -> bool:
    """Then a device loop can hold no cooperative launch, and the GPU may give a client only part of itself."""
    return bool(check(cu.cuDeviceGetAttribute(cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device)))


@contextlib.contextmanager
def current(handle: Any) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(handle))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()
