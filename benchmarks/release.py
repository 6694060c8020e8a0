"""Timings that run on this version and on release 0.2.0 alike.

``python release.py CASE DIR DEVICE True`` prints the seconds of one case and of its
control, and its validation score.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import heterogeneous
import samples
import torch
from cases import load
from common import Record, Run, time_call
from nodes import make_model
from torch_geometric import seed_everything
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomLinkSplit

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import (
    hidden_graph_series,
    noisy_communities,
    noisy_groups,
)


class Fit(NamedTuple):
    trainer: BilevelTrainer
    data: Any
    #: The arguments of ``fit`` that give both versions the same labels.
    labels: dict[str, Any]


def build_node_fit(name: str, case: str, run: Run) -> Fit:
    data = load(case, run)
    return Fit(run.trainer(make_model(name, data)), data, {'val_mask': data.val_mask})


def build_heterogeneous_fit(run: Run) -> Fit:
    data = (heterogeneous.generated if run.tiny else heterogeneous.acm)(run)
    data = heterogeneous.double_edges(data)
    trainer = run.trainer(heterogeneous.Typed('GraphSAGE', data))
    return Fit(trainer, data, {'val_mask': data['paper'].val_mask})


def build_link_fit(run: Run) -> Fit:
    data = load('Cora', run)
    split = RandomLinkSplit(is_undirected=True, add_negative_train_samples=False)
    train, val, _ = split(Data(data.x, data.edge_index))
    return Fit(run.trainer(GCN(data.num_features, 64, 2, 32)), train, {'val': val})


def build_graph_fit(run: Run) -> Fit:
    graphs = noisy_groups(40 if run.tiny else 1000, noise=3)
    model, count = samples.Classifier(graphs[0].num_features), len(graphs) // 5
    return Fit(run.trainer(model, epochs=20), graphs[count:], {'val': graphs[:count]})


def build_shared_fit(run: Run) -> Fit:
    windows = hidden_graph_series(100 if run.tiny else 1000)[0]
    model = samples.Forecaster(windows[0].x.size(1), windows[0].y.size(1))
    trainer = run.trainer(model, G2GTransform(shared=True), epochs=12)
    count = len(windows) // 5
    return Fit(trainer, windows[:-count], {'val': windows[-count:]})


def build_table_fit(run: Run) -> Fit:
    """The class depends on the radius in 3 of 30 columns."""
    x = torch.randn(300 if run.tiny else 20_000, 30)
    y = torch.bucketize(x[:, :3].norm(dim=1), torch.tensor([1.25, 1.85]))
    fifth = torch.arange(len(x)) % 5
    data = Data(x, y=y, train_mask=fifth < 3, val_mask=fifth == 3)
    trainer = run.trainer(make_model('Laplacian', data))
    return Fit(trainer, data, {'val_mask': data.val_mask})


def time_fit(build: Callable[[Run], Fit], run: Run, is_control: bool) -> Record:
    trainer, data, labels = build(run)
    result, seconds = time_call(partial(trainer.fit, data, **labels))
    record = {
        'Seconds': seconds,
        'Score': (result.learned if result.uses_learned else result.given).metric,
    }
    if is_control:
        record['Baseline'] = time_call(partial(trainer.baseline, data, **labels))[1]
    return record


def time_first_pass(is_batch: bool, run: Run, is_control: bool) -> Record:
    """A fitted transform gets 300 graphs of 32 nodes that it has not seen."""
    count = 3 if run.tiny else 300
    graphs = [noisy_communities(32, degree=4, seed=n) for n in range(30 + count)]
    trainer = run.trainer(make_model('GCN', graphs[0]), fallback=False)
    trainer.fit(graphs[:30])
    inputs = [Batch.from_data_list(graphs[30:])] if is_batch else graphs[30:]
    return {'Seconds': time_call(lambda: list(map(trainer.transform, inputs)))[1]}


CASES: dict[str, Callable[[Run, bool], Record]] = {
    **{
        f'{name} fit, {case}': partial(time_fit, partial(build_node_fit, name, case))
        for name in ('GCN', 'GAT')
        for case in ('Cora', 'PubMed', 'BlogCatalog')
    },
    'heterogeneous fit': partial(time_fit, build_heterogeneous_fit),
    'link fit': partial(time_fit, build_link_fit),
    'graph-label fit': partial(time_fit, build_graph_fit),
    'shared fit': partial(time_fit, build_shared_fit),
    'table fit': partial(time_fit, build_table_fit),
    'small graphs, one at a time': partial(time_first_pass, False),
    'small graphs, one batch': partial(time_first_pass, True),
}

if __name__ == '__main__':
    case, root, device, is_control = sys.argv[1:]
    # The first fit of a process imports parts of torch, and initialises the device.
    CASES[case](Run(Path(root), 0, True, device), False)
    seed_everything(0)  # Negative pairs are drawn by `random`.
    record = CASES[case](Run(Path(root), 0, False, device), is_control == 'True')
    print(json.dumps(record))
