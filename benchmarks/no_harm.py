"""Graphs that are good as they are, without the fallback."""

from functools import partial

from cases import GENERATED
from common import Record, Run, build_parser, measure, write_results
from nodes import fit


def measure_row(case: str, run: Run) -> Record:
    # A mean of equal features is that feature, so there the model sums.
    model = 'GIN with BatchNorm' if case == 'featureless' else 'deep GraphSAGE'
    return fit(case, model, run, fallback=False, metric='auroc')[-1]


ROWS = {case: partial(measure_row, case) for case in ('Minesweeper', *GENERATED)}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    write_results(
        args, 'no_harm', measure(args, ROWS), ['G2G', 'Control', 'Gain', 'Edges']
    )
