"""Models and data for tasks other than node labels on a plain graph."""

from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit


def fill_missing_features(data):
    like = next(iter(data.x_dict.values()))
    return {
        kind: own.get('x', like.new_ones(own.num_nodes, 1))
        for kind, own in data.node_items()
    }


class Typed(nn.Module):
    """Gives node types without features a constant one."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, data):
        x = fill_missing_features(data)
        for layer in self.layers:
            x = layer({k: v.tanh() for k, v in x.items()}, data.edge_index_dict)
        return x


def build_hetero_sage(data, width=4):
    return Typed(
        gnn.to_hetero(gnn.GraphSAGE(-1, 8, 2, width, act='tanh'), data.metadata())
    )


class Pooled(nn.Module):
    def __init__(self, width=2, features=6):
        super().__init__()
        self.gin, self.head = gnn.GIN(features, 16, 2, act='tanh'), nn.Linear(16, width)

    def forward(self, x, edge_index, batch):
        return self.head(gnn.global_mean_pool(self.gin(x, edge_index), batch))


class Forecaster(nn.Module):
    """Recurrent over ``[N, T]`` or ``[N, 1, T]``, with one layer for all steps."""

    def __init__(self):
        super().__init__()
        self.conv, self.cell, self.head = (
            gnn.SAGEConv(1, 8),
            nn.GRUCell(8, 8),
            nn.Linear(8, 1),
        )

    def forward(self, x, edge_index):
        h = None
        for step in x.view(len(x), 1, -1)[..., -2:].unbind(2):
            h = self.cell(self.conv(step, edge_index), h)
        return self.head(h)


def split_links(data, **options):
    options = {'is_undirected': True, **options}
    return RandomLinkSplit(0.1, 0.2, **options)(Data(data.x, data.edge_index))
