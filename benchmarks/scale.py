"""Time and memory on generated graphs of up to a million nodes."""

import copy
import multiprocessing
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from common import (
    Record,
    Run,
    build_parser,
    get_peak_memory,
    measure,
    time_call,
    write_results,
)
from nodes import make_model, score
from torch_geometric.data import Data

from torch_geometric_g2g.datasets import noisy_communities


def generate(size: int) -> Data:
    """40 classes. The 32 features are a curved image of 8 latent dimensions."""
    data = noisy_communities(
        size,
        num_classes=40,
        num_features=8,
        degree=10,
        noise=0.7,
        separation=3.0,
        label_share=0.1,
    )
    generator = torch.Generator().manual_seed(0)
    data.x = (data.x @ torch.randn(8, 32, generator=generator) / 6).tanh_()
    return data


def measure_version(size: int, run: Run) -> Record:
    data = generate(size)
    trainer = run.trainer(make_model('GCN', data))
    result, fit = time_call(partial(trainer.fit, data, val_mask=data.val_mask))
    record = {
        'G2G': score(result.learned.out, data),
        'Control': score(result.given.out, data),
        'Fit (s)': fit,
    }
    # A copy does not remember the fit's output, and computes it again.
    g2g = copy.deepcopy(trainer.transform)
    del trainer, result
    g2g.keeps_given.fill_(False)
    record['Transform (s)'] = time_call(partial(g2g, data))[1]
    return record | {'Peak (GB)': get_peak_memory()}


def measure_row(size: int, checkouts: list[Path], run: Run) -> Record:
    if run.tiny:
        return measure_version(800, run)
    # A new process inherits `sys.path`, which selects the version.
    with (
        patch.object(sys, 'path', [*map(str, checkouts), *sys.path]),
        multiprocessing.get_context('spawn').Pool(1) as pool,
    ):
        return pool.apply(measure_version, (size, run))


SIZES = {f'{size:,}': size for size in (10**4, 10**5, 10**6)}

if __name__ == '__main__':
    from scale import measure_row  # A new process finds its work by this module's name.

    options = build_parser(__doc__, SIZES)
    options.add_argument('--old', type=Path, help='a checkout of release 0.2.0')
    args = options.parse_args()
    rows = {name: partial(measure_row, size, []) for name, size in SIZES.items()}
    if args.old:
        rows['1,000,000, release 0.2.0'] = partial(measure_row, 10**6, [args.old])
    columns = ['G2G', 'Control', 'Fit (s)', 'Transform (s)', 'Peak (GB)']
    write_results(args, 'scale', measure(args, rows), columns)
