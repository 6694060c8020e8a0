"""Checks a user's ``Data`` or ``HeteroData``, and reads it into an input graph."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

from ..ops.graph import Graph
from ..ops.sparse import Features, compress_features
from .adjacency import adjacency_to_edge_index
from .input_graph import InputGraph, NodeType, Relation
from .schema import Schema, find_relation_groups


def check_data(data: Any) -> None:
    if not isinstance(data, (Data, HeteroData)):
        raise TypeError(
            f"'data' is a {type(data).__name__}. Pass a torch_geometric.data.Data "
            'or HeteroData, such as Data(x=features, edge_index=edges, y=labels)'
        )


def format_attribute_name(store: Any, attribute: str) -> str:
    """How an error names an attribute."""
    key = getattr(store, '_key', None)
    return f"'data.{attribute}'" if key is None else f"'{attribute}' of {key!r}"


def get_relation_shape(data: Any, store: Any) -> tuple[int, int]:
    """The numbers of targets and sources of a relation."""
    if isinstance(data, HeteroData):
        source, _, target = store._key
        return data[target].num_nodes, data[source].num_nodes
    return data.num_nodes, data.num_nodes


def get_device(data: Any) -> torch.device:
    values = (value for store in data.stores for value in store.values())
    devices = (value.device for value in values if isinstance(value, Tensor))
    return next(devices, torch.device('cpu'))


def normalize_edge_format(data: Any) -> Any:
    """A shallow copy in which each relation has an ``edge_index`` tensor. An
    ``adj_t`` gives its values as ``edge_weight``, and is replaced by ``True``.
    """
    check_data(data)
    out, device = copy.copy(data), get_device(data)
    for store in out.stores:
        for name, value in list(store.items()):
            if (isinstance(value, np.ndarray) and value.dtype.kind in 'biuf') or (
                isinstance(value, list) and name in ('x', 'edge_index', 'edge_weight')
            ):
                store[name] = torch.as_tensor(value, device=device)
    if isinstance(out, HeteroData):
        _check_types(out)
    for store in out.edge_stores:
        edge_index = store.get('edge_index')
        if edge_index is None and 'adj_t' in store:
            edge_index, value = adjacency_to_edge_index(store.adj_t)
            if value is not None and 'edge_weight' not in store:
                store.edge_weight = value
            store.adj_t = True
        elif isinstance(edge_index, EdgeIndex):
            edge_index = edge_index.as_tensor()
        if edge_index is None or edge_index.numel() == 0:
            edge_index = torch.empty(2, 0, dtype=torch.long, device=device)
        store.edge_index = edge_index
    return out


def _check_types(data: HeteroData) -> None:
    if not data.edge_types:
        raise ValueError(
            "'data' has no edge type, and none is invented. Add one, which may be "
            "empty: data['a', 'to', 'a'].edge_index = torch.empty(2, 0).long()"
        )
    for key in data.edge_types:
        for kind in key[::2]:
            if kind not in data.node_types or data[kind].num_nodes is None:
                raise ValueError(
                    f'The edge type {key!r} has the node type {kind!r}, whose size '
                    f'is unknown. Set data[{kind!r}].x or data[{kind!r}].num_nodes'
                )


def remove_features(data: Any) -> Any:
    out = copy.copy(data)
    for store in out.node_stores:
        store.num_nodes = store.num_nodes
        store.x = store.pos = None
    return out


def get_feature_matrix(store: Any) -> Tensor | None:
    """``x``, or else ``pos``, as a matrix. A long vector of distinct integers
    holds ids, not features.
    """
    if (x := store.get('x', store.get('pos'))) is None:
        return None
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise TypeError(
            f'{format_attribute_name(store, "x")} is a {type(x).__name__}. Make it a '
            'tensor [N, F]'
        )
    if len(x) != store.num_nodes:
        raise ValueError(
            f"{format_attribute_name(store, 'x')} has {len(x)} rows, but 'num_nodes' "
            f'is {store.num_nodes}. Give each node one row'
        )
    if x.dim() == 1 and not x.is_floating_point() and len(x.unique()) == len(x) > 100:
        return None
    x = x.detach()
    return x if x.dim() == 2 else x.reshape(len(x), x.shape[1:].numel())


def read_features(store: Any, like: Tensor) -> tuple[Features | None, Tensor | None]:
    """Returns ``x`` and ``precise_x`` of a :class:`NodeType`."""
    if (raw := get_feature_matrix(store)) is None or raw.size(1) == 0:
        return None, None
    x = compress_features(raw.to(like.device, like.dtype))
    values = x if isinstance(x, Tensor) else x.value
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        first = (~values.isfinite()).nonzero()[0]
        node, column = (
            first
            if isinstance(x, Tensor)
            else (x.pattern.row[first], x.pattern.col[first])
        )
        raise ValueError(
            f'{format_attribute_name(store, "x")} is NaN or infinite at node '
            f'{int(node)}, '
            f'column {int(column)}. Impute or drop such values'
        )
    is_precise = raw.dtype in (torch.float64, torch.int64, torch.int32)
    is_rounded = is_precise and raw.layout == torch.strided and raw.dtype != like.dtype
    return x, raw if is_rounded else None


def check_index(data: Any, store: Any, attribute: str) -> None:
    index, key = store[attribute], store._key
    name = f"'{attribute}'" if key is None else format_attribute_name(store, attribute)
    if index.dim() != 2 or len(index) != 2 or index.is_floating_point():
        raise ValueError(
            f'{name} is a {index.dtype} tensor of shape {list(index.shape)}. '
            'Make it integers of shape [2, E]'
        )
    bounds = torch.stack(index.aminmax(dim=1), 1).tolist() if index.numel() else []
    for end, (size, nodes) in enumerate(
        zip(get_relation_shape(data, store)[::-1], bounds, strict=False)
    ):
        for node in nodes:
            if not 0 <= node < size:
                kind = '' if key is None else f' of the type {key[2 * end]!r}'
                raise ValueError(
                    f'{name} names node {node}, out of range for {size} nodes{kind}. '
                    "Number the nodes from 0, in the order of the rows of 'x'"
                )


def _read_edge_weight(store: Any, device: torch.device) -> Tensor:
    count, weight = store.edge_index.size(1), store.get('edge_weight')
    if weight is None or count == 0:
        return torch.ones(count, device=device)
    name = (
        "'edge_weight'"
        if store._key is None
        else format_attribute_name(store, 'edge_weight')
    )
    if weight.shape not in ((count,), (count, 1)):
        raise ValueError(
            f'{name} has the shape {list(weight.shape)}. '
            f'Give one weight for each of the {count} edges'
        )
    if not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError(
            f'{name} has negative, NaN or infinite values. Weights are '
            'strengths: make them positive, or drop those edges'
        )
    precise = weight.dtype if weight.dtype == torch.float64 else torch.float32
    return weight.detach().flatten().to(device, precise)


def check_edges(data: Any) -> None:
    for store in data.edge_stores:
        check_index(data, store, 'edge_index')
        if 'edge_weight' in store:
            _read_edge_weight(store, store.edge_index.device)


def _sort_edges(
    edge_index: Tensor, weight: Tensor, positions: Tensor, size: int
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Returns ``origin``, ``loops`` and ``parallel`` of a :class:`Relation`, for the
    edges at ``positions``.
    """
    keys = (edge_index[0] * size + edge_index[1])[positions]
    is_loop = keys % (size + 1) == 0
    loops, positions, keys = positions[is_loop], positions[~is_loop], keys[~is_loop]
    if (keys[1:] > keys[:-1]).all():
        return positions, loops, None
    # The heaviest copy of an edge goes first, and represents it.
    order = weight[positions].argsort(descending=True, stable=True)
    keys, by_key = keys[order].sort(stable=True)
    positions, counts = (
        positions[order[by_key]],
        keys.unique_consecutive(return_counts=True)[1],
    )
    parallel = (positions, counts) if len(counts) < len(positions) else None
    return positions[counts.cumsum(0) - counts], loops, parallel


def _read_edge_types(store: Any, known: Schema | None) -> list[Any] | None:
    if store._key is not None or (types := store.get('edge_type')) is None:
        return None
    count = store.edge_index.size(1)
    if types.shape != (count,) or types.is_floating_point() or (types < 0).any():
        raise ValueError(
            f"'data.edge_type' is a {types.dtype} tensor of shape {list(types.shape)}. "
            f'Give each of the {count} edges the number of its relation, from 0'
        )
    fitted = [] if known is None else known.relations
    return sorted(
        {*types.unique().tolist(), *(k for k in fitted if isinstance(k, int))}
    )


def read_graph(
    data: Any,
    like: Tensor,
    directed: bool = False,
    known: Schema | None = None,
    sort_types: bool = True,
) -> InputGraph:
    """Reads what :func:`normalize_edge_format` returns, with the device and precision
    of ``like``. An edge of weight 0 is no edge. ``known`` is what a fit has seen.
    """
    device, found, batches, size = like.device, {}, [], 0
    stores = {store._key: store for store in data.node_stores}
    # Nodes are numbered in an order that does not depend on that of `data`.
    order = [name for name, _ in known.node_types if name in stores] if known else []
    order += (sorted if sort_types else list)(n for n in stores if n not in order)
    for store in map(stores.__getitem__, order):
        count, batch = store.num_nodes or 0, store.get('batch')
        x, precise_x = read_features(store, like) if count else (None, None)
        found[store._key] = NodeType(store._key, size, size + count, x, precise_x)
        zeros = torch.zeros(count, dtype=torch.long, device=device)
        batches.append(zeros if batch is None else batch.to(device, torch.long))
        size += count
    node_types = [found[name] for name in stores]
    if size == 0:
        raise ValueError("'data' has no nodes. Set 'data.x', or 'data.num_nodes'")
    batch, names, relations = torch.cat(batches), [t.name for t in node_types], []

    for number, store in enumerate(data.edge_stores):
        check_index(data, store, 'edge_index')
        key = store._key
        ends = (names.index(key[0]), names.index(key[2])) if key else (0, 0)
        edge_index = store.edge_index.to(device, torch.long)
        if key is not None:
            edge_index = edge_index + batch.new_tensor(
                [[node_types[e].start] for e in ends]
            )
        if 'batch' in data and not batch[edge_index[0]].equal(batch[edge_index[1]]):
            raise ValueError(
                "'edge_index' joins nodes that 'data.batch' puts in different graphs. "
                "If 'batch' does not number graphs, give it another name"
            )
        weight = _read_edge_weight(store, device)
        kinds: list[Any] = _read_edge_types(store, known) or [None]
        for kind in kinds:
            requested = weight > 0
            if kind is not None:
                requested &= store.edge_type.to(device) == kind
            origin, loops, parallel = _sort_edges(
                edge_index, weight, requested.nonzero()[:, 0], size
            )
            is_clean = len(origin) == len(weight) and bool((origin.diff() > 0).all())
            edges = Graph(
                edge_index if is_clean else edge_index[:, origin],
                weight[origin].to(like.dtype).clamp_min(torch.finfo(like.dtype).tiny),
                size,
            )
            relation_key = key if kind is None else kind
            relations.append(
                Relation(relation_key, number, ends, edges, origin, loops, parallel)
            )

    if known is not None:
        known.check(node_types, relations)
    relation_groups = find_relation_groups(relations, directed, known, sort_types)
    count = int(batch.max()) + 1 if 'batch' in data else 1
    return InputGraph(
        tuple(node_types), tuple(relations), relation_groups, batch, count, like.dtype
    )
