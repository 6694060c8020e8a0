"""The input graph: nodes by type and edges by relation, under one numbering."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.graph import Graph
from ..ops.sparse import Features

_CHUNK = 2**22


@dataclass(frozen=True)
class NodeType:
    """The nodes from ``start`` to ``stop``. A ``Data`` has one, without a name."""

    name: str | None
    start: int
    stop: int
    x: Features | None
    #: The features as given, if ``x`` has less precision.
    precise_x: Tensor | None = None


@dataclass(frozen=True)
class Relation:
    """The edges of one type: distinct, sorted, with their weights as given.

    ``key`` is a ``HeteroData``'s edge type, a value of ``edge_type``, or ``None``.
    ``origin`` is each edge's position in the user's data, and ``loops`` holds the
    positions of the self-loops, which are no pairs. ``store`` numbers the edge
    storage that holds them, and ``ends`` the node types of sources and targets.
    """

    key: Any
    store: int
    ends: tuple[int, int]
    edges: Graph
    origin: Tensor
    loops: Tensor
    #: With parallel edges, the positions of all copies, sorted like ``edges``, and
    #: the number of copies of each edge.
    parallel: tuple[Tensor, Tensor] | None = None

    @property
    def edge_count(self) -> int:
        """The number of given edges, with parallel ones and self-loops."""
        positions = self.origin if self.parallel is None else self.parallel[0]
        return len(positions) + len(self.loops)

    def find_edges(self, edge_index: Tensor, undirected: bool = False) -> Tensor:
        """The index in ``edges`` of each edge; if ``undirected``, else that of its
        reverse; or -1.
        """
        size, given = self.edges.shape[0], self.edges.edge_index
        out = torch.full_like(edge_index[0], -1)
        if len(self.origin) == 0:
            return out
        keys = given[0] * size + given[1]
        for ends, part in zip(
            edge_index.split(_CHUNK, 1), out.split(_CHUNK), strict=True
        ):
            for source, target in [ends.flip(0), ends] if undirected else [ends]:
                queries = source * size + target
                index = torch.searchsorted(keys, queries).clamp_max_(len(keys) - 1)
                part.copy_(index.where(keys[index] == queries, part))
        return out

    def trace_edges(
        self, edge_index: Tensor, undirected: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Repeats each edge once for each of its given copies. Returns the column of
        ``edge_index`` for each output edge, or ``None`` without parallel edges, and
        its position in the user's data, or -1 for an added edge.
        """
        index = self.find_edges(edge_index, undirected)
        if self.parallel is None:
            return None, F.pad(self.origin, (0, 1), value=-1)[index]
        positions, counts = self.parallel
        counts = F.pad(counts, (0, 1), value=1)
        first, counts = (counts.cumsum(0) - counts)[index], counts[index]
        column = torch.repeat_interleave(counts)
        shift = (first + counts - counts.cumsum(0))[column]
        entry = shift + torch.arange(len(column), device=column.device)
        return column, F.pad(positions, (0, 1), value=-1)[entry]


@dataclass(frozen=True)
class RelationGroup:
    """The relations that share their pairs: one, or one and its ``mirror``.

    A pair runs as the edges of ``relation`` do. If it is not ``ordered``, it has
    ``row < col`` and stands for both directions.
    """

    relation: int
    mirror: int | None
    ordered: bool


@dataclass(frozen=True)
class InputGraph:
    """One graph, or several side by side, as ``batch`` numbers them."""

    node_types: tuple[NodeType, ...]
    relations: tuple[Relation, ...]
    relation_groups: tuple[RelationGroup, ...]
    batch: Tensor
    num_graphs: int
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return len(self.batch)

    @property
    def device(self) -> torch.device:
        return self.batch.device

    @property
    def is_plain(self) -> bool:
        """Whether it has no types of node or edge."""
        return self.relations[0].key is None

    @property
    def edges(self) -> list[Graph]:
        return [relation.edges for relation in self.relations]

    @property
    def type_order(self) -> list[int]:
        """The indices of ``node_types`` in the order of their nodes."""
        bounds = [(kind.start, kind.stop) for kind in self.node_types]
        return sorted(range(len(bounds)), key=bounds.__getitem__)

    def is_undirected(self, relation: Relation) -> bool:
        return any(
            self.relations[relation_group.relation] is relation
            and not relation_group.ordered
            for relation_group in self.relation_groups
        )

    @cached_property
    def graphs(self) -> tuple[Tensor, ...]:
        """The nodes of each graph."""
        counts = self.batch.bincount(minlength=self.num_graphs)
        return self.batch.argsort(stable=True).split(counts.tolist())

    def get_endpoint_nodes(self, relation_group: int) -> tuple[Tensor, Tensor]:
        """The nodes that a family's pairs may lead from, and to. ``edge_type``
        has no node types, so there they are those that the relation has.
        """
        group = self.relation_groups[relation_group]
        relation = self.relations[group.relation]
        if isinstance(relation.key, int) and len(self.relations) > 1:
            ends = relation.edges.edge_index
            if group.ordered:
                return ends[0].unique(), ends[1].unique()
            return (ends.unique(),) * 2
        source, target = (
            torch.arange(kind.start, kind.stop, device=self.device)
            for kind in (self.node_types[end] for end in relation.ends)
        )
        return source, source if len(set(relation.ends)) == 1 else target

    def subgraph(self, ids: Tensor) -> 'InputGraph':
        """The graph among the ascending nodes ``ids``, as one graph."""
        position = ids.new_full((self.size,), -1)
        position[ids] = torch.arange(len(ids), device=self.device)
        node_types, relations = [], []
        for kind in self.node_types:
            start, stop = (
                int((ids < bound).sum()) for bound in (kind.start, kind.stop)
            )
            rows = ids[start:stop] - kind.start
            x = None if kind.x is None else kind.x[rows]
            precise_x = None if kind.precise_x is None else kind.precise_x[rows]
            node_types.append(NodeType(kind.name, start, stop, x, precise_x))
        for relation in self.relations:
            ends = position[relation.edges.edge_index]
            inside = (ends >= 0).all(0)
            edges = Graph(ends[:, inside], relation.edges.weight[inside], len(ids))
            relations.append(
                replace(
                    relation, edges=edges, origin=relation.origin[inside], parallel=None
                )
            )
        return replace(
            self,
            node_types=tuple(node_types),
            relations=tuple(relations),
            batch=torch.zeros_like(ids),
            num_graphs=1,
        )
