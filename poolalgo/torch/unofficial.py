"""All that poolalgo.torch uses of PyTorch without its promise. A test watches each item."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

_Function = TypeVar("_Function", bound=Callable[..., Any])
_modes, _is_transforming = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active
_forward_ad, _is_jit_tracing = torch.autograd.forward_ad, torch._C._is_tracing


def is_plain_eager() -> bool:
    """Whether no tracer, dispatch mode or transform would miss a call that skips the dispatcher."""
    return not (_modes() or _is_jit_tracing() or _is_transforming() or _forward_ad._current_level >= 0)


def is_in_transform() -> bool:
    """One of torch.func."""
    return bool(_is_transforming())


def is_in_forward_ad() -> bool:
    return bool(_forward_ad._current_level >= 0)


def stream_handle(device: int) -> int:
    """The current stream. The public way makes a Stream object, which every call would pay for."""
    return torch._C._cuda_getCurrentRawStream(device)


def mark_static(tensor: Any) -> None:
    """Tell torch.compile that it stays where it is, so that a CUDA graph may write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def only_inlined(function: _Function) -> _Function:
    """torch.compile may trace it as part of its caller. After a graph break, it and what it calls just run."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function
