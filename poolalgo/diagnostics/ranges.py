"""NVTX ranges around algorithms and tags, for Nsight."""

import os
import warnings

from poolalgo.backends import install, observers
from poolalgo.extras import MissingExtra, require

DOMAIN = "poolalgo"


class Ranges(observers.Observer):
    def __init__(self) -> None:
        self._nvtx = require("nvtx", install.extra())

    def entered(self, name: str) -> None:
        self._nvtx.push_range(name.encode(errors="replace").decode(), domain=DOMAIN)

    def left(self) -> None:
        self._nvtx.pop_range(domain=DOMAIN)


def start_if_wanted() -> None:
    """A profiler that wants ranges names its library in NVTX_INJECTION64_PATH. POOLALGO_NVTX overrules that."""
    if (os.environ.get("POOLALGO_NVTX") or os.environ.get("NVTX_INJECTION64_PATH") or "0") != "0":
        try:
            observers.add(Ranges())
        except MissingExtra as error:
            warnings.warn(f"no NVTX ranges: {error}", stacklevel=2)
