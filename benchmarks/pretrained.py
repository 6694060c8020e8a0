"""The pre-trained transform and the audit, on graphs outside the pool."""

from functools import partial

import torch
from cases import load
from common import Record, Run, build_parser, measure, write_results
from nodes import (
    build_neighbor_graph,
    diffuse_edges,
    make_model,
    prune_edges,
    replace_edges,
    score,
)
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data

from torch_geometric_g2g import G2GTransform
from torch_geometric_g2g.datasets import add_misleading_edges, add_random_edges


def measure_row(case: str, run: Run) -> Record:
    data, is_mines = load(case, run), case == 'Minesweeper'
    trainer = run.trainer(
        make_model('GCN', data, run.seed), metric='auroc' if is_mines else None
    )

    def test(*graphs: Data) -> float:
        found = (trainer.baseline(graph) for graph in graphs)
        return score(min(found, key=lambda own: own.loss).out, data, auroc=is_mines)

    out = G2GTransform.pretrained()(data)
    given = data if data.num_edges else build_neighbor_graph(data)
    record = {
        'G2G': test(replace_edges(data, out.edge_index, out.edge_weight)),
        'Control': test(given),
        'Edges': out.num_edges / given.num_edges,
    }
    if run.seed == 0 and data.num_edges:
        for name, jaccard in (('Cosine', False), ('Jaccard', True)):
            graphs = (prune_edges(data, share, jaccard) for share in (0.1, 0.4))
            record[name] = f'{test(*graphs):.1f}'
        if (graph := diffuse_edges(data)) is not None:
            record['GDC'] = f'{test(graph):.1f}'
    return record


def audit(case: str, alike: bool, run: Run) -> Record:
    clean = load(case, run)
    corrupt = partial(add_misleading_edges, alike=True) if alike else add_random_edges
    data, g2g = corrupt(clean, 0.05, seed=run.seed), G2GTransform.pretrained()

    def auc(edge_index: torch.Tensor, suspicion: torch.Tensor) -> float:
        keys = (
            ends[0] * data.num_nodes + ends[1]
            for ends in (edge_index, clean.edge_index)
        )
        return roc_auc_score(~torch.isin(*keys), suspicion)

    cosine = torch.cosine_similarity(*data.x[data.edge_index], dim=1)
    record = {
        'No labels': auc(*g2g.audit(data)),
        'Cosine': auc(data.edge_index, -cosine),
    }
    run.trainer(make_model('GCN', data, run.seed), g2g).fit(data)
    return {**record, 'After a fit': auc(*g2g.audit(data))}


NAMES = ('Cora', 'CiteSeer')
ROWS = {
    **{name: partial(measure_row, name) for name in NAMES},
    **{
        f'{name}-{kind}': partial(measure_row, f'{name}-{kind}')
        for kind in ('noise', 'metattack', 'no-graph')
        for name in NAMES
    },
    'Minesweeper': partial(measure_row, 'Minesweeper'),
}
AUDITS = {
    **{f'{name}, random edges': partial(audit, name, False) for name in NAMES},
    'Cora, look-alike edges': partial(audit, 'Cora', True),
}

if __name__ == '__main__':
    args = build_parser(__doc__, [*ROWS, *AUDITS], seeds=3).parse_args()
    write_results(
        args,
        'pretrained',
        measure(args, ROWS),
        ['G2G', 'Control', 'Gain', 'Cosine', 'Jaccard', 'GDC', 'Edges'],
    )
    write_results(
        args, 'audit', measure(args, AUDITS), ['No labels', 'After a fit', 'Cosine'], 3
    )
