"""Rebuilds the shipped weights, and those that leave out the benchmarks' graphs."""

from functools import partial
from pathlib import Path

import numpy as np
import pool
import torch
from common import HERE, Record, Run, build_parser, measure, time_call

from torch_geometric_g2g import G2GTransform, parts


def measure_row(without: tuple[str, ...], run: Run) -> Record:
    graphs = (
        [pool.table(np.random.default_rng(0))]
        if run.tiny
        else pool.graphs(run.root, without)
    )
    steps = 2 if run.tiny else 3000
    g2g, seconds = time_call(
        lambda: G2GTransform.pretrain(graphs, steps=steps, progress=False)
    )
    if without and not run.tiny:
        g2g.save(HERE / 'left_out.pt')
    elif not run.tiny:
        state = g2g.scorer.features.state_dict()
        weights = {k: v for k, v in state.items() if k.startswith(('auditor', 'prior'))}
        torch.save(weights, Path(parts.__file__).with_name('pretrained.pt'))
    return {'Seconds': seconds}


ROWS = {
    'shipped': partial(measure_row, ()),
    'left out': partial(measure_row, pool.BENCHMARKED),
}

if __name__ == '__main__':
    measure(build_parser(__doc__, ROWS).parse_args(), ROWS)
