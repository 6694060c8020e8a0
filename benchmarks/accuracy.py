"""The default recipe against its control and against cheap alternatives."""

from functools import partial

from cases import CASES
from common import Record, Run, build_parser, measure, write_results
from nodes import (
    build_neighbor_graph,
    diffuse_edges,
    fit,
    prune_edges,
    replace_edges,
    score,
)


def measure_row(case: str, model: str, run: Run) -> Record:
    data, trainer, _, record = fit(case, model, run)
    if model != 'GCN' or run.seed > 0:
        return record
    graphs = {'No edges': [replace_edges(data, data.y.new_empty(2, 0).long())]}
    if data.num_edges:
        graphs['10-NN'] = [build_neighbor_graph(data)]
        graphs['Pruned'] = [prune_edges(data, share) for share in (0.1, 0.4)]
        graphs['GDC'] = [diffuse_edges(data)]
    for name, options in graphs.items():
        if options[0] is not None:
            best = min(map(trainer.baseline, options), key=lambda found: found.loss)
            record[name] = f'{score(best.out, data):.1f}'
    return record


ROWS = {
    **{case: partial(measure_row, case, 'GCN') for case in CASES},
    **{
        f'{case}, Laplacian': partial(measure_row, case, 'Laplacian')
        for case in ('digits', 'wine', 'cancer')
    },
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    columns = [
        'G2G',
        'Control',
        'Gain',
        'No edges',
        '10-NN',
        'Pruned',
        'GDC',
        'Edges',
        'Used',
    ]
    write_results(args, 'accuracy', measure(args, ROWS), columns)
