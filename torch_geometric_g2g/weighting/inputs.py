"""What a model is run on: a ``Data``, and a weight for each of its edges."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from ..data.from_pyg import get_relation_shape
from ..ops.graph import Graph
from ..ops.sparse import SparseMatrix, compress_features
from .fast import receptive_field
from .fast.lazy_tensor import to_lazy_tensor
from .fast.receptive_field import Stack, compute_receptive_field
from .fast.switch import is_fast


def get_float_dtype(
    model: nn.Module, default: torch.dtype = torch.float32
) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), default)


def get_model_device(model: nn.Module, default: torch.device) -> torch.device:
    return next((p.device for p in model.parameters()), default)


def cast_for_model(model: nn.Module, name: str, value: Any) -> Any:
    """Gives an attribute the parameters' precision, unless it holds ids."""
    if isinstance(value, EdgeIndex):
        return value.as_tensor().long()
    if not isinstance(value, Tensor) or name == 'y':
        return value
    if name in ('edge_index', 'edge_label_index', 'edge_type', 'batch'):
        return value.long()
    if name == 'edge_weight':
        value = value.flatten()
    elif not value.is_floating_point():
        holds_ids = any(isinstance(m, nn.Embedding) for m in model.modules())
        if name != 'x' or holds_ids or value.dim() == 1:
            return value
    return value.to(get_float_dtype(model, torch.result_type(value, 1.0)))


@dataclass
class Inputs:
    """``graphs`` weight the edges of the ``Data``, relation by relation.
    Without any, the model runs unweighted.

    ``sparse`` holds a sparse form of ``x`` for some of the node stores, by
    position, and ``blocks`` the part of the graph that each layer needs.
    """

    data: Any
    graphs: list[Graph]
    sparse: dict[int, SparseMatrix] = field(default_factory=dict)
    blocks: dict[str, Graph] = field(default_factory=dict)
    in_chunks: bool = False

    @classmethod
    def from_data(cls, data: Any, weights: list[Tensor], **others: Any) -> 'Inputs':
        stores = [store for store in data.edge_stores if 'edge_index' in store]
        graphs = [
            Graph(store.edge_index, weight, get_relation_shape(data, store))
            for store, weight in zip(stores, weights, strict=True)
        ]
        return cls(data, graphs, **others)

    def to(self, device: torch.device) -> 'Inputs':
        weights = [graph.weight.to(device) for graph in self.graphs]
        return self.from_data(copy.copy(self.data).to(device), weights)

    def detach(self) -> 'Inputs':
        return replace(self, graphs=[graph.detach() for graph in self.graphs])

    def copy_data(self) -> Any:
        """A copy of the ``Data``, which the model may write to."""
        data = copy.copy(self.data)
        for store in data.edge_stores:
            if store.get('adj_t') is True:
                store.adj_t = store.edge_index
        for i, store in enumerate(data.node_stores):
            x = store.get('x')
            is_dense = x is not None and x.layout == torch.strided
            if i in self.sparse and is_fast():
                store.x = to_lazy_tensor(self.sparse[i], x if is_dense else None)
            elif i in self.sparse and not is_dense:
                store.x = self.sparse[i].to_dense()
            elif x is not None and not is_dense:
                features = compress_features(x)
                store.x = (
                    features
                    if isinstance(features, Tensor)
                    else to_lazy_tensor(features)
                )
        return data

    def split_by_layer(self, stack: Stack) -> 'Inputs':
        """Inputs on which a plain stack of layers outputs all nodes, without
        holding the messages of all edges of a large graph.
        """
        if (
            not stack
            or len((graph := self.graphs[0]).weight) <= receptive_field.MAX_EDGES
        ):
            return self
        blocks = {name: prepare(graph) for name, prepare in stack.items()}
        return replace(self, blocks=blocks, in_chunks=True)

    def crop_to_nodes(self, stack: Stack, nodes: Tensor) -> 'Inputs':
        """Inputs on which a plain stack of layers outputs ``nodes`` alone."""
        (graph,) = self.graphs
        blocks, needed = compute_receptive_field(stack, graph, nodes)
        # The model itself is shown no edges: each layer has its block.
        blank = Graph(graph.edge_index[:, :0], graph.weight[:0], len(needed))
        sparse = {i: x[needed] for i, x in self.sparse.items()}
        x = None if sparse else self.data.x.index_select(0, needed)
        return Inputs(Data(x, blank.edge_index), [blank], sparse, blocks)
