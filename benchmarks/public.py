"""The protocol that published learners report: only ``train_mask`` trains."""

from functools import partial

from common import Record, Run, build_parser, measure, write_results
from nodes import fit

# From the tables of OpenGSL (Zhou et al. 2023), tuned for each data set.
PUBLISHED = {
    'Cora': '84.6 (GRCN)',
    'CiteSeer': '73.3 (IDGL)',
    'PubMed': '82.8 (IDGL)',
    'BlogCatalog': '95.3 (SUBLIME)',
}
# GRAND (Feng et al. 2020) learns no graph. LDS (Franceschi et al. 2019) also trains on
# half of the validation labels.
OTHERS = {
    'Cora': '85.4 (GRAND)',
    'CiteSeer': '75.4 (GRAND), 75.2 (LDS)',
    'PubMed': '82.7 (GRAND)',
}


def measure_row(case: str, run: Run) -> Record:
    return {
        **fit(case, 'GCN', run)[-1],
        'Best graph learner': PUBLISHED[case],
        'Other published': OTHERS.get(case, ''),
    }


ROWS = {case: partial(measure_row, case) for case in PUBLISHED}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=5).parse_args()
    write_results(
        args,
        'public',
        measure(args, ROWS),
        ['G2G', 'Control', 'Gain', 'Edges', 'Best graph learner', 'Other published'],
    )
