"""New nodes through ``connect_nodes``, against a transform of the whole graph."""

import copy
import statistics
from functools import partial

import torch
from cases import load
from common import Record, Run, build_parser, measure, time_call, write_results
from nodes import make_model, score
from torch_geometric.data import Data

from torch_geometric_g2g import EdgeWeighted
from torch_geometric_g2g.datasets import noisy_communities


def time_median(function: partial, repeats: int) -> float:
    return 1000 * statistics.median(time_call(function)[1] for _ in range(repeats))


@torch.no_grad()
def measure_row(case: str | int, run: Run) -> Record:
    """Up to 1,000 test nodes are absent from the fit and the index."""
    data = (
        noisy_communities(300 if run.tiny else case)
        if isinstance(case, int)
        else load(case, run)
    )
    is_new = data.test_mask & (
        data.test_mask.cumsum(0) <= min(1000, data.num_nodes // 5)
    )
    data, size = data.subgraph(is_new.argsort(stable=True)), int((~is_new).sum())
    data.test_mask = torch.arange(data.num_nodes) >= size
    old = data.subgraph(~data.test_mask)
    trainer = run.trainer(make_model('GCN', data, run.seed))
    result, g2g, model = (
        trainer.fit(old),
        trainer.transform,
        EdgeWeighted(trainer.inner),
    )
    index, learned = g2g.build_index(old), g2g(old)
    edges = data.edge_index[:, data.edge_index.amax(0) >= size]
    new_edges, weight = index.connect_nodes(data.x[size:], edges)
    served = Data(
        data.x,
        torch.cat([learned.edge_index, new_edges], 1),
        edge_weight=torch.cat([learned.edge_weight, weight]),
    )
    request = data.x[size : size + 1], edges[:, edges.amax(0) == size]
    record = {
        'Index': score(model(served), data),
        'Full transform': score(trainer.predict(data), data),
        'One node (ms)': time_median(partial(index.connect_nodes, *request), 21),
        'Transform (ms)': time_median(partial(copy.deepcopy(g2g), data), 1),
        'Forward (ms)': time_median(partial(trainer.inner, data.x, data.edge_index), 3),
    }
    trainer.inner.load_state_dict(result.given.state)
    if data.num_edges:
        record['Control'] = score(trainer.inner(data.x, data.edge_index), data)
    return record


CASES = ('Cora', 'Cora-noise', 'CiteSeer-no-graph', 'PubMed', 5000, 50_000)
ROWS = {str(case): partial(measure_row, case) for case in CASES}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    columns = [
        'Index',
        'Full transform',
        'Control',
        'One node (ms)',
        'Transform (ms)',
        'Forward (ms)',
    ]
    write_results(args, 'serving', measure(args, ROWS), columns)
