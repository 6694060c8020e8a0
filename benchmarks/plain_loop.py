"""New stock models, trained on the output as ``model(x, edge_index)``."""

import statistics
from functools import partial

import torch
import torch.nn.functional as F
from cases import IN_POOL, load
from common import (
    Record,
    Run,
    build_held_out_transform,
    build_parser,
    mean,
    measure,
    write_table,
)
from nodes import make_model, score
from torch_geometric import nn as gnn
from torch_geometric.data import Data

from torch_geometric_g2g import EdgeWeighted, G2GTransform
from torch_geometric_g2g.datasets import add_random_edges

MODELS = {'GCN': gnn.GCN, 'GAT': gnn.GAT, 'GraphSAGE': gnn.GraphSAGE, 'GIN': gnn.GIN}
CASES = ('Cora', 'CiteSeer', 'PubMed', 'Photo', 'Wisconsin', 'Minesweeper')


def train_and_test(name: str, data: Data, edge_index: torch.Tensor, run: Run) -> float:
    """Test accuracy at the best validation accuracy."""
    torch.manual_seed(run.seed)
    model = MODELS[name](data.num_features, 64, 2, int(data.y.max()) + 1, dropout=0.5)
    if run.device == 'cpu':
        # Without weights, the wrapper returns the model's own output, and multiplies
        # sparse features several times faster.
        model = EdgeWeighted(model)
    model, x, y, edge_index = (
        part.to(run.device) for part in (model, data.x, data.y, edge_index)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    train, scores = data.train_mask.nonzero()[:, 0].to(run.device), []
    for epoch in range(1, 6 if run.tiny else 101):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x, edge_index)[train], y[train]).backward()
        optimizer.step()
        if epoch % 5 == 0:
            with torch.no_grad():
                out = model.eval()(x, edge_index).cpu()
            scores.append((score(out, data, data.val_mask), score(out, data)))
    return max(scores, key=lambda pair: pair[0])[1]


def measure_row(case: str, noise: float, run: Run) -> Record:
    data = load(case, run)
    data = add_random_edges(data, noise, seed=run.seed) if noise else data
    fitted, pretrained = G2GTransform(), G2GTransform.pretrained()
    if case in IN_POOL:
        fitted = build_held_out_transform()
        pretrained.scorer.features.load_state_dict(fitted.scorer.features.state_dict())
    run.trainer(make_model('GCN', data, run.seed), fitted).fit(data)
    record = {}
    graphs = {'given': data, 'fitted': fitted(data), 'pre-trained': pretrained(data)}
    for kind, graph in graphs.items():
        record[f'{kind} edges'] = graph.num_edges / data.num_edges
        is_unchanged = kind != 'given' and graph.edge_index.equal(data.edge_index)
        for name in MODELS:
            record[f'{kind} {name}'] = (
                record[f'given {name}']
                if is_unchanged
                else train_and_test(name, data, graph.edge_index, run)
            )
    return record


def format_row(name: str, kind: str, records: list[Record]) -> list[str]:
    given = [mean(records, f'given {model}') for model in MODELS]
    scores = [mean(records, f'{kind} {model}') for model in MODELS]
    gain = statistics.mean(scores) - statistics.mean(given)
    cells = [f'{a:.1f} ({b:.1f})' for a, b in zip(scores, given, strict=True)]
    return [name, *cells, f'{gain:+.1f}', f'{mean(records, f"{kind} edges"):.2f}']


ROWS = {
    f'{case}{"-noise" * noise}': partial(measure_row, case, noise)
    for noise in (0, 1)
    for case in CASES
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    results = measure(args, ROWS)
    for kind in ('fitted', 'pre-trained'):
        write_table(
            args,
            f'plain_loop_{kind.replace("-", "")}',
            ['Case', *MODELS, 'Mean gain', 'Edges'],
            (format_row(name, kind, records) for name, records in results.items()),
        )
