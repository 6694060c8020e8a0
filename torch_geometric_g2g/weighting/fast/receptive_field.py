"""Computes a model's output at some nodes from their receptive field alone, and at
all nodes a layer and a chunk at a time.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch_geometric import nn as gnn

from ...ops.graph import Graph
from ...ops.sparse import SparseMatrix
from .lazy_tensor import get_sparse_form, to_lazy_tensor

#: The layers of a model in order, each with what it makes of a graph.
Stack = dict[str, Callable[[Graph], Graph]]

#: A larger graph is trained on in mini-batches, and predicted a chunk at a time.
MAX_EDGES = 2**22

_ONE_HOP = {
    layer.forward
    for layer in (
        gnn.GCNConv,
        gnn.GraphConv,
        gnn.SAGEConv,
        gnn.GINConv,
        gnn.GATConv,
        gnn.GATv2Conv,
        gnn.TransformerConv,
    )
}


def is_one_hop(layer: gnn.MessagePassing) -> bool:
    """Whether the output at a node needs only the edges into that node."""
    return type(layer).forward in _ONE_HOP and layer.flow == 'source_to_target'


def compute_receptive_field(
    stack: Stack, graph: Graph, nodes: Tensor
) -> tuple[dict[str, Graph], Tensor]:
    """Returns the edges that each layer needs in order to reach ``nodes``, and
    the nodes that the first layer reads.
    """
    blocks = {}
    for name, prepare in reversed(stack.items()):
        blocks[name], nodes = prepare(graph).crop(nodes)
    return blocks, nodes


def iterate_blocks(graph: Graph, x: Tensor) -> Iterator[tuple[Graph, Tensor]]:
    """Blocks for runs of all the nodes, each with the rows of ``x`` that it reads."""
    nodes, sparse = torch.arange(graph.shape[0], device=x.device), get_sparse_form(x)
    for targets in nodes.tensor_split(1 + len(graph.weight) // MAX_EDGES):
        block, read = graph.crop(targets)
        yield block, x[read] if sparse is None else to_lazy_tensor(sparse[read])


def get_target_rows(x: Tensor, block: Graph) -> Tensor:
    """The rows of a block's targets, which come first."""
    count = block.shape[0]
    if (sparse := get_sparse_form(x)) is not None:
        rows = block.derive(
            sparse.pattern, lambda: sparse.pattern.select_first_rows(count)
        )
        return to_lazy_tensor(SparseMatrix(rows, sparse.value[: len(rows.row)]))
    return x[:count]
