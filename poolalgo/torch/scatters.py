"""The operators of the two algorithms that work in place."""

from typing import Any

import torch

from poolalgo.algorithms.indexing import scatter
from poolalgo.torch.operators import Arguments, Operator
from poolalgo.torch.packing import tensors_in
from poolalgo.torch.tables import counted_like, each_column


class Put(Operator):
    def call(self, arguments: Arguments) -> Any:
        return Operator.call(self, {**arguments, "out": arguments["x"]} if arguments["out"] is None else arguments)


class Scatter(Operator):
    def call(self, arguments: Arguments) -> Any:
        """An operator that writes can have no gradient. So a sum goes into zeros, and PyTorch adds those to `out`."""
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(tuple(arguments.values())))
        if arguments["op"] != "sum" or not needs_gradient:
            return Operator.call(self, arguments)
        like = counted_like(out := arguments["out"], each_column(torch.Tensor.detach, out))
        sums = _sum.call({"values": arguments["values"], "indices": arguments["indices"], "like": like, "out": None})
        for at, column in enumerate(tensors_in(out)):
            column.add_(sums[at])
        return out


def scatter_sum(values: Any, indices: Any, like: Any, *, out: Any, stream: Any) -> None:
    """Into zeros of the shape and the count of `like`."""
    for column in out:
        column.zero_()
    scatter(values, indices, out=counted_like(like, out), op="sum", stream=stream)


_sum = Operator(scatter_sum)
