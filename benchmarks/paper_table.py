"""Table 1 of the paper: its figures, and its algorithm beside the control."""

from functools import partial

from cases import CITATIONS, load
from common import Record, Run, build_parser, measure, write_results
from nodes import score
from torch_geometric.transforms import NormalizeFeatures

from torch_geometric_g2g import paper

PUBLISHED = {'gcn': (79.6, 71.8, 79.2), 'laplacian': (78.9, 54.7, 70.3)}


def measure_row(name: str, inner: str, run: Run) -> Record:
    data = NormalizeFeatures()(load(name, run))
    few = dict(outer_steps=1, inner_steps=10, epochs=2) if run.tiny else {}
    trainer = paper.trainer(
        data,
        inner,
        lam=1 if name == 'PubMed' else 0.01,
        seed=run.seed,
        progress=False,
        **few,
    )
    result = trainer.fit(data)
    return {
        'G2G': score(trainer.predict(data), data),
        'Control': score(result.given.out, data),
        'Published': str(PUBLISHED[inner][CITATIONS.index(name)]),
    }


ROWS = {
    f'{name}, {label}': partial(measure_row, name, inner)
    for inner, label in (('laplacian', 'Laplacian'), ('gcn', 'GCN'))
    for name in CITATIONS
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    write_results(
        args, 'paper', measure(args, ROWS), ['G2G', 'Control', 'Gain', 'Published']
    )
