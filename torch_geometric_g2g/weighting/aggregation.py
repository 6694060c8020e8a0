"""Weighted aggregations.

With all weights 1 each equals the plain aggregation. An edge of weight 0 has
no effect, and the result fades to that of an isolated node as a node loses all
its edges.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.graph import Graph


def broadcast_edge_values(value: Tensor, like: Tensor) -> Tensor:
    return value.view(-1, *[1] * (like.dim() - 1)).to(like.dtype)


def _scatter(graph: Graph, value: Tensor, how: str) -> Tensor:
    index = graph.edge_index[1].view(-1, *[1] * (value.dim() - 1)).expand_as(value)
    out = value.new_full((graph.shape[0], *value.shape[1:]), how == 'prod')
    return out.scatter_reduce(0, index, value, how, include_self=False)


def _aggregate_max(graph: Graph, messages: Tensor) -> Tensor:
    messages, graph = messages[graph.present], graph.without_zeros
    floor = graph.gather_targets(_scatter(graph, messages, 'amin'))
    faded = floor.lerp(messages, broadcast_edge_values(graph.weight, messages))
    return broadcast_edge_values(1 - graph.absence, messages) * _scatter(
        graph, faded, 'amax'
    )


def aggregate(graph: Graph, messages: Tensor, how: str) -> Tensor:
    """Reduces ``messages`` ``[E, ...]`` at their targets."""
    if how in ('max', 'amax'):
        return _aggregate_max(graph, messages)
    if how in ('min', 'amin'):
        return -_aggregate_max(graph, -messages)
    if how == 'mul':
        faded = 1 + broadcast_edge_values(graph.weight, messages) * (messages - 1)
        return _scatter(graph, faded, 'prod')
    weight = graph.mean_weight if how == 'mean' else graph.weight
    return graph.sum_at_targets(broadcast_edge_values(weight, messages) * messages)


def compute_weighted_softmax(graph: Graph, logits: Tensor) -> Tensor:
    """The softmax whose product with the weights is the weighted attention.

    Equal logits give the weighted mean.
    """
    dtype, targets = logits.dtype, graph.targets
    logits = logits.to(torch.promote_types(dtype, graph.weight.dtype))
    weight = broadcast_edge_values(graph.weight, logits)
    with torch.no_grad():
        log_weight = graph.derive('log', lambda: graph.weight.log().clamp_min(-1e30))
        shifted = logits + broadcast_edge_values(log_weight, logits)
        shift = targets.reduce(shifted, 'max')
    # After the shift a node's largest `weight * exp` is 1. The cap only binds
    # where the weight is almost 0, and keeps those terms finite. It is no
    # `clamp_max`, whose backward pass is ten times slower.
    exp = F.hardtanh(logits - graph.gather_targets(shift), -torch.inf, 30).exp()
    total = targets.sum(weight * exp).clamp_min(0.5)
    presence = graph.degree / (graph.degree + graph.absence)
    return (exp * targets.gather(broadcast_edge_values(presence, total) / total)).to(
        dtype
    )
