"""The weighted graphs of one forward pass, found by their ``edge_index``."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..ops.graph import Graph
from .activation_checkpointing import is_checkpointed


@dataclass
class Scope:
    """``given`` has a graph for each relation, and ``blocks`` the part that
    each named layer needs, if the model is cropped. ``symmetrizes`` says that
    the model makes its edges undirected.
    """

    given: list[Graph]
    blocks: dict[str, Graph] = field(default_factory=dict)
    symmetrizes: bool = False
    #: Whether each block is a whole graph, for its layer to take in chunks.
    in_chunks: bool = False
    derived: list[Graph] = field(default_factory=list)
    #: What the running layer was called with.
    inside: Graph | None = None
    #: The edges that it is passing messages along, from source to target.
    incoming: Graph | None = None
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)

    def find_weighted_graph(self, edge_index: Tensor) -> Graph | None:
        """Returns ``None`` if the edges belong to no one relation."""
        for graph in (self.inside, *reversed(self.derived), *self.given):
            if graph is not None and graph.edge_index is edge_index:
                return graph if graph is self.inside else self._get_usable_graph(graph)
        if self.inside is not None:
            return self.inside.transfer_weights(edge_index)
        for graph in map(self._get_usable_graph, self.given):
            if len(self.given) == 1 or any(
                edge_index.equal(side.edge_index) for side in (graph, graph.reversed)
            ):
                return (
                    graph.undirected if self.symmetrizes else graph
                ).transfer_weights(edge_index)
        return None

    def _get_usable_graph(self, graph: Graph) -> Graph:
        """What a graph has cached is of no use to a checkpoint, and what it
        would cache without gradients is of no use to later layers.
        """
        if is_checkpointed() or torch.is_grad_enabled() != self.has_gradients:
            return Graph(graph.edge_index, graph.weight, graph.shape)
        return graph

    def find_by_targets(self, index: Tensor) -> Graph | None:
        """A graph whose targets are ``index``."""
        if self.incoming is not None and index.equal(self.incoming.edge_index[1]):
            return self.incoming
        for base in (
            [self.inside] if self.inside else map(self._get_usable_graph, self.given)
        ):
            for name in (None, 'with_unit_loops', 'with_appended_loops'):
                graph = getattr(base, name) if name else base
                for side in (graph, graph.reversed):
                    if index.equal(side.edge_index[1]):
                        return side
        return None
