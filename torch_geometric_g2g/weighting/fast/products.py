"""One sparse product in place of a layer's gather, scale and scatter."""

from typing import TypeGuard

import torch
from torch import Tensor
from torch_geometric import nn as gnn
from torch_geometric.nn import MessagePassing, aggr

from ...ops.graph import Graph
from ...ops.sparse import Pattern, SparseMatrix, tile_index
from .lazy_tensor import multiply_lazily
from .switch import is_fast

# Messages that are `x_j` times the named argument, if any.
LINEAR_MESSAGES = {
    MessagePassing.message: '',
    gnn.GINConv.message: '',
    gnn.SAGEConv.message: '',
    gnn.RGCNConv.message: '',
    gnn.GraphConv.message: 'edge_weight',
    gnn.GCNConv.message: 'edge_weight',
    gnn.SGConv.message: 'edge_weight',
    gnn.APPNP.message: 'edge_weight',
    gnn.LGConv.message: 'edge_weight',
    gnn.GCN2Conv.message: 'edge_weight',
    gnn.ChebConv.message: 'norm',
    gnn.GATConv.message: 'alpha',
    gnn.GATv2Conv.message: 'alpha',
}
_MAX_TILED_ENTRIES = 2**19  # Up to so many, one product serves all attention heads.
_HOOKS = [
    f'_{step}_forward_{kind}'
    for step in ('propagate', 'message', 'aggregate')
    for kind in ('hooks', 'pre_hooks')
]
_EDGE_HOOKS = ['_edge_update_forward_hooks', '_edge_update_forward_pre_hooks']


def is_product(layer: MessagePassing, x: object) -> bool:
    cls = type(layer)
    return (
        cls.message in LINEAR_MESSAGES
        and isinstance(x, Tensor)
        and x.is_floating_point()
        and x.dim() == (3 if layer.node_dim == 0 else 2)
        and (x.dim() == 3) == (LINEAR_MESSAGES[cls.message] == 'alpha')
        and cls.aggregate is MessagePassing.aggregate
        and cls.update is MessagePassing.update
        and type(layer.aggr_module) in (aggr.SumAggregation, aggr.MeanAggregation)
        and not layer.explain
        and not any(vars(layer)[key] for key in _HOOKS)
        and is_fast()
    )


def is_plain_attention(
    alpha: object, layer: MessagePassing
) -> TypeGuard[tuple[Tensor, Tensor]]:
    """Whether it is a stock ``GATConv`` that will have a backward pass."""
    return (
        type(layer) is gnn.GATConv
        and torch.is_grad_enabled()
        and layer.flow == 'source_to_target'
        and isinstance(alpha, tuple)
        and all(isinstance(part, Tensor) for part in alpha)
        and not any(vars(layer)[key] for key in _EDGE_HOOKS)
        and is_fast()
    )


def is_widening_gcn(layer: MessagePassing, x: Tensor) -> bool:
    """Whether it is a stock ``GCNConv`` whose dense input is at most as wide as its
    output.
    """
    return (
        type(layer) is gnn.GCNConv
        and type(x) is Tensor
        and is_product(layer, x)
        and isinstance(layer.aggr_module, aggr.SumAggregation)
        and type(layer.lin) is gnn.Linear
        and layer.lin.bias is None
        and not (layer.lin._forward_hooks or layer.lin._forward_pre_hooks)
        and x.size(1) <= layer.out_channels
    )


def compute_edge_attention(
    layer: gnn.GATConv, graph: Graph, alpha: tuple[Tensor, Tensor], edge_attr: object
) -> Tensor:
    """The layer's ``edge_updater``, with a faster backward pass."""
    graph = graph.resize(len(alpha[1]), len(alpha[0]))
    ends = graph.sources.gather(alpha[0]), graph.targets.gather(alpha[1])
    return layer.edge_update(
        *ends, edge_attr, graph.edge_index[1], None, graph.shape[0]
    )


def _tile_with_transpose(pattern: Pattern, count: int) -> Pattern:
    out, (transposed, order) = pattern.tile(count), pattern.transposed
    out.transposed = transposed.tile(count), tile_index(order, len(order), count)
    return out


def aggregate_by_product(
    layer: MessagePassing, graph: Graph, factor: Tensor | None, x: Tensor
) -> Tensor:
    """Aggregates the messages ``factor * x_j`` with the graph's weights."""
    mean = isinstance(layer.aggr_module, aggr.MeanAggregation)
    weight = graph.mean_weight if mean else graph.weight
    if factor is None:
        return multiply_lazily(graph.derive(mean, lambda: graph.to_matrix(weight)), x)
    if x.dim() == 2:
        return multiply_lazily(graph.to_matrix(weight * factor.flatten()), x)
    values = graph.sort_by_target(factor).t().contiguous() * graph.sort_by_target(
        weight
    )
    pattern, count = graph.by_target[0], x.size(1)
    if values.numel() <= _MAX_TILED_ENTRIES:
        tiled = graph.derive(
            ('heads', count), lambda: _tile_with_transpose(pattern, count)
        )
        out = SparseMatrix(tiled, values.flatten()) @ x.transpose(0, 1).flatten(0, 1)
        return out.unflatten(0, (count, -1)).transpose(0, 1).contiguous()
    heads = zip(values, x.unbind(1), strict=True)
    return torch.stack(
        [SparseMatrix(pattern, value) @ head for value, head in heads], 1
    )
