"""The rules for layers that rearrange their edges or take weights themselves."""

from functools import partial
from inspect import BoundArguments
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.pool.connect import FilterEdges
from torch_geometric.utils import add_self_loops, coalesce, remove_self_loops

from ..ops.graph import Graph
from .aggregation import aggregate
from .fast.lazy_tensor import materialize, multiply_lazily
from .fast.products import LINEAR_MESSAGES, is_product, is_widening_gcn
from .rule import Rule, get_cached_signature
from .scope import Scope


class LoopRule(Rule):
    """Adds the self-loops of a GAT layer, and weights their attributes."""

    def __init__(self, name: str, layer: Any, scope: Scope) -> None:
        super().__init__(name, layer, scope)
        vars(layer)['add_self_loops'] = False

    @classmethod
    def prepare(cls, layer: Any, graph: Graph) -> Graph:
        return graph.with_unit_loops

    def resolve(self, arguments: dict[str, Any], graph: Graph) -> Graph:
        size = min(graph.shape)
        if (attr := arguments.get('edge_attr')) is not None:
            proper = graph.edge_index[0] != graph.edge_index[1]
            edge_index, attr = graph.edge_index[:, proper], attr[proper]
            if isinstance(fill := self.layer.fill_value, str):
                others = Graph(edge_index, graph.weight[proper], graph.shape)
                attr = torch.cat([attr, aggregate(others, attr, fill)[:size]])
            else:
                attr = add_self_loops(edge_index, attr, fill, size)[1]
            arguments['edge_attr'] = attr
        return graph.with_unit_loops


class RelationRule(Rule):
    """R-GCN passes its messages along one relation after another."""

    def resolve(self, arguments: dict[str, Any], graph: Graph) -> Graph:
        types = arguments['edge_type']

        def split() -> list[Graph]:
            masks = (types == i for i in range(self.layer.num_relations))
            return [
                Graph(graph.edge_index[:, mask], graph.weight[mask], graph.shape)
                for mask in masks
            ]

        self._relations = iter(graph.derive_from('relations', types, split))
        return graph

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get('edge_type_ptr') is not None:
            return super().propagate(edge_index, *args, **kwargs)
        return self.propagate_on(next(self._relations), *args, **kwargs)


class JoinedRule(Rule):
    """HGT passes its messages along all relations at once, renumbered."""

    def forward(self, x_dict: Any, edge_index_dict: Any) -> Any:
        graphs = map(self.find_weighted_graph, edge_index_dict.values())
        self._weight = torch.cat([graph.weight for graph in graphs])
        return super().forward(x_dict, edge_index_dict)

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        shape = len(kwargs['q']), len(kwargs['k'])
        return self.propagate_on(Graph(edge_index, self._weight, shape), **kwargs)


class FilterRule(Rule):
    """Top-k pooling keeps some nodes, and renumbers the edges among them."""

    methods = ('forward',)

    def forward(
        self, selected: Any, edge_index: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        plain, graph = (
            self.get_original_method('forward'),
            self.find_weighted_graph(edge_index),
        )
        out, weight = (
            plain(selected, edge_index, *args, **kwargs),
            plain(selected, edge_index, graph.weight).edge_attr,
        )
        self.scope.derived.append(Graph(out.edge_index, weight, selected.num_clusters))
        return out


class NativeRule(Rule):
    """Passes the weights to a layer that takes ``edge_weight``."""

    methods: tuple[str, ...] = ('forward', 'propagate')
    weights_messages = False

    @classmethod
    def prepare(cls, layer: Any, graph: Graph, has_own: bool = False) -> Graph:
        # Normalising a node whose weights are all 0 gives NaN gradients.
        return graph.without_zeros

    def resolve(self, arguments: dict[str, Any], graph: Graph) -> Graph:
        if (layer_weight := arguments.get('edge_weight')) is not None:
            times = partial(_scale_weights, graph, layer_weight)
            graph = graph.derive_from('own weights', layer_weight, times)
        if (edge_attr := arguments.get('edge_attr')) is not None:
            arguments['edge_attr'] = edge_attr[graph.present]
        return self.prepare(self.layer, graph, layer_weight is not None)

    def enter(self, arguments: dict[str, Any], graph: Graph) -> None:
        super().enter(arguments, graph)
        arguments['edge_weight'] = graph.weight

    def split_sources_and_targets(self, x: Tensor, block: Graph) -> Any:
        return x

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        layer, x, graph = self.layer, kwargs.get('x'), self.scope.inside
        if (
            graph is None
            or not is_product(layer, x)
            or not isinstance(layer.aggr_module, gnn.aggr.SumAggregation)
            or (weight := kwargs.get(LINEAR_MESSAGES[type(layer).message])) is None
        ):
            return self.get_original_method('propagate')(
                edge_index, *args, **materialize(kwargs)
            )
        if edge_index is not graph.edge_index or weight is not graph.weight:
            # Layers with several hops pass the same tensors each time.
            graph = self.scope.inside = Graph(edge_index, weight, graph.shape)
        if layer.flow != 'source_to_target':
            graph = graph.reversed
        assert x is not None
        return multiply_lazily(graph.adjacency, x)


def _scale_weights(graph: Graph, layer_weight: Tensor) -> Graph:
    return Graph(graph.edge_index, graph.weight * layer_weight.flatten(), graph.shape)


class NormalizedRule(NativeRule):
    """Does a layer's GCN normalisation once per graph."""

    def __init__(self, name: str, layer: Any, scope: Scope) -> None:
        super().__init__(name, layer, scope)
        vars(layer)['normalize'] = False

    def _run_on_block(self, call: BoundArguments, block: Graph, x: Tensor) -> Any:
        if not is_widening_gcn(layer := self.layer, x):
            return super()._run_on_block(call, block, x)
        # A block has far fewer targets than sources, so `(AX)W` costs less.
        out = layer.lin(block.adjacency @ x)
        return out if layer.bias is None else out + layer.bias

    @classmethod
    def prepare(cls, layer: Any, graph: Graph, has_own: bool = False) -> Graph:
        # PyG honours `improved` only when it is given weights.
        improved = has_own and getattr(layer, 'improved', False)
        loops = getattr(layer, 'add_self_loops', False)
        options = (graph.shape[0], improved, loops, layer.flow)
        graph = graph.without_zeros

        def normalize_graph() -> Graph:
            if graph.is_simple and loops and layer.flow == 'source_to_target':
                return graph.normalize_symmetric(1 + improved)
            edge_index, weight = gcn_norm(graph.edge_index, graph.weight, *options)
            return Graph(edge_index, weight, graph.shape)

        return graph.derive(options, normalize_graph)


class UNetRule(NativeRule):
    """``GraphUNet`` takes weights, and propagates them to its coarser graphs."""

    methods = ('forward', 'augment_adj')

    def augment_adj(
        self, edge_index: Tensor, edge_weight: Tensor, num_nodes: int
    ) -> tuple[Tensor, Tensor | None]:
        """Squares the adjacency matrix, in a way that has second derivatives."""
        matrix = Graph(edge_index, edge_weight, num_nodes).with_unit_loops.adjacency
        first, second = matrix.pattern.get_row_entries(matrix.pattern.col)
        ends = torch.stack([matrix.pattern.col[second], matrix.pattern.row[first]])
        weight = matrix.value[first] * matrix.value[second]
        return remove_self_loops(*coalesce(ends, weight, num_nodes))


_NORMALIZING = {
    layer.forward for layer in (gnn.GCNConv, gnn.APPNP, gnn.LGConv, gnn.GCN2Conv)
}
_RULES_BY_FORWARD: dict[Any, type[Rule]] = {
    gnn.GraphConv.forward: Rule,
    gnn.FAConv.forward: Rule,
    gnn.RGCNConv.forward: RelationRule,
    gnn.HGTConv.forward: JoinedRule,
}


def select_rule(module: Any) -> type[Rule] | None:
    forward = type(module).forward
    if isinstance(module, FilterEdges):
        return FilterRule
    if not isinstance(module, (gnn.MessagePassing, gnn.GraphUNet)):
        return None
    if isinstance(module, gnn.GraphUNet):
        return UNetRule
    native = {'edge_index', 'edge_weight'} <= set(
        get_cached_signature(forward).parameters
    )
    if forward in _NORMALIZING and module.normalize:
        return NormalizedRule
    if forward in (gnn.GATConv.forward, gnn.GATv2Conv.forward):
        return LoopRule if module.add_self_loops else Rule
    return _RULES_BY_FORWARD.get(forward, NativeRule if native else Rule)
