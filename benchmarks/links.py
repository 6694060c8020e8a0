"""Link prediction: AUROC on citations, and recall at 20 on Last.FM."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from cases import load
from common import Record, Run, build_parser, measure, write_results
from nodes import replace_edges
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GCN, LightGCN
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import to_undirected

from torch_geometric_g2g.datasets import add_random_edges


def citations(case: str, noise: float, run: Run) -> Record:
    data = load(case, run)
    split = RandomLinkSplit(
        0.05, 0.1, is_undirected=True, add_negative_train_samples=False
    )
    train, val, test = split(Data(data.x, data.edge_index))
    edges = add_random_edges(
        Data(data.x, train.edge_index), noise, seed=run.seed
    ).edge_index
    train, val, test = (replace_edges(part, edges) for part in (train, val, test))
    model = GCN(data.num_features, 64, 2, 32)
    trainer = run.trainer(model, metric='auroc')
    result = trainer.fit(train, val=val)
    record = {
        'G2G': 100 * roc_auc_score(test.edge_label, trainer.predict(test).cpu()),
        'Used': result.uses_learned,
    }
    bare = [replace_edges(part, edges[:, :0]) for part in (train, val, test)]
    states = {
        'Control': (result.given.state, test),
        'No edges': (trainer.baseline(bare[0], val=bare[1]).state, bare[2]),
    }
    for name, (state, graph) in states.items():
        model.load_state_dict(state)
        source, target = model(graph.x, graph.edge_index).detach()[
            graph.edge_label_index
        ]
        record[name] = 100 * roc_auc_score(graph.edge_label, (source * target).sum(1))
    return record


def bpr(out: Tensor, y: Tensor) -> Tensor:
    """Sampled negatives follow their positives, in the same order."""
    positive, negative = out.view(2, -1)
    return F.softplus(negative - positive).mean()


def measure_last_fm(noise: float, run: Run) -> Record:
    if run.tiny:
        known, test = torch.randint(80, (2, 2, 1500))
    else:
        files = (run.root / 'LastFM' / name for name in ('data1.txt', 'test1.txt'))
        known, test = (
            torch.tensor(np.loadtxt(path, int, usecols=(0, 1)).T) - 1 for path in files
        )
    users, items = (torch.cat([known, test], 1).amax(1) + 1).tolist()
    shift, known = torch.tensor([[0], [users]]), known.unique(dim=1)
    order = torch.randperm(known.size(1))
    val, clicks = known[:, order].tensor_split([len(order) // 20], 1)
    random = [
        torch.randint(size, (round(noise * clicks.size(1)),)) for size in (users, items)
    ]
    clicks = torch.cat([clicks, torch.stack(random)], 1).unique(dim=1) + shift
    graph = dict(edge_index=to_undirected(clicks), num_nodes=users + items)
    train, val = (
        Data(**graph, edge_label_index=pairs) for pairs in (clicks, val + shift)
    )

    model = LightGCN(users + items, 32, 2)
    options = dict(
        loss=bpr,
        epochs=100,
        inner_optimizer=partial(
            torch.optim.Adam, lr=0.03, weight_decay=1e-6, fused=True
        ),
    )
    trainer = run.trainer(model, **options)
    result = trainer.fit(train, val=val)

    @torch.no_grad()
    def recall(edge_index: Tensor, weight: Tensor | None = None) -> float:
        user, item = model.get_embedding(edge_index, weight).split([users, items])
        scores = (user @ item.t()).index_put_(tuple(known), torch.tensor(-torch.inf))
        wanted = torch.zeros_like(scores).index_put_(tuple(test), torch.tensor(1.0))
        found = wanted.gather(1, scores.topk(20).indices).sum(1)
        return 100 * float((found / wanted.sum(1)).nanmean())

    learned = trainer.transform(train)
    record = {
        'G2G': recall(learned.edge_index, learned.edge_weight),
        'Used': result.uses_learned,
    }
    bare = [replace_edges(part, clicks[:, :0]) for part in (train, val)]
    states = {
        'Control': (result.given.state, train),
        'No edges': (trainer.baseline(bare[0], val=bare[1]).state, bare[0]),
    }
    for name, (state, data) in states.items():
        model.load_state_dict(state)
        record[name] = recall(data.edge_index)
    return record


ROWS = {
    **{
        f'{case}{"-noise" * noise}': partial(citations, case, noise)
        for noise in (0, 1)
        for case in ('Cora', 'CiteSeer')
    },
    'Last.FM': partial(measure_last_fm, 0),
    'Last.FM-noise': partial(measure_last_fm, 0.5),
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    write_results(
        args,
        'links',
        measure(args, ROWS),
        ['G2G', 'Control', 'Gain', 'No edges', 'Used'],
    )
