"""Labelled examples, and the graph that they are on."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from ..data.edge_attributes import find_edge_attributes
from ..data.input_graph import InputGraph
from ..data.to_pyg import OutputEdges, build_output_edges, replace_edges
from ..ops.graph import Graph
from ..ops.sampling import sample_neighborhood
from ..ops.sparse import SparseMatrix
from ..parts.candidates import Candidates
from ..parts.shared_graph import tile_graph
from ..weighting.inputs import Inputs


@dataclass(eq=False)
class Instance:
    """A user's data, with edge lists and in the model's precision, and the edges
    that replace its own.

    With neither ``edges`` nor ``outputs_by_store``, it is the data as given. ``nodes``
    are those of a sampled subgraph, which ``edges`` and ``candidates`` renumber.
    ``bare`` is what the model gets in place of data with a weighted ``adj_t``.
    """

    data: Any
    dtype: torch.dtype
    graph: InputGraph | None = None
    candidates: Candidates | None = None
    edges: list[Graph] | None = None
    outputs_by_store: list[OutputEdges] | None = None
    nodes: Tensor | None = None
    bare: Any = None
    weight_attributes: tuple[str, ...] = ()

    def replace_edges(self, edges: list[Graph] | None) -> 'Instance':
        graph = self.graph
        if edges and graph and self.nodes is None and edges[0].shape[0] < graph.size:
            edges = [tile_graph(edges[0], graph.size)]  # A shared graph.
        return replace(self, edges=edges)

    @cached_property
    def union(self) -> Graph:
        """The edges of all relations, with the weights that they were given."""
        assert self.graph is not None
        if self.edges is None:
            return Graph.union(self.graph.edges)
        if not any('edge_weight' in store for store in self.data.edge_stores):
            return Graph.union(self.edges)
        parts = []
        for relation, edges in zip(self.graph.relations, self.edges, strict=True):
            given = self.data.edge_stores[relation.store].get('edge_weight')
            if given is not None and len(relation.origin):
                index = relation.find_edges(
                    self._to_global_ids(edges.edge_index),
                    self.graph.is_undirected(relation),
                )
                given = given.flatten().to(edges.weight)
                weight = given[relation.origin[index]]
                weight = weight.where(index >= 0, given[given > 0].median())
                edges = Graph(edges.edge_index, edges.weight * weight, edges.shape)
            parts.append(edges)
        return Graph.union(parts)

    def _to_global_ids(self, ids: Tensor) -> Tensor:
        return ids if self.nodes is None else self.nodes[ids]

    def get_type_offset(self, node_type: int) -> int:
        """The number of the first node of a type."""
        if self.graph is None:
            return 0
        start = self.graph.node_types[node_type].start
        return (
            start
            if self.nodes is None or start == 0
            else int((self.nodes < start).sum())
        )

    def sample_subgraph(self, seeds: Tensor, max_nodes: int) -> 'Instance':
        """The subgraph of the nodes nearest to ``seeds``."""
        assert self.graph is not None
        graphs, pattern = self.edges or self.graph.edges, self.union.by_target[0]
        none = torch.zeros_like(self.graph.batch, dtype=torch.bool)
        ids, edges = sample_neighborhood([pattern], seeds, max_nodes, none), []
        for graph in graphs:
            part, entry = graph.adjacency.pattern.select_subgraph(ids)
            weight = graph.adjacency.value[entry]
            weight = weight if self.edges else torch.ones_like(weight)
            edges.append(Graph.from_matrix(SparseMatrix(part, weight)))
        return replace(self, edges=edges, nodes=ids)

    @cached_property
    def inputs(self) -> Inputs:
        """What a model is run on."""
        data, graph, edges = self.data, self.graph, self.edges
        if edges is None and self.outputs_by_store is None:
            if self.bare is not None:
                return Inputs(self.bare, [])
            ones = [
                torch.ones_like(s.edge_index[0], dtype=self.dtype)
                for s in data.edge_stores
            ]
            return Inputs.from_data(data, ones, sparse=self._get_sparse_features())
        if edges and graph and _has_plain_edges(data, graph):
            # The graph comes sorted already, with what was derived from it.
            data, (learned,) = self._select_subgraph_attributes(copy.copy(data)), edges
            data.edge_index = learned.edge_index
            if learned.weight.dtype != self.dtype:
                learned = Graph(
                    learned.edge_index, learned.weight.to(self.dtype), learned.shape
                )
            return Inputs(data, [learned], self._get_sparse_features())

        outputs_by_store = self.outputs_by_store
        if outputs_by_store is None:
            assert graph is not None and edges is not None
            if self.nodes is not None:
                edges = [
                    Graph(self.nodes[e.edge_index], e.weight, graph.size) for e in edges
                ]
            outputs_by_store = build_output_edges(data, graph, edges, among=self.nodes)
        data, factors = replace_edges(data, outputs_by_store, self.weight_attributes)
        for store in data.edge_stores:
            if 'edge_weight' in store:
                store.edge_weight = store.edge_weight.to(self.dtype)
        data = self._select_subgraph_attributes(data, renumber=True)
        return Inputs.from_data(
            data,
            [f.to(self.dtype) for f in factors],
            sparse=self._get_sparse_features(),
        )

    def _get_type_rows(self, node_type: int) -> Tensor:
        assert self.graph is not None and self.nodes is not None
        kind, ids = self.graph.node_types[node_type], self.nodes
        return ids[(ids >= kind.start) & (ids < kind.stop)] - kind.start

    def _get_sparse_features(self) -> dict[int, SparseMatrix]:
        """The scorer's sparse features serve the model too."""
        found = {}
        for i, kind in enumerate(self.graph.node_types if self.graph else ()):
            x = self.data.node_stores[i].get('x')
            if (
                isinstance(kind.x, SparseMatrix)
                and x is not None
                and (x.shape, x.dtype) == (kind.x.shape, kind.x.value.dtype)
            ):
                found[i] = (
                    kind.x if self.nodes is None else kind.x[self._get_type_rows(i)]
                )
        return found

    def _select_subgraph_attributes(self, data: Any, renumber: bool = False) -> Any:
        """Cuts the node attributes of a copy down to ``nodes``."""
        if self.nodes is None:
            return data
        rows = {
            store._key: self._get_type_rows(i)
            for i, store in enumerate(data.node_stores)
        }
        per_edge = (
            []
            if isinstance(data, HeteroData) or not renumber
            else [*find_edge_attributes(data, data._store), 'edge_weight']
        )
        for store in data.edge_stores if renumber else ():
            ends = zip(
                store._key[::2] if store._key else (None, None),
                store.edge_index,
                strict=True,
            )
            store.edge_index = torch.stack(
                [torch.searchsorted(rows[k], end.contiguous()) for k, end in ends]
            )
        for store in data.node_stores:
            size, type_rows = store.num_nodes, rows[store._key]
            for name, value in list(store.items()):
                if (
                    isinstance(value, Tensor)
                    and value.shape[:1] == (size,)
                    and name not in per_edge
                    and 'index' not in name
                ):
                    store[name] = value.index_select(0, type_rows)
            store.num_nodes = len(type_rows)
        return data


def _has_plain_edges(data: Any, graph: InputGraph) -> bool:
    return (
        graph.is_plain
        and len(graph.relations[0].loops) == 0
        and graph.relations[0].parallel is None
        and 'edge_weight' not in data
        and not find_edge_attributes(data, data.edge_stores[0])
    )


@dataclass(eq=False)
class Query:
    """Examples with the labels ``y``. ``index`` holds nodes, rows of the model's
    output, or pairs ``[2, n]``.
    """

    instance: Instance
    index: Tensor
    y: Tensor
    #: What a learner has prepared for it.
    prepared: Any = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor) -> 'Query':
        return Query(self.instance, self.index[..., rows], self.y[rows])

    def with_instance(self, instance: Instance) -> 'Query':
        return Query(instance, self.index, self.y)
