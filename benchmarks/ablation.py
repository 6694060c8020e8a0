"""What each part of the default recipe adds. Reads no test label."""

import statistics
from functools import partial
from typing import Any

import torch
from cases import load
from common import Record, Run, build_parser, format_cell, mean, measure, write_table
from nodes import make_model, score

from torch_geometric_g2g import G2GTransform

CASES = ('Cora', 'CiteSeer-noise', 'Cora-no-graph', 'Cora-metattack')
VARIANTS: dict[str, dict[str, Any]] = {
    'default': {},
    'frozen graph': dict(outer_steps=0),
    'frozen scorer': dict(outer_optimizer=partial(torch.optim.SGD, lr=0)),
    'warm-up alone': dict(outer_steps=8, warmup_steps=8),
    'direct gradient, not unrolled': dict(hypergradient='direct'),
    'no neighbour candidates or same-class edges': dict(transform=dict(candidates=[])),
    'dense output, top_k=10': dict(transform=dict(top_k=10)),
}


def measure_row(variant: str, run: Run) -> Record:
    """Scores on the nodes that the split puts in no set, or else on the validation
    nodes.
    """
    record = {}
    for name in CASES:
        data, options = load(name, run), dict(VARIANTS[variant])
        trainer = run.trainer(
            make_model('GCN', data, run.seed),
            G2GTransform(**options.pop('transform', {})),
            **options,
        )
        result = trainer.fit(data)
        mask = ~(data.train_mask | data.val_mask | data.test_mask) & data.x.any(1)
        mask = mask if mask.sum() >= data.val_mask.sum() else data.val_mask
        record[name] = score(result.learned.out, data, mask)
        record[f'{name} control'] = score(result.given.out, data, mask)
    return record


ROWS = {variant: partial(measure_row, variant) for variant in VARIANTS}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    results = measure(args, ROWS)
    lines = [(name, records, list(CASES)) for name, records in results.items()]
    lines.append(('control', lines[0][1], [f'{name} control' for name in CASES]))
    write_table(
        args,
        'ablation',
        ['Recipe', *CASES, 'Mean'],
        (
            [
                name,
                *(format_cell(records, key) for key in keys),
                f'{statistics.mean(mean(records, key) for key in keys):.1f}',
            ]
            for name, records, keys in lines
        ),
    )
