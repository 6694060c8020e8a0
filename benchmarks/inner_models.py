"""Other inner models, each beside its own control."""

from functools import partial

from common import Record, Run, build_parser, measure, write_results
from nodes import fit


def measure_row(case: str, model: str, run: Run) -> Record:
    return fit(case, model, run)[-1]


ROWS = {
    f'{case}, {model}': partial(measure_row, case, model)
    for model in ('GAT', 'GIN', 'GraphSAGE', 'APPNP', 'residual GCN')
    for case in ('Cora', 'Cora-noise')
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    write_results(
        args, 'models', measure(args, ROWS), ['G2G', 'Control', 'Gain', 'Edges', 'Used']
    )
