"""Graph labels, and one shared graph for the windows of a series."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from common import Record, Run, build_parser, measure, write_results
from nodes import replace_edges
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset
from torch_geometric.utils import dense_to_sparse, to_dense_adj

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import (
    add_random_edges,
    hidden_graph_series,
    noisy_groups,
)

NO_EDGES = torch.empty(2, 0, dtype=torch.long)


class Classifier(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.gin, self.head = (
            gnn.GIN(in_channels, 32, 3, norm='batch_norm'),
            nn.Linear(32, 2),
        )

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.head(gnn.global_mean_pool(self.gin(x, edge_index).relu(), batch))


class Forecaster(nn.Module):
    """Predicts the change from the latest value, from a node's window and the mean
    of its neighbours' hidden states.
    """

    def __init__(self, steps: int, horizon: int) -> None:
        super().__init__()
        self.own, self.conv, self.head = (
            nn.Linear(steps, 32),
            gnn.SAGEConv(32, 32),
            nn.Linear(32, horizon),
        )

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return x[:, -1:] + self.head(self.conv(self.own(x).relu(), edge_index).relu())


def compare(
    trainer: BilevelTrainer,
    parts: list[list[Data]],
    score: Any,
    run: Run,
    given: Any = None,
) -> Record:
    """``given`` makes the control's graph of test data that has none."""
    train, val, test = parts
    result = trainer.fit(train, val=val)
    record = {'G2G': score(trainer.predict(test).cpu()), 'Used': result.uses_learned}

    def of_state(state: dict[str, Tensor], graphs: list[Data]) -> float:
        model = copy.deepcopy(trainer.inner)
        model.load_state_dict(state)
        return score(BilevelTrainer(G2GTransform(), model).predict(graphs))

    record['Control'] = of_state(result.given.state, given(test) if given else test)
    if run.seed == 0:
        bare = [[replace_edges(graph, NO_EDGES) for graph in part] for part in parts]
        record['No edges'] = of_state(
            trainer.baseline(bare[0], val=bare[1]).state, bare[2]
        )
    return record


def graphs(name: str, noise: float, run: Run) -> Record:
    if name == 'NCI1' and not run.tiny:
        dataset = TUDataset(run.root / 'TUDataset', name).shuffle()
        found = [
            add_random_edges(g, noise, seed=n + 10_000 * run.seed)
            for n, g in enumerate(dataset)
        ]
    else:
        found = noisy_groups(40 if run.tiny else 1500, noise=noise, seed=run.seed)
    a, b = 7 * len(found) // 10, 8 * len(found) // 10
    y = Batch.from_data_list(found[b:]).y
    trainer = run.trainer(
        Classifier(found[0].num_features),
        epochs=20,
        batch_size=128 if name == 'NCI1' else 64,
    )
    return compare(
        trainer,
        [found[:a], found[a:b], found[b:]],
        lambda out: 100 * float((out.argmax(1) == y).float().mean()),
        run,
    )


def load_los_loop(run: Run, roads: bool) -> tuple[list[Data], float]:
    """Windows of 12 steps, with the next 3 as labels, and the unit of their values."""
    speed = torch.tensor(
        np.loadtxt(run.root / 'LosLoop' / 'los_speed.csv', delimiter=',', skiprows=1)
    ).float()
    unit, mean = torch.std_mean(speed[: 7 * len(speed) // 10])
    adjacency = torch.tensor(
        np.loadtxt(run.root / 'LosLoop' / 'los_adj.csv', delimiter=',')
    ).float()
    edges = dense_to_sparse(adjacency.fill_diagonal_(0))[0] if roads else None
    windows = ((speed - mean) / unit).unfold(0, 15, 1)
    return [Data(own[:, :12], edges, y=own[:, 12:]) for own in windows], float(unit)


def series(name: str, run: Run) -> Record:
    if name == 'generated' or run.tiny:
        (found, true), unit = (
            hidden_graph_series(100 if run.tiny else 1000, seed=run.seed),
            1.0,
        )
    else:
        (found, unit), true = load_los_loop(run, name == 'roads'), None
    a, b, gap = 7 * len(found) // 10, 8 * len(found) // 10, 3
    parts = [found[: a - gap], found[a : b - gap], found[b:]]
    y, g2g = torch.cat([window.y for window in parts[2]]), G2GTransform(shared=True)
    model = Forecaster(found[0].x.size(1), y.size(1))
    trainer = run.trainer(
        model, g2g, loss=nn.L1Loss(), metric='mae', epochs=12, batch_size=32
    )

    def neighbors(windows: list[Data]) -> list[Data]:
        control = copy.deepcopy(g2g)
        control.keeps_given.fill_(True)
        edges = control(windows[0]).edge_index
        return [replace_edges(window, edges) for window in windows]

    record = compare(
        trainer,
        parts,
        lambda out: unit * float((out - y).abs().mean()),
        run,
        None if found[0].num_edges else neighbors,
    )
    if true is not None:
        pairs, size = g2g.scored_pairs(found[0]), found[0].num_nodes
        upper = tuple(torch.triu_indices(size, size, 1))
        weight = to_dense_adj(pairs.edge_index, None, pairs.weight, size)[0][upper]
        record['Recovery'] = roc_auc_score(to_dense_adj(true)[0][upper], weight)
    return record


GRAPHS = {
    'NCI1': partial(graphs, 'NCI1', 0),
    'NCI1-noise': partial(graphs, 'NCI1', 1),
    'generated': partial(graphs, 'generated', 0),
    'generated-noise': partial(graphs, 'generated', 3),
}
SERIES = {
    'Los-loop, roads': partial(series, 'roads'),
    'Los-loop, no graph': partial(series, 'none'),
    'hidden graph': partial(series, 'generated'),
}

if __name__ == '__main__':
    args = build_parser(__doc__, [*GRAPHS, *SERIES], seeds=3).parse_args()
    columns = ['G2G', 'Control', 'Gain', 'No edges', 'Used']
    write_results(args, 'graphs', measure(args, GRAPHS), columns)
    write_results(args, 'series', measure(args, SERIES), [*columns, 'Recovery'], 3)
