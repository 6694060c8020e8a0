"""The index that connects new nodes without rescoring the graph."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask, to_undirected

from ..data.from_pyg import read_features
from ..data.input_graph import InputGraph, NodeType
from ..ops.graph import Graph
from ..ops.sparse import as_dense
from ..parts.feature_space import FeatureSpace
from ..parts.inference import score_graphs
from ..parts.learned_metric import MAX_METRIC_COLUMNS, LearnedMetric
from ..parts.model import G2GModel
from ..parts.node_embeddings import CONTROL_NEIGHBORS, NodeEmbeddings
from .distillation import LocalScorer, calibrate_thresholds, fit_local_scorer
from .node_tables import LocalPairs, NodeTables

_FOLD_COUNT, _MAX_HELD_OUT = 8, 2000
_SAME_CLASS_NEIGHBORS = 4


@dataclass(frozen=True, eq=False)
class NodeIndex:
    """Connects new nodes to one graph. :meth:`G2GTransform.build_index` builds it. It
    is immutable, can be pickled, and can be called from several threads.
    """

    #: The number of indexed nodes, which is the id of the first new one.
    num_nodes: int
    _space: FeatureSpace = field(repr=False)
    _metric: LearnedMetric | None = field(repr=False)
    _tables: NodeTables = field(repr=False)
    _is_directed: bool = field(repr=False)
    _has_given_edges: bool = field(repr=False)
    #: The median given weight, from which every new edge starts.
    _unit: float = field(repr=False)
    #: ``None`` if the transform keeps the given graph.
    _scorer: LocalScorer | None = field(default=None, repr=False)
    _thresholds: Any = field(default=None, repr=False)
    _strength: float = field(default=1.0, repr=False)
    #: The sorted class keys of the indexed nodes, those nodes, and the edge weight.
    _same_class: tuple[Tensor, Tensor, float] | None = field(default=None, repr=False)

    @torch.no_grad()
    def connect_nodes(
        self, x: Tensor, edge_index: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        r"""Returns the learned :obj:`edge_index` and :obj:`edge_weight` that touch a
        new node, to be appended to those of :obj:`g2g(data)`.

        Args:
            x (torch.Tensor): The features :obj:`[M, F]` of the new nodes, which have
                the ids :obj:`num_nodes` to :obj:`num_nodes + M - 1`.
            edge_index (torch.Tensor, optional): Their observed edges :obj:`[2, E]`.
        """
        x = torch.as_tensor(x)
        with torch.autocast(self._tables.projected.device.type, enabled=False):
            z = self._embed(x)
            given = self._read_edges(edge_index, len(z))
            edges, weight = (
                self._connect(z, given) if len(z) else (given, z.new_zeros(0))
            )
        return edges.to(x.device), (self._unit * weight).to(x.device)

    def _embed(self, x: Tensor) -> Tensor:
        like, width = self._tables.projected, len(self._space.scale)
        if x.dim() != 2 or x.size(1) != width:
            raise ValueError(
                f"'x' must have the shape [M, {width}] (got {list(x.shape)})"
            )
        if len(x) == 0:
            return like[:0]
        if not (x := x.to_dense()).isfinite().all():
            raise ValueError("'x' has NaN or infinite values. Impute them")
        data = Data(x=x.to(like.device))
        features = self._space.shift(
            NodeType(None, 0, len(x), *read_features(data, like))
        )
        if self._metric is None:
            return self._space(features)
        return self._metric(
            as_dense(features) if width <= MAX_METRIC_COLUMNS else self._space(features)
        )

    def _read_edges(self, edge_index: Any, count: int) -> Tensor:
        device, stop = self._tables.projected.device, self.num_nodes + count
        edges = torch.as_tensor([] if edge_index is None else edge_index, device=device)
        if edges.numel() == 0:
            return edges.new_empty(2, 0, dtype=torch.long)
        if edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
            raise ValueError(
                "'edge_index' must hold integers of shape [2, E] "
                f'(got {edges.dtype} of shape {list(edges.shape)})'
            )
        if edges.min() < 0 or edges.max() >= stop:
            raise ValueError(f"'edge_index' has ids out of the range 0 to {stop - 1}")
        if (edges.amax(0) < self.num_nodes).any():
            raise ValueError(
                "'edge_index' has an edge without a new node (ids from "
                f'{self.num_nodes})'
            )
        return edges.long()

    def _connect(self, z: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        size, tables = self.num_nodes, self._tables
        shift = given.new_tensor([[size], [0]])
        if self._scorer is None:
            if not (self._has_given_edges or given.numel()):
                given = tables.search.search(z, CONTROL_NEIGHBORS) + shift
                given = torch.cat([given, given.flip(0)], 1)
            return given, z.new_ones(given.size(1))

        loops = given[:, given[0] == given[1]]
        both = torch.cat([given, given.flip(0)], 1)
        pairs = tables.build_pairs(
            z, both[:, (both[0] >= size) & (both[0] != both[1])] - shift
        )
        score, weight = self._scorer(pairs.features).t()
        weight = weight.sigmoid() * (score > self._thresholds[pairs.is_given.long()])
        edges = torch.stack([pairs.rows + size, pairs.others])
        if self._same_class is not None:
            keys, nodes, value = self._same_class
            predictions = tables.predict(z, pairs, weight * pairs.is_given)
            added = (
                _find_same_class_nodes(keys, nodes, _encode_classes(predictions))
                + shift
            )
            edges = torch.cat([edges, added], 1)
            weight = torch.cat([weight, weight.new_full(added.shape[1:], value)])
        edges, weight = to_undirected(
            edges[:, weight > 0], weight[weight > 0], size + len(z), 'max'
        )
        if self._is_directed:  # An observed pair keeps the directions that it has.
            keys, forwards, backwards = (
                e[0] * (size + len(z)) + e[1] for e in (edges, given, given.flip(0))
            )
            is_kept = torch.isin(keys, forwards) | ~torch.isin(keys, backwards)
            edges, weight = edges[:, is_kept], weight[is_kept]
        weight = torch.cat([self._strength * weight, weight.new_ones(loops.size(1))])
        return torch.cat([edges, loops], 1), weight


def _encode_classes(predictions: Tensor) -> Tensor:
    """Orders nodes by their predicted class, and then by its score."""
    value, column = predictions.max(1)
    return 4 * column + value.tanh()


def _find_same_class_nodes(keys: Tensor, nodes: Tensor, queries: Tensor) -> Tensor:
    offsets = (
        torch.arange(_SAME_CLASS_NEIGHBORS, device=keys.device)
        - _SAME_CLASS_NEIGHBORS // 2
    )
    position = (torch.searchsorted(keys, queries)[:, None] + offsets).clamp(
        0, len(keys) - 1
    )
    rows, columns = ((keys[position] - queries[:, None]).abs() < 2).nonzero(
        as_tuple=True
    )
    return torch.stack([rows, nodes[position[rows, columns]]])


@torch.no_grad()
def build_node_index(model: G2GModel, data: Any) -> NodeIndex:
    """``data`` has edge lists."""
    graph = model.read(data)
    is_supported = graph.is_plain and graph.num_graphs == 1 and not model.options.shared
    embeddings = (
        model.embed_nodes(graph, bool(model.keeps_given)) if is_supported else None
    )
    if embeddings is None or embeddings.has_features != [True]:
        raise ValueError(
            "'data' must be one graph with features 'x', without node or edge types, "
            'and the transform must not have shared=True. Transform the whole graph '
            'instead'
        )
    predictors = getattr(getattr(model.scorer, 'features', None), 'predictors', None)
    predictors = (
        copy.deepcopy(predictors) if predictors and predictors.is_fitted else None
    )
    tables, weight = (
        NodeTables.from_embeddings(embeddings, predictors),
        graph.edges[0].weight,
    )
    shared = (
        graph.size,
        *copy.deepcopy((embeddings.spaces[0], embeddings.metric)),
        tables,
        model.options.directed,
        model.metadata.has_given_edges,
        float(weight.median()) if len(weight) else 1.0,
    )
    if model.keeps_given:
        return NodeIndex(*shared)
    same_class = None
    if len(model.same_class.logit):
        keys, nodes = _encode_classes(tables.predictions).sort()
        same_class = keys, nodes, float(model.same_class.logit.sigmoid())
    scorer, thresholds = _distil_transform(model, data, graph, embeddings, tables)
    return NodeIndex(*shared, scorer, thresholds, float(model.strength), same_class)


def _hold_out(
    graph: InputGraph, embeddings: NodeEmbeddings, tables: NodeTables, new: Tensor
) -> tuple[LocalPairs, Tensor]:
    """The pairs of the nodes ``new`` in an index without them, and their keys."""
    indexed = (~index_to_mask(new, graph.size)).nonzero()[:, 0]
    order = torch.cat([indexed, new])
    rest = NodeEmbeddings(
        graph.subgraph(indexed),
        embeddings.spaces,
        embeddings.settings,
        embeddings.k,
        metric=embeddings.metric,
    )
    given = order.argsort()[graph.edges[0].undirected.edge_index]
    given = given[:, given[0] >= len(indexed)] - given.new_tensor([[len(indexed)], [0]])
    pairs = NodeTables.from_embeddings(rest, tables.predictors).build_pairs(
        embeddings.projected[new], given
    )
    return pairs, new[pairs.rows] * graph.size + order[pairs.others]


def _distil_transform(
    model: G2GModel,
    data: Any,
    graph: InputGraph,
    embeddings: NodeEmbeddings,
    tables: NodeTables,
) -> tuple[LocalScorer, Tensor]:
    """Holds out some nodes as new ones, and imitates the transform on their pairs."""
    size, order = graph.size, embeddings.color.argsort(stable=True)
    count = min(max(size // _FOLD_COUNT, 1), _MAX_HELD_OUT)
    folds = order.split(count)[: min(_FOLD_COUNT, _MAX_HELD_OUT // count)]
    parts, keys_by_fold = zip(
        *(_hold_out(graph, embeddings, tables, new) for new in folds), strict=True
    )
    pairs, queries = (
        LocalPairs(*map(torch.cat, zip(*parts, strict=True))),
        torch.cat(keys_by_fold),
    )

    (scored,) = score_graphs(model, data, graph)
    learned = Graph(
        scored.pairs.edge_index, scored.weight * scored.kept / model.strength, size
    ).undirected
    keys = learned.edge_index[0] * size + learned.edge_index[1]
    position = torch.searchsorted(keys, queries)
    is_found = F.pad(keys, (0, 1), value=-1)[position] == queries
    weight = F.pad(learned.weight, (0, 1))[position] * is_found
    scorer = fit_local_scorer(pairs, weight)
    return scorer, calibrate_thresholds(scorer(pairs.features)[:, 0], pairs, weight > 0)
