"""Converts between edge lists and the forms that ``adj_t`` can have."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor


def adjacency_to_edge_index(adj_t: Any) -> tuple[Tensor, Tensor | None]:
    """Returns ``edge_index`` and the values, in the order of storage."""
    if isinstance(adj_t, SparseTensor):
        target, source, value = adj_t.coo()
        return torch.stack([source, target]), value
    if not isinstance(adj_t, Tensor):
        raise TypeError(
            "'adj_t' must be a SparseTensor or a sparse torch."
            f'Tensor, not a {type(adj_t).__name__}'
        )
    if adj_t.layout == torch.sparse_csc:
        source, target = adj_t.t().to_sparse_coo().indices()
        return torch.stack([source, target]), adj_t.values()
    if adj_t.layout in (torch.sparse_bsr, torch.sparse_bsc):
        raise ValueError(
            f"'adj_t' has the layout {adj_t.layout}, which PyG's layers do not "
            "support. Pass a CSR, CSC or COO tensor, or 'edge_index'"
        )
    adj_t = adj_t.to_sparse_coo().coalesce()
    return adj_t.indices().flip(0), adj_t.values()


def as_edge_index(edges: Any) -> tuple[Tensor, Tensor | None]:
    """Takes an ``edge_index`` or a sparse ``adj_t``."""
    if getattr(edges, 'layout', None) == torch.strided:
        return edges, None
    return adjacency_to_edge_index(edges)


def build_adjacency_like(
    adj_t: Any, edge_index: Tensor, weight: Tensor, shape: tuple[int, int]
) -> Any:
    """Builds a matrix of the same kind as ``adj_t``."""
    source, target = edge_index
    if isinstance(adj_t, SparseTensor):
        return SparseTensor(row=target, col=source, value=weight, sparse_sizes=shape)
    out = torch.sparse_coo_tensor(
        edge_index.flip(0), weight, shape, device=weight.device, check_invariants=False
    ).coalesce()
    if adj_t.layout == torch.strided:
        return out.to_dense()
    return out.to_sparse(layout=adj_t.layout)
