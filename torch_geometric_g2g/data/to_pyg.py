"""Puts new edges into a copy of a user's data, in the form that it had.

A learned weight is a factor on the weight that an edge had. Where the data has
weights, ``edge_weight`` holds the product, and the factor is stored beside it.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.utils import coalesce

from ..ops.graph import Graph
from .adjacency import build_adjacency_like
from .edge_attributes import (
    compute_default_weights,
    find_edge_attributes,
    may_hold_weights,
    reindex_edge_attribute,
    update_batch_slices,
)
from .from_pyg import get_device, get_relation_shape, normalize_edge_format
from .input_graph import InputGraph, Relation
from .marker import MARK, is_marked

FACTOR = 'g2g_edge_factor'


class OutputEdges(NamedTuple):
    """The edges of one storage, in its own numbering. ``origin`` is each one's
    position in the user's data or -1, and ``relation`` its ``edge_type``.
    """

    edge_index: Tensor
    factor: Tensor
    origin: Tensor | None
    relation: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> 'OutputEdges':
        parts: list[Any] = [part if part is None else function(part) for part in self]
        return OutputEdges(*parts)

    def to(self, device: torch.device) -> 'OutputEdges':
        return self.map(lambda part: part.to(device))

    def select_edges(self, index: Tensor) -> 'OutputEdges':
        return self.map(lambda part: part.index_select(-1, index))


def _build_relation_edges(
    store: Any,
    graph: InputGraph,
    relation: Relation,
    edges: Graph,
    traced: bool,
    loops: Tensor,
) -> OutputEdges:
    # A symmetric graph is sorted by target, and so by source once it is flipped.
    edge_index = edges.edge_index.flip(0) if edges.is_symmetric else edges.edge_index
    factor, origin = edges.weight, None
    if traced or relation.parallel is not None:
        column, origin = relation.trace_edges(edge_index, graph.is_undirected(relation))
        if column is not None:
            edge_index, factor = edge_index[:, column], factor[column]
        origin = origin if traced else None
    if starts := [graph.node_types[end].start for end in relation.ends if store._key]:
        edge_index = edge_index - edge_index.new_tensor(starts)[:, None]
    if len(loops):
        loop_index = store.edge_index.to(edge_index)[:, loops]
        edge_index = torch.cat([edge_index, loop_index], 1)
        factor = torch.cat([factor, factor.new_ones(loop_index.size(1))])
        origin = None if origin is None else torch.cat([origin, loops])
    typed = isinstance(relation.key, int)
    kind = torch.full_like(edge_index[0], relation.key) if typed else None
    return OutputEdges(edge_index, factor, origin, kind)


def _select_self_loops(
    store: Any, graph: InputGraph, relation: Relation, among: Tensor | None
) -> Tensor:
    if among is None:
        return relation.loops
    nodes = store.edge_index[0].to(among)[relation.loops]
    return relation.loops[
        torch.isin(nodes + graph.node_types[relation.ends[0]].start, among)
    ]


def build_output_edges(
    data: Any,
    graph: InputGraph,
    edges: list[Graph],
    among: Tensor | None = None,
    loops: bool = True,
) -> list[OutputEdges]:
    """Sorts the edges of each relation into the storages of ``data``. The given
    self-loops, which are no pairs, stay as they are: all, or those ``among`` some
    nodes.
    """
    out = []
    for number, store in enumerate(data.edge_stores):
        traced = 'edge_weight' in store or bool(find_edge_attributes(data, store))
        parts = [
            _build_relation_edges(
                store,
                graph,
                relation,
                relation_edges,
                traced,
                _select_self_loops(store, graph, relation, among)[
                    : None if loops else 0
                ],
            )
            for relation, relation_edges in zip(graph.relations, edges, strict=True)
            if relation.store == number
        ]
        output_edges = parts[0]
        if len(parts) > 1:
            columns = zip(*parts, strict=True)
            output_edges = OutputEdges._make(
                c[0] if c[0] is None else torch.cat(c, -1) for c in columns
            )
        keys = output_edges.edge_index[0] * graph.size + output_edges.edge_index[1]
        is_sorted = (keys[1:] >= keys[:-1]).all()
        out.append(
            output_edges
            if is_sorted
            else output_edges.select_edges(keys.argsort(stable=True))
        )
    return out


def to_relation_graphs(
    graph: InputGraph, outputs_by_store: list[OutputEdges]
) -> list[Graph]:
    """The inverse of :func:`build_output_edges`."""
    out = []
    for relation in graph.relations:
        store_edges = outputs_by_store[relation.store]
        starts = [[graph.node_types[end].start] for end in relation.ends]
        edge_index = store_edges.edge_index + store_edges.edge_index.new_tensor(starts)
        requested = edge_index[0] != edge_index[1]
        if store_edges.relation is not None:
            requested &= store_edges.relation == relation.key
        ends, factor = coalesce(
            edge_index[:, requested], store_edges.factor[requested], graph.size, 'max'
        )
        out.append(Graph(ends, factor, graph.size))
    return out


def _get_edge_batch(data: Any, store: Any, edge_index: Tensor) -> Tensor:
    batch = (store if store._key is None else data[store._key[0]]).get('batch')
    return (
        torch.zeros_like(edge_index[0])
        if batch is None
        else batch[edge_index[0]].long()
    )


def split_output_edges(
    batch: Any, outputs_by_store: list[OutputEdges]
) -> Iterator[tuple[Any, list[OutputEdges]]]:
    """Takes a ``Batch`` with edge lists apart, together with its output edges. It
    leaves out a ``HeteroData``, which PyG cannot take apart if a node type has no
    features.
    """
    if isinstance(batch, HeteroData):
        return
    (output_edges,) = outputs_by_store
    old, new = (batch.batch[source.edge_index[0]] for source in (batch, output_edges))
    output_edges = output_edges._replace(
        edge_index=output_edges.edge_index - batch.ptr[new]
    )
    if (origin := output_edges.origin) is not None:
        before = torch.searchsorted(old, new)
        output_edges = output_edges._replace(
            origin=origin.where(origin < 0, origin - before)
        )
    counts = new.bincount(minlength=batch.num_graphs).tolist()
    entry_indices = torch.arange(len(new), device=new.device).split(counts)
    for data, entry_index in zip(batch.to_data_list(), entry_indices, strict=True):
        # Alone, a graph may seem to have edge attributes that the batch has not.
        if origin is not None or not find_edge_attributes(data, data.edge_stores[0]):
            yield data, [output_edges.select_edges(entry_index)]


def _reindex_weights(
    data: Any, store: Any, given: Tensor, output_edges: OutputEdges
) -> Tensor:
    """Like :func:`reindex_edge_attribute`, but an added edge gets its graph's median
    weight.
    """
    assert output_edges.origin is not None
    old, new = (
        _get_edge_batch(data, store, source.edge_index)
        for source in (store, output_edges)
    )
    size = int(torch.cat([old, new, old.new_zeros(1)]).max()) + 1
    rows = torch.cat([given, compute_default_weights(given, old, size)])
    return rows[output_edges.origin.where(output_edges.origin >= 0, len(given) + new)]


def replace_edges(
    data: Any,
    outputs_by_store: list[OutputEdges],
    weight_attributes: Sequence[str] = (),
) -> tuple[Any, list[Tensor]]:
    """Returns a copy of what :func:`normalize_edge_format` gave, with the new edges and
    their attributes, and the factors. The values of an ``adj_t`` join those.
    ``weight_attributes`` have several columns, and scale the model's messages.
    """
    out, factors = copy.copy(data), []
    for old, store, output_edges in zip(
        data.edge_stores, out.edge_stores, outputs_by_store, strict=True
    ):
        output_edges = output_edges.to(old.edge_index.device)
        factor = output_edges.factor
        for name in find_edge_attributes(data, old):
            assert output_edges.origin is not None
            dim = data.__cat_dim__(name, old[name], old)
            if dim == 0 and (
                name in weight_attributes or may_hold_weights(name, old[name])
            ):
                store[name] = _reindex_weights(data, old, old[name], output_edges)
            else:
                store[name] = reindex_edge_attribute(
                    name, old[name], output_edges.origin, dim
                )
        if 'edge_weight' in old:
            given = old.edge_weight.flatten()
            given = given.to(torch.promote_types(given.dtype, factor.dtype))
            weight = _reindex_weights(data, old, given, output_edges)
            store.edge_weight = weight.where(weight > 0, 1)
            if old.get('adj_t') is True:
                factor = factor * store.pop('edge_weight')
        if output_edges.relation is not None:
            store.edge_type = output_edges.relation
        store.edge_index = output_edges.edge_index
        factors.append(factor)
    return out, factors


def build_output_data(
    raw: Any,
    data: Any,
    outputs_by_store: list[OutputEdges] | None,
    mark: int | None,
    dtype: torch.dtype,
    relative: bool = True,
    weight_attributes: Sequence[str] = (),
) -> Any:
    """The transform's output for ``raw``, of which ``data`` is the form with edge
    lists. Without ``outputs_by_store`` the edges stay as they are. Unless the factors
    are ``relative``, they replace the given weights.
    """
    if outputs_by_store is None:
        out = copy.copy(data)
        factors = [
            torch.ones_like(s.edge_index[0], dtype=dtype) for s in out.edge_stores
        ]
    else:
        if not relative:
            data = copy.copy(data)
            for store in data.edge_stores:
                store.pop('edge_weight', None)
        outputs_by_store = list(
            map(_sort_like_adjacency, raw.edge_stores, outputs_by_store)
        )
        out, factors = replace_edges(data, outputs_by_store, weight_attributes)

    per_edge, graph_of = [], []
    for old, store, factor in zip(
        raw.edge_stores, out.edge_stores, factors, strict=True
    ):
        graph_of.append(_get_edge_batch(out, store, store.edge_index))
        per_edge.append(
            _store_weights(out, old, store, factor, outputs_by_store is None)
        )
    for store in out.node_stores if mark is not None else ():
        # One value for each node, so that it survives subgraphs and batches.
        store[MARK] = torch.full((store.num_nodes,), mark or 0, device=get_device(data))
    update_batch_slices(out, per_edge, [] if mark is None else [MARK], graph_of)
    return out


def _sort_like_adjacency(store: Any, output_edges: OutputEdges) -> OutputEdges:
    """A copy. With an ``adj_t``, attributes follow the entries, which go by target."""
    if 'adj_t' in store and getattr(store.adj_t, 'layout', None) != torch.sparse_csc:
        return output_edges.select_edges(
            output_edges.edge_index[1].argsort(stable=True)
        )
    return output_edges.map(torch.clone)


def _store_weights(
    data: Any, old: Any, store: Any, factor: Tensor, as_given: bool
) -> list[str]:
    """Returns the names of the storage's attributes with a value for each edge."""
    if 'adj_t' in old and 'edge_index' not in old and as_given:
        del store['edge_index']
        store.adj_t, store.edge_weight = old.adj_t, old.get('edge_weight')
        return []
    names = [*find_edge_attributes(data, store), 'edge_weight', 'edge_index']
    if 'edge_weight' not in store:
        store.edge_weight = factor
    else:
        store[FACTOR] = factor
        names.append(FACTOR)
        if not as_given:
            store.edge_weight = store.edge_weight * factor
    if not as_given:
        store.pop('num_sampled_edges', None)  # A sampler's count for each hop.
        if 'adj_t' in old:
            edges = store.edge_index, store.edge_weight
            store.adj_t = build_adjacency_like(
                old.adj_t, *edges, get_relation_shape(data, store)
            )
            if 'edge_index' not in old:
                del store[names.pop(names.index('edge_index'))]
    return names


def split_weights(data: Any) -> tuple[Any, list[Tensor | None]]:
    """The inverse of :func:`build_output_data`: the data with edge lists and with the
    weights that it was given, and the factors. On raw data, the weights are the
    factors.
    """
    out, factors = normalize_edge_format(data), []
    for store in out.edge_stores:
        weight = store.pop('edge_weight', None)
        factor = store.pop(FACTOR, None)
        if factor is not None and weight is not None:
            store.edge_weight = weight.flatten() / factor.where(factor > 0, 1)
        elif weight is not None and not is_marked(out):
            store.edge_weight = torch.ones_like(weight)
        factors.append(weight if factor is None else factor)
    return out, factors
