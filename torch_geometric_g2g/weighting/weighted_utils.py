"""Weighted forms of the PyG functions with which layers count and normalise.

Those are plain Python functions, which nothing can intercept. So a replica's method
that names one runs as a copy whose globals name the weighted form.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import utils
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import Aggregation
from torch_geometric.nn.conv.gcn_conv import gcn_norm as plain_gcn_norm

from ..ops.graph import Graph
from .aggregation import aggregate, compute_weighted_softmax
from .scope import Scope

_scope: ContextVar[Scope] = ContextVar('scope')


def _get_incoming_graph(src: Tensor, dim: int, size: int | None) -> Graph | None:
    graph = _scope.get().incoming
    if graph is None or src.size(dim) != len(graph.weight):
        return None
    return graph.resize(size)


def softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    if (graph := _get_incoming_graph(src, dim, num_nodes)) is None:
        return utils.softmax(src, index, ptr, num_nodes, dim)
    return compute_weighted_softmax(graph, src.movedim(dim, 0)).movedim(0, dim)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = 'sum',
) -> Tensor:
    if (graph := _get_incoming_graph(src, dim, dim_size)) is None:
        return utils.scatter(src, index, dim, dim_size, reduce)
    return aggregate(graph, src.movedim(dim, 0), reduce).movedim(0, dim)


def degree(
    index: Tensor, num_nodes: int | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    is_real = dtype is None or dtype.is_floating_point
    if not is_real or (graph := _scope.get().find_by_targets(index)) is None:
        return utils.degree(index, num_nodes, dtype)
    return graph.resize(num_nodes).degree.to(dtype or graph.weight.dtype, copy=True)


def gcn_norm(
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    improved: bool = False,
    add_self_loops: bool = True,
    flow: str = 'source_to_target',
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Leaves out each edge's own weight, which its message gets later."""
    scope = _scope.get()
    if (graph := scope.find_weighted_graph(edge_index)) is None:
        options = num_nodes, improved, add_self_loops, flow, dtype
        return plain_gcn_norm(edge_index, edge_weight, *options)
    size, weight = num_nodes or graph.shape[0], graph.weight
    layer_weight = torch.ones_like(weight) if edge_weight is None else edge_weight
    if add_self_loops:
        fill = 2.0 if improved and edge_weight is not None else 1.0
        edge_index, both = utils.add_remaining_self_loops(
            edge_index[:, graph.present],
            torch.stack([weight, layer_weight], 1)[graph.present],
            weight.new_tensor([1.0, fill]),
            size,
        )
        weight, layer_weight = both.t()
    ends = edge_index[int(flow == 'source_to_target')]
    total = utils.scatter(weight * layer_weight, ends, dim_size=size)
    scale = total.masked_fill(total == 0, 1).rsqrt() * (total != 0)
    scope.derived.append(Graph(edge_index, weight, size))
    return edge_index, scale[edge_index[0]] * layer_weight * scale[edge_index[1]]


def reduce(
    module: nn.Module,
    x: Tensor,
    index: Tensor,
    ptr: Tensor | None = None,
    dim_size: int | None = None,
    dim: int = -2,
    reduce: str = 'sum',
) -> Tensor:
    """Replaces ``Aggregation.reduce``."""
    return scatter(x, index, dim, dim_size, reduce)


def _copy_with_weighted_globals(
    function: FunctionType, forms: dict[Any, Any]
) -> Callable | None:
    found = {
        name: form
        for name in function.__code__.co_names
        for plain, form in forms.items()
        if function.__globals__.get(name) is plain
    }
    if not found:
        return None
    out = FunctionType(
        function.__code__,
        {**function.__globals__, **found},
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    out.__kwdefaults__ = function.__kwdefaults__
    return out


@lru_cache(256)
def get_weighted_methods(cls: Any) -> dict[str, Callable]:
    """The methods of a module's class that need the weighted forms."""
    forms = {utils.softmax: softmax, utils.degree: degree, plain_gcn_norm: gcn_norm}
    methods = {
        name: function
        for base in reversed(cls.__mro__)
        if base not in MessagePassing.__mro__
        for name, function in vars(base).items()
        if isinstance(function, FunctionType) and not name.startswith('__')
    }
    copies = {
        name: _copy_with_weighted_globals(
            function,
            {**forms, utils.scatter: scatter} if name == 'aggregate' else forms,
        )
        for name, function in methods.items()
    }
    if issubclass(cls, Aggregation):
        copies['reduce'] = reduce
    return {name: copy for name, copy in copies.items() if copy is not None}


def call_in_scope(scope: Scope, function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Calls one of the :func:`get_weighted_methods`."""
    token = _scope.set(scope)
    try:
        return function(*args, **kwargs)
    finally:
        _scope.reset(token)
