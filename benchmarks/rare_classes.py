"""The built-in training loop against a plain one, with few positive labels."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from common import Record, Run, build_parser, measure, write_results
from sklearn.metrics import average_precision_score
from torch_geometric.nn import GCN, GraphSAGE

from torch_geometric_g2g.datasets import noisy_communities


def measure_row(kind: type, share: float, run: Run) -> Record:
    """Test average precision. One of many communities is positive."""
    data = noisy_communities(
        600 if run.tiny else 4000,
        num_classes=round(1 / share),
        noise=0.6,
        separation=2.5,
        label_share=0.6,
        seed=run.seed,
    )
    data.y, model = (data.y == 0).long(), kind(16, 32, 2, 2, dropout=0.5)
    trainer = run.trainer(copy.deepcopy(model), metric='ap')

    def compute_precision(out: torch.Tensor, mask: torch.Tensor) -> float:
        return 100 * average_precision_score(data.y[mask], out[mask].diff()[:, 0])

    optimizer, scores = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(2 if run.tiny else 200):
        optimizer.zero_grad()
        out = model.train()(data.x, data.edge_index)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        out = model.eval()(data.x, data.edge_index).detach()
        scores.append(
            [compute_precision(out, mask) for mask in (data.val_mask, data.test_mask)]
        )
    return {
        'Built-in loop': compute_precision(trainer.baseline(data).out, data.test_mask),
        'Plain, last epoch': scores[-1][1],
        'Plain, best epoch': max(scores)[1],
    }


ROWS = {
    f'{kind.__name__}, {share:.0%}': partial(measure_row, kind, share)
    for kind in (GCN, GraphSAGE)
    for share in (0.01, 0.05)
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=5).parse_args()
    columns = ['Built-in loop', 'Plain, last epoch', 'Plain, best epoch']
    write_results(args, 'rare_classes', measure(args, ROWS), columns)
