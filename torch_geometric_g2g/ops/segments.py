"""Moves rows between nodes and their edges.

On a CPU, ``index_add`` of narrow rows is ten times slower than a sum over sorted
ones, and it is also the backward pass of ``index_select``. Here gathering and such a
sum are each other's backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Segments:
    """Edges by the node ``index`` at one of their ends. ``order`` sorts them by
    that node, and ``ptr`` says where each node's edges then start.
    """

    def __init__(self, index: Tensor, order: Tensor, ptr: Tensor) -> None:
        self.index, self.order, self.ptr = index, order, ptr

    def gather(self, value: Tensor) -> Tensor:
        """Gives each edge the row of its node."""
        return _Gather.apply(self, value)

    def sum(self, value: Tensor) -> Tensor:
        return _Sum.apply(self, value)

    def reduce(self, value: Tensor, mode: str) -> Tensor:
        """Has no gradient. A node without edges gets 0."""
        order, ptr, shape = self.order, self.ptr, value.shape[1:]
        rows = value.detach().reshape(len(value), shape.numel()).contiguous()
        out = F.embedding_bag(order, rows, ptr, mode=mode, include_last_offset=True)
        return out.view(len(ptr) - 1, *shape)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Segments, value: Tensor) -> Tensor:
        ctx.segments = segments
        return value.index_select(0, segments.index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.segments.sum(grad)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Segments, value: Tensor) -> Tensor:
        ctx.segments = segments
        return segments.reduce(value, 'sum')

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.segments.gather(grad)
