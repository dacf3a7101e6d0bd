import gc

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def no_fault_is_left(request):
    yield
    if request.node.get_closest_marker("gpu"):
        gc.collect()  # A CUDAGraph that is collected during a later capture would break that.
    from poolalgo.torch.devices import by_place

    torch.compiler.reset()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    for device in by_place.values():
        device.backend.faults.check(None)
