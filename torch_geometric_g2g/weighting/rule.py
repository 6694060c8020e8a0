"""How any message passing layer is made to obey the weights."""

import inspect
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import is_sparse

from ..ops.graph import Graph
from .activation_checkpointing import is_checkpointed
from .aggregation import broadcast_edge_values
from .errors import build_model_error
from .fast.lazy_tensor import materialize
from .fast.products import (
    LINEAR_MESSAGES,
    aggregate_by_product,
    compute_edge_attention,
    is_plain_attention,
    is_product,
)
from .fast.receptive_field import get_target_rows, iterate_blocks
from .introspection import get_signature
from .scope import Scope
from .weighted_utils import get_weighted_methods

get_cached_signature = lru_cache(256)(get_signature)


class Rule:
    """Weights the messages of a layer as they are aggregated.

    A rule serves one forward pass. It replaces some methods of ``layer``, which
    is a replica, and :meth:`get_original_method` calls what they replace.
    """

    methods: tuple[str, ...] = ('forward', 'propagate', 'edge_updater', 'aggregate')
    #: Whether the layer's code gets the weighted ``softmax``, ``degree`` and so on.
    weights_messages = True

    def __init__(self, name: str, layer: Any, scope: Scope) -> None:
        self.name, self.scope = name, scope
        self._layer: Callable[[], Any] = weakref.ref(layer)
        self._replaced = {key: vars(layer).get(key) for key in self.methods}
        vars(layer).update({key: getattr(self, key) for key in self.methods})

    @property
    def layer(self) -> Any:
        return self._layer()

    def get_original_method(self, method: str) -> Callable:
        layer = self.layer
        return self._replaced[method] or partial(getattr(type(layer), method), layer)

    @classmethod
    def prepare(cls, layer: Any, graph: Graph) -> Graph:
        """The graph over which the layer really passes its messages."""
        return graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer, scope = self.layer, self.scope
        if is_checkpointed():
            self._layer = lambda: layer  # The backward pass will need it.
        call = get_cached_signature(type(layer).forward).bind(layer, *args, **kwargs)
        arguments, outside = call.arguments, (scope.inside, scope.incoming)
        try:
            if (block := scope.blocks.get(self.name)) is not None:
                if arguments['edge_index'] is not scope.given[0].edge_index:
                    raise build_model_error(
                        self.name, layer, 'got other edges than in earlier passes'
                    )
                x = arguments['x']
                if not scope.in_chunks:
                    return self._run_on_block(call, block, x)
                parts = [
                    self._run_on_block(call, *part) for part in iterate_blocks(block, x)
                ]
                if isinstance(parts[0], Tensor):
                    return torch.cat(parts)
                # Attention that the layer returns is of the whole graph.
                return self._run_on_block(call, block, x)
            if arguments.get('edge_index') is not None:
                graph = self.find_weighted_graph(arguments['edge_index'])
                graph = graph.resize(*_get_node_counts(layer, arguments.get('x')))
                self.enter(arguments, self.resolve(arguments, graph))
            return self._run(call)
        finally:
            scope.inside, scope.incoming = outside

    def _run(self, call: inspect.BoundArguments) -> Any:
        out = self.get_original_method('forward')(*call.args[1:], **call.kwargs)
        return self._weight_returned_attention(materialize(out))

    def _run_on_block(
        self, call: inspect.BoundArguments, block: Graph, x: Tensor
    ) -> Any:
        self.enter(call.arguments, block)
        call.arguments['x'] = self.split_sources_and_targets(x, block)
        return self._run(call)

    def resolve(self, arguments: dict[str, Any], graph: Graph) -> Graph:
        """May change the other ``arguments`` to suit the graph that it returns."""
        return graph

    def enter(self, arguments: dict[str, Any], graph: Graph) -> None:
        self.scope.inside = graph
        arguments['edge_index'] = graph.edge_index

    def split_sources_and_targets(self, x: Tensor, block: Graph) -> Any:
        return x, get_target_rows(x, block)

    def find_weighted_graph(self, edge_index: Any) -> Graph:
        if is_sparse(edge_index):
            raise build_model_error(
                self.name,
                self.layer,
                'gets a sparse adjacency matrix, which hides its edges. '
                "Pass it 'edge_index'",
            )
        if (graph := self.scope.find_weighted_graph(edge_index)) is None:
            raise build_model_error(
                self.name,
                self.layer,
                'gets edges that belong to no one relation. Pass it the tensors '
                "of 'edge_index_dict' as they are",
            )
        return graph

    def _weight_returned_attention(self, out: Any) -> Any:
        """Attention that a layer returns lacks the weights of its messages."""
        match out:
            case (x, (Tensor() as edge_index, Tensor() as alpha)) if (
                self.weights_messages and edge_index.shape == (2, len(alpha))
            ):
                weight = self.find_weighted_graph(edge_index).weight
                return x, (edge_index, alpha * broadcast_edge_values(weight, alpha))
        return out

    def _run_along(self, graph: Graph, call: Callable[[Graph], Any]) -> Any:
        scope, before = self.scope, self.scope.incoming
        forwards = self.layer.flow == 'source_to_target'
        scope.incoming = graph if forwards else graph.reversed
        try:
            return call(scope.incoming)
        finally:
            scope.incoming = before

    def edge_updater(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        def run(graph: Graph) -> Any:
            if is_plain_attention(alpha := kwargs.get('alpha'), self.layer):
                return compute_edge_attention(
                    self.layer, graph, alpha, kwargs.get('edge_attr')
                )
            return self.get_original_method('edge_updater')(edge_index, *args, **kwargs)

        return self._run_along(self.find_weighted_graph(edge_index), run)

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.propagate_on(self.find_weighted_graph(edge_index), *args, **kwargs)

    def propagate_on(self, graph: Graph, *args: Any, **kwargs: Any) -> Tensor:
        layer, x = self.layer, kwargs.get('x')

        def run(incoming: Graph) -> Tensor:
            source = x[0] if isinstance(x, tuple) else x
            if (
                layer.flow == 'source_to_target'
                and is_product(layer, source)
                and kwargs.get('edge_type_ptr') is None
            ):
                assert source is not None
                counts = (kwargs.get('size') or ())[::-1] or _get_node_counts(layer, x)
                factor = kwargs.get(LINEAR_MESSAGES[type(layer).message])
                return aggregate_by_product(
                    layer, incoming.resize(*counts), factor, source
                )
            plain = self.get_original_method('propagate')
            return plain(graph.edge_index, *args, **materialize(kwargs))

        return self._run_along(graph, run)

    def aggregate(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        cls, dim, graph = type(self.layer), self.layer.node_dim, self.scope.incoming
        if (
            graph is not None
            and 'aggregate' not in get_weighted_methods(self.layer.__class__)
            and not {'aggr_module', 'aggregate'} & {*cls.aggregate.__code__.co_names}
        ):
            # Right if the layer's own aggregation is a sum; the probe checks that.
            inputs = (inputs.movedim(dim, -1) * graph.weight).movedim(-1, dim)
        return self.get_original_method('aggregate')(inputs, *args, **kwargs)


def _get_node_counts(layer: MessagePassing, x: Any) -> tuple[int | None, int | None]:
    """How many nodes ``edge_index[1]`` and ``edge_index[0]`` number."""

    def count(part: Any) -> int | None:
        if not isinstance(part, Tensor):
            return None
        return part.size(getattr(layer, 'node_dim', 0)) if part.dim() > 1 else len(part)

    first, second = x if isinstance(x, tuple) and len(x) == 2 else (x, x)
    return count(second), count(first)
