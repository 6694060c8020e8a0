"""Graphs with types of node and edge, and a directed one."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from cases import set_split
from common import (
    Record,
    Run,
    build_held_out_transform,
    build_parser,
    measure,
    write_results,
)
from nodes import build_neighbor_graph, score
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import coalesce

from torch_geometric_g2g.datasets import noisy_communities, noisy_relations

SIMILAR = ('paper', 'similar', 'paper')


def assemble(papers: Data, relations: dict[str, np.ndarray]) -> HeteroData:
    data = HeteroData()
    data['paper'].update(papers.to_dict())
    for kind, pairs in relations.items():
        edges = coalesce(torch.tensor(pairs).long())
        data[kind].num_nodes = int(edges[1].max()) + 1
        data['paper', 'to', kind].edge_index = edges
        data[kind, 'rev_to', 'paper'].edge_index = edges.flip(0)
    return data


def acm(run: Run) -> HeteroData:
    directory = run.root / 'Hetero' / 'acm'
    x = F.normalize(
        torch.tensor(sp.load_npz(directory / 'p_feat.npz').toarray()).float()
    )
    papers = Data(x, y=torch.tensor(np.load(directory / 'labels.npy')).long())
    train, val, test = (
        np.load(directory / f'{name}_20.npy') for name in ('train', 'val', 'test')
    )
    pairs = {
        kind: np.loadtxt(directory / f'p{kind[0]}.txt', int).T
        for kind in ('author', 'subject')
    }
    return assemble(set_split(papers, train, val[:300], test), pairs)


def yelp(run: Run) -> HeteroData:
    """Its businesses are called papers here."""
    raw = np.load(run.root / 'Hetero' / 'yelp.npz')
    papers = Data(F.normalize(torch.tensor(raw['x'])), y=torch.tensor(raw['y']))
    papers = set_split(papers, raw['train'], raw['val'], raw['test'])
    return assemble(papers, {kind: raw[kind] for kind in ('user', 'service', 'level')})


def generated(run: Run) -> HeteroData:
    return noisy_relations(120 if run.tiny else 1500, seed=run.seed)


def double_edges(data: HeteroData) -> HeteroData:
    for source, name, target in data.edge_types[::2]:
        edges = data[source, name, target].edge_index
        random = [
            torch.randint(data[kind].num_nodes, edges.shape[1:])
            for kind in (source, target)
        ]
        edges = coalesce(torch.cat([edges, torch.stack(random)], 1))
        data[source, name, target].edge_index = edges
        data[target, f'rev_{name}', source].edge_index = edges.flip(0)
    return data


class Typed(nn.Module):
    """A type without features gets a constant one. The model then has two layers."""

    def __init__(self, name: str, data: HeteroData) -> None:
        super().__init__()
        classes, self.name = int(data['paper'].y.max()) + 1, name
        if name == 'HGT':
            self.inputs = gnn.HeteroDictLinear(-1, 32, data.node_types)
            self.convs = nn.ModuleList(
                gnn.HGTConv(32, 32, data.metadata(), 2) for _ in range(2)
            )
            self.output = nn.Linear(32, classes)
        else:
            self.sage = gnn.to_hetero(
                gnn.GraphSAGE(-1, 32, 2, classes, dropout=0.5), data.metadata()
            )

    def forward(self, data: HeteroData) -> Tensor:
        like = data['paper'].x
        x = {
            kind: own.x if 'x' in own else like.new_ones(own.num_nodes, 1)
            for kind, own in data.node_items()
        }
        if self.name != 'HGT':
            return self.sage(x, data.edge_index_dict)['paper']
        x = self.inputs(x)
        for conv in self.convs:
            x = conv(
                {k: F.dropout(v.relu(), 0.5, self.training) for k, v in x.items()},
                data.edge_index_dict,
            )
        return self.output(x['paper'])


class RGCN(nn.Module):
    def __init__(self, data: Data) -> None:
        super().__init__()
        relations = int(data.edge_type.max()) + 1
        self.input = nn.Linear(data.num_features, 32)
        self.first = gnn.RGCNConv(32, 32, relations)
        self.second = gnn.RGCNConv(32, int(data.y.max()) + 1, relations)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        x = self.first(self.input(x), edge_index, edge_type).relu()
        return self.second(F.dropout(x, 0.5, self.training), edge_index, edge_type)


def flatten_types(data: HeteroData) -> Data:
    data = copy.copy(data)
    for kind in data.node_types[1:]:
        data[kind].x = torch.zeros(data[kind].num_nodes, data['paper'].num_features)
    return data.to_homogeneous()


def measure_row(
    load: Callable[[Run], HeteroData], change: str, model: str, run: Run
) -> Record:
    data = (generated if run.tiny else load)(run)
    data, papers = double_edges(data) if change == 'noise' else data, data['paper']
    if change == 'empty':
        data[SIMILAR].edge_index = torch.empty(2, 0, dtype=torch.long)
    if model in ('R-GCN', 'flat'):
        data = papers = flatten_types(data)
        net = (
            RGCN(data)
            if model == 'R-GCN'
            else gnn.GraphSAGE(-1, 64, 2, int(data.y.max()) + 1, dropout=0.5)
        )
        data.edge_type = data.edge_type if model == 'R-GCN' else None
    else:
        net = Typed(model, data)
    trainer = run.trainer(net, build_held_out_transform(), epochs=100)
    result = trainer.fit(data)
    record = {
        'G2G': score(trainer.predict(data), papers),
        'Control': score(result.given.out, papers),
        'Used': result.uses_learned,
    }
    if change == 'empty':
        data[SIMILAR].edge_index = build_neighbor_graph(Data(papers.x)).edge_index
        record['Other'] = score(trainer.baseline(data).out, papers)
    if load is generated and model == 'GraphSAGE':
        useful, _, useless, _ = (own.mean_weight for own in result.relations.values())
        record['Other'] = 100 * useless / useful
    return record


def directed(run: Run) -> Record:
    """True edges lead from a class to the next, among random ones."""
    data = noisy_communities(
        120 if run.tiny else 1500, separation=1.2, noise=0.6, degree=16, seed=run.seed
    )
    source, target = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    edges = torch.stack([source, target]).where(
        torch.rand(len(source)) < 0.5, torch.stack([target, source])
    )
    edges[1] = (edges[1] + 1) % data.num_nodes
    data.edge_index, record = edges, {}
    for key, is_directed in (('Other', False), ('G2G', True)):
        torch.manual_seed(run.seed)
        trainer = run.trainer(
            gnn.GraphSAGE(-1, 64, 2, 4, dropout=0.5),
            build_held_out_transform(directed=is_directed),
            fallback=False,
        )
        result = trainer.fit(data)
        record[key] = score(result.learned.out, data)
    return {**record, 'Control': score(result.given.out, data)}


ROWS = {
    **{
        f'{name}{"-noise" * bool(change)}{note}': partial(
            measure_row, load, change, model
        )
        for model, note in (('GraphSAGE', ''), ('flat', ', to_homogeneous'))
        for name, load in (('ACM', acm), ('Yelp', yelp))
        for change in ('', 'noise')
    },
    'ACM-noise, HGT': partial(measure_row, acm, 'noise', 'HGT'),
    'ACM-noise, R-GCN': partial(measure_row, acm, 'noise', 'R-GCN'),
    'ACM, an empty relation': partial(measure_row, acm, 'empty', 'GraphSAGE'),
    'a useless relation': partial(measure_row, generated, '', 'GraphSAGE'),
    'direction': directed,
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    write_results(
        args,
        'heterogeneous',
        measure(args, ROWS),
        ['G2G', 'Control', 'Gain', 'Other', 'Used'],
    )
