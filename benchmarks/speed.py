"""Times each feature against its baseline, in one run."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import plain
import release
import torch
from cases import load
from common import HERE, Record, Run, build_parser, measure, time_call, write_table
from nodes import make_model

from torch_geometric_g2g import EdgeWeighted, G2GTransform, paper

OLD: list[Path] = []  # A checkout of release 0.2.0, if one is given.
_MAX_SECONDS = 20  # A case that has taken so long is not repeated.


def time_alternately(
    ours: Callable[[], float], baseline: Callable[[], float], repeats: int, run: Run
) -> Record:
    times = [(baseline(), ours()) for _ in range(1 if run.tiny else repeats)]
    theirs, own = map(statistics.median, zip(*times, strict=True))
    return {'Seconds': own, 'Baseline': theirs, 'Repeats': len(times)}


def seconds(call: Callable, *args: object, **kwargs: object) -> Callable[[], float]:
    return lambda: time_call(partial(call, *args, **kwargs))[1]


def time_against_release(case: str, run: Run) -> Record:
    """Each timing has a process of its own, and the versions take turns."""
    if run.tiny:
        return release.CASES[case](run, True)

    def time_version(checkout: Path) -> Record:
        arguments = case, run.root, run.device, str(checkout == HERE.parent)
        command = [sys.executable, HERE / 'release.py', *arguments]
        environment = {**os.environ, 'PYTHONPATH': str(checkout)}
        return json.loads(subprocess.check_output(command, env=environment))

    records, total = [], 0.0
    while len(records) < 3 and total < _MAX_SECONDS:
        record = time_version(HERE.parent)
        for old in map(time_version, OLD):
            record |= {'0.2.0': old['Seconds'], 'Score of 0.2.0': old.get('Score')}
        records.append(record)
        total += record['Seconds'] + record.get('0.2.0', 0)
    return {'Repeats': len(records)} | {
        key: value and statistics.median(record[key] for record in records)
        for key, value in records[0].items()
    }


def pretrained(run: Run) -> Record:
    data = load('PubMed', run).to(run.device)
    control = seconds(run.trainer(make_model('GCN', data)).baseline, data)
    return time_alternately(
        seconds(lambda: G2GTransform.pretrained().to(run.device)(data)), control, 3, run
    )


def weighted(name: str, case: str, run: Run) -> Record:
    data = load(case, run).to(run.device)
    model = make_model(name, data).to(run.device)
    weight = torch.rand_like(data.edge_index[0], dtype=torch.float)
    ours = seconds(plain.train, EdgeWeighted(model), data, 5, edge_weight=weight)
    return time_alternately(ours, seconds(plain.train, model, data, 5), 5, run)


def time_paper_step(run: Run) -> Record:
    data, steps = load('Cora', run).to(run.device), 12 if run.tiny else 300
    # As many pairs as the preset has retained after ten steps.
    make = partial(
        paper.trainer,
        data,
        'gcn',
        num_samples=10_000,
        epochs=1,
        seed=0,
        device=run.device,
        progress=False,
    )
    trainer = make(outer_steps=1, inner_steps=1)
    trainer.fit(data)

    def second_step() -> float:
        ends = []
        make(
            outer_steps=2,
            inner_steps=steps,
            callback=lambda step: ends.append(time.perf_counter()),
        ).fit(data)
        return ends[1] - ends[0]

    baseline = seconds(
        plain.outer_step,
        trainer.inner.to(run.device),
        trainer.transform(data),
        128,
        0.06,
        steps,
        10,
    )
    return time_alternately(second_step, baseline, 5, run)


ROWS = {
    **{case: partial(time_against_release, case) for case in release.CASES},
    'pretrained, PubMed': pretrained,
    **{
        f'weighted {name}, {case}': partial(weighted, name, case)
        for name in ('GAT', 'GraphSAGE')
        for case in ('Cora', 'PubMed')
    },
    'paper step, Cora': time_paper_step,
}


def format_row(name: str, record: Record) -> list[str]:
    own, cells = record['Seconds'], []
    for key in ('Baseline', '0.2.0'):
        other = record.get(key)
        cells += [f'{other:.3g}', f'{own / other:.3g}'] if other else ['', '']
    scores = (record.get(key) for key in ('Score', 'Score of 0.2.0'))
    score = ', '.join(f'{100 * value:.1f}' for value in scores if value)
    return [name, f'{own:.3g}', *cells, score, str(record.get('Repeats', 1))]


if __name__ == '__main__':
    options = build_parser(__doc__, ROWS)
    options.add_argument(
        '--old', type=Path, nargs=1, default=[], help='a checkout of release 0.2.0'
    )
    args = options.parse_args()
    OLD += args.old
    write_table(
        args,
        f'speed_{torch.device(args.device).type}',
        [
            'Case',
            'Seconds',
            'Baseline',
            'Ratio',
            '0.2.0',
            'Ratio to 0.2.0',
            'Scores',
            'Runs',
        ],
        (format_row(name, records[0]) for name, records in measure(args, ROWS).items()),
    )
