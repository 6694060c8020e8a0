"""The weighted forward pass of PyG's stock models, as ``torch.export`` and
``torch.compile`` can trace it: plain tensor operations, with no shape or branch that
depends on values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as gnn

from .inputs import get_float_dtype


def _sum_at(index: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return values.new_zeros(like.size(0), *values.shape[1:]).index_add(0, index, values)


def _sum_messages(x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
    return _sum_at(
        edge_index[1], weight[..., None] * x.index_select(0, edge_index[0]), x
    )


def _append_loops(
    x: Tensor, edge_index: Tensor, weight: Tensor, loop_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The given self-loops get the weight 0."""
    nodes = torch.arange(x.size(0), device=x.device).expand(2, -1)
    weight = weight * (edge_index[0] != edge_index[1])
    return torch.cat([edge_index, nodes], 1), torch.cat([weight, loop_weight])


def _compute_mean_denominator(x: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """The degree plus the product of ``1 - weight``, as in ``Graph.mean_weight``."""
    logs = (1 - weight).clamp_min(torch.finfo(weight.dtype).eps ** 2).log()
    return _sum_at(target, weight, x) + _sum_at(target, logs, x).exp()


def _run_gcn(conv: Any, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
    if conv.normalize and conv.add_self_loops:
        # A node's last self-loop with a positive weight replaces the unit one.
        is_loop = (edge_index[0] == edge_index[1]) & (weight > 0)
        position = torch.arange(1, weight.size(0) + 1, device=x.device) * is_loop
        last = position.new_zeros(x.size(0)).scatter_reduce(
            0, edge_index[1], position, 'amax'
        )
        loops = F.pad(weight, (1, 0), value=1)[last]
        edge_index, weight = _append_loops(x, edge_index, weight, loops)
    if conv.normalize:
        degree = _sum_at(edge_index[1], weight, x)
        scale = (degree + (degree == 0)).rsqrt() * (degree != 0)
        weight = scale[edge_index[0]] * weight * scale[edge_index[1]]
    out = _sum_messages(conv.lin(x), edge_index, weight)
    return out if conv.bias is None else out + conv.bias


def _run_sage(conv: Any, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
    out = _sum_messages(conv.lin(x).relu() if conv.project else x, edge_index, weight)
    if conv.aggr == 'mean':
        out = out / _compute_mean_denominator(x, edge_index[1], weight)[:, None]
    out = conv.lin_l(out) + conv.lin_r(x) if conv.root_weight else conv.lin_l(out)
    return F.normalize(out, dim=-1) if conv.normalize else out


def _run_gin(conv: Any, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
    return conv.nn(_sum_messages(x, edge_index, weight) + (1 + conv.eps) * x)


def _run_gat(conv: Any, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
    if conv.add_self_loops:
        edge_index, weight = _append_loops(
            x, edge_index, weight, torch.ones_like(x[:, 0])
        )
    source, target, shape = (
        edge_index[0],
        edge_index[1],
        (-1, conv.heads, conv.out_channels),
    )
    if isinstance(conv, gnn.GATv2Conv):
        h = conv.lin_l(x).view(shape)
        both = h[source] + conv.lin_r(x).view(shape)[target]
        logits = (F.leaky_relu(both, conv.negative_slope) * conv.att).sum(-1)
    else:
        h = (conv.lin_src if conv.lin is None else conv.lin)(x).view(shape)
        h_target = h if conv.lin is not None else conv.lin_dst(x).view(shape)
        logits = (h * conv.att_src).sum(-1)[source] + (h_target * conv.att_dst).sum(-1)[
            target
        ]
        logits = F.leaky_relu(logits, conv.negative_slope)
    logits = logits + weight.clamp_min(torch.finfo(weight.dtype).tiny).log()[:, None]
    shift = torch.zeros_like(h[..., 0]).scatter_reduce(
        0,
        target[:, None].expand_as(logits),
        logits.detach(),
        'amax',
        include_self=False,
    )
    alpha = (logits - shift[target]).exp()
    presence = _sum_at(target, weight, x) / _compute_mean_denominator(x, target, weight)
    alpha = alpha * (presence[:, None] / _sum_at(target, alpha, x).clamp_min(1))[target]
    out = _sum_messages(h, edge_index, F.dropout(alpha, conv.dropout, conv.training))
    out = out.flatten(1) if conv.concat else out.mean(1)
    out = out if conv.res is None else out + conv.res(x)
    return out if conv.bias is None else out + conv.bias


# For each model, its layer function and the aggregations that this implements.
_LAYERS: dict[type, tuple[Any, tuple[str, ...]]] = {
    gnn.GCN: (_run_gcn, ('add', 'sum')),
    gnn.GraphSAGE: (_run_sage, ('add', 'sum', 'mean')),
    gnn.GIN: (_run_gin, ('add', 'sum')),
    gnn.GAT: (_run_gat, ('add', 'sum')),
}


def _find_layer(model: nn.Module) -> tuple[Any, tuple[str, ...]] | None:
    """``torch.export`` wraps modules in subclasses, so the methods identify a model."""
    for kind, layer in _LAYERS.items():
        if isinstance(model, kind):
            cls: Any = type(model)
            stock: Any = kind
            is_stock = cls.forward is stock.forward and cls.init_conv is stock.init_conv
            return layer if is_stock else None
    return None


def is_traceable(model: Any) -> bool:
    layer = _find_layer(model)
    return layer is not None and all(
        conv.aggr in layer[1] and conv.flow == 'source_to_target'
        for conv in model.convs
    )


def run_traceable(
    model: nn.Module, x: Tensor, edge_index: Tensor, weight: Tensor | None
) -> Tensor:
    """Follows ``BasicGNN.forward``."""
    stock: Any = model
    layer, outputs = _find_layer(model), []
    assert layer is not None
    x, edge_index = x.to(get_float_dtype(model)), edge_index.long()
    weight = (
        torch.ones_like(edge_index[0]) if weight is None else weight.flatten()
    ).to(x.dtype)
    for index, (conv, norm) in enumerate(zip(stock.convs, stock.norms, strict=True)):
        x = layer[0](conv, x, edge_index, weight)
        if index < stock.num_layers - 1 or stock.jk_mode is not None:
            act = torch.clone if stock.act is None else stock.act
            x = norm(act(x)) if stock.act_first else act(norm(x))
            outputs.append(x := stock.dropout(x))
    x = stock.jk(outputs) if hasattr(stock, 'jk') else x
    return stock.lin(x) if hasattr(stock, 'lin') else x
