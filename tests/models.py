"""The models that the tests run, each beside its own bare call."""

import inspect

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric.utils import add_self_loops, degree, softmax, to_undirected

IN, HIDDEN, OUT = 6, 8, 3


class Two(nn.Module):
    """A user's own two-layer model, with tanh so that it is smooth."""

    def __init__(self, make):
        super().__init__()
        self.first, self.second = make(IN, HIDDEN), make(HIDDEN, OUT)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


class Propagated(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lin, self.prop = nn.Linear(IN, OUT), gnn.APPNP(3, 0.2, **options)

    def forward(self, x, edge_index):
        return self.prop(self.lin(x).tanh(), edge_index)


class Skip(Two):
    def __init__(self):
        super().__init__(gnn.GCNConv)
        self.skip = nn.Linear(IN, OUT)

    def forward(self, x, edge_index):
        return super().forward(x, edge_index) + self.skip(x)


class TakesData(Two):
    def __init__(self):
        super().__init__(gnn.GCNConv)

    def forward(self, data):
        x = F.dropout(data.x, 0.2, self.training)
        return super().forward(x, data.edge_index).log_softmax(1)


class OwnConv(gnn.MessagePassing):
    def __init__(self, a, b, **options):
        super().__init__(**options)
        self.lin = nn.Linear(2 * a, b)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.lin(torch.cat([x_i, x_j - x_i], 1)).tanh()


class OwnAttention(OwnConv):
    def message(self, x_i, x_j, index, size_i):
        score = softmax((x_i * x_j).sum(1), index, num_nodes=size_i)
        return score[:, None] * super().message(x_i, x_j)


class IgnoresWeight(OwnConv):
    def forward(self, x, edge_index, edge_weight=None):
        return self.propagate(edge_index, x=x)


def stock(cls, width=IN, **options):
    return lambda: cls(width, HIDDEN, 2, OUT, act='tanh', **options)


def two(cls, **options):
    return lambda: Two(lambda a, b: cls(a, b, **options))


class Fed(nn.Module):
    """One layer from ``HIDDEN`` channels to ``width``, called as ``call`` says."""

    def __init__(self, conv, call=None, width=HIDDEN):
        super().__init__()
        self.lin, self.conv = nn.Linear(IN, HIDDEN), conv
        self.head, self.call = nn.Linear(width, OUT), call or run_unweighted

    def forward(self, data):
        return self.head(self.call(self.conv, self.lin(data.x).tanh(), data).tanh())


def run_unweighted(conv, h, data):
    return conv(h, data.edge_index)


def with_attributes(conv, h, data):
    return conv(h, data.edge_index, data.edge_attr)


def with_types(conv, h, data):
    return conv(h, data.edge_index, data.edge_type)


def checkpointed(reentrant):
    return lambda conv, h, data: checkpoint(
        conv, h, data.edge_index, use_reentrant=reentrant
    )


def fed(make, call=None, width=HIDDEN):
    return lambda: Fed(make(), call, width)


def mlp(a=HIDDEN, b=HIDDEN):
    return nn.Sequential(nn.Linear(a, b), nn.Tanh())


class Tutorial(gnn.MessagePassing):
    """The GCN layer of PyG's tutorial, which counts degrees."""

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        scale = degree(edge_index[1], len(x), x.dtype).rsqrt()
        return self.propagate(edge_index, x=x, norm=scale[edge_index].prod(0))

    def message(self, x_j, norm):
        return norm[:, None] * x_j


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(120, HIDDEN), gnn.SAGEConv(HIDDEN, OUT)

    def forward(self, edge_index, num_nodes):
        return self.conv(self.table.weight[:num_nodes], edge_index)


class ReturnsTuple(Two):
    def __init__(self):
        super().__init__(gnn.GATConv)

    def forward(self, x, edge_index):
        h, (_, self.alpha) = self.first(x, edge_index, return_attention_weights=True)
        return h, self.second(h.tanh(), edge_index)


class Pools(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.first, self.pool = gnn.GraphConv(IN, HIDDEN), pool(HIDDEN, 0.8)
        self.second = gnn.GraphConv(HIDDEN, OUT)

    def forward(self, x, edge_index):
        h, edge_index, _, _, kept, _ = self.pool(self.first(x, edge_index), edge_index)
        out = self.second(h.tanh(), edge_index)
        return out.new_zeros(len(x), OUT).index_copy(0, kept, out)


class Listed(Two):
    def __init__(self):
        super().__init__(gnn.SAGEConv)
        self.layers = [self.first, lambda *args: self.second(*args)]

    def forward(self, features, edges):
        return self.layers[1](self.layers[0](features, edges).tanh(), edges)


H, EDGE, RELATIONS = HIDDEN, 2, 3
PNA = dict(
    aggregators=['mean', 'min', 'max', 'std', 'sum', 'var'],
    scalers=['identity', 'amplification', 'attenuation', 'linear', 'inverse_linear'],
    deg=torch.tensor([1, 3, 4, 2]),
    act='tanh',
)

# The manual's table of supported layers is made from these names.
MODELS = {
    'GCN': stock(gnn.GCN),
    'GCN: improved': stock(gnn.GCN, improved=True),
    'GCN: cached': stock(gnn.GCN, cached=True),
    'GCN: no self-loops': stock(gnn.GCN, add_self_loops=False),
    'GCN: BatchNorm': stock(gnn.GCN, norm='batch_norm'),
    'GCN: dropout': stock(gnn.GCN, dropout=0.3),
    'GCN: lazy sizes': stock(gnn.GCN, -1),
    'GCN: jumping knowledge': stock(gnn.GCN, jk='cat'),
    'GAT': stock(gnn.GAT, heads=2),
    'GAT: attention dropout': stock(gnn.GAT, heads=2, dropout=0.3),
    'GAT: no self-loops': stock(gnn.GAT, add_self_loops=False),
    'GAT: GATv2': stock(gnn.GAT, heads=2, v2=True),
    'GIN': stock(gnn.GIN, train_eps=True),
    'GIN: BatchNorm': stock(gnn.GIN, norm='batch_norm'),
    'GraphSAGE': stock(gnn.GraphSAGE),
    'GraphSAGE: max': stock(gnn.GraphSAGE, aggr='max'),
    'GraphSAGE: several aggregations': stock(gnn.GraphSAGE, aggr=['mean', 'min']),
    'APPNP': Propagated,
    'APPNP: cached': lambda: Propagated(cached=True, dropout=0.2),
    'SGConv': two(gnn.SGConv, K=2),
    'SGConv: cached': two(gnn.SGConv, K=2, cached=True),
    'GraphConv': two(gnn.GraphConv),
    'GraphConv: mean': two(gnn.GraphConv, aggr='mean'),
    'ChebConv': two(gnn.ChebConv, K=3),
    'TAGConv': two(gnn.TAGConv),
    'TransformerConv': two(gnn.TransformerConv, heads=2, concat=False),
    'Sequential': lambda: gnn.Sequential(
        'x, edge_index',
        [
            (gnn.GCNConv(IN, HIDDEN), 'x, edge_index -> x'),
            nn.Tanh(),
            (gnn.GATConv(HIDDEN, OUT), 'x, edge_index -> x'),
        ],
    ),
    'GAT: edge features': stock(gnn.GAT, heads=2, edge_dim=EDGE),
    'GAT: GATv2 with edge features': stock(
        gnn.GAT, v2=True, edge_dim=EDGE, fill_value=0.5
    ),
    'GraphSAGE: GraphNorm': stock(gnn.GraphSAGE, norm='graph_norm'),
    'GraphSAGE: LSTM jumping knowledge': stock(gnn.GraphSAGE, jk='lstm'),
    'GCN: weights in edge_attr': fed(
        lambda: gnn.GCNConv(H, H),
        lambda conv, h, d: conv(h, d.edge_index, d.edge_attr[:, 0]),
    ),
    'GCN: to_undirected in forward': fed(
        lambda: gnn.GCNConv(H, H),
        lambda conv, h, d: conv(h, to_undirected(d.edge_index)),
    ),
    'GCN: checkpointed': fed(lambda: gnn.GCNConv(H, H), checkpointed(False)),
    'GAT: reentrant checkpoint': fed(lambda: gnn.GATConv(H, H), checkpointed(True)),
    'GIN: compiled': lambda: torch.compile(stock(gnn.GIN)(), backend='aot_eager'),
    'GINEConv': fed(lambda: gnn.GINEConv(mlp(), edge_dim=EDGE), with_attributes),
    'TransformerConv: edge features': fed(
        lambda: gnn.TransformerConv(H, H, edge_dim=EDGE), with_attributes
    ),
    'NNConv': fed(lambda: gnn.NNConv(H, H, mlp(EDGE, H * H), 'mean'), with_attributes),
    'GENConv': fed(
        lambda: gnn.GENConv(H, H, learn_t=True, norm=None, edge_dim=EDGE),
        with_attributes,
    ),
    'GENConv: power mean': fed(
        lambda: gnn.GENConv(H, H, 'powermean', p=2.0, norm=None)
    ),
    'PDNConv': fed(lambda: gnn.PDNConv(H, H, EDGE, 4), with_attributes),
    'PNAConv': fed(lambda: gnn.PNAConv(H, H, **PNA)),
    'ClusterGCNConv': fed(lambda: gnn.ClusterGCNConv(H, H, 0.5)),
    'EGConv': fed(lambda: gnn.EGConv(H, H, ['symnorm', 'mean', 'max', 'std'], 2)),
    'FAConv': fed(lambda: gnn.FAConv(H), lambda conv, h, d: conv(h, h, d.edge_index)),
    'FiLMConv': fed(lambda: gnn.FiLMConv(H, H, act=nn.Tanh())),
    'SuperGATConv': fed(lambda: gnn.SuperGATConv(H, H // 2, heads=2)),
    'GPSConv': fed(
        lambda: gnn.GPSConv(H, gnn.GCNConv(H, H), heads=2, act='tanh', norm=None)
    ),
    'RGCNConv': fed(lambda: gnn.RGCNConv(H, H, RELATIONS), with_types),
    'RGCNConv: FastRGCNConv': fed(
        lambda: gnn.FastRGCNConv(H, H, RELATIONS, 2), with_types
    ),
    'RGATConv': fed(lambda: gnn.RGATConv(H, H, RELATIONS), with_types),
    'DirGNNConv': fed(lambda: gnn.DirGNNConv(gnn.SAGEConv(H, H))),
    'TopKPooling': lambda: Pools(gnn.TopKPooling),
    'SAGPooling': lambda: Pools(gnn.SAGPooling),
    'GraphUNet': lambda: gnn.GraphUNet(IN, H, OUT, 1, act='tanh'),
    'Your own layer: counts with degree': fed(Tutorial),
    'Your own module: an embedding table': Embedded,
    'Your own module: returns a tuple': ReturnsTuple,
    'Your own module: a plain list of layers': Listed,
    'Your own module: skip connections': Skip,
    'Your own module: takes a Data': TakesData,
    'Your own layer: sum': two(OwnConv),
    'Your own layer: mean': two(OwnConv, aggr='mean'),
    'Your own layer: reversed flow': two(OwnConv, flow='target_to_source'),
    'Your own layer: softmax attention': two(OwnAttention),
    'Your own layer: ignores its edge_weight': two(IgnoresWeight),
}


def add_required_attributes(name, data):
    """A copy of ``data`` with the attributes that a model needs."""
    data, generator = data.clone(), torch.Generator().manual_seed(1)
    data.edge_attr = 0.1 + torch.rand(data.num_edges, EDGE, generator=generator).to(
        data.x
    )
    data.num_nodes = len(data.x)
    if name.startswith('RG'):
        data.edge_type = torch.randint(
            RELATIONS, (data.num_edges,), generator=generator
        )
    return data


def bare(model, data):
    """Calls a model as its author would."""
    model = getattr(model, '_orig_mod', model)
    names = inspect.signature(model.forward).parameters
    if isinstance(model, Embedded):
        return model(data.edge_index, data.num_nodes)
    if 'data' in names:
        return model(data)
    options = {
        key: data[key]
        for key in ('edge_weight', 'batch')
        if key in names and key in data
    }
    if 'edge_attr' in names and getattr(model.convs[0], 'edge_dim', None):
        options['edge_attr'] = data.edge_attr
    return logits(model(data.x, data.edge_index, **options))


def logits(out):
    return out[1] if isinstance(out, tuple) else out
