"""Each layer of ``torch_geometric.nn.conv`` is supported, or rejected with its
reason.
"""

import pytest
import torch
from models import EDGE, IN, PNA, RELATIONS, Fed, H, mlp, with_attributes, with_types
from torch.testing import assert_close
from torch_geometric import nn as gnn
from torch_geometric.data import Data

from torch_geometric_g2g import EdgeWeighted, UnsupportedModelError


def with_start(conv, h, data):
    return conv(h, h, data.edge_index)


def with_positions(conv, h, data):
    return conv(h, data.x[:, :3], data.edge_index)


def with_normals(conv, h, data):
    return conv(h, data.x[:, :3], data.x[:, 3:], data.edge_index)


def with_all_types(conv, h, data):
    return conv(
        h, data.edge_index, (data.x[:, 0] > 0.5).long(), data.edge_type, data.edge_attr
    )


# Arguments other than `(H, H)`, and calls other than `conv(x, edge_index)`.
SPECIAL = {
    'SimpleConv': ((), None),
    'AGNNConv': ((), None),
    'LGConv': ((), None),
    'APPNP': ((2, 0.1), None),
    'ChebConv': ((H, H, 2), None),
    'SSGConv': ((H, H, 0.1), None),
    'GatedGraphConv': ((H, 2), None),
    'GINConv': ((mlp(),), None),
    'EdgeConv': ((mlp(2 * H),), None),
    'AntiSymmetricConv': ((H,), None),
    'MixHopConv': ((H, H // 2, [1, 2]), None),
    'PNAConv': ((H, H, PNA['aggregators'], PNA['scalers'], PNA['deg']), None),
    'GPSConv': ((H, gnn.GCNConv(H, H)), None),
    'DirGNNConv': ((gnn.GCNConv(H, H),), None),
    'GINEConv': ((mlp(), 0.0, False, EDGE), with_attributes),
    'GMMConv': ((H, H, EDGE, 2), with_attributes),
    'NNConv': ((H, H, mlp(EDGE, H * H)), with_attributes),
    'CGConv': ((H, EDGE), with_attributes),
    'PDNConv': ((H, H, EDGE, 4), with_attributes),
    'RGCNConv': ((H, H, RELATIONS), with_types),
    'FastRGCNConv': ((H, H, RELATIONS), with_types),
    'RGATConv': ((H, H, RELATIONS), with_types),
    'HEATConv': ((H, H, 2, RELATIONS, 4, EDGE, 4), with_all_types),
    'GCN2Conv': ((H, 0.1), with_start),
    'FAConv': ((H,), with_start),
    'DNAConv': ((H,), lambda conv, h, d: conv(h[:, None], d.edge_index)),
    'PointNetConv': ((mlp(H + 3),), with_positions),
    'PointTransformerConv': ((H, H), with_positions),
    'PointGNNConv': ((mlp(H, 3), mlp(H + 3), mlp()), with_positions),
    'PPFConv': ((mlp(H + 4),), with_normals),
}
REFUSED = {
    'builds its own graph': ['DynamicEdgeConv', 'GravNetConv', 'XConv'],
    'fused kernel': [
        'CuGraphSAGEConv',
        'CuGraphGATConv',
        'CuGraphRGCNConv',
        'FusedGATConv',
    ],
    'does not fade': ['WLConvContinuous'],
    'hyperedges': ['HypergraphConv'],
    'no sign': ['SignedConv'],
    'no derivative': ['WLConv'],
    'whole-number degree': ['MFConv'],
    'counts paths': ['PANConv'],
    'four neighbours': ['MeshCNNConv'],
}
# The first three are in test_heterogeneous.py. SplineConv needs a compiled package.
ELSEWHERE = {'HGTConv', 'HANConv', 'HeteroConv', 'SplineConv', 'MessagePassing'}


@pytest.mark.parametrize('name', sorted(set(gnn.conv.__all__) - ELSEWHERE))
def test_supported_or_rejected(name):
    kind, edge_index = getattr(gnn.conv, name), (torch.rand(9, 9) < 0.4).nonzero().t()
    data = Data(torch.rand(9, IN), edge_index, torch.rand(edge_index.size(1), EDGE))
    data.edge_type = torch.randint(RELATIONS, (data.num_edges,))
    data.edge_weight = (keep := torch.rand(data.num_edges) < 0.7).float()
    for reason, names in REFUSED.items():
        if name in names:
            layer = kind.__new__(kind)  # Most of these need a compiled package too.
            torch.nn.Module.__init__(layer)
            with pytest.raises(UnsupportedModelError, match=f'{name}.*{reason}'):
                EdgeWeighted(Fed(layer))(data)
            return
    arguments, call = SPECIAL.get(name, ((H, H), None))
    model = Fed(kind(*arguments), call).eval()
    assert_close(EdgeWeighted(model)(data), model(data.edge_subgraph(keep)))
    data.edge_weight = torch.ones(data.num_edges)
    assert_close(EdgeWeighted(model)(data), model(data))
