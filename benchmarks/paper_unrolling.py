"""Figure 2 of the paper: how many of 800 inner steps should be unrolled?"""

from functools import partial

import matplotlib.pyplot as plt
from common import Record, Run, build_parser, measure, save_figure, write_table
from paper_capacity import compute_observed_error, masks, trainer
from torch_geometric.data import Data

from torch_geometric_g2g.datasets import LatentGraph

NODES, UNROLLED = 64, (1, 10, 100, 800)


def measure_row(unrolled: int | None, run: Run) -> Record:
    data = LatentGraph(NODES, seed=run.seed)[0]
    options = (
        dict(
            hypergradient='unroll',
            inner_steps=10 if run.tiny else 800,
            unroll_steps=unrolled,
        )
        if unrolled
        else {}
    )
    bilevel = trainer(
        run.seed, 128, outer_steps=2 if run.tiny else 60, progress=False, **options
    )
    history = bilevel.fit(Data(data.x, y=data.y), **masks(data)).history
    return {
        'losses': [step.val_loss for step in history],
        'observed': compute_observed_error(data),
    }


ROWS = {
    **{f'{q} unrolled': partial(measure_row, q) for q in UNROLLED},
    'exact gradient': partial(measure_row, None),
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS).parse_args()
    results = {name: records[0] for name, records in measure(args, ROWS).items()}
    figure, ax = plt.subplots(figsize=(6, 3.6), layout='constrained')
    for name, record in results.items():
        ax.semilogy(record['losses'], label=name)
    ax.axhline(record['observed'], color='gray', ls='--', label='observed graph')
    ax.set(xlabel='outer step', ylabel='validation loss (MSE)')
    ax.legend()
    save_figure(args, 'unrolling', figure)
    best = [[name, f'{min(own["losses"]):.1e}'] for name, own in results.items()]
    write_table(
        args,
        'unrolling',
        ['Gradient', 'Best validation MSE'],
        [*best, ['observed graph', f'{record["observed"]:.1e}']],
    )
