"""From a `numba.cuda.jit` kernel and its arguments' types to a cubin."""

import functools
import re
from typing import Any

from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda import types

from poolalgo.backends.compiler import Cubin, Source, compile_for_linking, compiled_for
from poolalgo.backends.cuda import unofficial
from poolalgo.errors import ArgumentError, ArgumentTypeError, CompileError
from poolalgo.user_kernels.numba_kernels.vector import TAKE_ROW, VectorType

_REFUSED_OPTIONS = {
    "device": "is a device function: pass a kernel that calls it",
    "debug": "has debug=True, whose exceptions only Numba's own launch raises: use lineinfo=True",
    "extensions": "has extensions, which only Numba's own launch runs: convert its arguments yourself",
    "link": "has link=: give those files to numba.cuda.declare_device instead",
}
_REFUSED_NEEDS = {
    "arrays": "uses a device array from a global or a closure, whose use poolalgo cannot see: pass it as an argument",
    "grid": "uses a grid group, which needs a cooperative launch: split it into two kernels at the barrier",
    "setup": "links code with a setup_callback, which only Numba's own launch calls",
}
_OBJECT_CODES = {
    cuda.Archive: ObjectCode.from_library,
    cuda.Cubin: ObjectCode.from_cubin,
    cuda.Fatbin: ObjectCode.from_fatbin,
    cuda.LTOIR: ObjectCode.from_ltoir,
    cuda.Object: ObjectCode.from_object,
    cuda.PTXSource: ObjectCode.from_ptx,
}
# Link-time optimization inlines a push, but the linker cannot join Numba's line information with C++ that way.
_OUTPUTS = {"ltoir": cuda.LTOIR, "ptx": cuda.PTXSource}
_NUMBER_KINDS = (types.Boolean, types.Integer, types.Float, types.Complex)
_KERNEL_SECTION = re.compile(rb"\.nv\.constant0\.([\w$]+)\0")  # A cubin has one for each kernel's parameters.


def check_kernel(kernel: Any) -> None:
    if not isinstance(kernel, cuda.dispatcher.CUDADispatcher):
        raise ArgumentTypeError(
            f"from_numba takes a function under @numba.cuda.jit, with no [grid, block], not a {type(kernel).__name__}"
        )
    for option, reason in _REFUSED_OPTIONS.items():
        if unofficial.numba_options(kernel).get(option):
            raise ArgumentError(f"{kernel.py_func.__name__} {reason}")


def source_for(kernel: Any, given: tuple[Any, ...]) -> Source:
    """It compiles once, so the kernel's globals stay frozen as they were then."""
    declared = unofficial.numba_declared_signatures(kernel)
    fitting = [signature for signature in declared if all(map(_keeps_its_kind, given, signature))]
    if declared and not fitting:
        raise ArgumentTypeError(f"args have the types {given}, and the kernel is declared for {declared}")
    build = functools.cache(functools.partial(_compile, kernel, fitting, given))
    return Source("", kernel.py_func.__name__, users=True, build=build)


def _keeps_its_kind(given: Any, declared: Any) -> bool:
    """Inside a kernel, Numba would also turn a float into an integer."""
    if isinstance(given, types.BaseTuple) and isinstance(declared, types.BaseTuple):
        return all(map(_keeps_its_kind, given, declared))
    ranks = [rank for x in (given, declared) for rank, kind in enumerate(_NUMBER_KINDS) if isinstance(x, kind)]
    return ranks == sorted(ranks)


def _compile(kernel: Any, signatures: list[Any], given: tuple[Any, ...], architecture: int) -> Cubin:
    """The function is inlined into a kernel of ours, so that Numba converts the arguments to any declared types."""
    options = unofficial.numba_options(kernel)
    failure = f"kernel {kernel.py_func.__name__!r} did not compile for sm_{architecture}"
    if compiled_for(architecture) != architecture:
        newer = "upgrade pip's cuda-toolkit, nvidia-cuda-nvrtc, nvidia-nvvm and nvidia-nvjitlink to a later CUDA"
        raise CompileError(f"{failure}, which is newer than the installed compilers: {newer}")
    common = {"debug": False, **{option: options[option] for option in ("fastmath", "lineinfo", "opt")}}
    target = {"cc": divmod(architecture, 10), "launch_bounds": options["launch_bounds"], **common}
    body = cuda.jit(signatures or None, device=True, forceinline=True, **common)(kernel.py_func)

    def entry(args: Any) -> Any:
        return body(*args)

    entry.__module__, entry.__qualname__ = kernel.py_func.__module__, kernel.py_func.__qualname__  # For profilers.
    for output, wrap in _OUTPUTS.items():
        try:
            codes, _ = cuda.compile_all(
                entry, (types.Tuple(given),), device=False, abi="numba", output=output, **target
            )
        except Exception as error:  # Numba's, NVVM's and NVRTC's have no common base.
            raise CompileError(f"{failure}:\n{error}") from None
        if needs := unofficial.numba_needs(body):
            raise ArgumentError(f"the kernel {_REFUSED_NEEDS[min(needs)]}")
        codes = [wrap(codes[0]), *codes[1:]]
        if _has_a_vector(given):
            codes.append(cuda.LTOIR(compile_for_linking(TAKE_ROW, architecture)))
        try:
            return _link(codes, options, architecture)
        except Exception as error:  # The class of the linker's errors is private.
            log = str(error).strip("\0\n")
    raise CompileError(f"{failure}, since it could not be linked:\n{log}")


def _link(codes: list[Any], options: dict[str, Any], architecture: int) -> Cubin:
    objects = [*map(_object_code, codes)]
    linking = LinkerOptions(
        arch=f"sm_{architecture}",
        link_time_optimization=any(code.code_type == "ltoir" for code in objects) or None,
        max_register_count=options.get("max_registers"),
        lineinfo=options["lineinfo"],
    )
    image = bytes(Linker(*objects, options=linking).link("cubin").code)
    symbols = set(_KERNEL_SECTION.findall(image))
    if len(symbols) != 1:
        raise CompileError("the code that it links has kernels of its own")
    return Cubin(image, symbols.pop().decode())


def _object_code(code: Any) -> Any:
    """Numba has compiled the CUDA C++ that the kernel links, and leaves other kinds as they came."""
    if isinstance(code, ObjectCode):
        return code
    return _OBJECT_CODES[type(code)](code.data.encode() if isinstance(code.data, str) else code.data)


def _has_a_vector(given: Any) -> bool:
    return any(_has_a_vector(x) if isinstance(x, types.BaseTuple) else isinstance(x, VectorType) for x in given)
