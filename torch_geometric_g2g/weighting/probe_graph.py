"""The tiny graph of the probe, with the attributes of a user's data."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from ..data.from_pyg import get_relation_shape
from .inputs import Inputs

NUM_NODES, ISOLATED_NODE = 8, 3
# Source, target and weight. Node 6 fades out. Low weights stand for 0, so that
# a layer cannot pass by skipping zeros alone.
_LOW_WEIGHT = 1e-20
_EDGES = [
    (0, 1, 1),
    (1, 0, 1),
    (2, 0, _LOW_WEIGHT),
    (1, 2, 1),
    (2, 1, 1),
    (7, 7, 1),
    (2, 7, 1),
    (7, 2, 1),
    (4, 4, 0),
    (4, 0, 1),
    (7, 4, 1),
    (5, 1, _LOW_WEIGHT),
    (4, 5, 1),
    (5, 7, 1),
    (0, 6, _LOW_WEIGHT),
    (6, 2, _LOW_WEIGHT),
    (1, 4, _LOW_WEIGHT),
    (5, 4, _LOW_WEIGHT),
]


def _select_rows(
    old: Any, store: Any, count: int, other: int, requested: Tensor, edges: bool
) -> None:
    """Gives ``store`` rows of the attributes of ``old`` that have one for each of
    ``count`` nodes or edges. The name decides where there are as many of the
    ``other`` kind.
    """
    for name, value in list(old.items()):
        if not isinstance(value, Tensor) or 'index' in name or value.dim() == 0:
            continue
        if len(value) == count and (count != other or name.startswith('edge') == edges):
            if count == 0:
                store[name] = value.new_ones(len(requested), *value.shape[1:]) * (
                    value.is_floating_point()
                )
            else:
                store[name] = value.index_select(0, requested.to(value.device) % count)


def _get_edge_stores(data: Any) -> list[Any]:
    return [store for store in data.edge_stores if 'edge_index' in store]


def _get_other_count(data: Any, edges: bool) -> int:
    if isinstance(data, HeteroData):
        return -1
    return data.num_nodes if edges else data.edge_index.size(1)


def build_probe_inputs(data: Any, dtype: torch.dtype, all_nodes: bool) -> Inputs:
    """Each relation gets the same few edges. Unless ``all_nodes`` are kept, each
    node type gets a few nodes with random features.
    """
    out = copy.copy(data)
    device = _get_edge_stores(data)[0].edge_index.device
    edges = torch.tensor(_EDGES, dtype=torch.float32, device=device)
    generator = torch.Generator().manual_seed(0)
    for store in out.stores:
        # A sampler's counts for each hop. With zeros, `trim_to_layer` trims nothing.
        for name in [name for name in store if name.startswith('num_sampled_')]:
            store[name] = [0] * len(store[name])
    for old, store in zip(data.node_stores, out.node_stores, strict=True):
        if all_nodes:
            break
        nodes = torch.arange(NUM_NODES, device=device)
        _select_rows(
            old, store, old.num_nodes, _get_other_count(data, False), nodes, False
        )
        store.num_nodes = NUM_NODES
        if (x := store.get('x')) is not None and x.is_floating_point():
            x = torch.rand(x.shape, generator=generator, device='cpu').to(
                device, x.dtype
            )
            store.x = x
        if 'batch' in store:
            store.batch, store.ptr = nodes * 0, nodes.new_tensor([0, NUM_NODES])

    weights = []
    for old, store in zip(_get_edge_stores(data), _get_edge_stores(out), strict=True):
        count, rows = old.edge_index.size(1), torch.arange(len(edges), device=device)
        rows = rows * max(count // len(edges), 1)
        _select_rows(old, store, count, _get_other_count(data, True), rows, True)
        if isinstance(given := store.get('edge_weight'), Tensor):
            # Weights that differ by orders of magnitude would exceed the tolerances.
            store.edge_weight = given.clamp(0.1, 10).to(given.dtype)
        sizes = torch.tensor(get_relation_shape(out, store)[::-1], device=device)[
            :, None
        ]
        store.edge_index = edges[:, :2].t().long().contiguous() % sizes
        if 'edge_label_index' in store:
            store.edge_label_index = store.edge_index.flip(1)
        weights.append(edges[:, 2].to(dtype))
    return Inputs.from_data(out, weights)


def remove_low_weight_edges(sample: Inputs) -> Inputs:
    data = copy.copy(sample.data)
    kept = (sample.graphs[0].weight == 1).nonzero()[:, 0]
    for store in _get_edge_stores(data):
        _select_rows(
            store, store, len(_EDGES), _get_other_count(data, True), kept, True
        )
        store.edge_index = store.edge_index[:, kept]
    return Inputs.from_data(data, [graph.weight[kept] for graph in sample.graphs])
