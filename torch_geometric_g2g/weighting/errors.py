"""The errors for models that cannot be weighted."""

from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.nn.aggr.fused import FusedAggregation
from torch_geometric.nn.to_hetero_with_bases_transformer import HeteroBasisConv


class UnsupportedModelError(ValueError):
    """The model cannot be made to obey edge weights."""


# Layers of PyG that are rejected without a probe.
_REASONS = {
    (gnn.DynamicEdgeConv, gnn.GravNetConv, gnn.XConv): 'builds its own graph',
    (gnn.HypergraphConv,): 'takes hyperedges, which are no pairs of nodes',
    (gnn.SignedConv,): 'takes positive and negative edges, and weights have no sign',
    (gnn.WLConv,): 'hashes the colours of neighbours, which has no derivative',
    (gnn.WLConvContinuous,): (
        'divides by the sum of the weights, so that a low-weight edge does not fade'
    ),
    (gnn.MFConv,): 'picks its parameters by the whole-number degree of a node',
    (gnn.MeshCNNConv,): 'needs exactly four neighbours for each node',
    (gnn.PANConv,): 'counts paths in a sparse adjacency matrix, which hides its edges',
    (gnn.FusedGATConv, gnn.conv.cugraph.CuGraphModule): (
        'runs a fused kernel, which takes no weights'
    ),
}


def build_model_error(name: str, layer: object, why: str) -> UnsupportedModelError:
    where = f"Layer '{name}'" if name else 'The model'
    return UnsupportedModelError(f'{where} ({type(layer).__name__}) {why}')


def build_unused_graph_error(model: object) -> UnsupportedModelError:
    return build_model_error(
        '',
        model,
        'ignores the graph that it is given, so there is nothing '
        'to weight. Give it forward(x, edge_index), and pass both to a '
        'message passing layer',
    )


def check_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for kinds, why in _REASONS.items():
            if isinstance(module, kinds):
                raise build_model_error(name, module, f'{why}. Use another layer')
        if isinstance(module, HeteroBasisConv) and module.num_relations > 1:
            raise build_model_error(
                name,
                module,
                "comes from 'to_hetero_with_bases', which merges all relations into "
                "one 'edge_index'. Use 'to_hetero', or RGCNConv with 'num_bases' on "
                "'data.to_homogeneous()'",
            )


def build_weighting_error(name: str, layer: nn.Module) -> UnsupportedModelError:
    """Explains why a weight of 0 does not remove an edge from this layer."""
    for part in (getattr(layer, 'aggr_module', None) and layer.modules()) or ():
        is_leaf = not any(isinstance(m, gnn.Aggregation) for m in [*part.modules()][1:])
        if (
            isinstance(part, gnn.Aggregation)
            and is_leaf
            and not isinstance(part, FusedAggregation)
            and 'reduce' not in _get_global_names(type(part).forward)
        ):
            return build_model_error(
                name,
                layer,
                f'uses {type(part).__name__}, which has no weighted form. Use '
                "aggr='sum', 'mean', 'max', 'min', 'std', 'softmax' or 'powermean'",
            )
    if getattr(layer, 'attention_mechanism', None) == 'within-relation':
        why = "takes a softmax over parts of its edges. Use 'across-relation'"
        return build_model_error(name, layer, why)
    return build_model_error(
        name,
        layer,
        'cannot be weighted soundly: a weight of 0 does not remove an edge. It uses '
        "'edge_index' outside its messages. Count with PyG's 'degree', 'gcn_norm' "
        "and 'softmax', or in a MessagePassing layer that takes 'edge_weight'",
    )


def _get_global_names(function: object) -> tuple[str, ...]:
    return getattr(getattr(function, '__code__', None), 'co_names', ())
