"""What the benchmarks share: options, runs and tables."""

import argparse
import csv
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch_geometric import seed_everything

from torch_geometric_g2g import BilevelTrainer, G2GTransform

HERE = Path(__file__).resolve().parent
Record = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One seed of one row. A ``tiny`` run has generated data and a few steps."""

    root: Path
    seed: int
    tiny: bool = False
    device: str = 'cpu'

    def trainer(
        self, model: nn.Module, transform: G2GTransform | None = None, **options: Any
    ) -> BilevelTrainer:
        if self.tiny:
            options.update(outer_steps=2, epochs=2, warmup_steps=None)
        return BilevelTrainer(
            transform or G2GTransform(),
            model,
            seed=self.seed,
            progress=False,
            device=self.device,
            **options,
        )


def build_held_out_transform(**options: Any) -> G2GTransform:
    """A transform whose prior has seen no graph of any benchmark."""
    transform = G2GTransform(**options)
    prior = G2GTransform.load(HERE / 'left_out.pt').scorer.features
    transform.scorer.features.load_state_dict(prior.state_dict())
    return transform


def build_parser(
    doc: str | None, rows: Iterable[str] = (), seeds: int = 1
) -> argparse.ArgumentParser:
    out = argparse.ArgumentParser(description=doc)
    out.add_argument('--root', type=Path, default='data', help='the data folder')
    out.add_argument(
        '--rows',
        nargs='+',
        choices=list(rows),
        help='prints these alone, and writes no table',
    )
    out.add_argument('--seeds', type=int, default=seeds)
    out.add_argument(
        '--jobs', type=int, default=1, help='processes, of one thread each if several'
    )
    out.add_argument('--device', default='cpu')
    out.add_argument(
        '--tiny',
        action='store_true',
        help='a quick check on generated data, which writes nothing',
    )
    return out


def _measure(measure: Callable[[Run], Record], row: str, run: Run) -> Record:
    seed_everything(run.seed)
    record = measure(run)
    shown = {
        key: round(value, 3)
        for key, value in record.items()
        if isinstance(value, float)
    }
    print(row, run.seed, shown, flush=True)
    return record


def measure(
    args: argparse.Namespace, rows: dict[str, Callable[[Run], Record]]
) -> dict[str, list[Record]]:
    """Runs each row for each seed. Nothing is kept from earlier runs."""
    names = [row for row in rows if args.rows is None or row in args.rows]
    runs = [
        Run(args.root, seed, args.tiny, args.device)
        for seed in range(1 if args.tiny else args.seeds)
    ]
    jobs = [(rows[row], row, run) for row in names for run in runs]
    if args.jobs == 1:
        records = [_measure(*job) for job in jobs]
    else:
        with multiprocessing.get_context('spawn').Pool(
            args.jobs, torch.set_num_threads, (1,)
        ) as pool:
            records = pool.starmap(_measure, jobs, 1)
    return {
        row: records[n * len(runs) : (n + 1) * len(runs)] for n, row in enumerate(names)
    }


def mean(records: list[Record], key: str) -> float:
    return statistics.mean(record[key] for record in records)


def format_cell(records: list[Record], key: str, digits: int = 1) -> str:
    """The mean over the seeds; for the two main columns, with its deviation."""
    if key == 'Gain':
        return f'{mean(records, "G2G") - mean(records, "Control"):+.{digits}f}'
    if key not in records[0] or isinstance(records[0][key], str):
        return records[0].get(key, '')
    values = [record[key] for record in records if key in record]
    if isinstance(values[0], bool):
        return f'{sum(values)}/{len(values)}'
    text = f'{statistics.mean(values):.{digits}f}'
    if key in ('G2G', 'Control') and len(values) > 1:
        return f'{text} ± {statistics.stdev(values):.{digits}f}'
    return text


def write_results(
    args: argparse.Namespace,
    name: str,
    results: dict[str, list[Record]],
    columns: Sequence[str],
    digits: int = 1,
) -> None:
    rows = (
        [row, *(format_cell(records, key, digits) for key in columns)]
        for row, records in results.items()
    )
    write_table(args, name, ['Case', *columns], rows)


def write_table(
    args: argparse.Namespace,
    name: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
) -> None:
    """Prints a table. That of a whole run also goes into the manual."""
    lines = [[str(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print('  '.join(map(str.ljust, line, widths)), flush=True)
    if is_full_run(args):
        path = HERE.parent / 'docs' / 'tables' / f'{name}.csv'
        with path.open('w', newline='', encoding='utf-8') as file:
            csv.writer(file, lineterminator='\n').writerows(lines)


def is_full_run(args: argparse.Namespace) -> bool:
    return not args.tiny and args.rows is None


def save_figure(args: argparse.Namespace, name: str, figure: Any) -> None:
    if is_full_run(args):
        figure.savefig(HERE.parent / 'docs' / 'figures' / f'{name}.png', dpi=90)


def time_call(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    out = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return out, time.perf_counter() - start


def get_peak_memory() -> float:
    """This process's peak memory in GB, on Linux. Unlike ``ru_maxrss``, it
    does not inherit the parent's.
    """
    status = Path('/proc/self/status').read_text()
    return int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e9
